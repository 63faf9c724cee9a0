"""RepeatNet's dense log-probabilities from its explore scores, in C++."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrec.ops import _native
from fastrec.ops._checks import is_tracing
from fastrec.ops._dispatch import first_order, launcher


def _write(
    scores: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor, out: Tensor
) -> Tensor:
    arrays = map(_native.floats, (repeat_scores, gate, scores, out))
    _native.kernels().mixture(_native.indices(history), *arrays, torch.get_num_threads())
    return out


@launcher(lambda scores, *_: scores.new_empty(scores.shape))
def _mixture(scores: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor) -> Tensor:
    return _write(scores, history, repeat_scores, gate, scores.new_empty(scores.shape))


@launcher(lambda *inputs: [x.new_empty(x.shape) for x in inputs[1:4]])
def _mixture_backward(
    history: Tensor, repeat_scores: Tensor, gate: Tensor, out: Tensor, upstream: Tensor
) -> list[Tensor]:
    grads = [np.empty(x.shape, np.float32) for x in (repeat_scores, gate, out)]
    arrays = map(_native.floats, (repeat_scores, gate, out, upstream))
    _native.kernels().mixture_backward(
        _native.indices(history), *arrays, *grads, torch.get_num_threads()
    )
    return list(map(torch.from_numpy, grads))


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor
    ) -> Tensor:
        if is_tracing():
            out = _mixture(scores, history, repeat_scores, gate)
        else:
            ctx.mark_dirty(out := _write(scores, history, repeat_scores, gate, scores))
        ctx.save_for_backward(history, repeat_scores, gate, out)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        history, repeat_scores, gate, out = ctx.saved_tensors
        *small, scores = _mixture_backward(history, repeat_scores, gate, out, upstream)
        return scores, None, *small


def mixture(scores: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor) -> Tensor:
    """It may overwrite `scores`, which are contiguous, in float32."""
    if torch.is_grad_enabled() or is_tracing():
        return _Mixture.apply(scores, history, repeat_scores, gate)
    return _write(scores, history, repeat_scores, gate, scores)
