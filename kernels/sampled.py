"""Ranking losses over sampled items. One kernel masks and activates a row's scores, takes their
loss and overwrites them with its slopes; csrc/cpu/ranking.h derives the terms. The products around
it are too small to gain from tiles of their own, and are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import contiguous, get_scratch_bytes, launch
from fastrec.kernels.tiles import INF, INITIAL_MAX

BLOCK = tl.constexpr(1024)
CROSS_ENTROPY, BPR, TOP1, BPR_MAX, TOP1_MAX = map(tl.constexpr, range(5))


@triton.jit
def _logistic(x: tl.tensor) -> tl.tuple:
    """sigmoid(x), its slope, and softplus(x)."""
    tail = tl.exp(-tl.abs(x))
    share = 1 / (1 + tail)
    log1p = tl.where(tail < 2.0**-8, tail * (1 - tail * (0.5 - tail / 3)), tl.log(1 + tail))
    return tl.where(x < 0, tail * share, share), tail * share * share, tl.where(x > 0, x, 0) + log1p


@triton.jit
def _activated(x: tl.tensor, elu: float, TANH: tl.constexpr) -> tl.tensor:
    if TANH:
        return 2 * _logistic(2 * x)[0] - 1
    else:
        return tl.where((x > 0) | (elu == 0), x, elu * (tl.exp(x) - 1))


@triton.jit
def _activation_slope(y: tl.tensor, elu: float, TANH: tl.constexpr) -> tl.tensor:
    if TANH:
        return 1 - y * y
    else:
        return tl.where((y > 0) | (elu == 0), 1.0, y + elu)


@triton.jit
def _terms(
    r: tl.tensor, p: tl.tensor, high: tl.tensor, regularization: float, LOSS: tl.constexpr
) -> tl.tuple:
    """The weight, value, pull, penalty and rest of each negative. All are 0 for r = -inf."""
    live, zero = r != -INF, tl.zeros_like(r)
    weight, value, pull, penalty, rest = tl.exp(r - high), zero, zero, zero, zero
    r = tl.where(live, r, 0.0)
    if (LOSS == BPR) | (LOSS == TOP1):
        weight = live.to(tl.float32)
    if LOSS == BPR:
        pull, _, value = _logistic(r - p)
    elif LOSS == BPR_MAX:
        low = tl.minimum(p, high)
        value = 1 / (tl.exp(tl.minimum(low - r, 80.0)) + tl.exp(low - p))
        pull = value * tl.exp(low - p) * value
        penalty = regularization * weight * r * r
        rest = 2 * regularization * weight * r + penalty
    elif LOSS != CROSS_ENTROPY:
        gap, size = _logistic(r - p), _logistic(r * r)
        value, pull, rest = weight * (gap[0] + size[0]), weight * gap[1], weight * size[1] * r * 2
    return weight, tl.where(live, value, 0.0), tl.where(live, pull, 0.0), penalty, rest


@triton.jit(do_not_specialize=["first_row", "first", "N", "L"])
def _ranking_kernel(
    scores: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    exclude: tl.tensor,
    items: tl.tensor,
    scale: tl.tensor,
    losses: tl.tensor,
    pulls: tl.tensor,
    first_row: int,
    first: int,
    N: int,
    L: int,
    D: int,
    elu: float,
    regularization: float,
    LOSS: tl.constexpr,
    TANH: tl.constexpr,
) -> None:
    """`scores` has the sampled rows from `first` on. `pulls` gets the positives' slopes."""
    row, places = first_row + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores += tl.program_id(0).to(tl.int64) * (N - first) - first
    parts = tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, D, BLOCK):
        at, inside = row * D + begin + places, begin + places < D
        parts += tl.load(hidden + at, inside, 0.0) * tl.load(rows + at, inside, 0.0)
    p, counted = tl.sum(parts, 0), tl.load(items + row) >= 0
    if offsets is not None:
        p += tl.load(offsets + row)
    p = tl.where(counted, _activated(p, elu, TANH), 0.0)

    highs = tl.full((BLOCK,), INITIAL_MAX, tl.float32)
    for begin in range(first, N, BLOCK):
        columns = begin + places
        item, r = tl.load(items + columns, columns < N, -1), tl.load(scores + columns, columns < N)
        if offsets is not None:
            r += tl.load(offsets + columns, columns < N)
        live = counted & (item >= 0) & (columns != row) & (r != -INF)
        if exclude is not None:
            for i in range(L):
                live &= item != tl.load(exclude + row * L + i)
        r = tl.where(live, _activated(r, elu, TANH), -INF)
        tl.store(scores + columns, r, columns < N)
        highs = tl.where(r > highs, r, highs)
    high = tl.max(highs, 0)
    tl.debug_barrier()

    weights, values = tl.zeros_like(highs), tl.zeros_like(highs)
    pulled, penalties = tl.zeros_like(highs), tl.zeros_like(highs)
    for begin in range(first, N, BLOCK):
        r = tl.load(scores + begin + places, begin + places < N, -INF)
        t = _terms(r, p, high, regularization, LOSS)
        weights, values, pulled = weights + t[0], values + t[1], pulled + t[2]
        penalties += t[3]
    total, value, pull = tl.sum(weights, 0), tl.sum(values, 0), tl.sum(pulled, 0)
    share, zero = 1 / total, tl.zeros_like(total)
    if LOSS == CROSS_ENTROPY:
        pull, _, loss = _logistic(high - p + tl.log(total))
        factors = pull * share, zero, zero
    elif LOSS == BPR_MAX:
        penalty = tl.sum(penalties, 0) * share
        loss, pull = tl.maximum(high - p, 0.0) - tl.log(value * share) + penalty, pull / value
        factors = (1 - penalty) * share, -1 / value, 1 / value
    else:
        loss, pull, softmax = value * share, pull * share, share if LOSS == TOP1_MAX else zero
        factors = -loss * softmax, softmax, share
    tl.store(losses + row, tl.where(total == 0, 0.0, loss))
    if pulls is not None:
        factor = tl.load(scale + row)
        pull *= -factor * _activation_slope(p, elu, TANH)
        tl.store(pulls + row, tl.where(total == 0, 0.0, pull))
        for begin in range(first, N, BLOCK):
            columns = begin + places
            r = tl.load(scores + columns, columns < N, -INF)
            t = _terms(r, p, high, regularization, LOSS)
            slope = t[0] * factors[0] + t[1] * factors[1] + t[2] * factors[2] + t[4] * share
            slope *= factor * _activation_slope(r, elu, TANH)
            tl.store(scores + columns, tl.where(r == -INF, 0.0, slope), columns < N)


