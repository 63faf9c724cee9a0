"""Device functions on one history: the repeat softmax, its sums over equal items, the gate."""

import triton
import triton.language as tl

from fastrec.kernels.tiles import INF, INITIAL_MAX

BLOCK_L = tl.constexpr(32)  # positions at a time


@triton.jit
def load_span(history: tl.tensor, repeat_scores: tl.tensor, begin: int, L: int, V: int) -> tl.tuple:
    """Items (-1 where there is none) and their scores (-inf there)."""
    offsets = begin + tl.arange(0, BLOCK_L)
    items = tl.load(history + offsets, offsets < L, -1)
    items = tl.where((items >= 0) & (items < V), items, -1).to(tl.int32)
    return items, tl.load(repeat_scores + offsets, items >= 0, -INF).to(tl.float32)


@triton.jit
def scan_history(history: tl.tensor, L: int, V: int, target: tl.tensor) -> tl.tuple:
    """Whether the history holds the target, any item at all, and an invalid index."""
    has_target, has_items, has_invalid = (
        tl.zeros((BLOCK_L,), tl.int32),
        tl.zeros((BLOCK_L,), tl.int32),
        tl.zeros((BLOCK_L,), tl.int32),
    )
    for begin in range(0, L, BLOCK_L):
        offsets = begin + tl.arange(0, BLOCK_L)
        items = tl.load(history + offsets, offsets < L, -1)
        has_target |= ((items == target) & (items >= 0)).to(tl.int32)
        has_items |= (items >= 0).to(tl.int32)
        has_invalid |= ((items < -1) | (items >= V)).to(tl.int32)
    return tl.max(has_target, 0) > 0, tl.max(has_items, 0) > 0, tl.max(has_invalid, 0) > 0


@triton.jit
def repeat_lse(
    history: tl.tensor, repeat_scores: tl.tensor, L: int, V: int, only: tl.tensor
) -> tl.tensor:
    """Log-sum-exp of the scores at the positions of item `only`, or at all if it is negative."""
    row_max, total = tl.full((), INITIAL_MAX, tl.float32), tl.zeros((), tl.float32)
    for begin in range(0, L, BLOCK_L):
        items, scores = load_span(history, repeat_scores, begin, L, V)
        scores = tl.where((only < 0) | (items == only), scores, -INF)
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        row_max, total = (
            new_max,
            total * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max), 0),
        )
    return row_max + tl.log(total)


@triton.jit
def item_lse(history: tl.tensor, repeat_scores: tl.tensor, begin: int, L: int, V: int) -> tl.tuple:
    """The scatter-sum, as a gather. For a span of positions: the item, the log-sum-exp over all
    positions that hold it, and whether this is the first of them."""
    items, _ = load_span(history, repeat_scores, begin, L, V)
    row_max, total = tl.full((BLOCK_L,), INITIAL_MAX, tl.float32), tl.zeros((BLOCK_L,), tl.float32)
    first, positions = items >= 0, tl.arange(0, BLOCK_L)
    for other in range(0, L, BLOCK_L):
        others, scores = load_span(history, repeat_scores, other, L, V)
        same = items[:, None] == others[None, :]
        earlier = same & (other + positions[None, :] < begin + positions[:, None])
        first &= tl.max(earlier.to(tl.int32), 1) == 0
        shared = tl.where(same, scores[None, :], -INF)
        new_max = tl.maximum(row_max, tl.max(shared, 1))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(shared - new_max[:, None]), 1)
        row_max = new_max
    return items, row_max + tl.log(total), first


@triton.jit
def mode_log_probs(
    gate: tl.tensor,
    history: tl.tensor,
    repeat_scores: tl.tensor,
    L: int,
    V: int,
    has_items: tl.tensor,
) -> tl.tuple:
    """log P(repeat) and log P(explore). A mode with no item to offer is closed."""
    distinct = tl.zeros((), tl.int32)
    for begin in range(0, tl.where(L >= V, L, 0), BLOCK_L):
        distinct += tl.sum(item_lse(history, repeat_scores, begin, L, V)[2].to(tl.int32), 0)
    repeat = tl.where(has_items, tl.load(gate).to(tl.float32), -INF)
    explore = tl.where(distinct == V, -INF, tl.load(gate + 1).to(tl.float32))
    row_max = tl.maximum(repeat, explore)
    lse = tl.log(tl.exp(repeat - row_max) + tl.exp(explore - row_max))
    return repeat - row_max - lse, explore - row_max - lse


@triton.jit
def normalize_scores(scores: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """scores - lse, where -inf stays -inf even if nothing else is left."""
    return tl.where(scores == -INF, -INF, scores - lse)
