"""The catalog loss and top-k on a GPU, beside the baselines that are installed."""

import contextlib
import importlib.util
import json
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import loss, topk
from benchmarks.harness import ceiling
from fastrec import CatalogIndex, ops
from fastrec.kernels import autotune
from fastrec.timing import seconds

# B, V, D, dtype
LOSS_CASES = [
    (*shape, dtype)
    for shape in (
        (4096, 1_000_000, 128),
        (256, 43_097, 100),
        (1024, 43_097, 200),
        (32_768, 3706, 64),
        (4096, 200_000, 768),
    )
    for dtype in ("bfloat16", "float32")
]
# The table's kind, V, D and dtype, then each B and k
TOPK_CASES = [
    ("unit", 10_000_000, 128, "bfloat16", ((1, 20), (16, 20), (1024, 20), (1024, 100), (1, 2048))),
    ("uneven", 10_000_000, 128, "bfloat16", ((16, 20), (1024, 20))),
    ("alike", 10_000_000, 128, "bfloat16", ((16, 20),)),
    ("unit", 1_000_000, 128, "float32", ((1, 20), (1024, 20))),
    ("unit", 2_000_000, 768, "bfloat16", ((1, 20), (1024, 20))),
    ("unit", 43_097, 100, "float32", ((1, 20), (1024, 20))),
]
TIME_BUDGET = 0.2  # seconds for each timing


def measure_milliseconds(call: Callable[[], Any]) -> float:
    """Return the median time from a call on the host until the device has finished it."""
    call()
    return round(1000 * seconds(call, TIME_BUDGET), 3)


def measure_graph_milliseconds(call: Callable[[], Any]) -> float:
    """Return the same for a CUDA graph of `call`, which leaves out Python."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return measure_milliseconds(graph.replay)


@contextlib.contextmanager
def report_baseline_failure(name: str) -> Iterator[None]:
    """Record an error of a baseline as a row, and continue. fastrec's own errors propagate."""
    try:
        yield
    except Exception as error:
        if name in ("fastrec", "index", "linear_topk"):
            raise
        print(json.dumps({"failed_baseline": name, "error": type(error).__name__}))
        print(repr(error)[-300:])


def measure_ceilings() -> dict[str, float]:
    source = torch.ones(1 << 30, device="cuda")
    copy_ms = measure_milliseconds(partial(torch.empty_like(source).copy_, source))
    return {
        "bfloat16_tflops": round(ceiling("bfloat16", "cuda") / 1e12),
        "copy_gb_per_s": round(2 * source.nbytes / copy_ms / 1e6),
    }


def list_loss_implementations(dtype: str) -> dict[str, loss.Loss]:
    torch.compiler.reset()
    implementations = {"fastrec": ops.linear_cross_entropy} | loss.rivals("cuda")
    if dtype == "float32":
        implementations.pop("cut_cross_entropy", None)  # its backward needs half precision
    return implementations


