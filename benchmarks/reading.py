"""From a TSV file to the first training step, against RecBole and RecTools; and very large logs."""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import duckdb
import torch

import fastrec
from benchmarks.harness import alone, in_peer, in_process, memory_gib, record
from fastrec import training
from fastrec.data import Batches


def write_log(path: Path, events: int) -> None:
    """Sessions of five events, a thousand of them at a time, over a skewed catalog."""
    duckdb.execute("SET enable_progress_bar = false").sql(
        "SELECT i // 5000 * 1000 + i % 1000 AS session_id, "
        f"(pow(hash(i) / pow(2, 64), 3) * {events // 25})::INTEGER AS item_id, "
        f"1700000000 + i // 10 AS timestamp FROM range({events}) AS events(i)"
    ).write_csv(str(path), sep="\t")


def first_step(path: str, model: str) -> float:
    torch.optim.Adam([torch.ones(1)])  # which imports a second's worth of torch
    real, began = training.train_step, time.perf_counter()

    def step(*arguments: object) -> None:
        real(*arguments)
        raise KeyboardInterrupt

    training.train_step = step
    with contextlib.suppress(KeyboardInterrupt):
        fastrec.fit(model, fastrec.read_sessions(path), device="cpu", progress=False)
    return time.perf_counter() - began


def read_and_batch(path: str) -> dict[str, float]:
    began = time.perf_counter()
    log = fastrec.read_sessions(path)
    read = time.perf_counter()
    assert sum(len(batch.target) for batch in Batches(log, seed=0)) == log.events * 4 // 5
    return {"read_s": read - began, "batch_s": time.perf_counter() - read, "gib": memory_gib()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        return print(json.dumps(first_step(*job) if job[1:] else read_and_batch(*job)))
    with alone(), tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log.tsv"), 10**6)
        first = {
            x: in_process("reading", "--job", path, x) for x in ("gru4rec", "repeatnet", "sasrec")
        }
        first |= {x: in_peer(x, "peer_reading", x, path) for x in ("recbole", "rectools")}
        print(first, flush=True)
        large = {}
        for events in (5 * 10**6, 50 * 10**6):
            write_log(path, events)
            large[events] = in_process("reading", "--job", path)
            print(events, large[events], flush=True)
    record("reading", {"first_step_s": first, "large": large})


if __name__ == "__main__":
    main()
