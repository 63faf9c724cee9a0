"""The catalog losses and log-probabilities on the Triton kernels, which the first call imports."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrec.ops._checks import is_tracing, probability_dtype
from fastrec.ops._dispatch import first_order, launcher, spread

MAX_FUSED_WIDTH = 256


def _fake_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype,
    hidden_grad: bool,
    *options: Any,
) -> list[Tensor]:
    from fastrec.kernels import loss

    return list(loss.allocate_outputs(hidden, history, gate is not None, dtype, hidden_grad))


@launcher(_fake_loss)
def _fused_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype,
    hidden_grad: bool,
    is_mean: bool = False,
    label_smoothing: float = 0.0,
) -> list[Tensor]:
    """Return `kernels.loss.LossOutputs`. Exported programs store this op's name and arguments."""
    from fastrec.kernels import loss

    inputs = hidden, weight, bias, history, target, repeat_scores, gate, ignore_index
    return list(loss.forward(*inputs, dtype, hidden_grad, is_mean, label_smoothing))


def _allocate_loss_grads(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    outputs: list[Tensor],
    needs_grad: list[bool],
    *options: Any,
) -> list[Tensor]:
    """Only the table's gradient is large enough to be worth writing in its own dtype."""
    B, L = history.shape
    V, D = weight.shape
    return [
        weight.new_empty(shape, dtype=weight.dtype if i == 1 else torch.float32)
        for i, shape in enumerate(((B, D), (V, D), (V,), (B, L), (B, 2)))
        if needs_grad[i]
    ]


@launcher(_allocate_loss_grads)
def _fused_loss_backward(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    outputs: list[Tensor],
    needs_grad: list[bool],
    dtype: torch.dtype,
    label_smoothing: float,
) -> list[Tensor]:
    from fastrec.kernels import loss

    inputs = grad_output, weight, bias, history, loss.LossOutputs(*outputs)
    grads = _allocate_loss_grads(*inputs[:4], outputs, needs_grad)
    loss.backward(*inputs, dtype, label_smoothing, spread(grads, needs_grad))
    return grads


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, reduction, label_smoothing = arguments
        inputs += reduction == "mean", label_smoothing
        outputs = _fused_loss(*inputs)
        # The backward pass does not read the losses, which the caller may modify in place.
        ctx.save_for_backward(*inputs[1:4], outputs[1], *outputs[1:])
        ctx.options = inputs[8], label_smoothing
        return outputs[0] if reduction == "none" else outputs[0].sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, history, *outputs = ctx.saved_tensors
        needs_grad = [ctx.needs_input_grad[i] for i in (0, 1, 2, 5, 6)]
        inputs = grad_output, weight, bias, history, outputs
        grads = _fused_loss_backward(*inputs, needs_grad, *ctx.options)
        return tuple(spread(grads, ctx.needs_input_grad))


def compute_loss(
    inputs: tuple[Any, ...],
    ignore_index: int,
    dtype: torch.dtype,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    """Return the reduced loss. `inputs` are the tensor arguments of `_fused_loss`."""
    hidden_grad = inputs[0].requires_grad and torch.is_grad_enabled()
    options = ignore_index, dtype, hidden_grad, reduction, float(label_smoothing)
    return _FusedLoss.apply(*inputs, *options)


def select_loss_backend(
    inputs: tuple[Any, ...],
    dtype: torch.dtype,
    options: tuple[Any, ...],
    run: Callable[[str, tuple[Any, ...]], Tensor],
) -> str:
    """Return "fused" or "chunked", by timing `run(backend, inputs)` for a large eager call.

    `options` are the other arguments that affect the time.
    """
    hidden, weight = inputs[:2]
    V, D = weight.shape
    if D > MAX_FUSED_WIDTH:
        return "chunked"
    if is_tracing():
        return "fused"
    from fastrec.kernels import autotune

    B = hidden.shape[0]
    flop_count = 4 * B * V * D * (3 if dtype == torch.float32 else 1)
    if flop_count < autotune.MIN_TUNED_FLOPS:  # a small call should not pay for building the key
        return "fused"

    has_grad = torch.is_grad_enabled()
    needs_grad = tuple(has_grad and x is not None and x.requires_grad for x in inputs)

    def run_step(backend: str) -> None:
        # Detached inputs and pass-through hooks hide the trial from the caller's graph and from
        # activation checkpointing.
        leaves = tuple(
            x if x is None else x.detach().requires_grad_(need)
            for x, need in zip(inputs, needs_grad, strict=True)
        )
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            loss = run(backend, leaves)
        if loss.requires_grad:
            loss.sum().backward()

    key = "loss", dtype, D, needs_grad, inputs[3].shape[1] > 0, *options
    return autotune.select_candidate(
        (*key, torch.backends.cuda.matmul.fp32_precision, *map(autotune.bucket_size, (B, V))),
        ("fused", "chunked"),
        run_step,
        flop_count,
        hidden.device,
    )


def _dense(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.float32)


@launcher(_dense)
def _fused_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    repeat_scores: Tensor,
    gate: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    from fastrec.kernels import log_probs

    out = _dense(hidden, weight)
    log_probs.forward(hidden.to(dtype), weight.to(dtype), bias, history, repeat_scores, gate, out)
    return out


def _dense_gradients(
    grad_output: Tensor, out: Tensor, history: Tensor, *rest: Tensor
) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=torch.float32) for x in (out, *rest)]


@launcher(_dense_gradients)
def _fused_log_probs_backward(
    grad_output: Tensor, out: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor
) -> list[Tensor]:
    from fastrec.kernels import log_probs

    inputs = grad_output, out, history, repeat_scores, gate
    grads = _dense_gradients(*inputs)
    log_probs.backward(*inputs, grads)
    return grads


class LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out = _fused_log_probs(*arguments)
        ctx.save_for_backward(*arguments[:2], out, *arguments[3:6])
        ctx.dtype = probability_dtype(arguments[6])
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, *saved = ctx.saved_tensors
        logits, repeat_scores, gate = _fused_log_probs_backward(grad_output, *saved)
        needs, narrow = ctx.needs_input_grad, logits.to(ctx.dtype)
        return (
            narrow @ weight.to(ctx.dtype) if needs[0] else None,
            narrow.T @ hidden.to(ctx.dtype) if needs[1] else None,
            logits.sum(0) if needs[2] else None,
            None,
            repeat_scores,
            gate,
            None,
        )
