"""A column of times, as int64 nanoseconds since 1970."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_CLOCKS: tuple[str, ...] = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_CLOCKS += (
    " %H:%M:%S %z",
    " %H:%M:%S.%f %z",
    ", %H:%M",
    ", %H:%M:%S",
    ", %I:%M %p",
    ", %I:%M:%S %p",
)
_NAMED: tuple[str, ...] = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%y", "%d-%b-%Y")
_NAMED += ("%b %d %Y", "%B %d %Y")
# Two-digit years come first: %Y would take 24 for the year 24.
_DAY_FIRST = tuple(f"%d{mark}%m{mark}{year}" for year in ("%y", "%Y") for mark in "/.-")
_MONTH_FIRST = tuple(f"%m{mark}%d{mark}{year}" for year in ("%y", "%Y") for mark in "/-")
_YEAR_FIRST = ("%y-%m-%d",)
_FULL_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")
_SERIALS = 30_000, 60_000  # a spreadsheet's day numbers, from 1982 to 2064
_ISO = r"^\d{4}[-/.]\d\d?[-/.]\d"


def _by_formats(
    dates: tuple[str, ...], clocks: tuple[str, ...] = _CLOCKS, text: str = "time::VARCHAR"
) -> str:
    formats = ", ".join("'" + (x + y).replace("'", "''") + "'" for x in dates for y in clocks)
    return f"try(epoch_ns(try_strptime({text}, [{formats}])))"


def _as_number(events: "DuckDBPyRelation", column: str) -> str:
    """Numbers count from 1970 in the largest unit, seconds to nanoseconds, in which all fit."""
    text = "time::VARCHAR"
    sizes = f"min(try_cast({text} AS DOUBLE)), max(abs(try_cast({text} AS DOUBLE)))"
    fractions = " OR ".join(f"contains({text}, '{mark}')" for mark in ".eE")
    [(least, largest, fractional)] = events.aggregate(f"{sizes}, bool_or({fractions})").fetchall()
    if largest is None:
        return "NULL::BIGINT"
    for digits, compact in ((8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")):
        if least / 10 ** (digits - 2) >= 19.7 and largest / 10 ** (digits - 2) < 21:
            dated = _by_formats((compact,), ("",), f"regexp_replace({text}, '[.]0$', '')")
            if not events.filter(f"{dated} IS NULL").limit(1).fetchall():
                return dated
    if _SERIALS[0] < least <= largest < _SERIALS[1] and (fractional or "date" in column.lower()):
        return f"round((try_cast({text} AS DOUBLE) - 25569) * 864e5)::BIGINT * 1000000"
    if 1e8 < least < largest / 100:
        raise ValueError(f"column {column!r} mixes units: it holds {least:.0f} and {largest:.0f}")
    places = next((n for n in (9, 6, 3) if largest * 10**n < 9e18), 0)
    if not fractional:
        return f"try_cast({text} AS BIGINT) * {10**places}"
    # Whole part and fraction apart, since a double cannot hold nanoseconds.
    whole = f"try_cast(split_part({text}, '.', 1) AS BIGINT)"
    fraction = f"try_cast('0.' || split_part({text}, '.', 2) AS DOUBLE)"
    sign = f"if({text} LIKE '-%', -1, 1)"
    exact = f"try({whole} * {10**places} + ({sign} * {fraction} * {10**places})::BIGINT)"
    rounded = f"try_cast(try_cast({text} AS DOUBLE) * {10**places} AS BIGINT)"
    return f"if({text} ILIKE '%e%', {rounded}, {exact})"


def _readings(
    events: "DuckDBPyRelation", column: str, time_format: str | None
) -> Iterator[list[str]]:
    """SQL for the ways to read the column, cheapest first. Those of one list are rivals."""
    if time_format is not None:
        yield [_by_formats((time_format,), ("",))]
    elif events.types[events.columns.index("time")].id.startswith(("timestamp", "date")):
        yield ["try(epoch_ns(time))"]
    else:
        yield [_as_number(events, column)]
        # The first cast applies an offset from UTC, and the second keeps the nanoseconds.
        zoned, fine = (f"epoch_ns(time::VARCHAR::TIMESTAMP{kind})" for kind in ("TZ", "_NS"))
        iso = f"try({zoned} + {fine} % 1000)"
        for sql in (iso, _by_formats(_FULL_YEAR_FIRST)):
            yield [f"if(regexp_matches(time::VARCHAR, '{_ISO}'), {sql}, NULL)"]
        rivals = [_by_formats(_NAMED + dates) for dates in (_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST)]
        # A short year before a slash or a dot is rare. It counts if days would spread the years.
        rare = _by_formats(("%y/%m/%d", "%y.%m.%d"))
        spread = f"10.0 * (max({rare}) - min({rare})) < max({rivals[0]}) - min({rivals[0]})"
        yield rivals + [rare] * bool(events.aggregate(spread).fetchall()[0][0])


def nanoseconds(events: "DuckDBPyRelation", column: str, time_format: str | None) -> str:
    """SQL that reads the column `time` of `events`, which the user knows as `column`."""
    tried = []
    for rivals in _readings(events, column, time_format):
        tried += rivals
        fitting = [sql for sql in rivals if _example(events, f"({sql}) IS NULL") is None]
        differ = " OR ".join(f"({fitting[0]}) != ({sql})" for sql in fitting[1:])
        if differ and (example := _example(events, differ)):
            raise ValueError(
                f"{example!r} in column {column!r} can be read in two ways: "
                "say which with time_format= (--time-format), such as '%d/%m/%Y %H:%M'"
            )
        if fitting:
            return fitting[0]
    closest = max(tried, key=lambda sql: events.aggregate(f"count({sql})").fetchall())
    raise ValueError(
        f"cannot read {_example(events, f'({closest}) IS NULL')!r} in column {column!r} as a time: "
        "correct it, or give the format with time_format= (--time-format)"
    )


def _example(events: "DuckDBPyRelation", condition: str) -> str | None:
    found = events.filter(condition).select("time::VARCHAR").limit(1).fetchall()
    return found[0][0] if found else None
