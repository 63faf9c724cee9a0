"""The concepts that items carry: the tags of an item table, or keywords of its text."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastrec.data.columns import plain
from fastrec.data.items import read_item_table
from fastrec.data.lists import Lists
from fastrec.data.reading import Source
from fastrec.data.vocabulary import Vocabulary

MOST_CONCEPTS, MOST_CARRIED = 4096, 32
COMMONEST_TAG, COMMONEST_KEYWORD = 0.95, 0.3  # shares of the items, in a table of at least ...
FEW_ITEMS = 20  # ... this many
_TAGS = re.compile(r"(tag|genre|label|keyword|topic|concept|attribute)s?$|categor(y|ies)$|^class$")
_TEXT = re.compile(r"(title|text|description|summary)$|^(item|product|movie)?name$")
_LINKS = re.compile(r"^also|related|similar|boughttogether|image|url")
_FLAGS = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_NO_TAG = {"", "(no genres listed)"}


class Concepts(NamedTuple):
    names: list[str]
    carried: NDArray[np.int64]  # [items, most that one has], padded with -1
    columns: list[str]  # that they come from


def key(name: object) -> str:
    """Names that differ in case, or in spaces and underscores, are one concept."""
    return "_".join(str(name).casefold().replace("_", " ").split())


def _flat(cell: Any) -> list[Any]:
    return [y for x in cell for y in _flat(x)] if isinstance(cell, list | tuple) else [cell]


def _printed_list(text: str) -> list[str]:
    """As a data frame or a database writes a list or a set into a CSV file."""
    inner = text[1:-1] if text != "set()" else ""
    return [a or b for a, b in _QUOTED.findall(text)] or inner.split("," if "," in text else " ")


def _is_tag(value: Any) -> bool:
    """Not a measurement, an address or a sentence."""
    text = str(value)
    return not isinstance(value, float) and "://" not in text and text.count(" ") < 6


def _tags(column: str, cells: list[Any], named: bool) -> list[list[Any]] | None:
    """Each cell's tags, or None if the column is no list. One that the user `named` may also hold
    a single category, or flags."""
    name, texts = plain(column), ["" if x is None else str(x).strip() for x in cells]
    filled, tagged = [x for x in texts if x], bool(_TAGS.search(name))
    if _TEXT.search(name) or not filled or (_LINKS.search(name) and not named):
        return None
    if named and {x.lower() for x in filled} <= _FLAGS.keys():
        return [[column] * _FLAGS.get(x.lower(), 0) for x in texts]
    if any(isinstance(x, list | tuple) for x in cells):
        parts = list(map(_flat, cells))
    elif all(x[0] + x[-1] in ("[]", "{}") or x == "set()" for x in filled):
        parts = list(map(_printed_list, texts))
    else:
        marks = " " if column.endswith(":token_seq") else "|;,"  # the first is RecBole's list type
        counts = {x: sum(x in text for text in filled) for x in marks}
        mark = next((x for x in marks if 20 * counts[x] > len(filled)), None)
        mark = mark or (max(marks, key=counts.__getitem__) if tagged else None)
        parts = [text.split(mark or "|") for text in texts]
        every = [x.strip() for row in parts for x in row if x]
        recur = 2 * len(set(every)) <= len(every)
        brief = sum(x.count(" ") for x in every) < 2 * len(every)
        words = 2 * sum(not re.search(r"\d", x) for x in every) > len(every)  # not 5,99 or a date
        listed = mark in ("|", " ") or (mark and recur and words)
        return parts if tagged or listed or (named and (recur or brief)) else None
    every = [x for row in parts for x in row if x]
    return parts if named or tagged or 2 * sum(map(_is_tag, every)) > len(every) else None


def _keywords(cells: list[Any]) -> list[list[Any]]:
    from sklearn.feature_extraction.text import CountVectorizer

    words = CountVectorizer(
        stop_words="english", token_pattern=r"\b[^\W\d_]{3,}\b"
    ).build_analyzer()
    found = [set(words(str(x or ""))) for x in cells]
    counts = Counter(word for row in found for word in row)
    most = COMMONEST_KEYWORD * len(cells) if len(cells) >= FEW_ITEMS else len(cells) - 1
    return [sorted(x for x in row if 2 <= counts[x] <= most) for row in found]


def _chosen(table: dict[str, list[Any]], columns: str | Sequence[str] | None) -> dict[str, Any]:
    """Each row's concepts, for the columns that are used."""
    if columns is None:
        tags = {name: _tags(name, cells, False) for name, cells in table.items()}
        texts = (name for name in table if _TEXT.search(plain(name)))
        found = {x: y for x, y in tags.items() if y} or {x: _keywords(table[x]) for x in texts}
        if not found:
            raise ValueError(
                f"items has no column of tags, genres, titles or text among {list(table)}: "
                "name the columns to use with concepts="
            )
        return found
    known, found = {plain(x): x for x in table} | {x: x for x in table}, {}
    for name in columns.split(",") if isinstance(columns, str) else columns:
        if not (column := known.get(name) or known.get(plain(str(name)))):
            raise ValueError(f"concepts names the column {name!r}, but items has {list(table)}")
        found[column] = _tags(column, table[column], True) or _keywords(table[column])
    return found


