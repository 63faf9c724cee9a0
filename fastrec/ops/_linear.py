"""`F.linear` through our own product where that is quicker: MKL slows down on AMD's CPUs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import _C
from fastrec.ops import _native

FEW_PRODUCTS = 1 << 19  # for each thread, below which the call costs more than it saves
MOST_THREADS = 8  # among which a weight's gradient can be shared


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _native.prefer_huge_pages(_native.empty(x.shape[0], weight.shape[0]))
    _native.kernels().linear(*map(_native.floats, (x, weight, bias, out)), torch.get_num_threads())
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # for a second derivative
            return upstream @ weight, upstream.T @ x, upstream.sum(0) if needs[2] else None
        shapes = zip((x.shape, weight.shape, weight.shape[:1]), needs, strict=True)
        grads = [_native.empty(*shape) if need else None for shape, need in shapes]
        arrays = map(_native.floats, (x, weight, upstream, *grads))
        _native.kernels().linear_backward(*arrays, torch.get_num_threads())
        return tuple(grads)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        _C.AMD
        and _native.takes(x)
        and x.ndim == 2
        and x.shape[0] >= 16
        and x.numel() * weight.shape[0] >= FEW_PRODUCTS * torch.get_num_threads()
        and type(weight) in (Tensor, torch.nn.Parameter)
        and weight.dtype is (weight if bias is None else bias).dtype is torch.float32
        and x.shape[1:] == weight.shape[1:]
        and torch.get_num_threads() <= MOST_THREADS
    ):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _forward(x, weight, bias)
