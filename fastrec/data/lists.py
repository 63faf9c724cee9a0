"""Lists of items of uneven length."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastrec.data.sessions import offsets_of, spans

MOST_PADDED = 1 << 22  # entries in a batch's padded lists
MOST_EVENTS = 1 << 15  # in a batch's histories


class Lists(NamedTuple):
    """List i is values[start[i]:stop[i]]."""

    values: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]
    times: NDArray[np.int64] | None = None  # for histories: of each value ...
    at: NDArray[np.int64] | None = None  # ... and of asking, for each list

    @classmethod
    def of(cls, values: ArrayLike, lengths: ArrayLike) -> "Lists":
        """From the lists end to end."""
        offsets = offsets_of(lengths)
        return cls(np.asarray(values, np.int64), offsets[:-1], offsets[1:])

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.stop - self.start

    def pick(self, rows: slice | NDArray[Any]) -> "Lists":
        at = None if self.at is None else self.at[rows]
        return Lists(self.values, self.start[rows], self.stop[rows], self.times, at)

    def end_to_end(self) -> "Lists":
        places = spans(self.start, self.lengths)
        times = None if self.times is None else self.times[places]
        return Lists.of(self.values[places], self.lengths)._replace(times=times, at=self.at)

    def ragged(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Values and offsets, for one or more lists that lie end to end."""
        offsets = np.concatenate([self.start, self.stop[-1:]])
        return self.values[offsets[0] : offsets[-1]], offsets - offsets[0]

    def padded(self) -> NDArray[np.int64]:
        """[lists, longest], padded with -1."""
        places = self.start[:, None] + np.arange(self.lengths.max(initial=0))
        return np.where(places < self.stop[:, None], self.values.take(places, mode="clip"), -1)


def cuts(
    rows: int, most: int, padded: Iterable[Lists], histories: Lists | None = None
) -> Iterator[slice]:
    """Batches of `most` rows, and of fewer where long lists would take much memory."""
    widths = [lists.lengths for lists in padded]

    def fits(part: slice) -> bool:
        events = (histories.stop[part] - histories.start[part]).sum() if histories else 0
        entries = sum(int(x[part].max()) for x in widths) * (part.stop - part.start)
        return events <= MOST_EVENTS and entries <= MOST_PADDED

    first = 0
    while first < rows:
        size = min(most, rows - first)
        while size > 1 and not fits(slice(first, first + size)):
            size //= 2
        yield slice(first, first + size)
        first += size
