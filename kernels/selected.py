"""The partial derivatives of `ops.selected`'s sum.

The weight's has a program for each block, over the sorted places that chose it: no atomics, and the
same bits each time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import contiguous, launch

LINES = tl.constexpr(16)  # of the weight, or places that chose one, at a time
COLUMNS = tl.constexpr(64)


@triton.jit(do_not_specialize=["A", "K"])
def _rows_kernel(
    weight: tl.tensor,
    chosen: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    by_x: tl.tensor,
    by_values: tl.tensor,
    A: int,
    K: tl.int64,
    E: tl.constexpr,
    D: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    for column in range(0, D, COLUMNS):
        d, total = column + tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, A * E, LINES):
            line = first + tl.arange(0, LINES)
            inside, place = line < A * E, b * A * E + line
            k = tl.load(chosen + b * A + line // E, inside, -1).to(tl.int64)
            real = (k >= 0) & (k < K)
            at = (k * E + line % E)[:, None] * D + d[None, :]
            tile = tl.load(weight + at, real[:, None] & (d < D)[None, :], 0.0).to(tl.float32)
            if by_x is not None:
                total += tl.sum(
                    tl.load(values + place, real, 0.0).to(tl.float32)[:, None] * tile, 0
                )
            if by_values is not None:
                dots = tl.sum(tile * tl.load(x + b * D + d, d < D, 0.0).to(tl.float32)[None, :], 1)
                dots += tl.load(by_values + place, inside & (column > 0), 0.0)
                tl.debug_barrier()  # threads that hold copies of an entry have all read it
                tl.store(by_values + place, tl.where(real, dots, 0.0), inside)
        if by_x is not None:
            tl.store(by_x + b * D + d, total, d < D)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["A"])
def _blocks_kernel(
    x: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    by_weight: tl.tensor,
    A: int,
    E: tl.constexpr,
    D: tl.constexpr,
) -> None:
    strips, program = tl.cdiv(D, COLUMNS), tl.program_id(0).to(tl.int64)
    line, d = program // strips, program % strips * COLUMNS + tl.arange(0, COLUMNS)
    stop, total = tl.load(bounds + line // E + 1), tl.zeros((COLUMNS,), tl.float32)
    for first in range(tl.load(bounds + line // E), stop, LINES):
        inside = first + tl.arange(0, LINES) < stop
        place = tl.load(order + first + tl.arange(0, LINES), inside, 0)
        at, both = (place // A)[:, None] * D + d[None, :], inside[:, None] & (d < D)[None, :]
        factors = tl.load(values + place * E + line % E, inside, 0.0).to(tl.float32)
        total += tl.sum(factors[:, None] * tl.load(x + at, both, 0.0).to(tl.float32), 0)
    tl.store(by_weight + line * D + d, total, d < D)


def partials(
    x: Tensor | None,
    values: Tensor | None,
    weight: Tensor,
    chosen: Tensor,
    by_x: Tensor | None,
    by_values: Tensor | None,
    by_weight: Tensor | None,
) -> None:
    """Fills those of the last three that are given."""
    x, values, weight, chosen = contiguous(x, values, weight, chosen)
    (B, A), (K, E, D) = chosen.shape, weight.shape
    if by_x is not None or by_values is not None:
        launch(_rows_kernel, B, weight, chosen, x, values, by_x, by_values, A, K, E, D, num_warps=2)
    if by_weight is not None:
        blocks, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(blocks, torch.arange(K + 1, device=blocks.device))
        programs = K * E * triton.cdiv(D, COLUMNS.value)
        launch(_blocks_kernel, programs, x, values, order, bounds, by_weight, A, E, D, num_warps=2)
