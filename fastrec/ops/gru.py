"""A GRU over ragged sessions, with no work spent on padding."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops import _native
from fastrec.ops._checks import INDICES, Signature, product_dtype
from fastrec.ops._dispatch import choose, first_order, launcher, named, spread, without_autocast


def _packed(
    inputs: Tensor, offsets: Tensor, weights: list[Tensor], initial: Tensor | None
) -> Tensor:
    """torch's own GRU (cuDNN on CUDA), on the events laid out step by step."""
    lengths = offsets.diff().long()
    if offsets[0] != 0 or offsets[-1] != len(inputs) or (lengths < 0).any():
        raise ValueError("offsets must rise from 0 to the number of events")
    width = weights[1].shape[1]
    if len(inputs) == 0:
        return inputs @ weights[0][:width].T + sum(x.sum() for x in weights)  # each gets a gradient
    order = lengths.argsort(descending=True, stable=True)
    step = torch.arange(len(inputs)) - offsets[:-1].repeat_interleave(lengths)
    running = step.bincount()
    place = (running.cumsum(0) - running)[step] + order.argsort().repeat_interleave(lengths)
    place = place.to(inputs.device, non_blocking=True)
    packed = torch.empty_like(inputs).index_copy(0, place, inputs)
    state = inputs.new_zeros(1, int(running[0]), width)
    if initial is not None:
        state = initial[order[: state.shape[1]].to(inputs.device, non_blocking=True)][None].to(
            state
        )
    if inputs.is_cuda:  # cuDNN wants them in one buffer
        parts = torch.cat([x.flatten() for x in weights]).split([x.numel() for x in weights])
        weights = [part.view_as(x) for part, x in zip(parts, weights, strict=True)]
    training = torch.is_grad_enabled()
    return torch.gru(packed, running, state, weights, True, 1, 0.0, training, False)[0][place]


def _results(inputs: Tensor, weight_ih: Any, weight_hh: Tensor, *rest: Any) -> list[Tensor]:
    events, width = inputs.shape[0], weight_hh.shape[1]
    return [inputs.new_empty(events, width), inputs.new_empty(events if rest[-1] else 0, 4 * width)]


@launcher(_results)
def _gru(
    inputs: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    initial: Tensor | None,
    offsets: Tensor | None,
    keep: bool,
) -> list[Tensor]:
    """The states, and if `keep` the gates."""
    states, gates = _results(inputs, weight_ih, weight_hh, keep)
    _native.kernels().gru(
        *map(_native.floats, (inputs, weight_ih, weight_hh, bias_ih, bias_hh, initial)),
        _native.indices(offsets),
        states.numpy(),
        gates.numpy() if keep else None,
        torch.get_num_threads(),
    )
    return [states, gates]


def _gradients(
    inputs: Tensor, weight_ih: Tensor | None, weight_hh: Tensor, initial: Tensor | None, *rest: Any
) -> list[Tensor]:
    """Those needed of the first six arguments of `_gru`."""
    (G, H), (T, D), S = weight_hh.shape, inputs.shape, 0 if initial is None else initial.shape[0]
    shapes = zip(((T, D), (G, D), (G, H), (G,), (G,), (S, H)), rest[-1], strict=True)
    return [inputs.new_empty(shape) for shape, need in shapes if need]


