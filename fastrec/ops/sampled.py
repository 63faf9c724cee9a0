"""Ranking losses over sampled items, whose cost does not depend on the size of the catalog."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import _native, _quick, _reference
from fastrec.ops._checks import (
    INDICES,
    Signature,
    can_check,
    check_count,
    check_range,
    product_dtype,
    result_dtype,
    scale_of,
)
from fastrec.ops._dispatch import (
    choose,
    early_gradients,
    first_order,
    launcher,
    named,
    spread,
    without_autocast,
)
from fastrec.ops.catalog import check_table

LOSSES = ("cross-entropy", "bpr", "top1", "bpr-max", "top1-max")  # in the kernels' order


class Ranking(NamedTuple):
    in_batch: bool
    loss: int
    elu: float
    tanh: bool
    regularization: float


def checked_ranking(
    in_batch: bool, loss: str, elu: float, tanh: bool, regularization: float
) -> Ranking:
    if loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
    for name, value in (("elu", elu), ("regularization", regularization)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {value}")
    if elu and tanh:
        raise ValueError("elu and tanh are two activations: set elu=0 to use tanh")
    if regularization and loss != "bpr-max":
        raise ValueError(f"regularization belongs to 'bpr-max', but the loss is {loss!r}")
    return Ranking(
        bool(in_batch), LOSSES.index(loss), float(elu), bool(tanh), float(regularization)
    )


def _plain(
    hidden: Tensor,
    rows: Tensor,
    offsets: Tensor | None,
    exclude: Tensor | None,
    items: Tensor,
    ranking: Ranking,
) -> Tensor:
    """Each row's loss in plain PyTorch: the specification."""
    B, loss = hidden.shape[0], LOSSES[ranking.loss]
    first, skipped = 0 if ranking.in_batch else B, items[:B] < 0
    hidden = hidden.masked_fill(skipped[:, None], 0)
    offsets = rows.new_zeros(rows.shape[0]) if offsets is None else offsets
    p = ((hidden * rows[:B]).sum(1) + offsets[:B])[:, None]
    r = F.linear(hidden, rows[first:], offsets[first:])
    columns = torch.arange(rows.shape[0], device=rows.device)
    hide = (r == -torch.inf) | (items[first:] < 0) | (columns[first:] == columns[:B, None])
    if exclude is not None:
        hide = hide | _reference.listed(items[first:].expand_as(r), exclude)
    p, r = p.masked_fill(skipped[:, None], 0), r.masked_fill(hide, 0)
    if ranking.tanh:
        p, r = p.tanh(), r.tanh()
    elif ranking.elu:
        p, r = F.elu(p, ranking.elu), F.elu(r, ranking.elu)
    log_weights = _reference.masked_log_softmax(r if "max" in loss else torch.zeros_like(r), hide)
    weights = log_weights.exp()
    if loss == "cross-entropy":
        losses = -F.logsigmoid(p[:, 0] - _reference.masked_logsumexp(r, ~hide))
    elif loss == "bpr":
        losses = -(weights * F.logsigmoid(p - r)).sum(1)
    elif loss == "bpr-max":
        losses = -_reference.masked_logsumexp(log_weights + F.logsigmoid(p - r), ~hide)
        r = r.masked_fill(weights == 0, 0)  # its square may overflow
        losses = losses + (ranking.regularization * weights * r * r).sum(1)
    else:
        losses = (weights * ((r - p).sigmoid() + (r * r).sigmoid())).sum(1)
    return losses.masked_fill(skipped | hide.all(1), 0)


def _gathered(
    weight: Tensor, bias: Tensor | None, log_q: Tensor | None, places: Tensor, sparse: bool
) -> tuple[Tensor, Tensor | None]:
    """The sampled rows, and what is added to their scores."""
    wide = result_dtype(weight.dtype)
    if not sparse and torch.is_grad_enabled():
        # A dense gradient sums a repeated row in the dtype that it was gathered from.
        weight = weight.to(wide) if weight.requires_grad else weight
        bias = None if bias is None else bias.to(wide)
    offsets = None if bias is None else bias.gather(0, places, sparse_grad=sparse).to(wide)
    if log_q is not None:
        offsets = (-log_q if offsets is None else offsets - log_q).to(wide)
    return F.embedding(places, weight, sparse=sparse).to(wide), offsets


