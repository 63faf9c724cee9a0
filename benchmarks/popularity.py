"""Popularity dynamics against vectorised pandas, and their time and memory as the log grows."""

import json
import sys
import time

import numpy as np
import pandas as pd

from benchmarks.harness import alone, in_process, memory_gib, record
from fastrec.data import PopularityDynamics, Sessions, Vocabulary
from fastrec.timing import seconds

DAY, DAYS = 86_400 * 10**9, 1095
SIZES = (
    (1_000_000, 100_000),
    (10_000_000, 100_000),
    (30_000_000, 100_000),
    (10_000_000, 1_000_000),
)


def draw(events: int, items: int) -> Sessions:
    """Three years of events in no order, with a long tail of items."""
    random = np.random.default_rng(0)
    chosen = random.permutation(items)[(items * random.random(events) ** 3).astype(int)]
    times = random.integers(DAYS * DAY, size=events)
    return Sessions(chosen, [0, events], Vocabulary(range(items)), times=times)


def with_pandas(log: Sessions) -> list[np.ndarray]:
    """The coarse and the fine percentiles, each [periods, items]."""
    V, periods = len(log.vocabulary), -(-DAYS // 10) * 5
    fine = np.bincount(log.times // (2 * DAY) * V + log.items, minlength=periods * V).reshape(-1, V)
    coarse = fine.reshape(-1, 5, V).sum(1, dtype=float)
    for period in range(1, len(coarse)):
        coarse[period] += 0.5 * coarse[period - 1]
    tables = []
    for values in (coarse, fine):
        rows, items = values.nonzero()
        tables.append(np.zeros(values.shape, np.float32))
        tables[-1][rows, items] = 100 * pd.Series(values[rows, items]).groupby(rows).rank(pct=True)
    return tables


def measure(events: int, items: int) -> dict[str, float]:
    log, began = draw(events, items), time.perf_counter()
    PopularityDynamics(draw(1000, 10)).encode([0], [0])
    result = {"events": events, "items": items, "first_call_s": time.perf_counter() - began}
    before, dynamics = memory_gib("VmRSS"), PopularityDynamics(log, period="2d")
    result["held_gib"], result["peak_gib"] = dynamics.nbytes / 2**30, memory_gib() - before
    asked = log.items[:100_000], log.times[:100_000]
    found = dynamics.percentiles(*asked)
    result["encoded_per_s"] = 100_000 / seconds(lambda x=dynamics: x.encode(*asked), 0.5)
    del dynamics
    result["seconds"] = seconds(lambda: PopularityDynamics(log, period="2d"), 2)
    if (events, items) == SIZES[1]:
        began, tables = time.perf_counter(), with_pandas(log)
        result["pandas_seconds"] = time.perf_counter() - began
        for column, table, days in zip((-2, -1), tables, (10, 2), strict=True):
            earlier = asked[1] // (days * DAY) - 1
            np.testing.assert_allclose(
                found[:, column], table[earlier, asked[0]] * (earlier >= 0), atol=2e-3
            )
    return {name: round(x, 3) for name, x in result.items()}


def main() -> None:
    if sys.argv[1:]:
        print(json.dumps(measure(*map(int, sys.argv[1:]))))
        return
    with alone():
        results = [in_process("popularity", *size) for size in SIZES]
    print(*results, sep="\n")
    record("popularity", results)


if __name__ == "__main__":
    main()
