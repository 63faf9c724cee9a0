"""The publishers' files that have no header."""

import re
from typing import Any, NamedTuple


class Layout(NamedTuple):
    file: str  # a pattern for the start of its name, in lower case
    separator: str
    columns: str
    options: dict[str, Any] = {}  # noqa: RUF012


_RATINGS, _UNQUOTED = "user_id,item_id,rating,timestamp", {"quote": "", "escape": ""}
LAYOUTS = {
    "yoochoose-buys": Layout("yoochoose.buys", ",", "session_id,timestamp,item_id,price,quantity"),
    "yoochoose": Layout(".*yoochoose", ",", "session_id,timestamp,item_id,category"),
    "movielens-100k": Layout(r"u[1-5ab]?\.(data|base|test)", "\t", _RATINGS),
    "movielens": Layout(r".*ratings.*\.dat", "::", _RATINGS),
    "movielens-movies": Layout(
        r".*movies.*\.dat", "::", "item_id,title,genres", _UNQUOTED | {"encoding": "latin-1"}
    ),
    "amazon-2018": Layout("$^", ",", "item_id,user_id,rating,timestamp"),
    "amazon": Layout(r"ratings_.*\.csv", ",", _RATINGS),
    "lastfm": Layout(
        "userid-timestamp-artid|lastfm",
        "\t",
        "userid,timestamp,artid,artname,traid,traname",
        _UNQUOTED,
    ),
}
# Amazon's files of 2018 are named only after a category, but open with a product and a reviewer.
_AMAZON_2018 = re.compile(r"[B\d][\dA-Z]{9},A[\dA-Z]{6,},[1-5](\.0)?,\d{9,10}\s*")


def find_layout(name: str, first_line: str, given: str | None) -> Layout | None:
    """`given` is a key of `LAYOUTS`, or the names of the columns with commas between them."""
    if given is None:
        if _AMAZON_2018.fullmatch(first_line):
            return LAYOUTS["amazon-2018"]
        return next((x for x in LAYOUTS.values() if re.match(x.file, name.lower())), None)
    if not isinstance(given, str):
        raise TypeError(f"layout must be text, as in 'session,item,time', not {given!r}")
    if "," in given:
        return Layout("", next((x for x in ("::", *"\t,;|") if x in first_line), " "), given)
    if given.lower() not in LAYOUTS:
        raise ValueError(
            f"unknown layout {given!r}: choose from {', '.join(LAYOUTS)}, "
            "or name the columns, as in 'session,item,time'"
        )
    return LAYOUTS[given.lower()]
