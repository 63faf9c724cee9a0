"""Ragged batches of whole sessions, built in C++."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrec import _C
from fastrec.data.lists import Lists
from fastrec.data.negatives import Negatives
from fastrec.data.sessions import Sessions, spans
from fastrec.ops._checks import check_count, check_seed


class Batch(NamedTuple):
    """S sessions with T events in all, and a row for each of their B prefixes."""

    items: Tensor  # [T], the sessions end to end, each without its last event
    offsets: Tensor  # [S + 1], where each session starts; always on the CPU
    start: Tensor  # [B]
    stop: Tensor  # [B]: items[start:stop] are the prefix's newest `window` events
    history: Tensor  # [B, L], those events, padded with -1
    target: Tensor  # [B]
    repeat: Tensor  # [B], whether the target is in the history
    negatives: Tensor | None = None  # [S], for a sampled loss; or [B, S], each row's own
    log_q: Tensor | None = None  # [B + S]: alpha * log count of each target, then of each negative
    times: Tensor | None = None  # [T], in nanoseconds; always on the CPU, and so is ...
    at: Tensor | None = None  # ... [B], the time of each target, or of asking

    @classmethod
    def after(cls, histories: Lists, window: int) -> "Batch":
        """A row without a target after each history. They lie end to end, and none is empty."""
        items, offsets = histories.ragged()
        newest = Lists(items, np.maximum(offsets[:-1], offsets[1:] - window), offsets[1:])
        target = np.full(len(newest.stop), -100)
        arrays = items, offsets, newest.start, newest.stop, newest.padded(), target, target >= 0
        batch = cls(*map(torch.from_numpy, arrays))
        if histories.times is None or histories.at is None:
            return batch
        times = histories.times[histories.start[0] : histories.stop[-1]]
        return batch._replace(times=torch.from_numpy(times), at=torch.from_numpy(histories.at))

    def within(self, window: int) -> "Batch":
        """For ranking with a model that sees fewer events."""
        if self.history.shape[1] <= window:
            return self
        start = self.start.maximum(self.stop - window)
        shorter = self._replace(start=start, history=self.history[:, :window])
        events = shorter.events()
        return shorter._replace(history=self.items[events].masked_fill(events < 0, -1))

    def events(self) -> Tensor:
        """[B, L]: where each of `history` lies in `items`, or -1."""
        places = self.start[:, None] + torch.arange(self.history.shape[1], device=self.start.device)
        return places.masked_fill(self.history < 0, -1)

    def rows(self, part: slice) -> "Batch":
        """Without the negatives and times."""
        return Batch(self.items, self.offsets, *(x[part] for x in self[2:7]))

    def share(self, rank: int, ranks: int) -> tuple["Batch", bool]:
        """A rank's rows and True, or if it has none, some row and False."""
        rows = len(self.target)
        first, last = rows * rank // ranks, rows * (rank + 1) // ranks
        own = slice(first, max(last, first + 1))
        begin, end = self.stop[own][[0, -1]].tolist()
        offsets = self.offsets[int(torch.searchsorted(self.offsets, begin)) - 1 :]
        begin, each = int(offsets[0]), self.negatives is not None and self.negatives.dim() == 2
        part = self.rows(own)._replace(
            items=self.items[begin:end],
            offsets=torch.cat([offsets[offsets < end], offsets.new_tensor([end])]) - begin,
            start=self.start[own] - begin,
            stop=self.stop[own] - begin,
            negatives=self.negatives[own]
            if self.negatives is not None and each
            else self.negatives,
            log_q=None if self.log_q is None else torch.cat([self.log_q[own], self.log_q[rows:]]),
            times=None if self.times is None else self.times[begin:end],
            at=None if self.at is None else self.at[own],
        )
        return part, last > first

    def to(self, device: torch.device | str) -> "Batch":
        if self.items.device == device:
            return self
        moved: Any = (
            x
            if x is None or name in ("offsets", "times", "at")
            else x.to(device, non_blocking=True)
            for name, x in zip(self._fields, self, strict=True)
        )
        return Batch(*moved)


class Batches:
    """One pass over a log's targets, in batches of about `batch_size`. Each is built on demand.

    Args:
        window: the longest history.
        seed: shuffles the sessions. None keeps their order.
        split: cut a session with more than `batch_size` targets into pieces, each led in by the
            `window` events before it. If False such a session makes one large batch.
        negatives, alpha: as in `Lanes`. Without a seed, torch's generator gives theirs.
        timed: give the batches the log's times.
    """

    def __init__(
        self,
        log: Sessions,
        batch_size: int = 1024,
        *,
        window: int = 50,
        seed: int | None = None,
        split: bool = True,
        negatives: int = 0,
        alpha: float = 0.5,
        timed: bool = False,
    ) -> None:
        seed = None if seed is None else check_seed(seed)
        self._batcher = _C.Batcher(
            log.items,
            log.offsets,
            log.first_target,
            check_count("batch_size", batch_size),
            check_count("window", window),
            split,
            seed,
        )
        self.targets, self._times = self._batcher.targets, log.times if timed else None
        self._negatives = Negatives(log, negatives, alpha) if negatives else None
        self._seed = self._negatives.seed(seed) if self._negatives else 0

    def __len__(self) -> int:
        return len(self._batcher)

    def __getitem__(self, index: int) -> Batch:
        *arrays, sources = self._batcher[index]
        if sampler := self._negatives:
            (negatives,), (log_q,) = sampler.draw(self._seed, index, 1)
            own = np.float32(sampler.alpha) * sampler.log_counts_of(arrays[5])
            arrays += negatives, np.concatenate([own, log_q])
        batch = Batch(*map(torch.from_numpy, arrays))
        if self._times is None:
            return batch
        events = spans(sources, np.diff(arrays[1]))
        times = self._times[events], self._times[events[arrays[3] - 1] + 1]
        return batch._replace(times=torch.from_numpy(times[0]), at=torch.from_numpy(times[1]))

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))
