"""Additive attention over spans of a ragged batch, all heads in one launch.

The tanh of a (row, event) pair is never stored. Going backward, one kernel walks each row's events
and one each event's rows, so that nothing is added atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import contiguous, launch
from fastrec.kernels.tiles import INF, INITIAL_MAX

PAIRS, COLUMNS = tl.constexpr(16), tl.constexpr(128)  # the shape of a block


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def _gather(
    matrix: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, width: int
) -> tl.tensor:
    mask = valid[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def _row(matrix: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    return tl.load(matrix + row * width + columns, columns < width, 0.0).to(tl.float32)[None, :]


@triton.jit
def _span(
    start: tl.tensor, stop: tl.tensor, row: tl.tensor, valid: tl.tensor, T: int, L: int
) -> tl.tuple:
    """A row's first event and its number of events, which is 0 if the span is invalid."""
    first, end = (
        tl.load(start + row, valid, 0).to(tl.int64),
        tl.load(stop + row, valid, 0).to(tl.int64),
    )
    before = tl.maximum(row - 1, 0)
    falls = (first < tl.load(start + before, valid, 0)) | (end < tl.load(stop + before, valid, 0))
    bad = falls | (first < 0) | (end < first) | (end > T) | (end - first > L)
    return first, tl.where(bad, 0, end - first).to(tl.int32), bad


@triton.jit
def _lse(scores: tl.tensor, count: tl.tensor) -> tl.tensor:
    high, total = tl.full((), INITIAL_MAX, tl.float32), tl.zeros((), tl.float32)
    for begin in range(0, count, COLUMNS):
        at = begin + tl.arange(0, COLUMNS)
        x = tl.load(scores + at, at < count, -INF)
        higher = tl.maximum(high, tl.max(x, 0))
        high, total = higher, total * tl.exp(high - higher) + tl.sum(tl.exp(x - higher), 0)
    return high + tl.log(total)


@triton.jit(do_not_specialize=["T", "L"])
def _forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    vector: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scores: tl.tensor,
    context: tl.tensor,
    T: int,
    L: int,
    A: tl.constexpr,
    P: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, head, scores = index // A, index % A, scores + index * L
    first, count, bad = _span(start, stop, row, row >= 0, T, L)
    poison = tl.where(bad, float("nan"), 0.0)
    for begin in range(0, count, PAIRS):
        at, terms = begin + tl.arange(0, PAIRS), tl.zeros((PAIRS, COLUMNS), tl.float32)
        for offset in range(0, H, COLUMNS):
            columns = offset + tl.arange(0, COLUMNS)
            keys = _gather(key, (first + at) * A + head, at < count, columns, H)
            terms += _row(vector, head, columns, H) * _tanh(_row(query, index, columns, H) + keys)
        tl.store(scores + at, tl.sum(terms, 1), at < count)
    for begin in range(count, L, COLUMNS):
        rest = begin + tl.arange(0, COLUMNS)
        tl.store(scores + rest, poison - INF, rest < L)
    tl.debug_barrier()
    if head < P:
        lse = _lse(scores, count)
        for offset in range(0, C, COLUMNS):
            columns, terms = offset + tl.arange(0, COLUMNS), tl.zeros((PAIRS, COLUMNS), tl.float32)
            for begin in range(0, count, PAIRS):
                at = begin + tl.arange(0, PAIRS)
                weights = tl.exp(tl.load(scores + at, at < count, -INF) - lse)
                terms += weights[:, None] * _gather(values, first + at, at < count, columns, C)
            tl.store(
                context + (row * P + head) * C + columns, tl.sum(terms, 0) + poison, columns < C
            )


