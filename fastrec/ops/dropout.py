"""Dropout. On a CPU, torch draws its mask one entry at a time, which can outlast a layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops import _native
from fastrec.ops._checks import can_check
from fastrec.ops._dispatch import named


@named
def dropout(inputs: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """`F.dropout`. On a CPU the mask is another one, seeded from torch's generator."""
    if not (training and 0 < p < 1 and inputs.dtype == torch.float32 and can_check(inputs)):
        return F.dropout(inputs, p, training)
    factors, seed = inputs.new_empty(inputs.shape), int(torch.randint(2**63 - 1, (), device="cpu"))
    _native.kernels().dropout(factors.numpy().reshape(-1), p, seed, torch.get_num_threads())
    return inputs * factors
