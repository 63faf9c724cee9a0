"""The negatives of the sampled evaluation protocol."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastrec.data.compiled import compiled

Array = NDArray[Any]


@compiled
def draw_rivals(
    own: Array, start: Array, stop: Array, seeds: Array, weights: Array, totals: Array, count: int
) -> Array:
    """[rows, count] distinct items by `weights`, whose running sums are `totals`.

    Row i depends only on seeds[i], and has none of own[start[i]:stop[i]]. Where too few items are
    left, it is padded with -1.
    """
    out, taken = np.full((len(seeds), count), -1, np.int64), np.full(len(weights), -1, np.int32)
    for row, seed in enumerate(seeds):
        state, sums, found, misses = np.uint64(seed), totals, 0, 0
        for item in own[start[row] : stop[row]]:
            if item >= 0:
                taken[item] = row
        while found < count and sums[-1] > 0:
            state += np.uint64(0x9E3779B97F4A7C15)  # SplitMix64
            x = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            point = ((x ^ x >> np.uint64(31)) >> np.uint64(12)) / 2.0**52 * sums[-1]
            item = np.searchsorted(sums, point, "right")
            if taken[item] != row:
                out[row, found], taken[item] = item, row
                found += 1
            elif (misses := misses + 1) > 100 + len(weights) // 16:  # little weight is left
                sums, misses = np.cumsum(weights * (taken != row)), 0
    return out
