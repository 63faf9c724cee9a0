"""A GRU layer for ragged batches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.ops._rows import sequences


class RaggedGRU(nn.Module):
    """A one-layer `torch.nn.GRU`, with the same `state_dict`, that spends nothing on padding."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size, gates = input_size, hidden_size, 3 * hidden_size
        self.weight_ih_l0 = nn.Parameter(torch.empty(gates, input_size))
        self.weight_hh_l0 = nn.Parameter(torch.empty(gates, hidden_size))
        self.bias_ih_l0, self.bias_hh_l0 = (nn.Parameter(torch.empty(gates)) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot normal for each gate, and zero biases."""
        for name, parameter in self.named_parameters():
            if name.startswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=(2 / (self.hidden_size + parameter.shape[1])) ** 0.5)

    def forward(
        self,
        inputs: Tensor,
        offsets: Tensor | None = None,
        initial: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """States [T, hidden_size] for `inputs` [T, input_size]; see `ops.ragged_gru`.

        Or [B, L, hidden_size] for padded ones, skipping positions where `mask` [B, L] is False.
        """
        if offsets is None:
            rows, offsets = sequences(inputs, mask)
            if initial is not None:  # torch's own has a dimension for the layers
                initial = F.pad(initial.reshape(inputs.shape[0], self.hidden_size), (0, 0, 0, 1))
            return rows.unpack(self.forward(rows.pack("inputs", inputs), offsets, initial))
        weights = self.weight_ih_l0, self.weight_hh_l0, self.bias_ih_l0, self.bias_hh_l0
        return ops.ragged_gru(inputs, offsets, *weights, initial=initial)
