"""Times that users pass to a call, as nanoseconds since 1970."""

import contextlib
from datetime import UTC, date, datetime, timedelta
from numbers import Integral, Real

import numpy as np

Time = datetime | date | np.datetime64 | str | float
NO_TIME = -(2**63)  # stands for one that was not given
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _of_number(number: int | float) -> int:
    digits = str(number)
    if digits.isdecimal() and len(digits) in (8, 12, 14) and "1970" <= digits < "21":
        with contextlib.suppress(ValueError):
            return _nanoseconds(datetime.strptime(digits.ljust(14, "0"), "%Y%m%d%H%M%S"))
    return round(number * next((x for x in (10**9, 10**6, 1000) if abs(number) * x < 9e18), 1))


def _nanoseconds(time: object) -> int:
    if isinstance(time, Real) and not isinstance(time, bool):
        return _of_number(int(time) if isinstance(time, Integral) else float(time))
    if isinstance(time, np.datetime64):
        time = time.astype("datetime64[us]").item()
    elif isinstance(time, str):
        if time.replace(".", "", 1).isdecimal():
            return _of_number(float(time) if "." in time else int(time))
        time = datetime.fromisoformat(time.strip())
    if isinstance(time, date) and not isinstance(time, datetime):
        time = datetime(time.year, time.month, time.day)
    if not isinstance(time, datetime):
        raise ValueError
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def moment(name: str, time: object) -> int:
    """As in a log: UTC unless it says otherwise, and numbers in the largest unit that fits."""
    if time is None or str(time) in ("NaT", "nan", "<NA>"):
        return NO_TIME
    try:
        if abs(result := _nanoseconds(time)) < 9e18:
            return result
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"{name} holds {time!r}, but a time is a datetime, an ISO date or seconds since 1970, "
        "between the years 1700 and 2250"
    )
