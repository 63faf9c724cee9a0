"""The kinds of rows in a catalog loss, and the terms that each adds to the softmax's loss."""

import triton
import triton.language as tl

from fastrec.kernels.mixture import (
    BLOCK_L,
    load_span,
    mode_log_probs,
    normalize_scores,
    repeat_lse,
    scan_history,
)

# The last two kinds need the catalog; the target of an EXCLUDED row is masked.
IGNORED, INVALID, REPEAT, EXPLORE, EXCLUDED = (tl.constexpr(i) for i in range(5))


@triton.jit
def classify_targets(targets: tl.tensor, V: int, ignore_index: tl.tensor) -> tl.tensor:
    kinds = tl.where((targets < 0) | (targets >= V), INVALID, EXPLORE)
    return tl.where(targets == ignore_index, IGNORED, kinds)


@triton.jit
def classify_row(
    history_ptr: tl.tensor,
    L: int,
    V: int,
    target: tl.tensor,
    ignore_index: tl.tensor,
    IS_MIXTURE: tl.constexpr,
) -> tl.tensor:
    has_target, _, has_invalid = scan_history(history_ptr, L, V, target)
    kind = classify_targets(target, V, ignore_index)
    history_kind = tl.where(has_target, REPEAT if IS_MIXTURE else EXCLUDED, EXPLORE)
    return tl.where(kind == EXPLORE, tl.where(has_invalid, INVALID, history_kind), kind)


@triton.jit
def add_repeat_loss(
    explore_loss: tl.tensor,
    kind: tl.tensor,
    target: tl.tensor,
    history_ptr: tl.tensor,
    repeat_scores_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_scale: tl.tensor,
    L: int,
    V: int,
) -> tl.tensor:
    """Return one row's loss under RepeatNet's mixture. The pointers address that row.

    Stores `grad_scale` times its gradients for the repeat scores and the gate.
    """
    is_repeat = kind == REPEAT
    has_items = scan_history(history_ptr, L, V, target)[1]
    log_repeat, log_explore = mode_log_probs(
        gate_ptr, history_ptr, repeat_scores_ptr, L, V, has_items
    )
    total_lse = repeat_lse(history_ptr, repeat_scores_ptr, L, V, -1)
    target_lse = repeat_lse(history_ptr, repeat_scores_ptr, L, V, target)
    grad_gate = tl.where(kind == EXPLORE, tl.exp(log_repeat) * grad_scale, 0.0)
    grad_gate = tl.where(is_repeat, -tl.exp(log_explore) * grad_scale, grad_gate)
    tl.store(grad_gate_ptr, grad_gate)
    tl.store(grad_gate_ptr + 1, -grad_gate)
    for begin in range(0, L, BLOCK_L):
        items, scores = load_span(history_ptr, repeat_scores_ptr, begin, L, V)
        posterior = tl.where(items == target, tl.exp(normalize_scores(scores, target_lse)), 0.0)
        grad_scores = (tl.exp(normalize_scores(scores, total_lse)) - posterior) * grad_scale
        positions = begin + tl.arange(0, BLOCK_L)
        tl.store(grad_scores_ptr + positions, tl.where(is_repeat, grad_scores, 0.0), positions < L)
    repeat_loss = -normalize_scores(target_lse, total_lse) - log_repeat
    return tl.where(is_repeat, repeat_loss, explore_loss - log_explore)


@triton.jit
def finalize_loss(loss: tl.tensor, kind: tl.tensor) -> tl.tensor:
    return tl.where(kind == IGNORED, 0.0, tl.where(kind == INVALID, float("nan"), loss))