@triton.jit(do_not_specialize=["T", "L"])
def _rows_backward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    vector: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scores: tl.tensor,
    grad_scores: tl.tensor,
    grad_context: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    grad_query: tl.tensor,
    grad_vector: tl.tensor,
    T: int,
    L: int,
    A: tl.constexpr,
    P: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Leaves each pair's softmax weight in `weights`, and its score's gradient in `slopes`."""
    index = tl.program_id(0).to(tl.int64)
    row, head = index // A, index % A
    scores, grad_scores = scores + index * L, grad_scores + index * L
    weights, slopes = weights + index * L, slopes + index * L
    first, count, _ = _span(start, stop, row, row >= 0, T, L)
    pooled = tl.where(head < P, count, 0)
    lse, mean = _lse(scores, pooled), tl.zeros((), tl.float32)
    for begin in range(0, pooled, PAIRS):
        at, terms = begin + tl.arange(0, PAIRS), tl.zeros((PAIRS, COLUMNS), tl.float32)
        for offset in range(0, C, COLUMNS):
            columns = offset + tl.arange(0, COLUMNS)
            upstream = _row(grad_context, row * P + head, columns, C)
            terms += upstream * _gather(values, first + at, at < count, columns, C)
        weight, alignment = tl.exp(tl.load(scores + at, at < count, -INF) - lse), tl.sum(terms, 1)
        mean += tl.sum(weight * alignment, 0)
        tl.store(weights + at, weight, at < count)
        tl.store(slopes + at, alignment, at < count)
    tl.debug_barrier()
    for begin in range(0, count, COLUMNS):
        each = begin + tl.arange(0, COLUMNS)
        centred = tl.load(slopes + each, each < pooled, 0.0) - mean
        through = tl.load(weights + each, each < pooled, 0.0) * centred
        tl.store(slopes + each, tl.load(grad_scores + each, each < count) + through, each < count)
    tl.debug_barrier()
    for offset in range(0, H, COLUMNS):
        columns = offset + tl.arange(0, COLUMNS)
        inner, outer = (
            tl.zeros((PAIRS, COLUMNS), tl.float32),
            tl.zeros((PAIRS, COLUMNS), tl.float32),
        )
        for begin in range(0, count, PAIRS):
            at = begin + tl.arange(0, PAIRS)
            keys = _gather(key, (first + at) * A + head, at < count, columns, H)
            t = _tanh(_row(query, index, columns, H) + keys)
            slope = tl.load(slopes + at, at < count, 0.0)[:, None]
            inner, outer = inner + slope * (1 - t * t), outer + slope * t
        inner *= _row(vector, head, columns, H)
        tl.store(grad_query + index * H + columns, tl.sum(inner, 0), columns < H)
        tl.store(grad_vector + index * H + columns, tl.sum(outer, 0), columns < H)


@triton.jit
def _count_up_to(rising: tl.tensor, size: int, value: tl.tensor) -> tl.tensor:
    low = tl.zeros((), tl.int64)
    high = low + size
    while low < high:
        middle = (low + high) // 2
        below = tl.load(rising + middle) <= value
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
    return low


@triton.jit
def _pairs(
    start: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    event: tl.tensor,
    T: int,
    L: int,
) -> tl.tuple:
    """The event's place in each row's span, and whether it has one."""
    first, count, _ = _span(start, stop, rows, rows < end, T, L)
    return event - first, (event >= first) & (event - first < count)


@triton.jit(do_not_specialize=["B", "T", "L"])
def _events_backward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    vector: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    grad_context: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    grad_key: tl.tensor,
    grad_values: tl.tensor,
    B: int,
    T: int,
    L: int,
    A: tl.constexpr,
    P: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    event, head = index // A, index % A
    low, end = _count_up_to(stop, B, event), _count_up_to(start, B, event)
    for offset in range(0, H, COLUMNS):
        columns, terms = offset + tl.arange(0, COLUMNS), tl.zeros((PAIRS, COLUMNS), tl.float32)
        for begin in range(low, end, PAIRS):
            rows = begin + tl.arange(0, PAIRS).to(tl.int64)
            places, valid = _pairs(start, stop, rows, end, event, T, L)
            t = _tanh(
                _gather(query, rows * A + head, valid, columns, H) + _row(key, index, columns, H)
            )
            terms += tl.load(slopes + (rows * A + head) * L + places, valid, 0.0)[:, None] * (
                1 - t * t
            )
        terms *= _row(vector, head, columns, H)
        tl.store(grad_key + index * H + columns, tl.sum(terms, 0), columns < H)
    for offset in range(0, tl.where(head < P, C, 0), COLUMNS):
        columns, terms = offset + tl.arange(0, COLUMNS), tl.zeros((PAIRS, COLUMNS), tl.float32)
        for begin in range(low, end, PAIRS):
            rows = begin + tl.arange(0, PAIRS).to(tl.int64)
            places, valid = _pairs(start, stop, rows, end, event, T, L)
            weight = tl.load(weights + (rows * A + head) * L + places, valid, 0.0)
            terms += weight[:, None] * _gather(grad_context, rows * P + head, valid, columns, C)
        tl.store(grad_values + (event * P + head) * C + columns, tl.sum(terms, 0), columns < C)


def forward(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    scores: Tensor,
    context: Tensor,
) -> None:
    (B, A, H), (_, P, C) = query.shape, context.shape
    inputs = contiguous(query, key, vector, values, start, stop)
    launch(_forward_kernel, B * A, *inputs, scores, context, len(key), scores.shape[2], A, P, H, C)


def backward(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    scores: Tensor,
    grad_scores: Tensor,
    grad_context: Tensor,
) -> list[Tensor]:
    """The gradients of `query`, `key`, `vector` and `values`, in float32."""
    (B, A, H), (_, P, C), T = query.shape, grad_context.shape, len(key)
    *inputs, values, start, stop = contiguous(query, key, vector, values, start, stop)
    upstream = contiguous(scores, grad_scores, grad_context)
    weights, slopes, grad_query, grad_vector, grad_key, grad_values = (
        query.new_empty(shape, dtype=torch.float32)
        for shape in (scores.shape, scores.shape, query.shape, query.shape, key.shape, (T, P, C))
    )
    sizes = T, scores.shape[2], A, P, H, C
    outputs = weights, slopes, grad_query, grad_vector
    launch(_rows_backward_kernel, B * A, *inputs, values, start, stop, *upstream, *outputs, *sizes)
    rest = upstream[2], weights, slopes, grad_key, grad_values
    launch(_events_backward_kernel, T * A, *inputs, start, stop, *rest, B, *sizes)
    return [grad_query, grad_key, grad_vector.sum(0), grad_values.sum(1)]