def _results(hidden: Tensor, *rest: Any) -> list[Tensor]:
    (B, D), N, needs = hidden.shape, rest[4].shape[0], rest[7]
    grads = [hidden.new_empty(B, D)] if needs[0] else []
    grads += [hidden.new_empty(N + B, D)[:N]] if needs[1] else []  # with room for `shared_rows`
    grads += [hidden.new_empty(N)] if needs[2] else []
    return [hidden.new_zeros(B), *grads]


@launcher(_results)
def _sampled(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    log_q: Tensor | None,
    exclude: Tensor | None,
    items: Tensor,
    places: Tensor,
    scale: Tensor,
    needs: list[bool],
    native: bool,
    in_batch: bool,
    loss: int,
    elu: float,
    tanh: bool,
    regularization: float,
) -> list[Tensor]:
    """Each row's loss, then those gradients of sum(scale * loss) that `needs` asks for among
    hidden, the sampled rows and their offsets. The rows lie at `places` in the table, and `items`
    names them, the targets first; -1 is none."""
    inputs = hidden, weight, bias, log_q, exclude, items, places, scale
    losses, *grads = results = _results(*inputs, needs)
    ranking = in_batch, loss, elu, tanh, regularization
    if native:
        _native.sampled(*inputs, [losses, *spread(grads, needs)], ranking)
    else:
        from fastrec.kernels import sampled

        rows = _gathered(weight, bias, log_q, places, False)
        with without_autocast(hidden.device):
            sampled.forward(
                hidden, *rows, exclude, items, scale, losses, spread(grads, needs), ranking
            )
    return results


def _scattered(grad: Tensor, places: Tensor, like: Tensor, sparse: bool | None) -> Tensor:
    """`sparse` is None for a table that holds just the sampled rows."""
    if sparse is None:
        return grad
    if sparse:
        return torch.sparse_coo_tensor(
            places.unsqueeze(0), grad, like.shape, check_invariants=False
        )
    return torch.zeros_like(like).index_put_((places,), grad, accumulate=True)


def _needs(hidden: bool, weight: bool, bias: bool, log_q: bool) -> list[bool]:
    return [hidden, weight, bias or log_q]


class _Sampled(torch.autograd.Function):
    """Each row's loss, or with a `scale` [B] their scaled sum, whose gradients come with it."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, scale, early, ctx.sparse, ctx.settings = arguments
        scales = inputs[0].new_zeros(inputs[0].shape[0]) if scale is None else scale
        arguments = *inputs, scales, early, *ctx.settings
        losses, *ctx.grads = _sampled(*arguments)
        ctx.save_for_backward(*inputs, scale)
        return losses if scale is None else losses.dot(scale)

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, scale = ctx.saved_tensors
        wanted, (weight, bias), places = ctx.needs_input_grad, inputs[1:3], inputs[-1]
        needs = _needs(*wanted[:4])
        if ctx.grads:
            grads = early_gradients(ctx, upstream)
        else:
            scales = upstream if scale is None else upstream * scale
            arguments: Any = *inputs, scales, needs, *ctx.settings
            grads = _sampled(*arguments)[1:]
        found: Any = spread(grads, needs)
        return (
            found[0],
            _scattered(found[1], places, weight, ctx.sparse) if wanted[1] else None,
            _scattered(found[2], places, bias, ctx.sparse) if wanted[2] else None,
            -found[2] if wanted[3] else None,
            *[None] * 7,
        )


def _columns(
    target: Tensor, negatives: Tensor | None, V: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The item of each column or -1, the row that it reads, and the ignored targets, if any."""
    items = torch.cat([target] if negatives is None else [target, negatives]).long()
    plain = can_check(items) and not 0 <= ignore_index < V
    if plain and items.numpy().view(np.uint64).max(initial=0) < V:  # below 0 counts as huge
        return items, items, None
    check_range("target", target, V, ignore_index)
    ignored = target == ignore_index
    items = target.long().masked_fill(ignored, -1)
    if negatives is not None:
        check_range("negatives", negatives, V, -1)
        items = torch.cat([items, negatives])
    # A column without an item reads a row that is read anyway, so that no other row is stepped.
    places = items.where(items >= 0, items.amax()).clamp(0, V - 1) if items.shape[0] else items
    return items, places, ignored


