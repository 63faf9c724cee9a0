"""Choosing a backend, and showing its launchers to torch.compile."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.autograd import profiler

from fastrec.ops._checks import is_tracing

BACKENDS = ("reference", "cpu", "triton")


def named[F: Callable[..., Any]](function: F) -> F:
    """Shows a function's calls in `torch.profiler`, as fastrec::NAME."""
    name = f"fastrec::{function.__name__.lstrip('_')}"

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not profiler._is_profiler_enabled or torch.compiler.is_compiling():
            return function(*arguments, **options)
        with profiler.record_function(name):
            return function(*arguments, **options)

    return cast(F, call)


def launcher[F: Callable[..., Any]](fake: Callable[..., Any]) -> Callable[[F], F]:
    """Makes a function a custom op under torch.compile. Eager calls skip the dispatcher's cost.

    `fake` takes the same arguments and returns empty tensors like the results.
    """

    def register(function: F) -> F:
        op = torch.library.custom_op(
            f"fastrec::{function.__name__.lstrip('_')}", function, mutates_args=()
        )
        op.register_fake(fake)
        eager = named(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_tracing() else eager(*arguments)

        return cast(F, call)

    return register


def first_order[F: Callable[..., Any]](backward: F) -> F:
    """Refuses create_graph=True, under which the second derivative would silently be missing."""

    @functools.wraps(backward)
    def checked(ctx: Any, *upstream: torch.Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("create_graph=True needs backend='reference'")
        return backward(ctx, *upstream)

    return cast(F, checked)


def early_gradients(ctx: Any, upstream: torch.Tensor) -> list[torch.Tensor]:
    """`ctx.grads`, which the forward pass computed up to the factor `upstream`."""
    grads: list[torch.Tensor] = ctx.grads
    if is_tracing():
        return [grad * upstream for grad in grads]
    # Handing the buffers over spares autograd a copy. A second backward computes anew.
    ctx.grads = []
    whole = upstream.is_cpu and upstream.item() == 1
    return grads if whole else [grad.mul_(upstream) for grad in grads]


def spread(grads: list[torch.Tensor], needs: Sequence[bool]) -> list[torch.Tensor | None]:
    """Custom ops cannot return None: this puts it back for the gradients that were not needed."""
    found = iter(grads)
    return [next(found) if need else None for need in needs]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _for_each_device[F: Callable[..., Any]](function: F) -> F:
    """Caches an answer, and lets the compiler call for it instead of tracing it."""
    cached = functools.cache(function)

    def call(device: torch.device) -> Any:
        return cached(device)

    # What torch.compiler.assume_constant_result sets, without the second it takes to import.
    call._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return cast(F, call)


@_for_each_device
def _triton_obstacle(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cuda":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return None if interpreted else f"it needs CUDA tensors (these are on {device})"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA card of compute capability 8.0 or later"
    return None


@_for_each_device
def _default_backend(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu" if device.type == "cpu" else "reference"
    if obstacle := _triton_obstacle(device):
        warnings.warn(f"fastrec cannot use its Triton kernels: {obstacle}", stacklevel=6)
        return "tiled"
    return "triton"


def choose(backend: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The route of a call: "reference", "native" (C++), "tiled" (torch calls) or "triton"."""
    if backend is None:
        backend = _default_backend(device)
    elif backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {BACKENDS}, not {backend!r}")
    elif backend == "cpu" and device.type != "cpu":
        raise ValueError(f"backend='cpu' needs CPU tensors, but these are on {device}")
    elif backend == "triton" and (obstacle := _triton_obstacle(device)):
        raise ValueError(f"backend='triton' cannot run: {obstacle}")
    if backend == "reference":
        return backend
    if dtype == torch.float64:
        return "tiled"
    return "native" if backend == "cpu" else backend


def why(route: str, backend: str | None, device: torch.device) -> str:
    """The reason for what `choose` gave."""
    if route != "tiled":
        return (
            f"the tensors are on {device}"
            if backend is None
            else f"backend={backend!r} asks for it"
        )
    if backend is None and device.type == "cuda" and (obstacle := _triton_obstacle(device)):
        return f"Triton's kernels cannot run: {obstacle}"
    return "the kernels do not compute in float64"


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions that multiply in that."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return avx512 and torch.cpu._is_avx512_bf16_supported()
