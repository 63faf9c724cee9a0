"""RepeatNet's log-probability of every item: the scan writes the masked scores, and a combining
kernel normalizes them in place and fills in the history."""

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.catalog_scan import get_max_chunk_rows, load_lse, scan_catalog
from fastrec.kernels.launch import contiguous, launch
from fastrec.kernels.mixture import (
    BLOCK_L,
    item_lse,
    load_span,
    mode_log_probs,
    normalize_scores,
    repeat_lse,
    scan_history,
)
from fastrec.kernels.tiles import INF

BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize=["L", "V", "split_count"])
def _mix_kernel(
    out: tl.tensor,
    history: tl.tensor,
    repeat_scores: tl.tensor,
    gate: tl.tensor,
    partial_lse: tl.tensor,
    L: int,
    V: int,
    split_count: int,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out, history, repeat_scores = out + row * V, history + row * L, repeat_scores + row * L
    _, has_items, has_invalid = scan_history(history, L, V, -1)
    log_repeat, log_explore = mode_log_probs(
        gate + 2 * row, history, repeat_scores, L, V, has_items
    )
    lse, invalid_offset = (
        load_lse(partial_lse, row, split_count),
        tl.where(has_invalid, float("nan"), 0.0),
    )
    for begin in range(0, V, BLOCK):
        offsets = begin + tl.arange(0, BLOCK)
        tl.store(
            out + offsets,
            normalize_scores(tl.load(out + offsets, offsets < V), lse)
            + log_explore
            + invalid_offset,
            offsets < V,
        )
    tl.debug_barrier()
    total_lse = repeat_lse(history, repeat_scores, L, V, -1)
    for begin in range(0, L, BLOCK_L):
        items, sums, first = item_lse(history, repeat_scores, begin, L, V)
        tl.store(
            out + items, normalize_scores(sums, total_lse) + log_repeat + invalid_offset, first
        )


def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    out: Tensor,
) -> None:
    weight, bias = contiguous(weight, bias)
    row_tensors = [*contiguous(hidden, history, repeat_scores, gate), out]
    B, V = out.shape
    chunk_size = get_max_chunk_rows(V // 8, out.device)  # the bitmask has one bit for each score
    for first in range(0, B, chunk_size):
        hidden, history, repeat_scores, gate, out = (
            x[first : first + chunk_size] for x in row_tensors
        )
        partial_lse = scan_catalog(hidden, weight, bias, out, 1, history=history)
        assert partial_lse is not None
        sizes = history.shape[1], V, partial_lse.shape[1]
        launch(_mix_kernel, len(out), out, history, repeat_scores, gate, partial_lse, *sizes)


@triton.jit
def _clear_history(
    row: tl.tensor, history: tl.tensor, repeat_scores: tl.tensor, L: int, V: int
) -> None:
    tl.debug_barrier()
    for begin in range(0, L, BLOCK_L):
        items, _ = load_span(history, repeat_scores, begin, L, V)
        tl.store(row + items, 0.0, items >= 0)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["L", "V"])
def _mix_backward_kernel(
    grad_output: tl.tensor,
    out: tl.tensor,
    history: tl.tensor,
    repeat_scores: tl.tensor,
    gate: tl.tensor,
    grad_logits: tl.tensor,
    grad_scores: tl.tensor,
    grad_gate: tl.tensor,
    L: int,
    V: int,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    grad_output, out, grad_logits = grad_output + row * V, out + row * V, grad_logits + row * V
    history, repeat_scores = history + row * L, repeat_scores + row * L
    has_items = scan_history(history, L, V, -1)[1]
    log_repeat, log_explore = mode_log_probs(
        gate + 2 * row, history, repeat_scores, L, V, has_items
    )

    for begin in range(0, V, BLOCK):
        offsets = begin + tl.arange(0, BLOCK)
        is_finite = tl.load(out + offsets, offsets < V, -INF) != -INF
        tl.store(grad_logits + offsets, tl.load(grad_output + offsets, is_finite, 0.0), offsets < V)
    _clear_history(grad_logits, history, repeat_scores, L, V)
    partial_sums = tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, V, BLOCK):
        offsets = begin + tl.arange(0, BLOCK)
        partial_sums += tl.load(grad_logits + offsets, offsets < V, 0.0)
    explore_total = tl.sum(partial_sums, 0)
    for begin in range(0, V, BLOCK):
        offsets = begin + tl.arange(0, BLOCK)
        probs = tl.exp(normalize_scores(tl.load(out + offsets, offsets < V, -INF), log_explore))
        tl.store(
            grad_logits + offsets,
            tl.load(grad_logits + offsets, offsets < V) - probs * explore_total,
            offsets < V,
        )
    _clear_history(grad_logits, history, repeat_scores, L, V)

    repeat_total, total_lse = tl.zeros((), tl.float32), repeat_lse(history, repeat_scores, L, V, -1)
    for begin in range(0, L, BLOCK_L):
        items, sums, first = item_lse(history, repeat_scores, begin, L, V)
        repeat_total += tl.sum(tl.load(grad_output + items, first & (sums != -INF), 0.0), 0)
    for begin in range(0, L, BLOCK_L):
        items, scores = load_span(history, repeat_scores, begin, L, V)
        sums = item_lse(history, repeat_scores, begin, L, V)[1]
        item_grads = tl.load(grad_output + items, items >= 0, 0.0) * tl.exp(
            normalize_scores(scores, sums)
        )
        positions = begin + tl.arange(0, BLOCK_L)
        score_grads = item_grads - repeat_total * tl.exp(normalize_scores(scores, total_lse))
        tl.store(grad_scores + row * L + positions, score_grads, positions < L)
    gate_grad = repeat_total * tl.exp(log_explore) - explore_total * tl.exp(log_repeat)
    tl.store(grad_gate + 2 * row, gate_grad)
    tl.store(grad_gate + 2 * row + 1, -gate_grad)


def backward(
    grad_output: Tensor,
    out: Tensor,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    grads: list[Tensor],
) -> None:
    """Fills `grads` with the gradients of the logits, `repeat_scores` and `gate`."""
    inputs = contiguous(grad_output, out, history, repeat_scores, gate)
    launch(_mix_backward_kernel, len(out), *inputs, *grads, history.shape[1], out.shape[1])
