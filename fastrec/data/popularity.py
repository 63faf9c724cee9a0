"""Popularity dynamics: each item's percentile in each period, as features at any time."""

from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastrec.data import _percentiles
from fastrec.data.sessions import Sessions, integers
from fastrec.data.splitting import nanoseconds, times_of
from fastrec.ops._checks import check_count

COARSE_BINS, FINE_BINS = 11, 6
MOST_BYTES = 16 << 30  # of percentiles
_LADDER = "1s 5s 15s 1min 5min 15min 30min 1h 3h 6h 12h 1d 2d 4d 7d 14d 30d"
_Array = NDArray[Any]


def default_period(times: _Array) -> int:
    """About 500 periods over the middle 90% of the events, but 20 events or more in each."""
    early, late = np.quantile(times[:: len(times) // 100_000 + 1], [0.05, 0.95])
    wanted = max((late - early) / min(500, max(len(times) / 20, 25)), 1)
    return min(map(nanoseconds, _LADDER.split()), key=lambda x: abs(np.log(x / wanted)))


def _reserve(table: _Array, rows: int, items: int) -> _Array:
    """`table`, or a copy with zeros added and room to spare."""
    if rows <= table.shape[0] and items <= table.shape[1]:
        return table
    sizes = zip((rows, items), table.shape, strict=True)
    grown = np.zeros([max(n, old + old // 8) if n > old else old for n, old in sizes], table.dtype)
    grown[: table.shape[0], : table.shape[1]] = table
    return grown


class PopularityDynamics:
    """Describes an item at a time by its percentiles in the periods before.

    Args:
        log: with times. `update` takes in more.
        period: the length of a fine period, such as "2d". By default it suits the log.
        coarse: how many fine periods make a coarse one.
        discount: the weight of a coarse period's counts falls by this factor with each later one.
        coarse_history, fine_history: how many earlier periods of each kind are features.

    Attributes:
        period: in nanoseconds. Periods start at multiples of their length since 1970.
        end: the time of the newest event.
        width: the number of features.
    """

    def __init__(
        self,
        log: Sessions,
        *,
        period: str | timedelta | None = None,
        coarse: int = 5,
        discount: float = 0.5,
        coarse_history: int = 12,
        fine_history: int = 1,
    ) -> None:
        if not 0 < discount <= 1:
            raise ValueError(f"discount must be above 0 and at most 1, not {discount}")
        self.coarse, self.discount = check_count("coarse", coarse), discount
        self.coarse_history = check_count("coarse_history", coarse_history)
        self.fine_history = check_count("fine_history", fine_history)
        self.width = COARSE_BINS * coarse_history + FINE_BINS * fine_history
        times = times_of(log, "popularity dynamics")
        if not log.events:
            raise ValueError("the log is empty")
        self.period = default_period(times) if period is None else nanoseconds(period)
        if not 0 < self.period < 2**62:
            raise ValueError(f"period must be above 0 and under a century, not {period!r}")
        self._clear()
        self.update(log.items, times, len(log.vocabulary))

    def _clear(self) -> None:
        self.items, self.end = 0, np.iinfo(np.int64).min
        self._counts: dict[int, _Array] = {}  # of each fine period, as `tally` gives them
        # Only periods with events get a row: the others leave the coarse ranks as they were.
        self._fine_periods = self._coarse_periods = np.empty(0, np.int64)
        self._fine = self._coarse = np.empty((0, 0), np.uint16)
        self._values, self._settled = np.empty(0), 0  # discounted counts of that many coarse rows

    @property
    def start(self) -> int:
        """When the first period with events begins."""
        return int(self._fine_periods[0]) * self.period

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self._fine, self._coarse, *self._counts.values()))

    def update(self, items: ArrayLike, times: ArrayLike, catalog: int = 0) -> None:
        """Takes in events, in any order, as if the log had held them from the start.

        The catalog grows to hold `items`, and to at least `catalog` items.
        """
        items = integers("items", items, np.int32)
        times = integers("times", times, np.int64, len(items))
        if items.min(initial=0) < 0:
            raise IndexError(f"items must be at least 0, not {items.min()}")
        catalog = max(catalog, self.items, int(items.max(initial=-1)) + 1)
        arrived = _percentiles.by_period(items, times, self.period) if len(items) else {}
        scratch, counts = np.zeros(catalog, np.int32), {}
        for period, events in arrived.items():
            if (old := self._counts.get(period)) is not None:
                events = np.concatenate([old[0].repeat(old[1]), events])
            counts[period] = _percentiles.tally(events, scratch)
        self._take(counts, catalog)
        self.end = int(times.max(initial=self.end))

    def _take(self, counts: dict[int, _Array], items: int) -> None:
        """Sets the counts of some fine periods, and ranks again from the earliest of them."""
        periods = np.union1d(self._fine_periods, np.fromiter(counts, np.int64))
        coarse_periods, starts = np.unique(periods // self.coarse, return_index=True)
        if (size := 2 * items * (len(periods) + len(starts))) > MOST_BYTES:
            raise ValueError(
                f"{len(periods):,} periods of {items:,} items need {size >> 30} GiB, "
                f"past the limit of {MOST_BYTES >> 30}: choose a longer period"
            )
        self._fine = _reserve(self._fine, len(periods), items)
        self._coarse = _reserve(self._coarse, len(starts), items)
        self._values = np.pad(self._values, (0, items - self.items))
        self._counts |= counts
        stale, self.items = len(self._fine_periods), items
        self._fine_periods, self._coarse_periods = periods, coarse_periods
        if not counts:
            return
        first = int(periods.searchsorted(min(counts)))
        self._fine[first:stale] = 0
        for row in range(first, len(periods)):
            _percentiles.rank_counts(self._counts[periods[row]], self._fine[row])
        self._rank_coarse(np.split(periods, starts[1:]), starts.searchsorted(first, "right") - 1)

    def _rank_coarse(self, parts: list[_Array], first: Any) -> None:
        """`parts` has the fine periods of each coarse row."""
        if first < self._settled:
            self._values, self._settled = np.zeros(self.items), 0
        values, periods = self._values, self._coarse_periods
        for row in range(self._settled, len(parts)):
            if row == len(parts) - 1:  # the newest period may yet get more events
                self._settled, values = row, values.copy()
            _percentiles.decay(
                values, self.discount ** int(periods[row] - periods[max(row - 1, 0)])
            )
            fresh = np.zeros(self.items)  # summed apart, so that equal counts stay tied
            for period in parts[row]:
                _percentiles.add(fresh, self._counts[period])
            values += fresh
            if row >= first:
                seen = np.flatnonzero(values > 0)
                order = seen[values[seen].argsort()]
                self._coarse[row] = 0
                _percentiles.rank_values(values, order, self._coarse[row])

    def _rows(self, times: _Array) -> tuple[_Array, _Array]:
        """For each time, the rows of its earlier coarse and fine periods, oldest first, or -1."""
        now, inverse = np.unique(times // self.period, return_inverse=True)
        coarse = now[:, None] // self.coarse + np.arange(-self.coarse_history, 0)
        fine = now[:, None] + np.arange(-self.fine_history, 0)
        rows = self._fine_periods.searchsorted(fine)
        rows[self._fine_periods.take(rows, mode="clip") != fine] = -1
        return (self._coarse_periods.searchsorted(coarse, "right") - 1)[inverse], rows[inverse]

    def _checked(self, items: ArrayLike, times: ArrayLike) -> tuple[_Array, _Array, _Array]:
        shape = np.shape(items)
        if len(shape) not in (1, 2):
            raise ValueError(f"items must have shape [N] or [N, C], not {list(shape)}")
        flat = integers("items", np.ravel(items), np.int64)
        if not -1 <= flat.min(initial=0) <= flat.max(initial=0) < self.items:
            raise IndexError(f"items must lie in 0..{self.items - 1}, or be -1")
        rows = self._rows(integers("times", times, np.int64, shape[0]))
        return flat.reshape(shape if shape[1:] else (*shape, 1)), *rows

    def percentiles(self, items: ArrayLike, times: ArrayLike) -> NDArray[np.float32]:
        """What `encode` encodes: the coarse periods and then the fine ones, oldest first.

        From 0 to 100, in steps of 1/600. 0 is for an item that had no events to rank.
        """
        grid, *rows = self._checked(items, times)
        parts = [
            table[x[:, None], grid[..., None]] * ((x[:, None] >= 0) & (grid[..., None] >= 0))
            for table, x in zip((self._coarse, self._fine), rows, strict=True)
        ]
        stored = np.concatenate(parts, 2, dtype=np.float32)
        return stored.reshape(*np.shape(items), stored.shape[2]) / (_percentiles.TOP / 100)

    def encode(self, items: ArrayLike, times: ArrayLike) -> NDArray[np.float32]:
        """Features [..., width] of `items` [N] or [N, C], at `times` [N]. Item -1 gets zeros."""
        grid, coarse, fine = self._checked(items, times)
        out = np.zeros((*grid.shape, self.width), np.float32)
        _percentiles.encode(self._coarse, coarse, grid, COARSE_BINS, out, 0)
        _percentiles.encode(self._fine, fine, grid, FINE_BINS, out, COARSE_BINS * coarse.shape[1])
        return out.reshape(*np.shape(items), self.width)

    def packed(self) -> NDArray[np.int32]:
        """The counts, for `unpack`: in int64 the period's length, the end, the number of items and
        of periods, each period and each one's size; then their items, and then those counts."""
        counts = [self._counts[period] for period in self._fine_periods.tolist()]
        head = [self.period, self.end, self.items, len(counts), *self._fine_periods]
        head += [x.shape[1] for x in counts]
        return np.concatenate([np.array(head, np.int64).view(np.int32), *np.hstack(counts)])

    def unpack(self, packed: NDArray[np.int32]) -> None:
        """Replaces the events by those that were packed."""
        self._clear()
        self.period, self.end, items, size = packed[:8].view(np.int64).tolist()
        periods, sizes = packed[8 : 8 + 4 * size].view(np.int64).reshape(2, -1)
        counts = np.split(packed[8 + 4 * size :].reshape(2, -1), sizes.cumsum()[:-1], 1)
        self._take(dict(zip(periods.tolist(), (x.copy() for x in counts), strict=True)), items)
