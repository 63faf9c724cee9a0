"""The edges between concepts: their co-occurrence, the user's list, or ConceptNet's assertions."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastrec.data import tables
from fastrec.data.concepts import Concepts, key

NEIGHBOURS = 5  # of each concept, by co-occurrence
_ENDS = {"source": "target", "from": "to", "start": "end", "src": "dst", "head": "tail"}
_FIELDS = "assertion", "relation", "start", "end", "details"


def _co_occurring(concepts: Concepts) -> Iterable[tuple[int, int]]:
    """Each concept's strongest others, by the cosine of the sets of items that carry them."""
    from scipy.sparse import csr_array

    items, places = np.nonzero(concepts.carried >= 0)
    shape = len(concepts.carried), len(concepts.names)
    carried = csr_array((np.ones(len(items)), (items, concepts.carried[items, places])), shape)
    shared = (carried.T @ carried).toarray()
    shared /= np.sqrt(shared.diagonal().clip(1))
    np.fill_diagonal(shared, 0)
    best = np.argsort(-shared, 1, kind="stable")[:, : min(NEIGHBOURS, len(shared) // 6 + 1)]
    return ((i, j) for i, row in enumerate(best.tolist()) for j in row if shared[i, j])


def _asserted(path: Any, index: dict[str, int], language: str) -> list[tuple[int, int]]:
    """A node is /c/LANGUAGE/TERM, perhaps followed by a sense. Relations are not told apart."""
    with tables.reading(path) as db:
        table = tables.read_files(
            db, tables.files_of(path), **tables.fixed("\t", _FIELDS, quote="", escape="")
        )
        table.create_view("assertions")
        pairs = db.execute(
            "SELECT DISTINCT split_part(start, '/', 4) AS a, split_part(\"end\", '/', 4) AS b "
            'FROM assertions WHERE starts_with(start, $1) AND starts_with("end", $1) '
            "AND a IN (SELECT unnest($2)) AND b IN (SELECT unnest($2)) AND a != b",
            [f"/c/{language}/", list(index)],
        ).fetchall()
        tables.check_rejects(db)
    if not pairs:
        raise ValueError(
            f"{path} has no assertion between two concepts, with language={language!r}"
        )
    return [(index[a], index[b]) for a, b in pairs]


def _pairs(graph: Any, index: dict[str, int]) -> list[Any]:
    if not tables.is_source(graph):
        pairs = list(graph) if isinstance(graph, Iterable) else [graph]
        for pair in pairs:
            if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) not in (2, 3):
                raise TypeError(f"graph must be a file, a table or pairs of concepts, not {pair!r}")
        return pairs
    with tables.reading(graph) as db:
        ratings = dict.fromkeys(_ENDS, tables.KEY) | dict.fromkeys(_ENDS.values(), 1)
        table = tables.open_table(db, graph, lambda x: ratings.get(key(x), 0), "a,b", lenient=True)
        names = {key(x): x for x in table.columns}
        ends = next(
            ([names[a], names[b]] for a, b in _ENDS.items() if {a, b} <= names.keys()), None
        )
        if len(table.columns) < 2:
            raise ValueError(f"graph needs two columns of concepts, but has {table.columns}")
        rows = table.select(*map(tables.quoted, ends or table.columns[:2])).fetchall()
        tables.check_rejects(db)
    rows = [row for row in rows if any(row)]
    titled = (
        not ends and tables.is_text(graph) and rows and not set(map(key, rows[0])) & index.keys()
    )
    return rows[1:] if titled else rows


def _listed(graph: Any, index: dict[str, int]) -> list[tuple[int, int]]:
    pairs = [(a, b) for a, b, *_ in _pairs(graph, index)]
    found = [(index[key(a)], index[key(b)]) for a, b in pairs if {key(a), key(b)} <= index.keys()]
    if len(found) < len(pairs):
        unknown = next(x for pair in pairs for x in pair if key(x) not in index)
        report = (
            f"{len(pairs) - len(found):,} of the graph's {len(pairs):,} edges name an unknown "
            f"concept, such as {unknown!r}"
        )
        if not found:
            raise ValueError(f"{report}; the items have concepts such as {next(iter(index))!r}")
        warnings.warn(f"{report}, and are left out", stacklevel=5)
    return found


def read_edges(graph: Any, concepts: Concepts, language: str = "en") -> list[list[int]]:
    """Distinct undirected pairs of concepts' indices.

    Args:
        graph: pairs of names, a table or file with two columns of them, a ConceptNet assertions
            file, or None for co-occurrence.
    """
    index = {key(name): i for i, name in enumerate(concepts.names)}
    if graph is None:
        pairs = _co_occurring(concepts)
    elif isinstance(graph, str | os.PathLike) and tables.first_lines(graph)[0].startswith("/a/["):
        pairs = _asserted(graph, index, language)
    else:
        pairs = _listed(graph, index)
    return sorted(map(list, {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}))
