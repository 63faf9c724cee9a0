"""PrepRec's item encoder."""

from torch import Tensor, nn

from fastrec.nn.linear import Linear
from fastrec.ops._rows import Rows


class PopularityEncoder(nn.Sequential):
    """Item vectors from the `features` numbers that `data.PopularityDynamics.encode` gives."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__(
            Linear(features, 2 * width), nn.ReLU(inplace=True), Linear(2 * width, width)
        )

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., width] for [..., features], with zeros where `mask` [...] is False."""
        rows = Rows(mask, features.shape[:-1])
        return rows.unpack(super().forward(rows.pack("features", features)))
