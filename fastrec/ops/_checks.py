"""Argument checks whose errors name the argument."""

import math
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDICES = (torch.int64, torch.int32)
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class Signature:
    """Checks that a call's tensors share a device and agree on the sizes named by letters."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {"2": 2}
        self.device: torch.device | None = None

    def check(
        self, name: str, tensor: object, letters: str, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            allowed = ", ".join(str(dtype) for dtype in dtypes)
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be one of {allowed}")
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but other inputs are on {self.device}")
        shape, known = tensor.shape, self.sizes.setdefault
        fits = len(shape) == len(letters) and tuple(map(known, letters, shape)) == shape
        if not fits:
            wanted = ", ".join(
                f"{x}={self.sizes[x]}" if x in self.sizes and x != "2" else x for x in letters
            )
            raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")


def is_tracing() -> bool:
    """Return whether `torch.compile`, `torch.export` or `make_fx` is recording torch's ops.

    A recording misses whatever goes through NumPy or a direct kernel launch.
    """
    return (
        torch.compiler.is_compiling()
        or torch._C._get_dispatch_mode(_PROXY_MODE) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_traced(tensor: Tensor) -> bool:
    """Whether it has no values to take a shape from."""
    return is_tracing() or tensor.is_meta


def can_check(tensor: Tensor) -> bool:
    """Whether its values can be looked at without stalling a device or a compiler."""
    return tensor.is_cpu and not (is_tracing() or torch._C._are_functorch_transforms_active())


def check_range(name: str, indices: Tensor, items: int, filler: int) -> None:
    """Raises on an index outside the catalog, if it `can_check`. Else the backends give NaN."""
    if not can_check(indices):
        return
    values = indices.numpy()
    bad = ((values < 0) | (values >= items)) & (values != filler)
    if bad.any():
        raise IndexError(
            f"{name} holds {values[bad][0]}, but must be an item in 0..{items - 1} or {filler}"
        )


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value) if isinstance(value, np.integer) else cast(int, value)


def check_amount(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}")


def check_seed(seed: Any) -> int:
    return check_count("seed", seed, 0) % 2**64


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def scale_of(ignored: Tensor, reduction: str, dtype: torch.dtype) -> Tensor | None:
    """The factor on the sum of the rows' losses, or None if they are not to be summed."""
    check_reduction(reduction)
    if reduction == "mean":
        return (~ignored).sum(dtype=dtype).clamp(min=1).reciprocal()
    return ignored.new_ones((), dtype=dtype) if reduction == "sum" else None


def product_dtype(**tensors: Tensor) -> torch.dtype:
    """The dtype of products: autocast's if it is on, else the one that the tensors share."""
    (first_name, first), *others = tensors.items()
    device = "cpu" if first.is_cpu else first.device.type
    if (
        device != "meta"
        and torch.is_autocast_enabled(device)
        and all(tensor.dtype != torch.float64 for tensor in tensors.values())
    ):
        return torch.get_autocast_dtype(device)
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {first_name} has {first.dtype}")
    return first.dtype


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def probability_dtype(dtype: torch.dtype) -> torch.dtype:
    """float16 has too little range for the probabilities of a large catalog."""
    return torch.float32 if dtype == torch.float16 else dtype
