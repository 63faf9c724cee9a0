"""Additive attention over many prefixes of a ragged batch at once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastrec.ops import _native
from fastrec.ops._checks import (
    INDICES,
    Signature,
    check_count,
    is_tracing,
    product_dtype,
    result_dtype,
)
from fastrec.ops._dispatch import choose, first_order, launcher, named, without_autocast
from fastrec.ops._reference import masked_log_softmax

TILE = 1 << 24  # tanh values held at a time on the tiled route


def _reference(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    window: int,
    pooled: int,
) -> tuple[Tensor, Tensor]:
    wide = result_dtype(query.dtype)
    events = start[:, None] + torch.arange(window, device=start.device)
    outside = events >= stop[:, None]
    bad = _bad_spans(start, stop, key.shape[0], window)[:, None, None]
    events = events.masked_fill(outside | bad[:, 0], key.shape[0])
    key, values = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]).to(wide) for x in (key, values))
    scores = ((query.to(wide)[:, None] + key[events]).tanh() * vector.to(wide)).sum(3).mT
    scores = scores.masked_fill(outside[:, None], -torch.inf)
    context = masked_log_softmax(scores[:, :pooled], outside[:, None]).exp() @ values[events]
    return scores.masked_fill(bad, torch.nan), context.masked_fill(bad, torch.nan)


def _tiled(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    window: int,
    pooled: int,
) -> tuple[Tensor, Tensor]:
    """The reference on a few rows at a time, each computed again going backward."""
    rows = max(TILE // max(window * key.shape[1] * key.shape[2], 1), 1)
    parts = [
        checkpoint(_reference, q, key, vector, values, *span, window, pooled, use_reentrant=False)
        for q, *span in zip(query.split(rows), start.split(rows), stop.split(rows), strict=True)
    ]
    return torch.cat([scores for scores, _ in parts]), torch.cat([context for _, context in parts])


def _bad_spans(start: Tensor, stop: Tensor, events: int, window: int) -> Tensor:
    falls = (start.diff(prepend=start[:1]) < 0) | (stop.diff(prepend=stop[:1]) < 0)
    return falls | (start < 0) | (stop < start) | (stop > events) | (stop - start > window)


def _results(
    query: Tensor, key: Tensor, vector: Tensor, values: Tensor, *rest: Any
) -> list[Tensor]:
    *_, window, pooled, _ = rest
    shapes = (*query.shape[:2], window), (query.shape[0], pooled, values.shape[1])
    return [query.new_empty(shape, dtype=torch.float32) for shape in shapes]


@launcher(_results)
def _attention(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    window: int,
    pooled: int,
    native: bool,
) -> list[Tensor]:
    results = _results(query, key, vector, values, window, pooled, native)
    if native:
        _native.kernels().attention(
            *map(_native.floats, (query, key, vector, values)),
            *map(_native.indices, (start, stop)),
            *(result.numpy() for result in results),
            torch.get_num_threads(),
        )
    else:
        from fastrec.kernels import attention

        attention.forward(query, key, vector, values, start, stop, *results)
    return results


def _gradients(*arguments: Any) -> list[Tensor]:
    return [x.new_zeros(x.shape, dtype=torch.float32) for x in arguments[:4]]


@launcher(_gradients)
def _attention_backward(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    scores: Tensor,
    grad_scores: Tensor,
    grad_context: Tensor,
    native: bool,
) -> list[Tensor]:
    inputs, upstream = (query, key, vector, values), (scores, grad_scores, grad_context)
    if not native:
        from fastrec.kernels import attention

        return attention.backward(*inputs, start, stop, *upstream)
    grads = _gradients(*inputs)
    _native.kernels().attention_backward(
        *map(_native.floats, inputs),
        *map(_native.indices, (start, stop)),
        *map(_native.floats, upstream),
        *(grad.numpy() for grad in grads),
        torch.get_num_threads(),
    )
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        scores, context = _attention(*arguments)
        ctx.save_for_backward(*arguments[:6], scores)
        ctx.native = arguments[-1]
        return scores, context

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad_scores, grad_context = upstream
        query, key, vector, values, start, stop, scores = ctx.saved_tensors
        grads = _attention_backward(
            query, key, vector, values, start, stop, scores, grad_scores, grad_context, ctx.native
        )
        return *grads, *[None] * 5


@named
def additive_attention(
    query: Tensor,
    key: Tensor,
    vector: Tensor,
    values: Tensor,
    start: Tensor,
    stop: Tensor,
    window: int,
    *,
    pooled: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """A additive attentions for each of B spans of events, in memory of order B x A x window.

        scores[b, a, l] = vector[a] @ tanh(query[b, a] + key[start[b] + l, a])
        context[b, a] = softmax(scores[b, a]) @ values[start[b]:stop[b]]

    Args:
        query: [B, A, H].
        key: [T, A, H], for the events of all sessions end to end.
        vector: [A, H].
        values: [T, C].
        start, stop: [B]. Row b attends to events start[b]:stop[b], at most `window` of them.
            Neither may fall from one row to the next.
        pooled: only the first this many heads get a context. By default all do.

    Returns:
        scores [B, A, window], -inf past the span, and context [B, pooled, C], in float32 (float64
        for float64 input).
    """
    signature = Signature()
    signature.check("query", query, "BAH")
    signature.check("key", key, "TAH")
    signature.check("vector", vector, "AH")
    signature.check("values", values, "TC")
    signature.check("start", start, "B", INDICES)
    signature.check("stop", stop, "B", INDICES)
    pooled = query.shape[1] if pooled is None else pooled
    check_count("window", window, 0)
    check_count("pooled", pooled, 0)
    if pooled > query.shape[1]:
        raise ValueError(f"pooled is {pooled}, but query has only {query.shape[1]} heads")
    dtype = product_dtype(query=query, key=key, vector=vector, values=values)
    route = choose(backend, query.device, dtype)
    checked = route == "native" or not start.is_cpu or is_tracing()
    if not checked and _bad_spans(start, stop, key.shape[0], window).any():
        raise ValueError("start and stop must mark rising spans of at most `window` events in key")
    arguments = query, key, vector, values, start, stop, window, pooled
    if route in ("native", "triton"):
        run = _Attention.apply if torch.is_grad_enabled() else _attention
        scores, context = run(*arguments, route == "native")
        return scores, context
    with without_autocast(query.device):
        return (_tiled if route == "tiled" else _reference)(*arguments)
