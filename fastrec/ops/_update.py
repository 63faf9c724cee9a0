"""An optimiser's step on one tensor, on every route."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrec.ops import _native
from fastrec.ops._dispatch import choose


class Rule(NamedTuple):
    """Adagrad with momentum, or Adam with its bias corrections folded into `lr` and `eps`."""

    adam: bool
    lr: float
    momentum: float
    decay: float  # of Adam's squares
    eps: float
    weight_decay: float  # times the weight, is added to the gradient


def _plain(
    weight: Tensor, squares: Tensor, moment: Tensor | None, grad: Tensor, rule: Rule
) -> None:
    """The specification."""
    rows: Any = ...
    if grad.is_sparse:
        grad = grad.to(squares.dtype).coalesce()
        rows, grad = grad.indices()[0], grad.values()
    grad, before = grad.to(squares.dtype), 0 if moment is None else moment[rows]
    if rule.weight_decay:
        grad = grad + rule.weight_decay * weight[rows].to(squares.dtype)
    if rule.adam:
        total = rule.decay * squares[rows] + (1 - rule.decay) * grad**2
        after = rule.momentum * before + (1 - rule.momentum) * grad
        change = -rule.lr * after / (total.sqrt() + rule.eps)
    else:
        total = squares[rows] + grad**2
        change = after = rule.momentum * before - rule.lr * grad / (total + rule.eps).sqrt()
    squares[rows], weight[rows] = total, (weight[rows] + change).to(weight.dtype)
    if moment is not None:
        moment[rows] = after


def update(
    weight: Tensor,
    squares: Tensor,
    moment: Tensor | None,
    grad: Tensor,
    rule: Rule,
    backend: str | None,
) -> None:
    """Steps `weight` and its state in place. A sparse `grad` leaves the other rows as they are."""
    route = choose(backend, weight.device, dtype := weight.dtype)
    fused = dtype == torch.float32 and weight.is_contiguous() and weight.numel()
    if not fused or route not in ("native", "triton"):
        _plain(weight, squares, moment, grad, rule)
        return
    values, rows = (grad._values(), grad._indices()[0]) if grad.is_sparse else (grad, None)
    if route == "native":
        _native.update(weight, squares, moment, values, rows, rule)
    else:
        from fastrec.kernels import update

        update.step(weight, squares, moment, values, rows, *rule)
    torch.autograd.graph.increment_version(weight)
