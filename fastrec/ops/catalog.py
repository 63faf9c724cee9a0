"""Front doors of the ops that scan an item table: checks, dtypes and the choice of backend."""

from typing import Any

import torch
from torch import Tensor

from fastrec.limits import check_limit
from fastrec.ops import _fused, _quick, _ranking, _reference, _sweep
from fastrec.ops._checks import (
    FLOATS,
    INDICES,
    Signature,
    check_count,
    check_range,
    check_reduction,
    product_dtype,
    result_dtype,
    scale_of,
)
from fastrec.ops._dispatch import choose, named, why, without_autocast
from fastrec.ops._linear import linear
from fastrec.ops._mixture import mixture as native_mixture
from fastrec.ops._reference import Filters
from fastrec.ops._rows import flat

MAX_ITEMS = 2**31 - 2**16
_CPU_HAS_AMX = torch.cpu._is_amx_tile_supported()


def check_table(signature: Signature, weight: Tensor, bias: Tensor | None) -> None:
    signature.check("weight", weight, "VD")
    if not 0 < weight.shape[0] <= MAX_ITEMS or weight.shape[1] == 0:
        raise ValueError(
            f"weight must have 1 to {MAX_ITEMS} rows and a width of at least 1, "
            f"not shape {list(weight.shape)}"
        )
    if bias is not None:
        signature.check("bias", bias, "V")


