"""Time and peak memory of `fastrec recommend`, as its input grows."""

import json
import sys
import tempfile
import time
from pathlib import Path

import duckdb

import fastrec
from benchmarks.harness import alone, in_process, memory_gib, record
from fastrec import cli

ITEMS = 1000
# Sessions of ten events each, and the format. A small catalog leaves the files most of the work.
CASES = (
    (100_000, "csv"),
    (100_000, "jsonl"),
    (100_000, "parquet"),
    (1_000_000, "parquet"),
    (3_000_000, "parquet"),
)


def write_log(path: Path, sessions: int) -> None:
    """Each session's rows are spread over the whole file."""
    duckdb.sql(
        f"SELECT 'visit-' || range % {sessions} AS session_id, hash(range) % {ITEMS} AS item_id, "
        f"1700000000 + hash(-range) % 86400 AS timestamp FROM range({10 * sessions})"
    ).write_csv(str(path))


def main() -> None:
    if sys.argv[1:]:
        began = time.perf_counter()
        cli.app(sys.argv[1:], standalone_mode=False)
        print(json.dumps({"seconds": time.perf_counter() - began, "peak_gib": memory_gib()}))
        return
    results = []
    with alone(), tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder, "model"), Path(folder, "log.csv")
        sessions = fastrec.Sessions.from_lists([range(ITEMS)])
        fastrec.fit("repeatnet", sessions, width=32, epochs=1, progress=False).save(model)
        for count, kind in CASES:
            write_log(log, count)
            out = Path(folder, f"next.{kind}")
            run = in_process("streaming", "recommend", model, log, "-o", out, "--device", "cpu")
            assert len(duckdb.sql(f"FROM '{out}'")) == count * (1 if kind == "jsonl" else 20)
            speed, peak = round(count / run["seconds"]), round(run["peak_gib"], 2)
            results.append({"sessions": count, "format": kind, "per_s": speed, "peak_gib": peak})
            print(results[-1], flush=True)
    record("streaming", results)


if __name__ == "__main__":
    main()
