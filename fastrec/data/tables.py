"""Opening a file or a data frame as a DuckDB relation."""

import contextlib
import csv
import glob
import gzip
import itertools
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fastrec.data.layouts import find_layout

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

INTEGERS = {
    f"{sign}{kind}" for sign in ("", "u") for kind in ("tinyint", "smallint", "integer", "bigint")
}
KEY = 2
# Of a cell: KEY if it names the column that marks a header, 1 for another wanted one, else 0.
Rating = Callable[[str], int]
TITLE_LINES = 20  # how far down a header may stand
BOUNDED = {"memory_limit": "512MB", "threads": 2}
ROOMY = {"memory_limit": "1GB"}
_KINDS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}


@contextlib.contextmanager
def connect(limits: dict[str, Any]) -> Iterator["DuckDBPyConnection"]:
    """A database in memory, which spills to a temporary folder at its limit."""
    import duckdb

    config = {"autoinstall_known_extensions": False, "threads": min(torch.get_num_threads(), 8)}
    with (
        tempfile.TemporaryDirectory() as folder,
        duckdb.connect(config=config | limits | {"temp_directory": folder}) as db,
    ):
        db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        try:
            yield db
        except RuntimeError as error:  # DuckDB raises this in place of KeyboardInterrupt
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise


def read_json_lines(
    db: "DuckDBPyConnection", path: Path, columns: dict[str, str], longest_line: int = 1 << 20
) -> "DuckDBPyRelation":
    return db.read_json(
        glob.escape(str(path)),
        columns=columns,
        format="newline_delimited",
        maximum_object_size=longest_line,
        hive_partitioning=False,
    )


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(x)}: {_literal(y)}" for x, y in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def cause(error: Exception) -> str:
    """DuckDB's message in one line, without its advice on options that only SQL has."""
    if "state machine" in str(error):
        return "it mixes line endings, or has a misplaced quote"
    return " ".join(re.split(r"\n\s*\n|Possible |The search space", str(error))[0].split())


@contextlib.contextmanager
def reading(source: Any, limits: dict[str, Any] = ROOMY) -> Iterator["DuckDBPyConnection"]:
    """A database whose failures name `source`."""
    import duckdb

    with connect(limits) as db:
        try:
            yield db
        except (duckdb.Error, EOFError, zlib.error) as error:
            name = source if isinstance(source, str | os.PathLike) else "the table"
            raise ValueError(f"cannot read {name}: {cause(error)}") from error


def is_source(source: Any) -> bool:
    table = hasattr(source, "columns") or hasattr(source, "__arrow_c_stream__")
    return table or isinstance(source, str | os.PathLike)


def files_of(source: str | os.PathLike[str]) -> list[Path]:
    """A file, or a pattern's matches with part-2 before part-10."""
    path = Path(source).expanduser().absolute()
    pattern = os.path.expanduser(source)
    found = (
        [path]
        if path.exists()
        else [Path(x).absolute() for x in glob.glob(pattern, recursive=True)]
    )
    if not (files := [x for x in found if x.is_file()]):
        hint = f": for a folder's files, use a pattern such as {Path(source, '*.csv')}"
        raise FileNotFoundError(f"there is no file {source}{hint * path.is_dir()}")
    if not (files := [x for x in files if x.stat().st_size]):
        raise ValueError(f"{source} is empty")
    return sorted(files, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), str(x)))


def _kind(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".7z", ".bz2", ".xz"):
        raise ValueError(f"cannot read a {suffix} file: save {path.name} as CSV, gzipped or not")
    return _KINDS.get(suffix, "text")