class Call:
    """The checked arguments that all these ops share."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        exclude: Tensor | None,
        backend: str | None,
        mixture: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.signature = signature = Signature()
        self.leading = hidden.shape[:-1] if isinstance(hidden, Tensor) else torch.Size([0])
        signature.check("hidden", hidden := flat("hidden", hidden, self.leading, 1), "BD")
        check_table(signature, weight, bias)
        self.dtype = product_dtype(hidden=hidden, weight=weight)
        self.route = choose(backend, hidden.device, self.dtype)
        if exclude is None and mixture is None:
            exclude = hidden.new_empty((hidden.shape[0], 0), dtype=torch.int64)
        else:
            exclude = self._lists("exclude" if mixture is None else "history", exclude, "BL")
        self.catalog = hidden, weight, bias, exclude
        self.mixture: tuple[Tensor | None, Tensor | None] = None, None
        if mixture is not None:
            repeat_scores = self._rows("repeat_scores", mixture[0], "BL", FLOATS)
            gate = self._rows("gate", mixture[1], "B2", FLOATS)
            wide = result_dtype(self.dtype)
            self.mixture = repeat_scores.to(wide), gate.to(wide)

    def _rows(self, name: str, tensor: Any, letters: str, dtypes: Any = INDICES) -> Tensor:
        self.signature.check(
            name, tensor := flat(name, tensor, self.leading, len(letters) - 1), letters, dtypes
        )
        return tensor

    def _lists(self, name: str, lists: Tensor | None, letters: str) -> Tensor:
        check_range(name, lists := self._rows(name, lists, letters), self.signature.sizes["V"], -1)
        return lists

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows if len(self.leading) == 1 else rows.reshape((*self.leading, *rows.shape[1:]))

    def _scaled(self, scale: Any, ignored: Tensor) -> Tensor:
        hidden = self.catalog[0]
        if isinstance(scale, Tensor):
            scale = (
                scale.reshape(())
                if scale.numel() == 1
                else self._rows("scale", scale, "B", FLOATS)[:, None]
            )
        elif not isinstance(scale, int | float):
            raise TypeError(f"scale must be a number or a tensor, not {type(scale).__name__}")
        return (hidden.masked_fill(ignored[:, None], 0) * scale).to(hidden.dtype)

    def loss(
        self,
        target: Tensor,
        ignore_index: int,
        reduction: str,
        scale: Any = None,
        smoothing: float = 0.0,
    ) -> Tensor:
        if not 0 <= smoothing <= 1:
            raise ValueError(f"label_smoothing must lie in 0..1, not {smoothing}")
        ignore_index = check_count("ignore_index", ignore_index, -(2**63))
        target = self._rows("target", target, "B")
        check_range("target", target, self.catalog[1].shape[0], ignore_index)
        check_reduction(reduction)

        def compute_loss(route: str, inputs: tuple[Any, ...]) -> Tensor:
            if route == "fused":
                return _fused.compute_loss(inputs, ignore_index, self.dtype, reduction, smoothing)
            ignored = target == ignore_index
            factor = scale_of(ignored, reduction, result_dtype(self.dtype))

            def reduce_losses(losses: Tensor) -> Tensor:
                return losses if factor is None else losses.sum() * factor

            if route == "reference":
                result = reduce_losses(_reference.nll(*inputs, ignored))  # type: ignore[call-arg]
            else:
                result = _sweep.loss(*inputs, ignore_index, factor, self.dtype, route)  # type: ignore[call-arg]
            if smoothing:
                if self.mixture[0] is not None:
                    ignored = ignored | (self.catalog[3] == target[:, None]).any(1)
                result = result + smoothing * reduce_losses(_reference.lead(*inputs[:5], ignored))  # type: ignore[call-arg]
            return result

        with without_autocast(target.device):
            hidden = self.catalog[0]
            if scale is not None:
                hidden = self._scaled(scale, target == ignore_index)
            inputs = hidden, *self.catalog[1:], target, *self.mixture
            route = _loss_route(self.route, self.dtype)
            if route == "triton":
                options = reduction == "none", smoothing > 0
                route = _fused.select_loss_backend(inputs, self.dtype, options, compute_loss)
            result = compute_loss(route, inputs)
        return self._shaped(result) if reduction == "none" else result

    def topk(self, k: int, filters: Filters, codes: list[Tensor]) -> tuple[Tensor, Tensor]:
        k, (exclude, available, candidates) = check_limit("k", check_count("k", k)), filters
        if available is not None:
            self.signature.check("available", available, "V", (torch.bool,))
        filters = Filters(
            None if exclude is None else self._lists("exclude", exclude, "BE"),
            available,
            None if candidates is None else self._lists("candidates", candidates, "BC"),
        )
        hidden, weight, bias, history = self.catalog
        plain = self.mixture[0] is None
        with torch.no_grad(), without_autocast(hidden.device):
            if self.route == "reference":
                scores = _reference.logits(*self.catalog) if plain else self._log_probs()
                scores, items = _reference.topk(scores, history, filters, k)
            else:
                inputs = hidden, weight, bias, None if plain else history, *self.mixture, *filters
                scores, items = _ranking.topk(*inputs, codes, k, self.dtype, self.route)
        return self._shaped(scores), self._shaped(items)

    def _log_probs(self) -> Tensor:
        (*product, history), (repeat_scores, gate) = self.catalog, self.mixture
        assert repeat_scores is not None
        assert gate is not None
        if self.route == "triton":
            return _fused.LogProbs.apply(*self.catalog, repeat_scores, gate, self.dtype)
        if self.route == "native":
            scores = linear(*(x if x is None else x.float() for x in product))  # type: ignore[arg-type]
            return native_mixture(scores, history, repeat_scores, gate)
        return _reference.mixture(_reference.logits(*self.catalog), history, repeat_scores, gate)

    def log_probs(self) -> Tensor:
        with without_autocast(self.catalog[0].device):
            return self._shaped(self._log_probs())


def _loss_route(route: str, dtype: torch.dtype) -> str:
    """Intel's matrix unit is reached through torch."""
    return "tiled" if route == "native" and dtype == torch.bfloat16 and _CPU_HAS_AMX else route


class Route(str):
    """The name of a route: "native" (C++), "triton", "tiled" or "reference"."""

    reason: str

    def __repr__(self) -> str:
        return f"{str(self)!r}, because {self.reason}"


def which_route(
    hidden: Tensor, weight: Tensor, k: int | None = None, *, backend: str | None = None
) -> Route:
    """What a loss on these tensors runs, or with `k` a top-k, and in its `reason` why."""
    call = Call(hidden, weight, None, None, backend)
    name, reason = call.route, why(call.route, backend, hidden.device)
    if k is None and _loss_route(name, call.dtype) != name:
        name, reason = "tiled", "this CPU's matrix unit is reached through torch"
    elif k is not None and name == "triton" and k > _ranking.TRITON_K:
        name, reason = "tiled", f"Triton's kernels take k up to {_ranking.TRITON_K:,}"
    elif k is None and name == "triton" and weight.shape[1] > _fused.MAX_FUSED_WIDTH:
        reason += "; at this width the matmuls run on cuBLAS, in chunks of rows"
    elif name == "native":
        reason += f", with the {torch.backends.cpu.get_cpu_capability()} instructions"
        if k is None and _quick.applies(hidden, weight, backend) and _quick.is_tiny(hidden, weight):
            reason += "; a plain loss this small goes through all its scores, which is quicker"
    route = Route(name)
    route.reason = reason
    return route


