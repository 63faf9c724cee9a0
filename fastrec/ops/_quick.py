"""Short cuts for eager float32 calls on a CPU, where the front door's checks can outlast the work.

Each gives None for a call that it does not cover or that goes wrong. The front door then computes
it, or names the cause.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.limits import LIMITS
from fastrec.ops import _native, _sweep
from fastrec.ops._linear import linear
from fastrec.ops._mixture import mixture

# The most products with which a call goes through all its scores.
TINY_LOSS, TINY_LOSS_OF_FEW_ROWS, TINY_SAMPLED, TINY_LOG_PROBS = 1 << 18, 1 << 20, 1 << 19, 1 << 22
_FAULTS = TypeError, ValueError, IndexError, RuntimeError, AttributeError


def applies(hidden: Any, weight: Any, backend: str | None) -> bool:
    return (
        backend is None
        and _native.takes(hidden)
        and getattr(weight, "dtype", None) is torch.float32
    )


def is_tiny(hidden: Tensor, weight: Tensor) -> bool:
    """Whether a loss is quicker through all its scores: too few rows leave a sweep's lanes idle."""
    rows = hidden.shape[:-1].numel()
    return 0 < rows * weight.numel() <= (TINY_LOSS_OF_FEW_ROWS if rows < 8 else TINY_LOSS)


def _checked(repeat: Any) -> Any:
    history, repeat_scores, gate = repeat
    if history.dtype is not torch.int64 or not repeat_scores.dtype is gate.dtype is torch.float32:
        raise TypeError
    return repeat


def _scores(hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError
    return linear(hidden, weight, bias)


def loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    repeat: Any,
    target: Any,
    ignore_index: int,
    reduction: str,
) -> Tensor | None:
    try:
        if type(ignore_index) is not int or target.dtype is not torch.int64:
            return None
        if hidden.ndim != 2 and repeat is None and target.shape == hidden.shape[:-1]:
            hidden, target = hidden.reshape(-1, hidden.shape[-1]), target.reshape(-1)
        count = np.count_nonzero(target.numpy() != ignore_index)
        if target.shape != hidden.shape[:-1] or reduction not in ("mean", "sum") or not count:
            return None
        if repeat is None and count == hidden.shape[0] and is_tiny(hidden, weight):
            result = F.cross_entropy(
                _scores(hidden, weight, bias),
                target,
                ignore_index=ignore_index,
                reduction=reduction,
            )
        else:
            history, scores, gate = (None, None, None) if repeat is None else _checked(repeat)
            if not (bias is None or bias.dtype is torch.float32):
                return None
            scale = hidden.new_full((), 1 / count if reduction == "mean" else 1)
            rows = history, target, scores, gate, ignore_index, scale
            result = _sweep.loss(hidden, weight, bias, *rows, torch.float32, "native")
        return result if result.item() < np.inf else None
    except _FAULTS:
        return None


def sampled(
    hidden: Tensor, weight: Tensor, target: Any, negatives: Any, sparse: bool
) -> Tensor | None:
    """The mean cross-entropy against the other targets and `negatives`."""
    try:
        items = torch.cat([target, negatives])
        if (
            hidden.ndim == 2
            and items.ndim == 1
            and target.dtype is negatives.dtype is torch.int64
            and 0 < hidden.numel() * len(items) <= TINY_SAMPLED
        ):
            scores = F.linear(hidden, F.embedding(items, weight, sparse=sparse))
            result = F.cross_entropy(scores, torch.arange(len(target)))
            return result if result.item() < np.inf else None
    except _FAULTS:
        pass
    return None


def log_probs(hidden: Tensor, weight: Tensor, bias: Any, repeat: Any) -> Tensor | None:
    try:
        if not 0 < hidden.numel() * weight.shape[0] <= TINY_LOG_PROBS:
            return None
        result = mixture(_scores(hidden, weight, bias), *_checked(repeat))
        return result if result.detach().numpy().max() < np.inf else None
    except _FAULTS:
        return None


def topk(
    hidden: Tensor, weight: Tensor, k: int, rest: tuple[Any, ...]
) -> tuple[Tensor, Tensor] | None:
    """`rest` is the bias, the history, the repeat scores, the gate and the three filters."""
    if type(k) is not int or k > LIMITS["k"]:
        return None
    try:
        scores, items = (
            np.empty(shape := (hidden.shape[0], k), np.float32),
            np.empty(shape, np.int64),
        )
        arrays = [x if x is None else x.detach().numpy() for x in (hidden, weight, *rest)]
        if _native.kernels().topk(*arrays, [], scores, items, torch.get_num_threads()):
            return torch.from_numpy(scores), torch.from_numpy(items)
    except _FAULTS:
        pass
    return None
