"""The catalog loss on cuBLAS, for widths whose tiles do not fit in registers.

For each chunk of rows, one matmul writes the logits, one kernel replaces them with their gradient,
and two matmuls reduce that: three matmuls, where the fused loss needs four.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import ceil_div, contiguous, get_scratch_bytes, launch, round_up
from fastrec.kernels.loss_kinds import (
    EXPLORE,
    add_repeat_loss,
    classify_row,
    finalize_loss,
)
from fastrec.kernels.mixture import BLOCK_L
from fastrec.kernels.tiles import FP16_PROB_SCALE, INF, INITIAL_MAX, LN2, LOG2E

BLOCK_V = tl.constexpr(8192)


@triton.jit
def _load_logits(
    logits_ptr: tl.tensor, bias_ptr: tl.tensor, items: tl.tensor, V: int, stride: int
) -> tl.tensor:
    """Return base-2 logits. The mask on `stride`, a multiple of 16, allows vector loads."""
    logits = tl.load(logits_ptr + items, items < stride).to(tl.float32)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + items, items < V).to(tl.float32)
    return tl.where(items < V, logits * LOG2E, -INF)


@triton.jit(do_not_specialize=["first_row", "scale_stride", "L", "V", "D", "ignore_index"])
def _softmax_gradient_kernel(
    logits_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    history_ptr: tl.tensor,
    target_ptr: tl.tensor,
    repeat_scores_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    first_row: int,
    scale_stride: int,
    stride: int,
    L: int,
    V: int,
    D: int,
    ignore_index: tl.int64,
    NEEDS_GRAD: tl.constexpr,
) -> None:
    """Write one row's loss, and replace its logits with the gradient of scale * loss / unit."""
    row = first_row + tl.program_id(0).to(tl.int64)
    logits_ptr += tl.program_id(0).to(tl.int64) * stride
    history_ptr += row * L
    target = tl.load(target_ptr + row).to(tl.int64)
    kind = classify_row(history_ptr, L, V, target, ignore_index, gate_ptr is not None)
    is_active = kind >= EXPLORE
    for begin in range(0, tl.where(is_active, L, 0), BLOCK_L):
        positions = begin + tl.arange(0, BLOCK_L)
        seen = tl.load(history_ptr + positions, positions < L, -1)
        tl.store(logits_ptr + seen, -INF, seen >= 0)
    tl.debug_barrier()

    # Each group of 8 adjacent logits is in one thread, so the loop has no communication.
    offsets = tl.arange(0, BLOCK_V // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    maxima = tl.full((BLOCK_V // 8,), INITIAL_MAX, tl.float32)
    sums = tl.zeros((BLOCK_V // 8,), tl.float32)
    for begin in tl.range(0, tl.where(is_active, V, 0), BLOCK_V, loop_unroll_factor=2):
        logits = _load_logits(logits_ptr, bias_ptr, begin + offsets, V, stride)
        new_maxima = tl.maximum(maxima, tl.max(logits, 1))
        sums = sums * tl.exp2(maxima - new_maxima) + tl.sum(
            tl.exp2(logits - new_maxima[:, None]), 1
        )
        maxima = new_maxima
    row_max = tl.max(maxima, 0)
    log_sum = tl.log2(tl.sum(sums * tl.exp2(maxima - row_max), 0))
    has_gradient = is_active & (log_sum != -INF)
    target_logit = _load_logits(logits_ptr, bias_ptr, tl.where(is_active, target, 0), V, stride)
    loss = tl.where(has_gradient, (row_max - target_logit + log_sum) * LN2, INF)
    scale = tl.load(scale_ptr + row * scale_stride)
    if gate_ptr is not None:
        loss = add_repeat_loss(
            loss,
            kind,
            target,
            history_ptr,
            repeat_scores_ptr + row * L,
            gate_ptr + 2 * row,
            grad_scores_ptr + row * L,
            grad_gate_ptr + 2 * row,
            scale,
            L,
            V,
        )
    tl.store(losses_ptr + row, finalize_loss(loss, kind))
    tl.store(lse_ptr + row, (row_max + log_sum) * LN2)
    tl.debug_barrier()

    if NEEDS_GRAD:
        if unit_ptr is not None:
            scale /= tl.load(unit_ptr)
        target = tl.where(kind == EXPLORE, target, -1).to(tl.int32)
        # In reverse, so that the part of the row which the L2 cache still holds is read first.
        for index in tl.range(tl.cdiv(V, BLOCK_V), 0, -1, loop_unroll_factor=2):
            items = (index - 1) * BLOCK_V + offsets
            probs = tl.exp2(
                _load_logits(logits_ptr, bias_ptr, items, V, stride) - row_max - log_sum
            )
            grad_logits = tl.where(items == target, probs - 1, probs) * scale
            tl.store(logits_ptr + items, tl.where(has_gradient, grad_logits, 0.0), items < stride)
        # The query of a row without gradient may hold NaN, which a product with zero would keep.
        for begin in range(0, tl.where(has_gradient, 0, D), 1024):
            columns = begin + tl.arange(0, 1024)
            tl.store(queries_ptr + row * D + columns, 0.0, columns < D)


def _write_matmul(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
    """Write or add left @ right to `out`, whose dtype is that of the operands or float32."""
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(accumulate))
    elif out.is_cuda:
        torch.addmm(out, left, right, beta=int(accumulate), out_dtype=out.dtype, out=out)
    else:  # torch has no mixed-precision matmul for the interpreter's CPU tensors
        out.addmm_(left.float(), right.float(), beta=int(accumulate))


def compute_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    history: Tensor,
    target: Tensor,
    scale: Tensor,
    ignore_index: int,
    needs_grad: list[bool],
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return what `ops._sweep.sweep_nll` describes. `dtype` is that of the matmuls."""
    bias, repeat_scores, gate, history, target = contiguous(
        bias, repeat_scores, gate, history, target
    )
    B, L = history.shape
    V, D = weight.shape
    table = weight.to(dtype)
    queries = hidden.to(dtype, copy=True, memory_format=torch.contiguous_format)
    stride = round_up(V, 64)
    # Each further chunk reads and writes the table's gradient, so a chunk gets twice the memory.
    max_rows = max(2 * get_scratch_bytes(hidden.device) // (stride * dtype.itemsize), 1)
    chunk_count = max(ceil_div(B, max_rows), 1)
    chunk_size = max(min(round_up(ceil_div(B, chunk_count), 64), max_rows, B), 1)
    buffer = queries.new_empty(chunk_size, stride)

    losses = hidden.new_empty(B, dtype=torch.float32)
    lse = torch.empty_like(losses)
    result_dtype = torch.bfloat16 if weight.dtype == dtype == torch.bfloat16 else torch.float32
    grad_dtype = result_dtype if chunk_count == 1 else torch.float32
    grad_hidden = losses.new_empty(B, D) if needs_grad[0] else None
    grad_weight = losses.new_empty(V, D, dtype=grad_dtype) if needs_grad[1] else None
    grad_bias = losses.new_zeros(V) if needs_grad[2] else None
    grad_scores = None if gate is None else losses.new_empty(B, L)
    grad_gate = None if gate is None else losses.new_empty(B, 2)
    unit = None  # gradients in float16 are held in this unit, so that any scale fits its range
    if dtype == torch.float16 and B:
        unit = scale.abs().amax().clamp(min=1e-30) / FP16_PROB_SCALE.value

    for first in range(0, max(B, 1), chunk_size):
        rows = slice(first, min(first + chunk_size, B))
        logits = buffer[: rows.stop - first, :V]
        _write_matmul(logits, queries[rows], table.T)
        launch(
            _softmax_gradient_kernel,
            rows.stop - first,
            buffer,
            queries_ptr=queries,
            bias_ptr=bias,
            history_ptr=history,
            target_ptr=target,
            repeat_scores_ptr=repeat_scores,
            gate_ptr=gate,
            scale_ptr=scale,
            unit_ptr=unit,
            losses_ptr=losses,
            lse_ptr=lse,
            grad_scores_ptr=grad_scores,
            grad_gate_ptr=grad_gate,
            first_row=first,
            scale_stride=scale.stride(0) if scale.ndim else 0,
            stride=stride,
            L=L,
            V=V,
            D=D,
            ignore_index=ignore_index,
            NEEDS_GRAD=any(needs_grad[:3]),
            num_warps=16,
            maxnreg=128,
        )
        if grad_hidden is not None:
            _write_matmul(grad_hidden[rows], logits, table)
        if grad_weight is not None:
            _write_matmul(grad_weight, logits.T, queries[rows], accumulate=first > 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=torch.float32)

    grad_weight = None if grad_weight is None else grad_weight.to(result_dtype)
    catalog_grads = [x for x in (grad_hidden, grad_weight, grad_bias) if x is not None]
    if unit is not None:
        catalog_grads = [x.mul_(unit) for x in catalog_grads]
    mixture_grads = zip((grad_scores, grad_gate), needs_grad[3:], strict=True)
    return [
        losses,
        lse,
        *catalog_grads,
        *(x for x, need in mixture_grads if need and x is not None),
    ]
