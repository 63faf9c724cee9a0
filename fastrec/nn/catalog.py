"""The catalog softmax as a layer."""

import math
from typing import Any

from torch import Tensor, nn

from fastrec import ops


class Catalog(nn.Linear):
    """A `torch.nn.Linear(width, items)` that is scored through the fused ops.

    It owns the table, so the hooks of wrappers that shard or offload weights run around its loss.

    Args:
        weight: a parameter [items, width] to share, such as an embedding's.
    """

    def __init__(
        self,
        width: int,
        items: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight: nn.Parameter | None = None,
    ) -> None:
        if weight is None:
            super().__init__(width, items, bias, device, dtype)
            return
        if not isinstance(weight, nn.Parameter) or weight.shape != (items, width):
            raise ValueError(f"weight must be a torch.nn.Parameter of shape [{items}, {width}]")
        super().__init__(width, items, False, "meta")
        self.weight = weight
        if bias:
            self.bias = nn.Parameter(weight.new_zeros(items))

    def topk(
        self,
        hidden: Tensor,
        k: int,
        exclude: Tensor | None = None,
        *,
        available: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """See `ops.linear_topk`."""
        filters: dict[str, Any] = {
            "exclude": exclude,
            "available": available,
            "candidates": candidates,
        }
        return ops.linear_topk(hidden, self.weight, k, bias=self.bias, **filters)


class CatalogSoftmax(Catalog):
    """A `Catalog` whose forward pass is `ops.linear_cross_entropy`, with these options.

    Args:
        scale: a factor on the inner products. With `learn_scale` it is where a learned one starts.
    """

    def __init__(
        self,
        width: int,
        items: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        weight: nn.Parameter | None = None,
        scale: float | None = None,
        learn_scale: bool = False,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(width, items, bias, device, dtype, weight=weight)
        self.options: dict[str, Any] = {
            "label_smoothing": label_smoothing,
            "ignore_index": ignore_index,
            "reduction": reduction,
        }
        self._scale, self.log_scale = scale, None
        if learn_scale:
            self.log_scale = nn.Parameter(self.weight.new_full((), scale or 1).log())

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if (log_scale := getattr(self, "log_scale", None)) is not None:
            nn.init.constant_(log_scale, math.log(self._scale or 1))

    @property
    def scale(self) -> Tensor | float | None:
        return self._scale if self.log_scale is None else self.log_scale.exp()

    def forward(  # type: ignore[override]
        self, hidden: Tensor, target: Tensor, exclude: Tensor | None = None
    ) -> Tensor:
        """The loss of `hidden` [..., width] and `target` [...]."""
        return ops.linear_cross_entropy(
            hidden,
            self.weight,
            target,
            bias=self.bias,
            exclude=exclude,
            scale=self.scale,
            **self.options,
        )

    def topk(
        self, hidden: Tensor, k: int, exclude: Tensor | None = None, **filters: Any
    ) -> tuple[Tensor, Tensor]:
        scale = self.scale
        return super().topk(hidden if scale is None else hidden * scale, k, exclude, **filters)