def forward(
    hidden: Tensor,
    rows: Tensor,
    offsets: Tensor | None,
    exclude: Tensor | None,
    items: Tensor,
    scale: Tensor,
    losses: Tensor,
    grads: list[Tensor | None],
    ranking: tuple[bool, int, float, bool, float],
) -> None:
    """Fills `losses` and the gradients. See `ops.sampled._sampled`."""
    grad_hidden, grad_rows, grad_offsets = grads
    in_batch, loss, elu, tanh, regularization = ranking
    (B, D), N = hidden.shape, len(rows)
    first, L = 0 if in_batch else B, 0 if exclude is None else exclude.shape[1]
    hidden = hidden.masked_fill(items[:B, None] < 0, 0)
    inputs = contiguous(hidden, rows, offsets, exclude if L else None, items, scale)
    needed = any(x is not None for x in grads)
    pulls = torch.empty_like(losses) if needed else None
    if grad_rows is not None:
        grad_rows[:first].zero_()
    if grad_offsets is not None:
        grad_offsets.zero_()
    size = get_scratch_bytes(hidden.device) // (4 * N) + 1
    for begin in range(0, B, size):
        part = hidden[begin : begin + size]
        scores = part @ rows[first:].T
        numbers = begin, first, N, L, D, elu, regularization
        launch(
            _ranking_kernel,
            len(part),
            scores,
            *inputs,
            losses,
            pulls,
            *numbers,
            LOSS=loss,
            TANH=tanh,
        )
        if grad_hidden is not None:
            torch.mm(scores, rows[first:], out=grad_hidden[begin : begin + size])
        if grad_rows is not None:
            grad_rows[first:].addmm_(scores.T, part, beta=int(begin > 0))
        if grad_offsets is not None:
            grad_offsets[first:] += scores.sum(0)
    if pulls is not None:
        for grad, other in ((grad_hidden, rows[:B]), (grad_rows, hidden)):
            if grad is not None:
                grad[:B].addcmul_(pulls[:, None], other)
        if grad_offsets is not None:
            grad_offsets[:B] += pulls