@named
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
    scale: Tensor | float | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """`F.cross_entropy(scale * hidden @ weight.T + bias, target)` without the [B, V] logits.

    In all these ops, B may stand for any number of leading dimensions.

    Args:
        hidden: [B, D].
        weight: [V, D].
        target: [B], an item or `ignore_index`. An excluded target has loss +inf.
        bias: [V].
        exclude: [B, L], items left out of each row's softmax. -1 pads, at any position.
        scale: a number, or a tensor with one entry or [B]. It gets a gradient.
        label_smoothing: as in torch, over the items that are not excluded.
        reduction: "mean", "sum" or "none". The mean of no targets is 0.
        backend: "reference", "cpu", "triton", or None for the fastest.

    Returns:
        The loss in float32 (float64 for float64 input): a scalar, or [B] for "none".
    """
    if (
        exclude is None is scale
        and label_smoothing == 0
        and _quick.applies(hidden, weight, backend)
        and (result := _quick.loss(hidden, weight, bias, None, target, ignore_index, reduction))
        is not None
    ):
        return result
    call = Call(hidden, weight, bias, exclude, backend)
    return call.loss(target, ignore_index, reduction, scale, label_smoothing)


@named
def linear_topk(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
    available: Tensor | None = None,
    candidates: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`(hidden @ weight.T + bias).topk(k)` without the [B, V] scores, and without gradients.

    The other arguments are those of `linear_cross_entropy`. An item must pass every filter.

    Args:
        exclude: [B, E], items that each row must not list. -1 pads, at any position.
        available: [V] bool, the items that any row may list.
        candidates: [B, C], the only items that each row may list. -1 pads, at any position.

    Returns:
        Scores and items, both [B, k]: NaN first, then by score, then by lower item. A slot with no
        item holds -inf and -1.
    """
    rest = bias, None, None, None, exclude, available, candidates
    if _quick.applies(hidden, weight, backend) and (best := _quick.topk(hidden, weight, k, rest)):
        return best
    return Call(hidden, weight, bias, None, backend).topk(k, Filters(*rest[4:]), [])


@named
def repeat_explore_loss(
    hidden: Tensor,
    weight: Tensor,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """`F.nll_loss(repeat_explore_log_probs(...), target)` without the [B, V] tensor.

    `target`, `ignore_index` and `reduction` are those of `linear_cross_entropy`. So is
    `label_smoothing`, which applies to the explore decoder: to targets outside the history.
    """
    repeat = history, repeat_scores, gate
    if (
        label_smoothing == 0
        and _quick.applies(hidden, weight, backend)
        and (result := _quick.loss(hidden, weight, bias, repeat, target, ignore_index, reduction))
        is not None
    ):
        return result
    call = Call(hidden, weight, bias, history, backend, (repeat_scores, gate))
    return call.loss(target, ignore_index, reduction, None, label_smoothing)


@named
def repeat_explore_topk(
    hidden: Tensor,
    weight: Tensor,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
    available: Tensor | None = None,
    candidates: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`repeat_explore_log_probs(...).topk(k)` without the [B, V] tensor, as in `linear_topk`.

    The filters apply to both decoders, and change no item's log-probability.
    """
    rest = bias, history, repeat_scores, gate, exclude, available, candidates
    if (
        gate is not None
        and _quick.applies(hidden, weight, backend)
        and (best := _quick.topk(hidden, weight, k, rest))
    ):
        return best
    call = Call(hidden, weight, bias, history, backend, (repeat_scores, gate))
    return call.topk(k, Filters(exclude, available, candidates), [])


@named
def repeat_explore_log_probs(
    hidden: Tensor,
    weight: Tensor,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """RepeatNet's log-probability of every item, [B, V].

    An item of the history gets P(repeat) times the sum of its positions' softmax weights. Any
    other gets P(explore) times its softmax of `hidden @ weight.T + bias` over the unseen items. An
    empty history always explores, and one that covers the catalog always repeats.

    Args:
        history: [B, L] items. -1 pads, at any position.
        repeat_scores: [B, L] attention scores, before their softmax.
        gate: [B, 2] logits of (repeat, explore).
    """
    repeat = history, repeat_scores, gate
    if (
        _quick.applies(hidden, weight, backend)
        and (result := _quick.log_probs(hidden, weight, bias, repeat)) is not None
    ):
        return result
    return Call(hidden, weight, bias, history, backend, (repeat_scores, gate)).log_probs()
