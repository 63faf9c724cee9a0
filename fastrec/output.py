"""Writing recommendations and item vectors to files."""

import contextlib
import csv
import functools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np
from numpy.typing import NDArray

from fastrec.data import Id, tables
from fastrec.files import replacing
from fastrec.recommendations import Recommendations

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LIST_FORMATS = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
VECTOR_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz"}
# Control characters and surrogates. Other unprintable ones, such as a no-break space, are text.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# In many locales a spreadsheet splits a line at each semicolon, even inside a quoted field.
_FORMULA_START = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@])""")


def format_of(path: Path, formats: dict[str, str]) -> str:
    if path.suffix.lower() not in formats:
        raise ValueError(f"cannot tell the format of {path}: end it in one of {', '.join(formats)}")
    return formats[path.suffix.lower()]


@functools.lru_cache(1 << 16)
def _cell(value: object) -> object:
    """A CSV cell that a spreadsheet does not take for a formula."""
    if not isinstance(value, str):
        return value
    escaped = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], value)
    return _FORMULA_START.sub("'", escaped)


def write_csv(file: TextIO, pieces: Iterable[Recommendations]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["session", "rank", "item", "score", "popular"])
    for piece in pieces:
        sessions, ranks, items, scores, popular = piece.to_table().values()
        cells = map(_cell, sessions), ranks, map(_cell, items), map("{:.4f}".format, scores)
        writer.writerows(zip(*cells, map(("false", "true").__getitem__, popular), strict=True))


def write_json_lines(file: TextIO, pieces: Iterable[Recommendations]) -> None:
    names = "session", "items", "scores", "unknown", "popular"
    for x in pieces:
        for row in zip(x.sessions, x.items, x.scores, x.unknown, x.popular, strict=True):
            file.write(json.dumps(dict(zip(names, row, strict=True))) + "\n")


def _are_integers(ids: Iterable[Any]) -> bool:
    return all(type(x) is int and -(2**63) <= x < 2**63 for x in ids)


def _id_type(integers: bool) -> str:
    return "BIGINT" if integers else "VARCHAR"


@contextlib.contextmanager
def _staged() -> Iterator[tuple["DuckDBPyConnection", Path]]:
    """DuckDB writes Parquet in bounded memory, and takes Python's values fastest as JSON Lines."""
    import duckdb

    with tables.connect(tables.BOUNDED) as db, tempfile.TemporaryDirectory() as folder:
        try:
            yield db, Path(folder, "rows.jsonl")
        except duckdb.Error as error:
            raise OSError(tables.cause(error)) from error


def _write_parquet(path: Path, pieces: Iterable[Recommendations], ids: list[Id]) -> None:
    numbered, longest = True, 0
    with _staged() as (db, rows):
        with rows.open("w") as file:
            for piece in pieces:
                numbered &= _are_integers(piece.sessions)
                longest = max(longest, *map(len, piece.items))
                write_json_lines(file, [piece])
        columns = {
            "session": _id_type(numbered),
            "items": f"{_id_type(_are_integers(ids))}[]",
            "scores": "FLOAT[]",
            "popular": "BOOLEAN",
        }
        lists = tables.read_json_lines(db, rows, columns, (1 << 20) + 256 * longest)
        lists.select(
            "session, generate_subscripts(items, 1)::INTEGER AS rank, unnest(items) AS item, "
            "unnest(scores) AS score, popular"
        ).write_parquet(str(path), use_tmp_file=False)


def write_lists(path: Path, pieces: Iterable[Recommendations], ids: list[Id]) -> None:
    """`ids` are all that the model has, which settle the type of a Parquet file's column."""
    kind = format_of(path, LIST_FORMATS)
    with replacing(path) as scratch:
        if kind == "parquet":
            _write_parquet(scratch, pieces, ids)
            return
        with scratch.open("w", encoding="utf-8", newline="") as file:
            (write_csv if kind == "csv" else write_json_lines)(file, pieces)


def write_vectors(path: Path, ids: list[Id], vectors: NDArray[np.float32]) -> None:
    kind, integers = format_of(path, VECTOR_FORMATS), _are_integers(ids)
    with replacing(path) as scratch:
        if kind == "npz":
            with scratch.open("wb") as archive:
                np.savez(archive, item=np.array(ids, np.int64 if integers else str), vector=vectors)
            return
        with _staged() as (db, rows):
            with rows.open("w") as file:
                file.writelines(f'{{"item":{json.dumps(id_)}}}\n' for id_ in ids)
            tables.read_json_lines(db, rows, {"item": _id_type(integers)}).create("ids")
            columns = {f"d{i}": column for i, column in enumerate(vectors.T)}
            db.register("vectors", columns)
            table = (
                f"SELECT item, [{', '.join(columns)}] AS vector FROM ids POSITIONAL JOIN vectors"
            )
            # Row groups of about 16 MB, which is what the writer holds in memory.
            size = max((1 << 22) // len(columns), 2048)
            db.sql(table).write_parquet(str(scratch), row_group_size=size, use_tmp_file=False)
