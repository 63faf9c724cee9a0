"""Filtered top-k, plain or of RepeatNet's mixture, on every route but the reference."""

from typing import Any

import torch
from torch import Tensor

from fastrec.ops import _native, _tiled
from fastrec.ops._checks import result_dtype
from fastrec.ops._dispatch import launcher
from fastrec.ops._reference import Filters, Mixture

TRITON_K = 2048  # a longer list takes the tiled route


def _results(hidden: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, k, dtype, _ = rest
    scores = hidden.new_empty(hidden.shape[0], k, dtype=result_dtype(dtype))
    return scores, torch.empty_like(scores, dtype=torch.int64)


@launcher(_results)
def topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    exclude: Tensor | None,
    available: Tensor | None,
    candidates: Tensor | None,
    codes: list[Tensor],
    k: int,
    dtype: torch.dtype,
    route: str,
) -> tuple[Tensor, Tensor]:
    """`codes` is empty, or an index's 8-bit copy of the table for this route."""
    filters, mixture = Filters(exclude, available, candidates), None
    if history is not None and repeat_scores is not None and gate is not None:
        mixture = Mixture(history, repeat_scores, gate)
    if route == "native":
        return _native.topk(hidden, weight, bias, mixture, filters, codes, k)
    if route == "tiled" or k > TRITON_K:
        return _tiled.topk(hidden, weight, bias, mixture, filters, k)
    from fastrec.kernels import topk

    results = _results(hidden, k, dtype, route)
    if dtype != weight.dtype or (codes and codes[0].dtype != torch.int8):
        codes = []  # their bound does not cover autocast's rounding, or an export's older layout
    topk.forward(hidden.to(dtype), weight.to(dtype), bias, mixture, filters, codes, *results)
    return results