@launcher(_gradients)
def _gru_backward(
    inputs: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    initial: Tensor | None,
    offsets: Tensor | None,
    states: Tensor,
    gates: Tensor,
    upstream: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    grads = _gradients(inputs, weight_ih, weight_hh, initial, needs)
    if offsets is None and needs[-1]:
        offsets = torch.arange(len(inputs) + 1, device="cpu")
    _native.kernels().gru_backward(
        *map(_native.floats, (inputs, weight_ih, weight_hh, initial)),
        _native.indices(offsets),
        *map(_native.floats, (states, gates, upstream, *spread(grads, needs))),
        torch.get_num_threads(),
    )
    return grads


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        states, gates = _gru(*arguments)
        ctx.save_for_backward(*arguments[:3], *arguments[5:7], states, gates)
        return states

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments: Any = *ctx.saved_tensors, upstream, list(ctx.needs_input_grad[:6])
        return tuple(spread(_gru_backward(*arguments), ctx.needs_input_grad))


def _check(
    inputs: Tensor, weight_ih: Tensor | None, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> Signature:
    signature = Signature()
    signature.check("weight_hh", weight_hh, "GH")
    signature.check("inputs", inputs, "TG" if weight_ih is None else "TD")
    if weight_ih is not None:
        signature.check("weight_ih", weight_ih, "GD")
    signature.check("bias_ih", bias_ih, "G")
    signature.check("bias_hh", bias_hh, "G")
    if weight_hh.shape[0] != 3 * weight_hh.shape[1]:
        raise ValueError(f"weight_hh must have shape [3H, H], not {list(weight_hh.shape)}")
    return signature


def _run(
    inputs: Tensor,
    offsets: Tensor | None,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    initial: Tensor | None,
    backend: str | None,
) -> Tensor:
    """Without `offsets`, each event is a session of its own."""
    given = {} if weight_ih is None else {"weight_ih": weight_ih}
    dtype = product_dtype(inputs=inputs, **given, weight_hh=weight_hh)
    with without_autocast(inputs.device):  # rounding would build up along a session
        if choose(backend, inputs.device, dtype) != "native":
            inputs = inputs.to(weight_hh.dtype)
            if weight_ih is None:
                weight_ih = torch.eye(len(weight_hh), dtype=inputs.dtype, device=inputs.device)
            if offsets is not None:
                return _packed(inputs, offsets, [weight_ih, weight_hh, bias_ih, bias_hh], initial)
            assert initial is not None
            return torch.gru_cell(
                inputs, initial.to(inputs), weight_ih, weight_hh, bias_ih, bias_hh
            )
        arguments = inputs.float(), weight_ih, weight_hh, bias_ih, bias_hh, initial, offsets
        if torch.is_grad_enabled():
            states = _Recurrence.apply(*arguments, True)
        else:
            states = _gru(*arguments, False)[0]
        return states.to(weight_hh.dtype)


@named
def ragged_gru(
    inputs: Tensor,
    offsets: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    *,
    initial: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The states [T, H] of a one-layer `torch.nn.GRU`.

    Args:
        inputs: [T, D], the events of all sessions end to end.
        offsets: [sessions + 1], on the CPU. Session s is inputs[offsets[s]:offsets[s + 1]].
        weight_ih, weight_hh, bias_ih, bias_hh: as in `torch.nn.GRU`. Without `weight_ih`,
            `inputs` [T, 3H] are already its products, such as rows of it for one-hot input.
        initial: [sessions, H], the state before each session. By default zeros.
        backend: "cpu" runs a C++ kernel, the others torch's GRU (cuDNN on CUDA).
    """
    signature = _check(inputs, weight_ih, weight_hh, bias_ih, bias_hh)
    Signature().check("offsets", offsets, "S", INDICES)
    if not offsets.is_cpu or offsets.shape[0] == 0:
        raise ValueError("offsets must be on the CPU and start with 0")
    if initial is not None:
        signature.sizes["S"] = offsets.shape[0] - 1
        signature.check("initial", initial, "SH")
    return _run(inputs, offsets, weight_ih, weight_hh, bias_ih, bias_hh, initial, backend)


@named
def gru_cell(
    inputs: Tensor,
    state: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    """One step of `ragged_gru` for each row of `inputs` [B, D] and `state` [B, H]."""
    _check(inputs, weight_ih, weight_hh, bias_ih, bias_hh).check("state", state, "TH")
    return _run(inputs, None, weight_ih, weight_hh, bias_ih, bias_hh, state, backend)
