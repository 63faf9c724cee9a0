"""Reading a click log from a file or a table, through DuckDB."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastrec.data import tables
from fastrec.data.columns import (
    NAMES,
    USERS,
    find_column,
    id_of,
    one_event_a_row,
    plain,
    trimmed,
    usual_time,
)
from fastrec.data.sessions import Sessions, offsets_of
from fastrec.data.times import nanoseconds
from fastrec.data.vocabulary import Vocabulary
from fastrec.limits import check_limit

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

Source = str | os.PathLike[str] | Any


def _codes(db: "DuckDBPyConnection", column: str, order: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct values of a column of `events`, and each row's index among them."""
    db.execute(
        f"CREATE OR REPLACE TABLE codes AS SELECT {column} AS id, "
        f"(row_number() OVER (ORDER BY {order}) - 1)::INTEGER AS code FROM events GROUP BY id"
    )
    ids = db.sql("SELECT id FROM codes ORDER BY code").fetchnumpy()["id"]
    found = db.sql(f"SELECT row, code FROM events JOIN codes ON {column} = id")
    rows, codes = (np.asarray(values) for values in found.fetchnumpy().values())
    in_order = np.full(rows.max() + 1, -1, np.int32)
    in_order[rows] = codes
    return np.asarray(ids), in_order if len(in_order) == len(rows) else in_order[in_order >= 0]


def _load_events(
    db: "DuckDBPyConnection", table: "DuckDBPyRelation", session: str, item: str, time: str | None
) -> list[str]:
    """Creates `events` in file order, with the columns row, session, item and time."""
    moment = "0" if time is None else tables.quoted(time)
    if time is not None and table.types[table.columns.index(time)].id in ("varchar", "enum"):
        moment = trimmed(moment)
    fields = f"{id_of(table, session)} AS session, {id_of(table, item)} AS item, {moment} AS time"
    table.select(fields).create("rows")
    tables.check_rejects(db)
    present = "session IS NOT NULL AND item IS NOT NULL AND time IS NOT NULL"
    empty = "session IS NULL AND item IS NULL" + ("" if time is None else " AND time IS NULL")
    counts = f"SELECT count(*), count_if({present}), count_if(NOT ({empty})) FROM rows"
    [(rows, kept, filled)] = db.sql(counts).fetchall()
    check_limit("events", rows)
    db.execute(f"CREATE VIEW events AS SELECT rowid::INTEGER AS row, * FROM rows WHERE {present}")
    lacking = " or ".join(repr(column) for column in (session, item, time) if column)
    if not kept:
        raise ValueError(f"every row lacks {lacking}" if filled else "the log is empty")
    report = [f"ignored {rows - filled:,} empty rows"] * (filled < rows)
    if kept < filled:
        report.append(f"skipped {filled - kept:,} of {filled:,} rows that lack {lacking}")
        warnings.warn(report[-1], stacklevel=5)
    return report


@contextlib.contextmanager
def open_events(
    source: Source,
    limits: dict[str, Any],
    session: str | None = None,
    item: str | None = None,
    time: str | None = None,
    time_format: str | None = None,
    layout: str | None = None,
) -> Iterator[tuple["DuckDBPyConnection", str | None, list[str]]]:
    """A database with the view `events`, SQL for their times if they have any, and a report."""
    names = {
        x: {plain(y)} if y else NAMES[x] for x, y in zip(NAMES, (session, item, time), strict=True)
    }
    ratings = dict.fromkeys((*names["session"], *names["time"]), 1) | dict.fromkeys(
        names["item"], tables.KEY
    )
    with tables.reading(source, limits) as db:
        table = one_event_a_row(
            tables.open_table(db, source, lambda x: ratings.get(plain(x), 0), layout)
        )
        columns, chosen = table.columns, session
        session, item = find_column("session", session, columns), find_column("item", item, columns)
        if session == item:
            raise ValueError(f"session and item are the same column, {item!r}")
        if time is None:
            table, time = usual_time(table, session)
        else:
            time = find_column("time", time, columns)
        report = [f"sessions from {session!r}, items from {item!r}, "]
        report[0] += "in row order" if time is None else f"ordered by {time!r}"
        users = [x for x in columns if plain(x) in USERS]
        if users and not chosen and session not in users:
            report.append(
                f"the session column wins over the user column {users[0]!r}: "
                "for whole histories, name that with session= (--session)"
            )
        report += _load_events(db, table, session, item, time)
        yield db, time and nanoseconds(db.view("events"), time, time_format), report


def read_sessions(
    source: Source,
    *,
    session: str | None = None,
    item: str | None = None,
    time: str | None = None,
    time_format: str | None = None,
    layout: str | None = None,
) -> Sessions:
    """Reads a log with one event in each row. The result's `report` says how.

    Args:
        source: a CSV, TSV, Parquet or JSON Lines file, a pattern such as "logs/*.csv.gz", or a
            pandas, Polars or Arrow table.
        session, item, time: column names, needed only if they are unusual. Events are ordered by
            time; with equal times or no time column, by their order in the source.
        time_format: a `strptime` format, for dates such as 01/02/2024 that can be read two ways.
        layout: for a file with no header and no publisher's name: its columns, as in
            "session,item,time", or a key of `fastrec.data.layouts.LAYOUTS`.

    Ids stay as written: those of a text file are text, so "007" and "7" are two items.
    """
    options = session, item, time, time_format, layout
    with open_events(source, tables.ROOMY, *options) as (db, sql, report):
        session_ids, sessions = _codes(db, "session", "min(row)")
        item_ids, items = _codes(db, "item", "id")
        times = None
        if sql is not None:
            times = np.asarray(
                db.sql(f"SELECT {sql} AS time FROM events").fetchnumpy()["time"], np.int64
            )
    order = np.lexsort((sessions,) if times is None else (times, sessions))
    offsets, times = offsets_of(np.bincount(sessions)), None if times is None else times[order]
    log = Sessions(items[order], offsets, Vocabulary(item_ids.tolist()), session_ids, times)
    log.report = tuple(report)
    return log
