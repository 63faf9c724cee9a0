"""The catalog loss, forward and backward, against its rivals and the three-product floor."""

import argparse
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import alone, ceiling, in_process, memory_gib, record
from fastrec import ops
from fastrec.ops import _sweep
from fastrec.timing import seconds

SHAPES = [
    (256, 40_000, 64),
    (1024, 43_097, 100),
    (1024, 43_097, 200),
    (4096, 40_000, 64),
    (4096, 40_000, 256),
    (1024, 200_000, 128),
    (256, 1_000_000, 64),
    (256, 1_000_000, 256),
    (4096, 1_000_000, 64),
]
DENSE_LIMIT = 1 << 29  # on a CPU, the rivals take more logits than this in pieces of 256 rows

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def eager(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(hidden @ weight.T, target)


def torch_tiles(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """fastrec's own tiled route, to show what the C++ kernel adds."""
    plain = hidden, weight, None, target.new_empty(len(target), 0), target, None, None
    return _sweep.loss(*plain, -100, torch.tensor(1 / len(target)), hidden.dtype, "tiled")


def rivals(device: str) -> dict[str, Loss]:
    found: dict[str, Loss] = {"eager": eager, "compiled": torch.compile(eager, dynamic=False)}
    if hasattr(F, "linear_cross_entropy"):
        # Its automatic chunks are a few rows at these widths, and far slower.
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
        found["linear_cross_entropy"] = lambda *x: F.linear_cross_entropy(*x, options=options)
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        found["liger"] = liger_fused_linear_cross_entropy
    if device == "cuda" and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        found["cut_cross_entropy"] = partial(linear_cross_entropy, filter_eps=None)
    return found


def draw(B: int, V: int, D: int, dtype: str, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, D, dtype=getattr(torch, dtype), device=device) for n in (B, V))
    target = torch.randint(V, (B,), device=device)
    return hidden.requires_grad_(), weight.mul_(D**-0.5).requires_grad_(), target


def measure(
    loss: Loss, hidden: Tensor, weight: Tensor, target: Tensor, rows: int, budget: float = 1.5
) -> dict[str, Any]:
    """Milliseconds for a step in pieces of `rows`, and figures by which to check its result."""

    def step(count: int = len(target)) -> Tensor:
        hidden.grad = weight.grad = None
        total = 0.0
        if rows == len(target):
            whole = loss(hidden, weight, target)
            whole.backward()
            return whole.detach()
        for first in range(0, count, rows):
            part = loss(hidden[first : first + rows], weight, target[first : first + rows])
            part = part * (rows / len(target))
            part.backward()
            total += part.detach()
        return total

    step(rows)
    last = []
    milliseconds = 1000 * seconds(lambda: last.append(step()), budget)
    norms = [x.grad.float().norm(dim=1).double().norm().item() for x in (hidden, weight)]
    return {"ms": milliseconds, "check": [last[-1].item(), *norms]}


def summarise(timed: dict[str, dict[str, Any]], dtype: str) -> dict[str, Any]:
    for name, result in timed.items():
        tolerance = 1e-3 if dtype == "float32" else 5e-2
        checks = result["check"], timed["fastrec"]["check"]
        torch.testing.assert_close(*checks, rtol=tolerance, atol=0, msg=f"{name}: {checks}")
    times = {name: round(result["ms"], 2) for name, result in timed.items()}
    best = min(ms for name, ms in times.items() if name not in ("fastrec", "torch_tiles"))
    return {"ms": times, "speedup": round(best / times["fastrec"], 2)}


def work(job: str, B: int, V: int, D: int, dtype: str) -> dict[str, Any]:
    inputs = draw(B, V, D, dtype)
    if job == "memory":
        before = memory_gib("VmRSS")
        ops.linear_cross_entropy(*inputs).backward()
        gradients = sum(x.grad.nbytes for x in inputs[:2]) / 2**30
        return {"B": B, "V": V, "D": D, "extra_gib": round(memory_gib() - before - gradients, 3)}
    if job == "fastrec":
        return {"fastrec": measure(ops.linear_cross_entropy, *inputs, B)}
    contenders = rivals("cpu") | ({"torch_tiles": torch_tiles} if V < 50_000 else {})
    rows = B if B * V <= DENSE_LIMIT else 256
    return {name: measure(loss, *inputs, rows) for name, loss in contenders.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--shape", type=int, nargs=3, metavar=("B", "V", "D"))
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(work(args.job, *args.shape, args.dtype)))
        return
    if args.dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        parser.error("this CPU has no bfloat16 instructions")

    def run(job: str, shape: tuple[int, ...]) -> dict[str, Any]:
        arguments = "--job", job, "--dtype", args.dtype, "--shape", *shape
        return in_process("loss", *arguments, tuned_malloc=job == "rivals")

    rows = []
    with alone():
        for B, V, D in [args.shape] if args.shape else SHAPES:
            peak = ceiling(args.dtype)
            row = summarise(run("fastrec", (B, V, D)) | run("rivals", (B, V, D)), args.dtype)
            floor = 6000 * B * V * D / peak
            share = {
                "floor_ms": round(floor, 1),
                "of_floor": round(floor / row["ms"]["fastrec"], 2),
            }
            rows.append({"B": B, "V": V, "D": D, **row, **share})
            print(rows[-1], flush=True)
        if not args.shape:
            memory = run("memory", (1024, 2_000_000, 64))
            print(memory)
            record(f"loss-{args.dtype}", {"speed": rows, "memory": memory})


if __name__ == "__main__":
    main()