def is_text(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and _kind(files_of(source)[0]) == "text"


def first_lines(source: str | os.PathLike[str]) -> list[str]:
    path = files_of(source)[0]
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        return [file.readline(1 << 16) for _ in range(TITLE_LINES)]


def fixed(separator: str, names: Iterable[str], **options: Any) -> dict[str, Any]:
    """The options of `read_files` for text whose columns are known."""
    columns = dict.fromkeys(names, "VARCHAR")
    known = {"auto_detect": False, "sep": separator, "columns": columns, "store_rejects": True}
    return {"kind": "text", "header": False} | known | options


def _headers(lines: list[str], rate: Rating) -> Iterator[tuple[tuple[int, ...], str, list[str]]]:
    """Each record that names the key column, ranked. One with nothing else may be a title."""
    for order, separator in enumerate("\t,;| "):
        records = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        with contextlib.suppress(csv.Error):
            for number, names in enumerate(records):
                ratings = list(map(rate, names))
                if KEY in ratings and (separator != " " or 1 in ratings):
                    merit = 1 in ratings, separator != " ", sum(map(bool, names)) > 1
                    yield (*merit, -number, sum(ratings), -order), separator, names


def _dialect(path: Path, rate: Rating, layout: str | None, lenient: bool) -> dict[str, Any]:
    """From the header, or else a known layout. Else DuckDB guesses it."""
    if (kind := _kind(path)) != "text":
        return {"kind": kind}
    lines = first_lines(path)
    if (first := next(filter(str.strip, lines), "")).startswith('{"'):
        return {"kind": "json"}
    found, header = find_layout(path.name, first, layout), max(_headers(lines, rate), default=None)
    if header and (header[0][0] or not (layout and found)):
        rank, separator, names = header
        folded = ["", *map(str.lower, names)]
        unique = (f"{x}#{i}" if x.lower() in folded[: i + 1] else x for i, x in enumerate(names))
        return fixed(separator, unique, header=True, skip=-rank[3])
    if found:
        options = found.options | ({"strict_mode": False} if lenient else {})
        return fixed(found.separator, map(str.strip, found.columns.split(",")), **options)
    return {"kind": "text", "header": True, "all_varchar": True}


def _unswallowed(table: "DuckDBPyRelation") -> "DuckDBPyRelation":
    """Refuses a cell of a TSV file that holds whole lines, as two stray quotes make it."""
    tabs = f"'(\\t[^\\t]*){{{len(table.columns) - 1}}}'"
    cells = map(quoted, table.columns)
    swallowed = " OR ".join(
        f"(contains({x}, chr(10)) AND regexp_matches({x}, {tabs}))" for x in cells
    )
    fault = (
        "error('a cell that opens with a quote runs over other rows: remove or close that quote')"
    )
    return table.filter(f"CASE WHEN {swallowed} THEN {fault} ELSE true END")


def read_files(
    db: "DuckDBPyConnection", paths: list[Path], kind: str, **dialect: Any
) -> "DuckDBPyRelation":
    exact: Any = [glob.escape(str(path)) for path in paths]
    if kind == "parquet":
        return db.read_parquet(exact, hive_partitioning=False, union_by_name=True)
    options: dict[str, Any] = {"hive_partitioning": False}
    if all(path.suffix.lower() == ".gz" for path in paths):
        options["compression"] = "gzip"
    if kind == "text":
        options |= {"quote": '"', "escape": '"', "comment": ""} | dialect
        settings = "".join(f", {name} = {_literal(value)}" for name, value in options.items())
        table = db.sql(f"FROM read_csv({_literal(exact)}{settings})")  # db.read_csv has no Latin-1
        return _unswallowed(table) if options.get("sep") == "\t" and options["quote"] else table
    guess = db.read_json(exact, sample_size=-1, union_by_name=True, **options)
    columns = dict(zip(guess.columns, map(_as_written, guess.types), strict=True))
    return db.read_json(exact, columns=columns, **options)


def _as_written(kind: Any) -> str:
    """A JSON value's type. Text stays text, though it may look like a date or a UUID."""
    if kind.id == "list":
        return f"{_as_written(kind.children[0][1])}[]"
    if kind.id == "struct":
        return f"STRUCT({', '.join(f'{quoted(x)} {_as_written(y)}' for x, y in kind.children)})"
    return str(kind) if kind.id in (*INTEGERS, "double") else "VARCHAR"


def check_rejects(db: "DuckDBPyConnection") -> None:
    """After reading, raises on the first line that did not fit the header, unless it holds only
    separators or a Markdown fence."""
    if not db.sql("FROM duckdb_tables() WHERE table_name = 'reject_errors'").fetchall():
        return
    faults = db.sql(
        "SELECT file_path, line, error_message FROM reject_errors JOIN reject_scans "
        "USING (scan_id, file_id) WHERE regexp_matches(csv_line, '[^\\s,;|`]') ORDER BY ALL LIMIT 1"
    )
    for path, line, message in faults.fetchall():
        name = Path(path).name
        raise ValueError(f"cannot read line {line} of {name}: {' '.join(message.split())}")


def open_table(
    db: "DuckDBPyConnection",
    source: Any,
    rate: Rating,
    layout: str | None = None,
    lenient: bool = False,
) -> "DuckDBPyRelation":
    """Several files are read one after another, with their columns matched by name.

    Args:
        layout: that of a text file without a header. If `lenient`, lines may have more cells.
    """
    if not is_source(source):
        raise TypeError(
            "source must be a path or a pandas, Polars or Arrow table, "
            f"not {type(source).__name__}; for lists, use Sessions.from_lists"
        )
    if not isinstance(source, str | os.PathLike):
        if {*getattr(getattr(source, "index", None), "names", ())} - {None}:
            source = source.reset_index(
                [x for x in source.index.names if x and x not in source.columns]
            )  # pandas may keep times there
        db.register("source", source)
        return db.table("source")
    dialects = {path: _dialect(path, rate, layout, lenient) for path in files_of(source)}
    wanted: dict[frozenset[str], str] = {}
    for path, dialect in dialects.items() if len(dialects) > 1 else ():
        columns = dialect.get("columns") or read_files(db, [path], **dialect).columns
        wanted.setdefault(frozenset(x.lower() for x in columns if rate(x)), path.name)
    if len(wanted) > 1:
        found = " but ".join(f"{name} has {sorted(x)}" for x, name in list(wanted.items())[:2])
        raise ValueError(f"the files of {source} need the same columns: {found}")
    alike = itertools.groupby(dialects, dialects.__getitem__)
    parts = [read_files(db, list(paths), **dialect) for dialect, paths in alike]
    if len(parts) == 1:
        return parts[0]
    for i, part in enumerate(parts):
        part.create(f"part{i}")
    return db.sql(" UNION ALL BY NAME ".join(f"FROM part{i}" for i in range(len(parts))))
