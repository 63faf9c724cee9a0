"""Sessions that grow a click at a time."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fastrec.data import Id
from fastrec.data.lists import Lists, cuts
from fastrec.data.moments import NO_TIME
from fastrec.ops._checks import check_count
from fastrec.ranker import Prepared, Ranker
from fastrec.recommendations import Recommendations
from fastrec.request import At, Options, asking_times, checked_request, listed, moments


class _Session:
    __slots__ = ("encoded", "items", "rows", "times", "unknown")

    def __init__(self) -> None:
        self.items = array("i")  # the known ones
        self.times = array("q")  # of the newest of them, for a model that reads times
        self.unknown = 0
        self.encoded = 0  # items that the encoder has read
        self.rows = array("i")  # of `_States`, for the newest `window` of those


class _States:
    """The encoder's states of all sessions, in one tensor. Row 0 stays zero."""

    def __init__(self) -> None:
        self.values = torch.empty(0, 0)
        self.free = array("i")

    def get(self, rows: ArrayLike) -> Tensor:
        return self.values.index_select(0, self._index(rows))

    def put(self, states: Tensor) -> "array[int]":
        """Stores `states` [N, width] and returns their rows."""
        if (missing := len(states) - len(self.free)) > 0:
            size = max(len(self.values), 1)
            grown = states.new_zeros(size + max(missing, size // 4), states.shape[1])
            if len(self.values):
                grown[:size] = self.values
            self.values = grown
            self.free.extend(range(size, len(grown)))
        rows = self.free[-len(states) :]
        self.values.index_copy_(0, self._index(rows), states)
        del self.free[-len(states) :]
        return rows

    def _index(self, rows: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(rows, np.int64)).to(self.values.device)


def _joined(parts: list["array[int]"]) -> Lists:
    return Lists.of(np.frombuffer(b"".join(parts), np.intc), list(map(len, parts)))


def _plain(value: Any) -> Any:
    """Arrays and tensors as Python's values: a tensor would be a key by its identity."""
    return value.tolist() if isinstance(value, np.ndarray | Tensor) else value


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


class Live:
    """What `Recommender.live` returns. Every method is safe to call from several threads.

    Attributes:
        capacity: the most sessions that are kept. One more evicts the least recently used.
        evicted: how many have been evicted so far.
    """

    def __init__(self, ranker: Ranker, capacity: int) -> None:
        self.capacity, self.evicted = check_count("capacity", capacity), 0
        self._ranker, self._lock = ranker, threading.Lock()
        self._sessions: OrderedDict[Hashable, _Session] = OrderedDict()
        self._states, self._weights = _States(), object()

    def __len__(self) -> int:
        return len(self._sessions)

    def __contains__(self, session: Hashable) -> bool:
        return session in self._sessions

    def __repr__(self) -> str:
        return f"Live({len(self):,} of {self.capacity:,} sessions)"

    def add(
        self, session: Hashable | Iterable[Hashable], item: Id | Iterable[Id], time: At = None
    ) -> None:
        """Records a click, a list of one session's clicks, or lists of sessions and of clicks.

        `time` is for PrepRec: one for all, or one for each. By default the training log's end.
        """
        session, item = _plain(session), _plain(item)
        ids = listed("item", item) if _is_many(item) else [item]
        if isinstance(session, tuple) and len(session) == len(ids) and _is_many(item):
            raise TypeError(
                "a tuple could be one session's id or a session for each item: "
                "pass list(session), or [session] * len(item)"
            )
        many = _is_many(session) and not isinstance(session, tuple)
        sessions = _names(listed("session", session) if many else [session] * len(ids))
        if len(sessions) != len(ids):
            raise ValueError(f"there are {len(sessions)} sessions for {len(ids)} items")
        items = self._ranker.vocabulary.find(ids).tolist()
        times = moments("time", time, len(ids)).tolist() if self._ranker.model.timed else None
        with self._lock:
            for i, (name, index) in enumerate(zip(sessions, items, strict=True)):
                if (found := self._use(name)) is None:
                    found = self._sessions[name] = _Session()
                    while len(self._sessions) > self.capacity:
                        self._states.free += self._sessions.popitem(last=False)[1].rows
                        self.evicted += 1
                if index < 0:
                    found.unknown += 1
                else:
                    found.items.append(index)
                    if times:
                        found.times.append(times[i])

    def end(self, session: Hashable) -> None:
        """Forgets a session, if it is kept."""
        with self._lock:
            if found := self._sessions.pop(_names([session])[0], None):
                self._states.free += found.rows

    def recommend(
        self,
        sessions: Iterable[Hashable],
        k: int = 20,
        *,
        at: At = None,
        **options: Unpack[Options],
    ) -> Recommendations:
        """`Recommender.recommend` on each session's clicks. One that is not kept has none."""
        names, ranker = _names(listed("sessions", sessions, "session ids")), self._ranker
        request = checked_request(ranker.vocabulary, names, k, options)
        with ranker.serving() as prepared:
            with self._lock:
                found = [self._use(name) or _Session() for name in names]
                unknown, states, newest = [x.unknown for x in found], None, slice(None)
                if prepared.model.incremental and any(x.items for x in found):
                    self._catch_up(prepared, found)
                    states = self._states.get(_joined([x.rows for x in found]).values)
                    newest = slice(-prepared.model.window, None)
                histories = _joined([x.items[newest] for x in found])
                if prepared.model.timed:
                    times = [[NO_TIME] * (len(x.items) - len(x.times)) + [*x.times] for x in found]
                    flat = np.fromiter(chain.from_iterable(times), np.int64)
                    histories = histories._replace(times=flat, at=asking_times(at, names))
                seen = _joined([x.items for x in found]) if request.exclude_seen else histories
            return ranker.serve(
                lambda some, filters: prepared.after(some, request, filters, states),
                request,
                histories,
                seen,
                prepared.device,
                names,
                unknown,
            )

    def _use(self, name: Hashable) -> _Session | None:
        if (found := self._sessions.get(name)) is not None:
            self._sessions.move_to_end(name)
        return found

    def _catch_up(self, prepared: Prepared, sessions: list[_Session]) -> None:
        """Runs the encoder over the clicks that it has not read."""
        if self._weights is not prepared.watch:
            self._states, self._weights = _States(), prepared.watch
            for session in self._sessions.values():
                session.encoded, session.rows = 0, array("i")
        behind = [x for x in dict.fromkeys(sessions) if x.encoded < len(x.items)]
        unread = _joined([x.items[x.encoded :] for x in behind])
        for part in cuts(len(behind), len(behind), (), unread):
            self._advance(prepared, behind[part], unread.pick(part))

    def _advance(self, prepared: Prepared, sessions: list[_Session], unread: Lists) -> None:
        last, window = [x.rows[-1] if x.rows else 0 for x in sessions], prepared.model.window
        items, offsets = map(torch.from_numpy, unread.ragged())
        initial = self._states.get(last) if any(last) else None
        states = prepared.model.advance(
            items.to(prepared.device), offsets, initial, prepared.catalog
        )
        lengths = unread.lengths.tolist()
        if max(lengths) > window:
            states = torch.cat([x[-window:] for x in states.split(lengths)])
        rows, first = self._states.put(states), 0
        for session, length in zip(sessions, lengths, strict=True):
            kept = session.rows + rows[first : first + min(length, window)]
            session.rows, session.encoded = kept[-window:], session.encoded + length
            self._states.free += kept[:-window]
            first += min(length, window)


def _names(sessions: list[Any]) -> list[Hashable]:
    sessions = list(map(_plain, sessions))
    try:
        set(sessions)
    except TypeError as error:
        raise TypeError(f"a session id must be hashable, like text or a number: {error}") from None
    return sessions
