"""An optimiser's step on a whole tensor, or on the rows that a sparse gradient names.

The rows are sorted, and the first program of each run of equal rows sums the run. That takes no
atomics and no wait for the device, and gives the same bits each time.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import launch

RUN = tl.constexpr(8)  # duplicates that are summed at a time


@triton.jit(do_not_specialize=["count", "V"])
def _update_kernel(
    weight: tl.tensor,
    squares: tl.tensor,
    moment: tl.tensor,
    grad: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    count: int,
    V: tl.int64,
    D: tl.int64,
    lr: float,
    momentum: float,
    decay: float,
    fresh: float,
    eps: float,
    weight_decay: float,
    ADAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `rows`, the tensor is one row."""
    blocks, program = tl.cdiv(D, BLOCK), tl.program_id(0).to(tl.int64)
    place, at = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = at < D
    if rows is None:
        g = tl.load(grad + at, inside)
    else:
        row = tl.load(rows + place)
        if (row == tl.load(rows + place - 1, place > 0, -1)) | (row < 0) | (row >= V):
            return
        g, more = tl.zeros((BLOCK,), tl.float32), row >= 0
        while more:
            places = place + tl.arange(0, RUN)
            same = tl.load(rows + places, places < count, -1) == row
            sources = tl.load(order + places, same, 0)[:, None] * D + at[None, :]
            g += tl.sum(tl.load(grad + sources, same[:, None] & inside[None, :], 0.0), 0)
            place, more = place + RUN, tl.sum(same.to(tl.int32), 0) == RUN
        at += row * D
    total, before, value = tl.load(squares + at, inside), 0.0, tl.load(weight + at, inside)
    if weight_decay != 0:
        g += weight_decay * value
    if moment is not None:
        before = tl.load(moment + at, inside)
    if ADAM:
        total = decay * total + fresh * g * g
        after = before + (1 - momentum) * (g - before)
        change = -lr * after / (tl.sqrt_rn(total) + eps)
    else:
        total += g * g
        after = momentum * before - lr * g / tl.sqrt_rn(total + eps)
        change = after
    tl.debug_barrier()  # threads that hold copies of an entry have all read it
    tl.store(squares + at, total, inside)
    tl.store(weight + at, value + change, inside)
    if moment is not None:
        tl.store(moment + at, after, inside)


def step(
    weight: Tensor,
    squares: Tensor,
    moment: Tensor | None,
    grad: Tensor,
    rows: Tensor | None,
    adam: bool,
    lr: float,
    momentum: float,
    decay: float,
    eps: float,
    weight_decay: float,
) -> None:
    """See `ops._update.update`."""
    order, count, V, D, block = None, 1, 1, weight.numel(), 1024
    if rows is not None:
        (rows, order), count, V = rows.sort(stable=True), len(rows), len(weight)
        D //= V
        block = min(max(triton.next_power_of_2(D), 32), 256)
    tensors = weight, squares, moment, grad.contiguous(), rows, order
    numbers = count, V, D, lr, momentum, decay, 1 - decay, eps, weight_decay
    settings = {"ADAM": adam, "BLOCK": block, "num_warps": max(block // 256, 1)}
    launch(_update_kernel, count * triton.cdiv(D, block), *tensors, *numbers, **settings)
