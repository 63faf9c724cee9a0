"""Reading a log of any size a piece at a time."""

import contextlib
from collections.abc import Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from fastrec.data import tables
from fastrec.data.reading import Source, open_events
from fastrec.data.sessions import Sessions

PIECE_EVENTS = 1 << 15


def _pieces(rows: Iterator[tuple[Any, ...]], most: int, timed: bool) -> Iterator[Sessions]:
    sessions: dict[Any, list[tuple[Any, ...]]] = {}

    def piece() -> Sessions:
        log = Sessions.from_lists({name: [x[1] for x in own] for name, own in sessions.items()})
        if timed:
            log.times = np.array([x[2] for own in sessions.values() for x in own], np.int64)
        return log

    events = 0
    for name, clicks in groupby(rows, itemgetter(0)):
        sessions[name] = list(clicks)
        events += len(sessions[name])
        if events >= PIECE_EVENTS or len(sessions) >= most:
            yield piece()
            sessions, events = {}, 0
    if sessions:
        yield piece()


@contextlib.contextmanager
def stream_sessions(
    source: Source, most: int = PIECE_EVENTS, timed: bool = False, **columns: str | None
) -> Iterator[tuple[int, Iterator[Sessions]]]:
    """The number of sessions, and those of `read_sessions` in pieces, with times if `timed`.

    A piece has at most `most` sessions. Rows may come in any order: what does not fit in memory
    is sorted in a temporary folder.
    """
    with open_events(source, tables.BOUNDED, **columns) as (db, time, _):
        db.execute(
            "CREATE TABLE firsts AS SELECT session, min(row) AS first FROM events GROUP BY 1"
        )
        count = len(db.table("firsts"))
        timed = timed and time is not None
        db.execute(
            f"SELECT session, item{f', {time}' * timed} FROM events JOIN firsts USING (session) "
            f"ORDER BY first, {time or 'time'}, row"
        )
        rows = chain.from_iterable(iter(lambda: db.fetchmany(PIECE_EVENTS), []))
        yield count, _pieces(rows, most, timed)
