"""Exact top-k on a CPU: `linear_topk` and `CatalogIndex` against faiss, NumPy and torch."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastrec
from benchmarks.harness import ROOT, alone, data_file, in_process, memory_gib, record
from fastrec import CatalogIndex, ops
from fastrec.timing import seconds

ITEMS, WIDTH, ROUNDS = 1_000_000, 128, 3
RIVAL_ROWS = 256  # NumPy and torch take this many rows at a time, to bound their scores
# For each table, the batch sizes at k = 20 and at k = 100.
CASES = {
    "gaussian": ((1, 2, 4, 8, 16, 32, 64, 256, 1024), (1, 256)),
    "uneven": ((1, 256), (1, 256)),
    "alike": ((1, 256), ()),
    "trained": ((1, 256), (1, 256)),
}


def draw(kind: str, items: int, width: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """A table and 1,024 queries."""
    torch.manual_seed(0)
    weight, hidden = (torch.randn(rows, width, device=device) for rows in (items, 1024))
    if kind == "uneven":  # log-normal norms, and one dimension ten times as wide as the rest
        weight *= (0.5 * torch.randn(items, 1, device=device)).exp()
        weight[:, 0] *= 10
    elif kind == "alike":  # two tight clusters, whose items no 8-bit code tells apart
        weight.mul_(1e-3).add_(torch.randn(items, 1, device=device).sign())
    return weight, hidden


def trained(path: Path) -> tuple[Tensor, Tensor]:
    rec, test = fastrec.load(path), fastrec.read_sessions(data_file("diginetica", "test"))
    queries = rec.session_vectors(list(test.to_dict().values())[:1024])
    return torch.from_numpy(rec.item_vectors()[1]), torch.from_numpy(queries)


def numpy_topk(hidden: np.ndarray, weight: np.ndarray, k: int) -> np.ndarray:
    scores = hidden @ weight.T
    best = np.take_along_axis(scores, np.argpartition(scores, -k)[:, -k:], 1)
    return -np.sort(-best)


def contenders(weight: Tensor) -> dict[str, Callable[[Tensor, int], Any]]:
    """Each gives the scores of the k best."""
    import faiss

    index, flat = CatalogIndex(weight), faiss.IndexFlatIP(weight.shape[1])
    array = weight.numpy().copy()  # NumPy's own memory has huge pages
    flat.add(array)
    return {
        "index": lambda hidden, k: index.topk(hidden, k)[0],
        "linear_topk": lambda hidden, k: ops.linear_topk(hidden, weight, k)[0],
        "faiss": lambda hidden, k: flat.search(hidden.numpy(), k)[0],
        "numpy": lambda hidden, k: np.concatenate(
            [numpy_topk(rows.numpy(), array, k) for rows in hidden.split(RIVAL_ROWS)]
        ),
        "torch": lambda hidden, k: torch.cat(
            [(rows @ weight.T).topk(k).values for rows in hidden.split(RIVAL_ROWS)]
        ),
    }


def compare(calls: dict[str, Callable[..., Any]], hidden: Tensor, k: int) -> dict[str, float]:
    """Milliseconds. The contenders take turns, so that the machine's drift falls on all."""
    results = {name: torch.as_tensor(call(hidden, k)) for name, call in calls.items()}
    assert torch.equal(results["index"], results["linear_topk"])
    for result in results.values():
        torch.testing.assert_close(result, results["torch"], rtol=1e-4, atol=1e-4)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(0.2)  # until the last contender's threads stop spinning
            times[name].append(seconds(lambda call=call: call(hidden, k), 0.6))
    return {name: round(1000 * statistics.median(x), 3) for name, x in times.items()}


def against_rivals(kind: str, model: Path) -> Iterator[dict[str, Any]]:
    weight, hidden = trained(model) if kind == "trained" else draw(kind, ITEMS, WIDTH)
    calls = contenders(weight)
    for k, sizes in zip((20, 100), CASES[kind], strict=True):
        for B in sizes:
            yield {"table": kind, "B": B, "k": k, "ms": compare(calls, hidden[:B], k)}


def scaling(items: int) -> dict[str, float]:
    weight, hidden = draw("gaussian", items, 64)
    CatalogIndex(weight[:1000]).topk(hidden, 20)  # starts the threads
    before, began = memory_gib("VmRSS"), time.perf_counter()
    index = CatalogIndex(weight)
    result = {"items": items, "build_ms": 1000 * (time.perf_counter() - began)}
    for B in (1, 256):
        rows = hidden[:B]
        assert torch.equal(index.topk(rows, 20)[1], ops.linear_topk(rows, weight, 20)[1])
        result[f"index_{B}_ms"] = 1000 * seconds(lambda x=rows: index.topk(x, 20), 4)
        result[f"linear_{B}_ms"] = 1000 * seconds(lambda x=rows: ops.linear_topk(x, weight, 20), 4)
    extra = (memory_gib() - before) * 2**30 - weight.numel()
    result["percent_of_table_beyond_int8"] = 100 * extra / weight.nbytes
    return {name: round(x, 1) for name, x in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        type=Path,
        default=ROOT / "build/diginetica-default.fastrec",
        help="the trained table; `python -m benchmarks.accuracy --preset default` writes it",
    )
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job = args.job
        rows = [scaling(int(job))] if job.isdigit() else list(against_rivals(job, args.model))
        print(json.dumps(rows))
        return
    if not args.model.exists():
        parser.error(f"{args.model} is missing: see --help")
    results = []
    with alone():
        for job in (*CASES, 1_000_000, 3_000_000, 10_000_000):
            arguments = "--job", job, "--model", args.model.absolute()
            for row in in_process("topk", *arguments, tuned_malloc=job in CASES):
                print(row, flush=True)
                results.append(row)
    record("topk", results)


if __name__ == "__main__":
    main()
