"""Dropout as a layer."""

from torch import Tensor, nn

from fastrec import ops


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` through `ops.dropout`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)

    def forward(self, inputs: Tensor) -> Tensor:
        return ops.dropout(inputs, self.p, self.training)
