"""Finding the session, item and time among a table's columns."""

import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastrec.data.tables import INTEGERS, quoted

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

# The usual names of each column, best first, in lower case and without punctuation.
USERS = ("userid", "user", "uid", "visitorid", "visitor", "customerid", "customer", "reviewerid")
NAMES = {
    "session": ("sessionid", "session", "sid", "visitid", "usersession", "sessionkey", *USERS),
    "item": (
        *("itemid", "item", "iid", "productid", "product", "movieid", "articleid", "sku"),
        *("parentasin", "asin", "aid", "stockcode", "trackid", "artistid", "artid"),
    ),
    "time": (
        *("timestamp", "datetime", "eventtime", "eventtimestamp", "ts", "unixtime"),
        *("unixreviewtime", "timestamputc", "timestampms", "clicktime", "clickedat", "viewedat"),
        *("occurredat", "createdat", "time", "eventdate", "invoicedate", "date"),
    ),
}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", re.split("[:(]", name)[0].casefold())


def find_column(role: str, given: str | None, columns: Sequence[str]) -> str:
    if given is not None and given in columns:
        return given
    for name in NAMES[role] if given is None else [plain(given)]:
        found = [column for column in columns if plain(column) == name]
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(f"columns {found} could each be the {role}: choose with {role}=")
    wanted = f"no {role} column" if given is None else f"no column {given!r}"
    advice = f"name it with {role}= (--{role})"
    if any(x.strip()[:1].isdigit() for x in columns):
        advice += ", or for a file without a header give layout='session,item,time' (--layout)"
    raise ValueError(f"found {wanted} among {list(columns)}: {advice}")


def id_of(table: "DuckDBPyRelation", column: str) -> str:
    """SQL for a column of ids: integers stay integers, and all else is text as written."""
    name, kind = quoted(column), table.types[table.columns.index(column)]
    if kind.id in INTEGERS:
        return name
    if kind.id in ("float", "double"):  # as pandas holds integers with gaps
        exact = 2**24 if kind.id == "float" else 2**53
        if table.filter(f"{name} != round({name}) OR abs({name}) >= {exact}").limit(1).fetchall():
            raise ValueError(
                f"column {column!r} holds floats that are not exact integers: "
                "store ids as text or integers"
            )
        return f"{name}::BIGINT"
    if kind.id in ("list", "array", "struct", "map"):
        raise ValueError(f"column {column!r} holds {kind}, but a log has one event in each row")
    return trimmed(name)


def trimmed(name: str) -> str:
    """Looking for a space costs far less than trimming."""
    text = f"{name}::VARCHAR"
    return f"if(contains({text}, ' ') OR {text} = '', nullif(trim({text}), ''), {text})"


def one_event_a_row(table: "DuckDBPyRelation") -> "DuckDBPyRelation":
    """Unfolds a row for each session with a list of its `events`, as OTTO's files have."""
    for column, kind in zip(table.columns, table.types, strict=True):
        if plain(column) == "events" and str(kind).startswith("STRUCT") and kind.id == "list":
            name = quoted(column)
            return table.select(f"* EXCLUDE ({name}), unnest({name}, max_depth := 2)")
    return table


def usual_time(table: "DuckDBPyRelation", session: str) -> tuple["DuckDBPyRelation", str | None]:
    """The time column when the user names none. It may have to be made from two."""
    names = {plain(x): x for x in table.columns}
    time = find_column("time", None, table.columns) if names.keys() & set(NAMES["time"]) else None
    name = plain(time or "")
    if time and name == "eventdate" and "timeframe" in names:
        return _with_diginetica_time(table, session, time, names["timeframe"])
    if time and name.endswith("time") and (date := names.get(name[:-4] + "date")):
        return _with_joined_time(table, date, time)
    unread = [x for x in table.columns if x != time and re.search("(?i)time|date|[_ ]at$", x)]
    if unread and (not time or name.endswith("date")):
        order = f"ordered by {time!r}" if time else "in row order"
        advice = f"to order them by one of {unread}, use time= (--time)"
        warnings.warn(f"events are {order}; {advice}", stacklevel=5)
    return table, time


def _with_time(table: "DuckDBPyRelation", name: str, sql: str) -> tuple["DuckDBPyRelation", str]:
    return table.select(f"*, {sql} AS {quoted(name)}"), name


def _with_joined_time(
    table: "DuckDBPyRelation", date: str, time: str
) -> tuple["DuckDBPyRelation", str]:
    """For a date in one column and the time of day in another."""
    day, clock = (f"trim({quoted(column)}::VARCHAR)" for column in (date, time))
    if not table.filter(f"regexp_matches({clock}, '^(\\d+:|\\d{{1,6}}$)')").limit(1).fetchall():
        return table, time  # which holds dates of its own
    if table.filter(f"{clock} != '' AND NOT regexp_matches({clock}, '^\\d+:')").limit(1).fetchall():
        raise ValueError(
            f"column {time!r} is not a time of day like 14:30, to go with {date!r}: "
            "name the column that orders the events with time= (--time)"
        )
    return _with_time(table, f"{date} + {time}", f"{day} || ' ' || nullif({clock}, '')")


def _with_diginetica_time(
    table: "DuckDBPyRelation", session: str, date: str, timeframe: str
) -> tuple["DuckDBPyRelation", str]:
    """DIGINETICA's `timeframe` counts milliseconds from the start of the session.

    Its user "NA" is no one.
    """
    day = f"min({quoted(date)}::TIMESTAMP) OVER (PARTITION BY {quoted(session)})"
    owner = (
        f"nullif({quoted(session)}::VARCHAR, 'NA')" if plain(session) in USERS else quoted(session)
    )
    numbered = table.select(
        f"* REPLACE ({owner} AS {quoted(session)}), row_number() OVER () AS file_order"
    )
    timed, name = _with_time(
        numbered, f"{date} + {timeframe}", f"{day} + to_milliseconds({quoted(timeframe)}::BIGINT)"
    )
    return timed.order("file_order"), name
