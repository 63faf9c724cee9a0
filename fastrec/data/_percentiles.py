"""The inner loops of popularity dynamics."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastrec.data.compiled import compiled

TOP = 60_000  # the stored value of the 100th percentile
_FAINTEST = 1e-300  # an item that has occurred never decays to nothing
Array = NDArray[Any]


@compiled
def _period_slots(times: Array, length: int, first: int, span: int) -> tuple[Array, Array]:
    slots, sizes = np.empty(len(times), np.int32), np.zeros(span, np.int64)
    begin = end = slot = 0
    for i, time in enumerate(times):
        if not begin <= time < end:  # most events follow one of the same period
            slot = time // length - first
            begin, end = (slot + first) * length, (slot + first + 1) * length
        slots[i] = slot
        sizes[slot] += 1
    return slots, sizes


@compiled
def _grouped(items: Array, slots: Array, starts: Array) -> Array:
    out = np.empty(len(items), np.int32)
    for i, slot in enumerate(slots):
        out[starts[slot]] = items[i]
        starts[slot] += 1
    return out


def by_period(items: Array, times: Array, length: int) -> dict[int, Array]:
    """The items of each period that has any."""
    first, last = int(times.min()) // length, int(times.max()) // length
    if last - first < len(times) + 1000:
        slots, sizes = _period_slots(times, length, first, last - first + 1)
        periods = np.arange(first, last + 1)
    else:  # a stray time would make that table huge
        periods, slots, sizes = np.unique(times // length, return_inverse=True, return_counts=True)
    ends = sizes.cumsum()
    grouped = _grouped(items, slots.astype(np.int32, copy=False), ends - sizes)
    return {int(periods[i]): grouped[ends[i] - sizes[i] : ends[i]] for i in sizes.nonzero()[0]}


@compiled
def tally(items: Array, scratch: Array) -> Array:
    """[2, distinct]: items and their counts. `scratch` has a zero for each item, and keeps them."""
    seen, size = np.empty(len(items) + 1, np.int32), 0
    for item in items:
        seen[size] = item
        size += scratch[item] == 0
        scratch[item] += 1
    out = np.empty((2, size), np.int32)
    for i in range(size):
        out[0, i], out[1, i] = seen[i], scratch[seen[i]]
        scratch[seen[i]] = 0
    return out


@compiled
def _stored(below: int, equal: int, ranked: int) -> int:
    """The percentile of a mean rank. It is never 0, which stands for no rank."""
    return max(1, int((below + (equal + 1) / 2) * (TOP / ranked) + 0.5))


@compiled
def rank_counts(tallied: Array, out: Array) -> None:
    """Small integers need no sort."""
    items, counts = tallied[0], tallied[1]
    table, below = np.bincount(counts), 0
    for count in range(len(table)):
        equal = int(table[count])
        table[count] = _stored(below, equal, len(items))
        below += equal
    for i, item in enumerate(items):
        out[item] = table[counts[i]]


@compiled
def rank_values(values: Array, order: Array, out: Array) -> None:
    """`order` lists the items of values above 0, lowest first."""
    first, ranked = 0, len(order)
    while first < ranked:
        stop = first + 1
        while stop < ranked and values[order[stop]] == values[order[first]]:
            stop += 1
        stored = _stored(first, stop - first, ranked)
        for i in range(first, stop):
            out[order[i]] = stored
        first = stop


@compiled
def decay(values: Array, factor: float) -> None:
    for i, value in enumerate(values):
        values[i] = max(value * factor, _FAINTEST) if value > 0 else 0.0


@compiled
def add(values: Array, tallied: Array) -> None:
    for i in range(tallied.shape[1]):
        values[tallied[0, i]] += tallied[1, i]


@compiled
def encode(table: Array, rows: Array, items: Array, bins: int, out: Array, column: int) -> None:
    """Spreads the percentile of items[n, c] in each row rows[n, m] over two of `bins` zeros of
    out[n, c]. A row or an item below 0 has none."""
    for n in range(items.shape[0]):
        for m in range(rows.shape[1]):
            if rows[n, m] < 0:
                continue
            percentiles, at = table[rows[n, m]], column + m * bins
            for c in range(items.shape[1]):
                stored = percentiles[items[n, c]] if items[n, c] >= 0 else 0
                if stored:
                    place = stored * ((bins - 1) / TOP)
                    low = min(int(place), bins - 2)
                    out[n, c, at + low], out[n, c, at + low + 1] = 1 + low - place, place - low


@compiled
def gap_ranks(times: Array, lengths: Array) -> Array:
    """For each event, the rank from 1 of the gap before it among its sequence's gaps so far."""
    ranks, first = np.zeros(len(times), np.int64), 0
    gaps = np.diff(times)
    for length in lengths:
        for i in range(first, first + length - 1):
            shorter = 0
            for j in range(first, i):
                shorter += gaps[j] < gaps[i]
            ranks[i + 1] = 1 + shorter
        first += length
    return ranks
