"""Linear layers of which each row uses a few of many.

Both ops and all their gradients are partial derivatives of one sum:
values[b, a, e] * weight[chosen[b, a], e, d] * x[b, d].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import _native
from fastrec.ops._checks import INDICES, Signature, check_range, product_dtype, result_dtype
from fastrec.ops._dispatch import choose, first_order, launcher, named, spread, without_autocast


def _results(
    x: Tensor | None,
    values: Tensor | None,
    weight: Tensor,
    chosen: Tensor,
    needs: list[bool],
    native: bool,
) -> list[Tensor]:
    shapes = (chosen.shape[0], weight.shape[2]), (*chosen.shape, weight.shape[1]), weight.shape
    wanted = (shape for shape, need in zip(shapes, needs, strict=True) if need)
    return [weight.new_empty(shape, dtype=torch.float32) for shape in wanted]


@launcher(_results)
def _selected(
    x: Tensor | None,
    values: Tensor | None,
    weight: Tensor,
    chosen: Tensor,
    needs: list[bool],
    native: bool,
) -> list[Tensor]:
    """The sum's derivatives by those of x, values and weight that `needs` asks for."""
    results = _results(x, values, weight, chosen, needs, native)
    if native:
        _native.kernels().selected(
            *map(_native.floats, (x, values, weight)),
            _native.indices(chosen),
            *map(_native.floats, spread(results, needs)),
            torch.get_num_threads(),
        )
    else:
        from fastrec.kernels import selected

        selected.partials(x, values, weight, chosen, *spread(results, needs))
    return results


class _Selected(torch.autograd.Function):
    """Gives whichever of x and values is None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        values: Tensor | None,
        weight: Tensor,
        chosen: Tensor,
        native: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, values, weight, chosen)
        ctx.native = native
        return _selected(x, values, weight, chosen, [x is None, values is None, False], native)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, values, weight, chosen = ctx.saved_tensors
        x, values = (upstream, values) if x is None else (x, upstream)
        grads = _selected(x, values, weight, chosen, list(ctx.needs_input_grad[:3]), ctx.native)
        return tuple(spread(grads, ctx.needs_input_grad))


def _run(
    name: str, given: Tensor, letters: str, weight: Tensor, chosen: Tensor, backend: str | None
) -> Tensor:
    signature = Signature()
    signature.check("weight", weight, "KED")
    signature.check("chosen", chosen, "BA", INDICES)
    signature.check(name, given, letters)
    check_range("chosen", chosen, weight.shape[0], -1)
    dtype = product_dtype(weight=weight, **{name: given})
    route = choose(backend, weight.device, dtype)
    if route in ("native", "triton"):
        pair = (given, None) if name == "x" else (None, given)
        return _Selected.apply(*pair, weight, chosen, route == "native")
    wide, absent = result_dtype(dtype), (chosen < 0)[..., None]
    given, blocks = given.to(wide), F.pad(weight.to(wide), (0, 0, 0, 0, 0, 1))[chosen]
    with without_autocast(weight.device):
        if name == "x":
            return torch.einsum("bd,baed->bae", given, blocks).masked_fill(absent, 0)
        return torch.einsum("bae,baed->bd", given.masked_fill(absent, 0), blocks)


@named
def selected_linear(
    x: Tensor, weight: Tensor, chosen: Tensor, *, backend: str | None = None
) -> Tensor:
    """`einsum("bd,baed->bae", x, weight[chosen])` without the gathered weights.

    Args:
        x: [B, D].
        weight: [K, E, D], the matrices of K linear layers.
        chosen: [B, A], the layers that each row uses. -1 pads, and gives zeros.

    Returns:
        [B, A, E] in float32 (float64 for float64 input).
    """
    return _run("x", x, "BD", weight, chosen, backend)


@named
def selected_sum(
    values: Tensor, weight: Tensor, chosen: Tensor, *, backend: str | None = None
) -> Tensor:
    """`einsum("bae,baed->bd", values, weight[chosen])`, the transpose of `selected_linear`."""
    return _run("values", values, "BAE", weight, chosen, backend)
