"""Each item's nearest others, by the sessions that they share."""

import numpy as np
from numpy.typing import NDArray

from fastrec.data.compiled import compiled
from fastrec.data.sessions import Sessions, offsets_of

LONGEST = 2000  # a longer session counts as several, since each costs the square of its length


@compiled
def _fill(
    items: NDArray[np.int32],
    offsets: NDArray[np.int64],
    sessions: NDArray[np.int64],
    bounds: NDArray[np.int64],
    scales: NDArray[np.float64],
    neighbours: NDArray[np.int32],
    scores: NDArray[np.float32],
) -> None:
    shared, met = np.zeros(len(scales)), np.empty(len(scales), np.int32)
    for item in range(len(scales)):
        count = 0
        for session in sessions[bounds[item] : bounds[item + 1]]:
            for other in items[offsets[session] : offsets[session + 1]]:
                if other != item:
                    met[count] = other
                    count += shared[other] == 0
                    shared[other] += 1
        values = shared[met[:count]] * scales[met[:count]] * scales[item]
        best = np.argsort(-values, kind="mergesort")[: neighbours.shape[1]]
        for place in range(len(best)):
            neighbours[item, place], scores[item, place] = met[best[place]], values[best[place]]
        shared[met[:count]] = 0


def nearest(
    log: Sessions, most: int, shrink: float
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """[items, most] each: the others, padded with -1, and the scores of `models.ItemKNN`."""
    scales, log = (log.item_counts() + shrink).clip(1) ** -0.5, log.pieces(LONGEST)
    distinct = ~log.is_repeat()
    items, lengths = log.items[distinct], log.count(distinct)
    sessions = np.arange(len(log)).repeat(lengths)[items.argsort(kind="stable")]
    bounds = offsets_of(np.bincount(items, minlength=len(scales)))
    found = np.full((len(scales), most), -1, np.int32), np.zeros((len(scales), most), np.float32)
    _fill(items, offsets_of(lengths), sessions, bounds, scales, *found)
    return found
