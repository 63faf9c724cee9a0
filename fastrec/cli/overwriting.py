"""A command replaces only a file of the kind that it writes, and never one of its inputs."""

import glob
import re
import zipfile
from pathlib import Path

from fastrec.files import check_writable

HEADER_BYTES = 1 << 20
# By kind of output: a pattern on the start of the file, and the columns of a table.
HEADER_PATTERNS = {
    "model": rb'.{8}\{.*"fastrec_format"',
    "recommendations": rb'session,rank,item,score|\{"session": [^\n]*"items": \[',
    "item vectors": rb"(?!)",
    "trace": rb'\s*\{.*"traceEvents"',
}
COLUMNS = {
    "recommendations": ["session", "rank", "item", "score"],
    "item vectors": ["item", "vector"],
}


def _read_column_names(path: Path, header: bytes) -> list[str]:
    """Return the columns of a Parquet or .npz file, and none for any other file."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    if not header.startswith(b"PAR1"):
        return []
    import duckdb

    from fastrec.data import tables

    try:
        with tables.connect(tables.BOUNDED) as connection:
            return list(connection.read_parquet(glob.escape(str(path.absolute()))).columns)
    except duckdb.Error:
        return []


def _is_of_kind(path: Path, kind: str) -> bool:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header or re.match(HEADER_PATTERNS[kind], header, re.DOTALL):
        return True
    return (
        kind in COLUMNS and _read_column_names(path, header)[: len(COLUMNS[kind])] == COLUMNS[kind]
    )


def check_output_path(path: Path, kind: str, *inputs: Path | None) -> None:
    """Raise ValueError unless `path` is new, empty or a file of `kind`, and is not in `inputs`."""
    if not check_writable(path).exists():
        return
    patterns = [str(x.expanduser()) for x in inputs if x]
    input_paths = (Path(y) for x in patterns for y in (x, *glob.glob(x, recursive=True)))
    if any(x.exists() and path.samefile(x) for x in input_paths):
        raise ValueError(f"--out would overwrite the input {path}")
    if not _is_of_kind(path, kind):
        raise ValueError(
            f"cannot overwrite {path}: it is not a fastrec {kind} file. "
            "Name another file, or delete this one."
        )
