"""Reading a table with a row for each item."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fastrec.data import tables
from fastrec.data.columns import NAMES, id_of, plain
from fastrec.data.vocabulary import Id

# As `columns.plain` spells them.
STOCK_COLUMNS = {"instock", "isinstock", "available", "isavailable", "availability", "stock"}
STOCK_COLUMNS |= {"stocklevel", "stockquantity", "stockstatus", "inventory", "onhand"}
STOCK_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "instock", "available"), True)
STOCK_FLAGS |= dict.fromkeys(("false", "f", "no", "n", "outofstock", "soldout", ""), False)


def read_item_table(source: Any, item: str | None = None) -> tuple[list[Id], dict[str, list[Any]]]:
    """The ids, and its other columns. The first is named `item`, or else as usual.

    A mapping from id to tags counts as a table with the column "tags".
    """
    if isinstance(source, Mapping):
        return list(source), {
            "tags": [list(x) if isinstance(x, set) else x for x in source.values()]
        }
    names = [
        plain(item or "itemid"),
        *(x for x in NAMES["item"] if x.endswith("id")),
        "id",
        *NAMES["item"],
    ]
    with tables.reading(source) as db:
        table = tables.open_table(db, source, lambda cell: tables.KEY * (plain(cell) in names))
        if not (found := [x for x in table.columns if plain(x) in names]):
            raise ValueError(
                f"the item table needs a header with {item or 'item_id'}, but has {table.columns}"
            )
        column = min(found, key=lambda x: names.index(plain(x)))
        # A time with a zone would need pytz to become a Python value.
        kinds = zip(table.columns, table.types, strict=True)
        rest = [x for x, kind in kinds if x != column and "time" not in kind.id]
        rows = table.select(", ".join([id_of(table, column), *map(tables.quoted, rest)])).fetchall()
        tables.check_rejects(db)
    if not (rows := [row for row in rows if row[0] is not None]):
        raise ValueError("the item table is empty")
    ids, *columns = map(list, zip(*rows, strict=True))
    return ids, dict(zip(rest, columns, strict=True))


def _parse_stock_flag(column: str, value: Any) -> bool:
    text = "" if value is None else str(value)
    with contextlib.suppress(ValueError):
        return float(text.replace(",", ".")) > 0
    if plain(text) not in STOCK_FLAGS:
        raise ValueError(
            f"column {column!r} holds {value!r}; expected true, false, yes, no or a quantity"
        )
    return STOCK_FLAGS[plain(text)]


def read_available_ids(source: Any, item: str | None = None) -> list[Id]:
    """Return the ids of a stock table, without those that a stock column shows as out of stock."""
    ids, columns = read_item_table(source, item)
    flags = [
        [_parse_stock_flag(name, value) for value in values]
        for name, values in columns.items()
        if plain(name) in STOCK_COLUMNS
    ]
    return [id_ for id_, *row_flags in zip(ids, *flags, strict=True) if all(row_flags)]
