"""The sizes past which input is refused."""

LIMITS = {
    "events": 2_000_000_000,  # in a log
    "items": 100_000_000,  # in a log or a model
    "window": 10_000,  # events that attention sees
    "k": 10_000_000,  # in a list, which is never longer than the catalog
}


def check_limit(name: str, size: int) -> int:
    if size > LIMITS[name]:
        raise ValueError(f"{name} is limited to {LIMITS[name]:,}, and this is {size:,}")
    return size
