"""The linear layer inside the others."""

from torch import Tensor, nn

from fastrec.ops._linear import linear


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)
