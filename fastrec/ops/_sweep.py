"""The catalog losses on the "native", "tiled" and "chunked" routes. A repeat needs no scan."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops import _native, _reference, _tiled
from fastrec.ops._checks import result_dtype
from fastrec.ops._dispatch import early_gradients, first_order, launcher, spread, without_autocast


def _fake_nll(*arguments: Any) -> list[Tensor]:
    hidden, weight = arguments[:2]
    needs, dtype, _, *chunked = arguments[10:]
    dtypes = [result_dtype(dtype)] * 5
    if any(chunked) and weight.dtype == dtype == torch.bfloat16:
        dtypes[1] = dtype
    grads = [hidden.new_empty(arguments[i].shape, dtype=dtypes[i]) for i in range(5) if needs[i]]
    return [hidden.new_empty(hidden.shape[:1], dtype=dtypes[0]) for _ in range(2)] + grads


@launcher(_fake_nll)
def sweep_nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    exclude: Tensor | None,
    target: Tensor,
    scale: Tensor,
    lse: Tensor | None,
    ignore_index: int,
    needs: list[bool],
    dtype: torch.dtype,
    native: bool,
    chunked: bool = False,
) -> list[Tensor]:
    """Each row's loss and log-sum-exp, then those gradients of sum(scale * loss) that `needs`
    asks for among the first five arguments. Given the `lse` of an earlier call, only the gradients
    are computed. The tiled route takes no gate, and skips the rows whose target is no item."""
    if native:
        rows = repeat_scores, gate, exclude, target, scale, lse
        return _native.nll(hidden, weight, bias, *rows, ignore_index, needs, dtype)
    assert exclude is not None
    with without_autocast(hidden.device):
        if chunked:
            from fastrec.kernels.loss_chunked import compute_loss

            inputs = hidden, weight, bias, repeat_scores, gate, exclude, target, scale
            return compute_loss(*inputs, ignore_index, needs, dtype)
        return _tiled.nll(
            hidden, weight, bias, exclude, target, scale.expand(target.shape), lse, needs[:3], dtype
        )


class _CatalogLoss(torch.autograd.Function):
    """Each row's loss, or with a `scale` their scaled sum.

    The sum's gradients are known up to a factor, so they are computed going forward, while the
    probabilities are at hand: three products instead of four.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        repeat_scores: Tensor | None,
        gate: Tensor | None,
        exclude: Tensor | None,
        target: Tensor,
        scale: Tensor | None,
        ignore_index: int,
        early: list[bool],
        dtype: torch.dtype,
        route: str,
    ) -> Tensor:
        inputs = hidden, weight, bias, repeat_scores, gate, exclude, target
        factor = hidden.new_zeros(()) if scale is None else scale
        options = dtype, route == "native", route == "chunked"
        losses, lse, *grads = sweep_nll(*inputs, factor, None, ignore_index, early, *options)
        ctx.save_for_backward(*inputs, scale, lse)
        ctx.grads, ctx.settings = grads, (ignore_index, *options)
        return losses if scale is None else losses.sum() * scale

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, scale, lse = ctx.saved_tensors
        if ctx.grads:
            grads = early_gradients(ctx, upstream)
        else:
            scale, needs = upstream if scale is None else upstream * scale, ctx.needs_input_grad[:5]
            ignore_index, *options = ctx.settings
            grads = sweep_nll(*inputs, scale, lse, ignore_index, list(needs), *options)[2:]  # type: ignore[call-arg]
        return tuple(spread(grads, ctx.needs_input_grad))


def loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exclude: Tensor | None,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignore_index: int,
    scale: Tensor | None,
    dtype: torch.dtype,
    route: str,
) -> Tensor:
    rest = None
    if route == "tiled":
        assert exclude is not None
        rest, target = _beside_the_sweep(
            exclude, target, repeat_scores, gate, ignore_index, weight.shape[0], dtype
        )
        repeat_scores = gate = None
    trained = hidden, weight, bias, repeat_scores, gate
    early = scale is not None and torch.is_grad_enabled()
    needs = [early and x is not None and x.requires_grad for x in trained]
    scanned = _CatalogLoss.apply(
        *trained, exclude, target, scale, ignore_index, needs, dtype, route
    )
    return scanned if rest is None else scanned + (rest if scale is None else rest.sum() * scale)


def _beside_the_sweep(
    exclude: Tensor,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignore_index: int,
    items: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """What each row's loss has beyond the sweep's, and the targets that need one, or -1."""
    ignored = target == ignore_index
    bad = (target < 0) | (target >= items) | _reference.out_of_range(exclude, items)
    skip = ignored | bad
    if repeat_scores is None or gate is None:
        rest = target.new_zeros(target.shape, dtype=result_dtype(dtype))
    else:
        hits = exclude == target[:, None]
        small = repeat_scores.masked_fill(skip[:, None], 0), gate.masked_fill(skip[:, None], 0)
        rest = _reference.mode_and_repeat_nll(exclude, *small, hits, items)
        skip = skip | hits.any(1)
    return rest.masked_fill(bad, torch.nan).masked_fill(ignored, 0), target.masked_fill(skip, -1)
