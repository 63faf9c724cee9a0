"""A log of sessions in flat arrays, and the ways to split it."""

import copy
import json
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastrec.data.splitting import held_out
from fastrec.data.vocabulary import Id, Vocabulary, as_id
from fastrec.limits import check_limit


def integers(name: str, values: ArrayLike, dtype: type, size: int | None = None) -> NDArray[Any]:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.ndim != 1 or size not in (None, len(array)):
        wanted = "one dimension" if size is None else f"shape [{size}]"
        raise ValueError(f"{name} must have {wanted}, not shape {list(array.shape)}")
    converted: NDArray[Any] = np.ascontiguousarray(array, dtype)
    if converted.dtype != array.dtype and (converted != array).any():
        raise ValueError(f"{name} holds values that do not fit {converted.dtype}")
    return converted


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def spans(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The places of runs, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)


class Sessions:
    """Sessions end to end. Make one with `read_sessions` or `from_lists`.

    Attributes:
        items: [events] int32 indices into `vocabulary`.
        offsets: [sessions + 1]. Session s is items[offsets[s]:offsets[s + 1]].
        session_ids: [sessions], the user's own.
        times: [events] int64 nanoseconds since 1970, or None.
        first_target: [sessions]. Events from this position on are to be predicted; those before
            are only history.
        carried: [sessions]. In the test part of a split, how many first events train holds too.
        report: a line for each thing that reading and preparing did, with what they dropped.
    """

    def __init__(
        self,
        items: ArrayLike,
        offsets: ArrayLike,
        vocabulary: Vocabulary,
        session_ids: ArrayLike | None = None,
        times: ArrayLike | None = None,
        first_target: ArrayLike | None = None,
    ) -> None:
        self.items = integers("items", items, np.int32)
        self.offsets = integers("offsets", offsets, np.int64)
        self.vocabulary = vocabulary
        ends = self.offsets[:1].tolist() + self.offsets[-1:].tolist()
        if ends != [0, self.events] or (self.lengths < 0).any():
            raise ValueError("offsets must rise from 0 to the number of events")
        if self.events and not 0 <= self.items.min() <= self.items.max() < len(vocabulary):
            raise IndexError(f"items must lie in 0..{len(vocabulary) - 1}")
        self.session_ids = np.arange(len(self)) if session_ids is None else np.asarray(session_ids)
        if self.session_ids.shape != (len(self),):
            raise ValueError(f"session_ids must have shape [{len(self)}]")
        self.times = None if times is None else integers("times", times, np.int64, self.events)
        first = np.ones(len(self), np.int64) if first_target is None else first_target
        self.first_target = integers("first_target", first, np.int64, len(self)).clip(min=1)
        self.carried = np.zeros(len(self), np.int64)
        self.report: tuple[str, ...] = ()
        check_limit("events", self.events)
        check_limit("items", len(vocabulary))

    @classmethod
    def from_lists(
        cls, sessions: Iterable[Iterable[Id]] | Mapping[Hashable, Iterable[Id]]
    ) -> "Sessions":
        """From each session's item ids in order, as a list of lists or by session id."""
        names = np.fromiter(sessions, object) if isinstance(sessions, Mapping) else None
        index: dict[Id, int] = {}
        items: list[int] = []
        offsets = [0]
        for session in sessions.values() if isinstance(sessions, Mapping) else sessions:
            if isinstance(session, str | bytes) or not isinstance(session, Iterable):
                raise TypeError(
                    f"sessions must be a list of lists of item ids, but it holds {session!r}"
                )
            items.extend(index.setdefault(as_id(id_), len(index)) for id_ in session)
            offsets.append(len(items))
        return cls(items, offsets, Vocabulary(index), names)

    def to_dict(self) -> dict[Any, list[Id]]:
        """{session id: [item ids in order]}"""
        ids = [self.vocabulary.ids[item] for item in self.items.tolist()]
        bounds: Sequence[int] = self.offsets.tolist()
        return {s: ids[bounds[i] : bounds[i + 1]] for i, s in enumerate(self.session_ids.tolist())}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        items = len(self.vocabulary)
        return f"Sessions({len(self):,} sessions, {self.events:,} events, {items:,} items)"

    @property
    def events(self) -> int:
        return len(self.items)

    @property
    def targets(self) -> int:
        return int((self.lengths - self.first_target).clip(min=0).sum())

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def span(self) -> timedelta | None:
        if self.times is None or not self.events:
            return None
        return timedelta(microseconds=(int(self.times.max()) - int(self.times.min())) // 1000)

    def checksum(self) -> int:
        crc = zlib.crc32(json.dumps(self.vocabulary.ids).encode())
        for array in (self.items, self.offsets, self.first_target, self.times):
            crc = crc if array is None else zlib.crc32(array.data, crc)
        return crc

    def extending(self, vocabulary: Vocabulary) -> "Sessions":
        """The same log over another vocabulary, with the items that it lacks added at its end."""
        found = vocabulary.find(self.vocabulary.ids)
        new = np.flatnonzero(found < 0)
        found[new] = len(vocabulary) + np.arange(len(new))
        log = copy.copy(self)
        log.items = found[self.items]
        log.vocabulary = Vocabulary(vocabulary.ids + self.vocabulary.take(new).tolist())
        return log

    def added_to(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """[items]: the `counts` of the first items, plus the events that are not carried."""
        total = np.bincount(self.items[self.is_from(self.carried)], minlength=len(self.vocabulary))
        total[: len(counts)] += counts
        return total

    def item_counts(self) -> NDArray[np.int64]:
        """[items]: how often each occurs."""
        return np.bincount(self.items, minlength=len(self.vocabulary))

    def is_target(self) -> NDArray[np.bool_]:
        """[events]: whether an event is to be predicted."""
        return self.is_from(self.first_target)

    def is_from(self, positions: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[events]: whether an event lies at or after its session's entry of `positions`."""
        return np.arange(self.events) >= (self.offsets[:-1] + positions).repeat(self.lengths)

    def is_repeat(self) -> NDArray[np.bool_]:
        """[events]: whether an event's item occurs earlier in its session."""
        pairs = np.arange(len(self)).repeat(self.lengths) * len(self.vocabulary) + self.items
        repeat = np.ones(self.events, bool)
        repeat[np.unique(pairs, return_index=True)[1]] = False
        return repeat

    def count(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        """[sessions]: how many of each session's events are `chosen`."""
        return np.diff(offsets_of(chosen)[self.offsets])

    def order_of_age(self) -> NDArray[np.int64]:
        """The sessions by the time of their first events; without times, as they are."""
        if self.times is None or self.events == 0:
            return np.arange(len(self))
        return self.times.take(self.offsets[:-1], mode="clip").argsort(kind="stable")

    def oldest_first(self) -> "Sessions":
        if (np.diff(order := self.order_of_age()) > 0).all():
            return self
        return self._runs(order, np.zeros_like(order), self.lengths[order])

    def _runs(
        self, owner: NDArray[np.int64], first: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> "Sessions":
        """A session for each run of events from position `first` of session `owner`."""
        events = spans(self.offsets[owner] + first, lengths)
        return Sessions(
            self.items[events],
            offsets_of(lengths),
            self.vocabulary,
            self.session_ids[owner],
            None if self.times is None else self.times[events],
            self.first_target[owner] - first,
        )

    def pieces(self, size: int, seed: int | None = None) -> "Sessions":
        """The same targets, in sessions of at most `size` + 1 events that overlap by one.

        A seed shifts the cuts, which otherwise leave each session's last piece whole.
        """
        steps = self.lengths - 1
        if steps.max(initial=0) <= size:
            return self
        shift = 0 if seed is None else np.random.default_rng(seed).integers(size, size=len(self))
        padded = steps + shift * (steps > size)
        counts = (-(-padded // size)).clip(min=0)
        owner = np.arange(len(self)).repeat(counts)
        last = padded[owner] - size * (counts.cumsum()[owner] - 1 - np.arange(len(owner)))
        first = (last - size).clip(min=0)
        return self._runs(owner, first, np.minimum(last, steps[owner]) + 1 - first)

    def select(
        self,
        keep: NDArray[np.bool_],
        note: str | None = None,
        own: Any = True,
        whole_vocabulary: bool = False,
    ) -> "Sessions":
        """The kept events, without the sessions and items that have none.

        Those that are not its `own` count as carried, and are no targets.
        """
        lengths = self.count(keep)
        left, items, vocabulary = lengths > 0, self.items[keep], self.vocabulary
        if not whole_vocabulary:
            used = np.bincount(items, minlength=len(vocabulary)) > 0
            items = (used.cumsum(dtype=np.int32) - 1)[items]
            vocabulary = Vocabulary(vocabulary.take(np.flatnonzero(used)))
        part = Sessions(
            items,
            offsets_of(lengths[left]),
            vocabulary,
            self.session_ids[left],
            None if self.times is None else self.times[keep],
            self.count(keep & ~(own & self.is_target()))[left],
        )
        part.carried = self.count(keep & ~(own & self.is_from(self.carried)))[left]
        part.report = (*self.report, note) if note else self.report
        return part

    def hold_out(
        self, held: NDArray[np.bool_], whole_vocabulary: bool = False
    ) -> tuple["Sessions", "Sessions"]:
        """Splits off the `held` ends of sessions. The test part carries their earlier events."""
        tested = (self.count(held) > 0).repeat(self.lengths)
        note = f"held out {held.sum():,} of {self.events:,} events"
        train = self.select(~held, note, True, whole_vocabulary)
        return train, self.select(tested, note, held, whole_vocabulary)

    def split_by_time(self, period: str | timedelta | float) -> tuple["Sessions", "Sessions"]:
        """(train, test), where test is the log's last `period`, such as "7d", or its newest share.

        No event of that period reaches train. A session that crosses the cut keeps its earlier
        events in train, and in test as history that is not scored.
        """
        return self.hold_out(held_out(self, period))

    def leave_last_out(self) -> tuple["Sessions", "Sessions"]:
        """(train, test), where test scores the last event of each session that has two or more.

        This leaks: train holds events that happened after some of the test events.
        """
        return self.hold_out(held_out(self, "last"))


def check_sessions(name: str, log: object) -> None:
    if not isinstance(log, Sessions):
        raise TypeError(
            f"{name} must be a Sessions, not {type(log).__name__}: "
            "use fastrec.read_sessions or Sessions.from_lists"
        )