def _rows_of_items(ids: list[Any], vocabulary: Vocabulary) -> NDArray[np.int32]:
    items = vocabulary.find(ids)
    if not (described := len(np.unique(items[items >= 0]))):
        raise ValueError(
            f"no id in items, such as {ids[0]!r}, is an item of the log, "
            f"such as {vocabulary.ids[0]!r}"
        )
    if (strangers := int((items < 0).sum())) or described < len(vocabulary):
        warnings.warn(
            f"{strangers:,} of {len(ids):,} rows of items match no item of the log, and "
            f"{len(vocabulary) - described:,} of its {len(vocabulary):,} items have no row",
            stacklevel=5,
        )
    return items


def read_concepts(
    items: Source,
    vocabulary: Vocabulary,
    columns: str | Sequence[str] | None = None,
    most: int = 1000,
    names: list[str] | None = None,
    item: str | None = None,
) -> Concepts:
    """The `most` commonest concepts of a vocabulary's items, or else those of `names`.

    Args:
        items: a file or table with an item column. An item may have several rows.
        columns: by default the list-valued ones, or without any the title and text.
        item: the column of the ids, if its name is unusual.
    """
    if not 1 <= most <= MOST_CONCEPTS:
        raise ValueError(f"max_concepts must be from 1 to {MOST_CONCEPTS:,}, not {most}")
    ids, table = read_item_table(items, item)
    owners = _rows_of_items(ids, vocabulary)
    rows = np.flatnonzero(owners >= 0).tolist()
    chosen = _chosen({name: [cells[i] for i in rows] for name, cells in table.items()}, columns)
    spelling: dict[str, str] = {}
    carried: list[set[str]] = [set() for _ in vocabulary.ids]
    for column, lists in chosen.items():
        for item, tags in zip(owners[rows].tolist(), lists, strict=True):
            for tag in {str(x).strip() for x in tags if x is not None} - _NO_TAG:
                name = f"{column}={tag}" if len(chosen) > 1 and tag.isdecimal() else tag
                spelling[key(name)] = min(name, spelling.get(key(name), name))
                carried[item].add(key(name))
    counts = Counter(x for own in carried for x in own)
    if names is None:
        limit = COMMONEST_TAG * max(len(set(owners[rows])), FEW_ITEMS + 1)
        telling = (x for x in sorted(counts) if counts[x] <= limit)
        names = [spelling[x] for x in sorted(telling, key=lambda x: -counts[x])[:most]]
    if not names:
        raise ValueError(
            f"found no concepts in {list(chosen)}: they are empty, the same for all items, "
            "or text with no word in common. Name other columns with concepts="
        )
    index = {key(name): i for i, name in enumerate(names)}
    kept = [sorted(index[x] for x in own if x in index) for own in carried]
    if crowded := sum(len(x) > MOST_CARRIED for x in kept):
        warnings.warn(
            f"{crowded:,} items keep only their {MOST_CARRIED} rarest concepts", stacklevel=4
        )
        kept = [x[-MOST_CARRIED:] for x in kept]
    padded = Lists.of([x for own in kept for x in own], list(map(len, kept))).padded()
    return Concepts(names, padded, list(chosen))
