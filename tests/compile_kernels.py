"""Runs the ops with their kernels compiled for a GPU that is not here, and not launched.

`python -m tests.compile_kernels ARCH FORMAT WIDTH...` prints a line of JSON for each build. It
needs a process of its own, without Triton's interpreter.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastrec import ops, optim
from fastrec.kernels import autotune, configs, launch, topk
from fastrec.ops import _quick, _update, attention, catalog, index, sampled, selected
from tests.machine_code import describe_kernel
from tests.oracle import draw, draw_filters

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


def plan_grouped_topk(B, V, row_bytes, k, E, may_prefilter, is_float32):
    """Plan as for a large table, whatever the sizes."""
    return topk.TopKPlan(16, -(-V // 128) * 8, k + E + 8, may_prefilter)


def compile_only(arch, on_build):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
    )
    configs.get_device_info = lambda _: launch.DeviceInfo("offline", divmod(arch, 10), 1, 1 << 33)
    for module in (_update, attention, catalog, index, sampled, selected):
        module.choose = lambda *_: "triton"
    _quick.applies = lambda *_: False
    autotune.MIN_TUNED_FLOPS = float("inf")
    topk.plan_topk = plan_grouped_topk
    run, built = triton.JITFunction.run, set()

    def build(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in built:
            built.add(kernel.hash)
            on_build(describe_kernel(kernel, options))

    triton.JITFunction.run = build


def run_plain_ops(B, D, V, dtype, k=20):
    case = draw(B, 0, D, V, dtype)
    ops.linear_cross_entropy(case["hidden"], case["weight"], case["target"]).backward()
    ops.CatalogIndex(case["weight"]).topk(case["hidden"], k)


def run_mixture_ops(B, L, D, V, dtype, k=20):
    case = draw(B, L, D, V, dtype)
    ops.repeat_explore_loss(**case, label_smoothing=0.1).backward()
    del case["target"]
    ops.repeat_explore_topk(**case, k=k)


def sampled_step(B, L, D, V, optimizer=optim.Adagrad, **options):
    """Everything here computes in float32."""
    case = draw(B, L, D, V)
    hidden, weight, bias = case["hidden"], case["weight"], case["bias"]
    items = case["target"], torch.arange(V)
    ops.sampled_loss(
        hidden, weight, *items, bias=bias, exclude=case["history"], **options
    ).backward()
    dense = torch.ones(D, D, requires_grad=True)
    dense.sum().backward()
    optimizer([dense, weight, bias]).step()


def selected_step(B, A, D, K, dtype):
    x, weight = (torch.ones(*n, D, dtype=dtype, requires_grad=True) for n in ((B,), (K, 8)))
    chosen = torch.zeros(B, A, dtype=torch.int64)
    ops.selected_sum(
        ops.selected_linear(x, weight, chosen).to(dtype), weight, chosen
    ).sum().backward()


def run_other_variants(dtype, width):
    """Per-row losses, frozen inputs, filters, the dense op, long lists and attention."""
    case = draw(200, 5, width, 500, dtype)
    ops.repeat_explore_loss(**case, reduction="none").sum().backward()
    frozen = {name: x if name == "bias" else x.detach() for name, x in case.items()}
    ops.repeat_explore_loss(**frozen).backward()
    del case["target"]
    filters = draw_filters(case, 9)
    ops.repeat_explore_topk(**case, **filters, k=5)
    ops.linear_topk(case["hidden"], case["weight"], 5, candidates=filters.pop("candidates"))
    ops.repeat_explore_log_probs(**case).sum().backward()
    ops.CatalogIndex(case["weight"], case["bias"]).topk(case["hidden"], 2, **filters)
    large_index = ops.CatalogIndex(torch.ones(300_000, width, dtype=dtype))
    large_index.replace([1], case["weight"][:1])
    large_index.topk(case["hidden"], 2048)
    inputs = [
        torch.ones(*n, width, dtype=dtype, requires_grad=True) for n in ((4, 3), (4, 3), (3,), (4,))
    ]
    spans = torch.zeros(4, dtype=torch.int64), torch.arange(4) + 1
    ops.additive_attention(*inputs, *spans, 4, pooled=2)[1].sum().backward()


def main(arch, format_name, *widths):
    labels, dtype = {}, DTYPES[format_name]
    compile_only(int(arch), lambda build: print(json.dumps(labels | build), flush=True))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if format_name == "tf32" else "ieee"
    for width in map(int, widths):
        labels.update(width=width, is_recompiled=False)
        # RepeatNet's widths take its mixture, with a bias, a history and label smoothing.
        is_mixture = width % 100 == 0
        for row_count in (200, 4):
            labels["row_count"] = row_count
            if is_mixture:
                run_mixture_ops(row_count, 5, width, 500, dtype)
            else:
                run_plain_ops(row_count, width, 500, dtype)
        labels["row_count"] = None
        if width == 100:
            selected_step(200, 10, width, 600, dtype)
        if width == 100 and (arch, format_name) == ("90", "bf16"):  # once, as they are many
            run_other_variants(dtype, width)
        if width == 100 and format_name == "fp32":
            sampled_step(200, 5, width, 500)
            for loss in sampled.LOSSES:
                sampled_step(200, 0, width, 500, optim.LazyAdam, loss=loss, tanh=True)
                adagrad = partial(optim.Adagrad, momentum=0.5)
                sampled_step(200, 0, width, 500, adagrad, loss=loss, elu=1)

        labels["is_recompiled"] = True  # other sizes must find their kernels built
        for B, L, V, k in (
            (1, 1, 1, 1),
            (16, 16, 160, 16),
            (64, 50, 1001, 100),
            (257, 32, 4096, 3),
        ):
            if is_mixture:
                run_mixture_ops(B, L, width, V, dtype, k)
            else:
                run_plain_ops(B, width, V, dtype, k)
            if width == 100:
                selected_step(B, L, width, V, dtype)
            if width == 100 and format_name == "fp32":
                sampled_step(B, L, width, V)


if __name__ == "__main__":
    main(*sys.argv[1:])
