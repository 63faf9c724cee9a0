"""Causal self-attention over sequences laid end to end. Each layout gives an `Attend`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import _native

GROUP_COST = 1 << 14  # of one more call of torch's attention, in pairs of events

# From queries [T, D], and keys beside values [T, 2 D], to [T, D].
Attend = Callable[[Tensor, Tensor], Tensor]


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: Tensor, heads: int, query: Tensor, other: Tensor) -> Tensor:
        out, ctx.lse = _native.empty(*query.shape), np.empty((heads, query.shape[0]), np.float32)
        inputs = _native.floats(query), _native.floats(other), _native.indices(offsets)
        _native.kernels().causal(*inputs, out.numpy(), ctx.lse, torch.get_num_threads())
        ctx.save_for_backward(query, other, offsets, out)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True needs sdpa_kernel(SDPBackend.MATH)")
        query, other, offsets, out = ctx.saved_tensors
        grads = _native.empty(*query.shape), _native.empty(*other.shape)
        _native.kernels().causal_backward(
            *map(_native.floats, (query, other)),
            _native.indices(offsets),
            out.detach().numpy(),
            ctx.lse,
            *map(_native.floats, (upstream, *grads)),
            torch.get_num_threads(),
        )
        return None, None, *grads


def padded(shape: tuple[int, int], owners: Tensor | None, heads: int, dropout: float) -> Attend:
    """For T = B * L events, each of which sees the earlier ones of its row that share its owner."""
    allowed = None if owners is None else (owners[:, :, None] == owners[:, None]).tril()[:, None]

    def attend(query: Tensor, other: Tensor) -> Tensor:
        parts = query, *other.chunk(2, 1)
        q, k, v = (x.view(*shape, heads, x.shape[1] // heads).transpose(1, 2) for x in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, dropout, is_causal=allowed is None)
        return mixed.transpose(1, 2).reshape(query.shape)

    return attend


def _groups(offsets: Tensor, cost: int) -> tuple[list[tuple[int, int]], Any, Any]:
    """Sequences of like length, each group padded to its longest with its rows' last events.

    Returns the groups' shapes, the event in each slot, and the slot of each event.
    """
    starts, lengths = offsets[:-1].numpy(), offsets.diff().numpy()
    order = lengths.argsort(kind="stable")[::-1][: np.count_nonzero(lengths)]
    sizes, counts = (x[::-1].tolist() for x in np.unique(lengths[order], return_counts=True))
    shapes, left = [(0, 0)][:0], len(order)
    for size, count in zip(sizes, counts, strict=True):
        wide = shapes[-1][1] if shapes else 0
        if shapes and (4 * size > 3 * wide or left * (wide - size) * (wide + 16) < cost):
            shapes[-1] = shapes[-1][0] + count, wide
        else:
            shapes.append((count, size))
        left -= count
    widths = np.repeat([x for _, x in shapes], [n for n, _ in shapes])
    places = np.arange(widths.sum()) - (widths.cumsum() - widths).repeat(widths)
    last = (lengths[order] - 1).repeat(widths)
    events = starts[order].repeat(widths) + np.minimum(places, last)
    slots, real = np.empty(lengths.sum(), np.int64), np.flatnonzero(places <= last)
    slots[events[real]] = real
    return shapes, events, slots


def is_native(inputs: Tensor, dropout: float) -> bool:
    """`torch.nn.attention.sdpa_kernel` turns this kernel off with torch's fused one."""
    return not dropout and _native.takes(inputs) and torch.backends.cuda.flash_sdp_enabled()


def ragged(inputs: Tensor, offsets: Tensor, heads: int, dropout: float) -> Attend:
    """For checked `offsets`, and tensors like `inputs` [T, D]."""
    if is_native(inputs, dropout):
        return partial(_Native.apply, offsets, heads)
    if not len(inputs):
        return padded((0, 1), None, heads, dropout)
    if int(offsets.diff().max()) == len(inputs):
        return padded((1, len(inputs)), None, heads, dropout)
    shapes, *places = _groups(offsets.long(), GROUP_COST * (1 if inputs.is_cpu else 256))
    events, slots = (torch.from_numpy(x).to(inputs.device) for x in places)

    def attend(*pair: Tensor) -> Tensor:
        parts = (x.index_select(0, events).split([n * size for n, size in shapes]) for x in pair)
        groups = zip(shapes, *parts, strict=True)
        attended = [padded(shape, None, heads, dropout)(*own) for shape, *own in groups]
        return torch.cat(attended).index_select(0, slots)

    return attend