def benchmark_loss() -> Iterator[dict[str, Any]]:
    yield measure_ceilings()
    for B, V, D, dtype in LOSS_CASES:
        inputs, results = loss.draw(B, V, D, dtype, "cuda"), {}
        for name, implementation in list_loss_implementations(dtype).items():
            with report_baseline_failure(name):
                try:
                    results[name] = loss.measure(implementation, *inputs, B, TIME_BUDGET)
                except torch.OutOfMemoryError:
                    result = loss.measure(implementation, *inputs, B // 8, TIME_BUDGET)
                    results[f"{name}, in 8 chunks"] = result
        # A baseline whose results differ, as bfloat16 accumulation can make them, is still timed.
        expected = results.get("eager", results["fastrec"])["check"]
        errors = {
            name: max(abs(x / y - 1) for x, y in zip(result["check"], expected, strict=True))
            for name, result in results.items()
        }
        assert errors["fastrec"] < (1e-4 if dtype == "float32" else 2e-2), errors
        times = {name: round(result["ms"], 3) for name, result in results.items()}
        best_ms = min(ms for name, ms in times.items() if name != "fastrec")
        yield {"B": B, "V": V, "D": D, "dtype": dtype, "ms": times} | {
            "speedup": round(best_ms / times["fastrec"], 2),
            "inaccurate": [name for name, error in errors.items() if not error < 5e-2],
        }


def list_topk_calls(
    index: CatalogIndex, hidden: Tensor, weight: Tensor, k: int, is_unit: bool
) -> dict[str, Callable[[], Any]]:
    calls = {
        "index": partial(index.topk, hidden, k),
        "linear_topk": partial(ops.linear_topk, hidden, weight, k),
        "torch": lambda: (hidden @ weight.T).topk(k),
    }
    # It ranks by distance, which agrees for unit vectors, and keeps its list in registers.
    if is_unit and k <= 128 and importlib.util.find_spec("flashlib"):
        from flashlib import flash_knn

        calls["flashlib"] = partial(flash_knn, hidden, weight, k)
    return calls


def draw_table(kind: str, V: int, D: int, dtype: str) -> list[Tensor]:
    tensors = topk.draw(kind, V, D, "cuda")
    return [(F.normalize(x) if kind == "unit" else x).to(getattr(torch, dtype)) for x in tensors]


def benchmark_topk() -> Iterator[dict[str, Any]]:
    ceilings = measure_ceilings()
    yield ceilings
    for kind, V, D, dtype, sizes in TOPK_CASES:
        weight, queries = draw_table(kind, V, D, dtype)
        index = CatalogIndex(weight)
        for B, k in sizes:
            calls = list_topk_calls(index, queries[:B], weight, k, kind == "unit")
            actual = calls["index"]()
            torch.testing.assert_close(actual, calls["linear_topk"](), rtol=0, atol=0)
            expected = (queries[: min(B, 16)].double() @ weight.double().T).topk(k).values
            torch.testing.assert_close(actual[0][:16].double(), expected, rtol=1e-5, atol=1e-5)
            times = {}
            for name, call in calls.items():
                with report_baseline_failure(name):
                    times[name] = measure_milliseconds(call)
            times["index, graph"] = measure_graph_milliseconds(calls["index"])
            code_ms = V * D / ceilings["copy_gb_per_s"] / 1e6
            yield {"table": kind, "V": V, "D": D, "dtype": dtype, "B": B, "k": k, "ms": times} | {
                "code_bandwidth": {x: round(code_ms / times[x], 2) for x in times if "index" in x}
            }


def compile_case(case: tuple[Any, ...]) -> None:
    """Fill the compilers' disk caches. Other processes share the GPU, so nothing is timed."""
    autotune.CACHE_FILE_NAME = "fastrec-untimed.json"
    autotune.measure_milliseconds = lambda run, device: (run(), 1.0)[1]
    with contextlib.suppress(torch.OutOfMemoryError):
        if isinstance(case[0], int):
            inputs = loss.draw(*case, "cuda")
            for name, implementation in list_loss_implementations(case[-1]).items():
                if name in ("fastrec", "compiled", "cut_cross_entropy"):
                    with report_baseline_failure(name):
                        implementation(*inputs).backward()
        else:
            weight, queries = draw_table(*case[:4])
            B, k = case[4]
            calls = list_topk_calls(CatalogIndex(weight), queries[:B], weight, k, case[0] == "unit")
            for name in calls.keys() - {"torch"}:
                with report_baseline_failure(name):
                    calls[name]()


def compile_cases() -> Iterator[dict[str, Any]]:
    cases = LOSS_CASES + [(*case[:4], size) for case in TOPK_CASES for size in case[4]]
    with multiprocessing.get_context("fork").Pool(12, maxtasksperchild=1) as pool:
        pool.map(compile_case, cases, chunksize=1)
    yield from ()  # this stage has no results
