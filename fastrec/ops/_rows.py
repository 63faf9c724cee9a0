"""Padded input with any leading dimensions, as the rows that count."""

import math
from typing import Any

import torch
from torch import Tensor

from fastrec.ops._checks import is_traced


def flat(name: str, tensor: Any, leading: torch.Size, trailing: int) -> Any:
    """`tensor` [*leading, ...] with those as one dimension, before `trailing` others."""
    if len(leading) == 1 or not isinstance(tensor, Tensor):
        return tensor
    if tensor.shape[: len(leading)] != leading or tensor.ndim != len(leading) + trailing:
        wanted = ", ".join([*map(str, leading), *["..."] * bool(trailing)])
        raise ValueError(
            f"{name} must have shape [{wanted}], like the other inputs, not {list(tensor.shape)}"
        )
    return tensor.flatten(0, len(leading) - 1) if leading else tensor[None]


class Rows:
    """The positions of `leading` where `mask` is True, in order; without a mask, all.

    A compiler needs shapes that do not depend on values, so there the other positions follow, with
    a filler for content.
    """

    def __init__(self, mask: Tensor | None, leading: torch.Size) -> None:
        self.leading, self.places, self.real = leading, None, None
        if mask is None:
            return
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != leading:
            raise ValueError(f"mask must be a bool tensor of shape {list(leading)}")
        if is_traced(mask):
            self.places = (~mask.flatten()).int().argsort(stable=True)
            self.real = mask.flatten()[self.places]
        else:
            self.places = mask.flatten().nonzero()[:, 0]

    def _filled(self, rows: Tensor, fill: Any) -> Tensor:
        if self.real is None:
            return rows
        return torch.where(self.real.view(-1, *[1] * (rows.ndim - 1)), rows, fill)

    def pack(self, name: str, tensor: Tensor, trailing: int = 1, fill: Any = 0) -> Tensor:
        rows = flat(name, tensor, self.leading, trailing)
        return (
            rows if self.places is None else self._filled(rows.index_select(0, self.places), fill)
        )

    def unpack(self, rows: Tensor, fill: float = 0) -> Tensor:
        if self.places is not None:
            whole = rows.new_full((math.prod(self.leading), *rows.shape[1:]), fill)
            rows = whole.index_copy(0, self.places, self._filled(rows, fill))
        return rows.reshape(*self.leading, *rows.shape[1:])


def sequences(inputs: Tensor, mask: Tensor | None) -> tuple[Rows, Tensor]:
    """The rows of padded `inputs` [B, L, D], and their offsets on the CPU. Fillers come last."""
    if inputs.ndim != 3:
        raise ValueError(
            f"inputs must be [B, L, D], or come with offsets, not {list(inputs.shape)}"
        )
    mask = inputs.new_ones(inputs.shape[:2], dtype=torch.bool) if mask is None else mask
    rows = Rows(mask, inputs.shape[:2])
    assert rows.places is not None
    ends = (
        torch.zeros(mask.shape[0], dtype=torch.int64, device="cpu")
        if mask.is_meta
        else mask.sum(1).cumsum(0).cpu()
    )
    return rows, torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows.places.shape[0])])


class Spans:
    """For positions of a padded batch, the spans of its packed `events` that end with them.

    Attributes:
        events: the real positions of `mask` [B, L].
        start, stop: for each of `rows`, its sequence's newest `window` events so far.
        slots: [rows, window], those events, padded with -1.
    """

    def __init__(self, mask: Tensor, rows: Rows, window: int | torch.SymInt) -> None:
        if mask.shape[1] == 0:
            raise ValueError("a padded batch needs at least one position, which may be padding")
        self.events = Rows(mask, mask.shape)
        stop, total = mask.flatten().cumsum(0).view(mask.shape), mask.sum()
        start = (stop[:, -1:] - mask.sum(1, keepdim=True)).maximum(stop - window)
        if len(rows.leading) == 1:  # one row for each sequence, after its last event
            start, stop = start[:, -1], stop[:, -1]
        self.start, self.stop = (rows.pack("mask", x, 0, total) for x in (start, stop))
        slots = self.start[:, None] + torch.arange(window, device=mask.device)
        self.slots = slots.masked_fill(slots >= self.stop[:, None], -1)

    def take(self, values: Tensor, fill: Any) -> Tensor:
        """[rows, window] of the events' `values`."""
        return torch.cat([values, values.new_full((1,), fill)])[self.slots]