@named
def sampled_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    negatives: Tensor | None = None,
    *,
    loss: str = "cross-entropy",
    bias: Tensor | None = None,
    log_q: Tensor | None = None,
    exclude: Tensor | None = None,
    in_batch: bool = True,
    elu: float = 0.0,
    tanh: bool = False,
    regularization: float = 0.0,
    normalize: bool = False,
    sparse: bool = True,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """A ranking loss of each row's target against the other rows' targets and `negatives`.

    Only those rows of the table are read. A negative counts even if it is the target's own item,
    unless `exclude` lists it. A row with no negative has loss 0.

    Args:
        hidden: [B, D].
        weight: [V, D].
        target: [B], an item or `ignore_index`.
        negatives: [S], items that all rows share. -1 pads, at any position.
        loss: "cross-entropy", "bpr", "top1", "bpr-max" or "top1-max".
        bias: [V].
        log_q: [B + S], subtracted from the scores of the targets and then of `negatives`.
        exclude: [B, L], items that are no negatives for each row. -1 pads, at any position.
        in_batch: whether the other rows' targets are negatives.
        elu, tanh: an activation on the scores: ELU with this parameter, or tanh.
        regularization: BPR-max's weight on the squared scores of the negatives.
        normalize: scale the table's rows to unit length.
        sparse: `weight` and `bias` get sparse gradients, as for `fastrec.optim`, unless one of
            them is computed from other tensors.
        reduction, backend: as in `linear_cross_entropy`.

    Returns:
        The loss in float32 (float64 for float64 input): a scalar, or [B] for "none".
    """
    usual = (loss, in_batch, ignore_index, reduction) == ("cross-entropy", True, -100, "mean")
    usual = (
        usual
        and bias is log_q is exclude is None
        and not (elu or tanh or regularization or normalize)
    )
    if (
        usual
        and _quick.applies(hidden, weight, backend)
        and (result := _quick.sampled(hidden, weight, target, negatives, sparse and weight.is_leaf))
        is not None
    ):
        return result
    ranking = checked_ranking(in_batch, loss, elu, tanh, regularization)
    ignore_index = check_count("ignore_index", ignore_index, -(2**63))
    signature = Signature()
    signature.check("hidden", hidden, "BD")
    check_table(signature, weight, bias)
    signature.check("target", target, "B", INDICES)
    B, V = hidden.shape[0], weight.shape[0]
    if negatives is not None:
        signature.check("negatives", negatives, "S", INDICES)
    if exclude is not None:
        signature.check("exclude", exclude, "BL", INDICES)
        check_range("exclude", exclude, V, -1)
    if negatives is None and not in_batch:
        raise ValueError("with in_batch=False, negatives must be given")
    if log_q is not None:
        signature.sizes["N"] = B + signature.sizes.get("S", 0)
        signature.check("log_q", log_q, "N")
    wide = result_dtype(product_dtype(hidden=hidden, weight=weight))
    route = choose(backend, hidden.device, wide)

    items, places, ignored = _columns(target, negatives, V, ignore_index)
    if ignored is None and reduction == "mean":
        scale: Tensor | None = hidden.new_full((B,), 1 / max(B, 1), dtype=wide)
    else:
        scale = scale_of(target == ignore_index, reduction, wide)
        scale = None if scale is None else scale.expand(B)
    fused = route in ("native", "triton") and B
    tables = (weight,) if bias is None else (weight, bias)
    sparse = sparse and all(x.is_leaf or hasattr(x, "takes_sparse") for x in tables)
    layout: bool | None = bool(sparse)
    with without_autocast(hidden.device):
        hidden = hidden.to(wide)
        if normalize or not fused or not all(x.dtype == wide and x.is_contiguous() for x in tables):
            weight, bias = _gathered(weight, bias, log_q, places, sparse)
            weight = F.normalize(weight, dim=1) if normalize else weight
            log_q, places, layout = None, torch.arange(items.shape[0], device=items.device), None
        if fused:
            early = scale is not None and torch.is_grad_enabled()
            floats = hidden, weight, bias, log_q
            needs = _needs(*(early and x is not None and x.requires_grad for x in floats))
            settings = route == "native", *ranking
            result = _Sampled.apply(*floats, exclude, items, places, scale, needs, layout, settings)
        else:
            result = _plain(hidden, weight, bias, exclude, items, ranking)
            result = result if scale is None else result.dot(scale)
    if ignored is None or can_check(items):
        return result
    # A bad item spoils the columns that all rows share.
    bad = ((items < -1) | (items >= V)).any() | ((target == -1) & ~ignored).any()
    if exclude is not None:
        bad = bad | _reference.out_of_range(exclude, V).any()
    return result.masked_fill(bad, torch.nan)
