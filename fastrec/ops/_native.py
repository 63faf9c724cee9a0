"""The C++ kernels, on tensors. They compute in float32, but for a bfloat16 loss's products."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrec import _C
from fastrec.ops._checks import is_tracing
from fastrec.ops._reference import Filters, Mixture

# The most memory that a loss spends on keeping probabilities, which saves one product in four.
KEEP_BYTES = 384 << 20


@functools.cache
def kernels() -> _C.Kernels:
    """The kernels for the instruction set that torch uses, so ATEN_CPU_CAPABILITY steers both."""
    best = {name.partition("_")[0]: found for name, found in _C.supported_kernels()}
    return best.get(torch.backends.cpu.get_cpu_capability().lower(), best["baseline"])


def takes(x: Any) -> bool:
    """Whether this is an eager call on a plain float32 tensor of a CPU."""
    return (
        not is_tracing()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def floats(tensor: Tensor | None) -> NDArray[Any] | None:
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        tensor = tensor.float().contiguous()
    return (tensor.detach() if torch.is_grad_enabled() else tensor).numpy()


def indices(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.long().contiguous().numpy()


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """For a table not yet written to. In small pages, each random row of it misses the TLB."""
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        _C.prefer_huge_pages(tensor.detach().view(-1).numpy())
    return tensor


def _table(weight: Tensor) -> NDArray[Any]:
    table = weight.detach().contiguous()
    return (table.view(torch.int16) if table.dtype == torch.bfloat16 else table).numpy()


def _catalog(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, exclude: Tensor | None
) -> tuple[NDArray[Any] | None, ...]:
    return floats(hidden), _table(weight), floats(bias), indices(exclude)


def nll(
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
) -> list[Tensor]:
    """See `_sweep.sweep_nll`."""
    rows, known = hidden.shape[0], lse is not None
    losses, sums = np.zeros(rows, np.float32), np.empty(rows, np.float32)
    if lse is not None:
        sums[:] = floats(lse)
    trained = zip((hidden, weight, bias, repeat_scores, gate), needs, strict=True)
    grads = [empty(*x.shape) if need and x is not None else None for x, need in trained]
    kernels().loss(
        *_catalog(hidden, weight, bias, exclude),
        floats(repeat_scores),
        floats(gate),
        indices(target),
        np.full(rows, floats(scale), np.float32),
        None if known else losses,
        sums,
        *(None if grad is None else grad.numpy() for grad in grads),
        ignore_index,
        KEEP_BYTES,
        dtype == torch.bfloat16,
        torch.get_num_threads(),
    )
    return [torch.from_numpy(losses), torch.from_numpy(sums), *(x for x in grads if x is not None)]


def sampled(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    log_q: Tensor | None,
    exclude: Tensor | None,
    items: Tensor,
    places: Tensor,
    scale: Tensor,
    results: list[Tensor | None],
    ranking: tuple[float, ...],
) -> None:
    """See `sampled._sampled`."""
    kernels().sampled(
        *map(floats, (hidden, weight, bias)),
        *map(indices, (exclude, items, places)),
        *map(floats, (log_q, scale, *results)),
        *ranking,
        torch.get_num_threads(),
    )


def update(
    weight: Tensor,
    squares: Tensor,
    moment: Tensor | None,
    grad: Tensor,
    rows: Tensor | None,
    rule: tuple[float, ...],
) -> None:
    """See `_update.update`."""
    width = 1 if rows is None else weight.numel() // weight.shape[0]
    written = (x if x is None else x.numpy() for x in (weight, squares, moment))
    kernels().update(*written, floats(grad), indices(rows), width, *rule, torch.get_num_threads())


def topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mixture: Mixture | None,
    filters: Filters,
    codes: list[Tensor],
    k: int,
) -> tuple[Tensor, Tensor]:
    """See `_ranking.topk`."""
    history, repeat_scores, gate = mixture or (None, None, None)
    scores = empty(hidden.shape[0], k)
    items = torch.empty_like(scores, dtype=torch.int64)
    kernels().topk(
        *_catalog(hidden, weight, bias, history),
        floats(repeat_scores),
        floats(gate),
        indices(filters.exclude),
        None if filters.available is None else filters.available.contiguous().numpy(),
        indices(filters.candidates),
        [x.numpy() for x in codes],
        scores.numpy(),
        items.numpy(),
        torch.get_num_threads(),
    )
    return scores, items


def encode(weight: Tensor, items: Tensor | None, codes: list[Tensor], first: int) -> None:
    """Writes the 8-bit codes of `items`, or without them of the rows from `first` on."""
    arrays = [x.numpy() for x in codes]
    kernels().encode(_table(weight), indices(items), arrays, first, torch.get_num_threads())
