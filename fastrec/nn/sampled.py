"""The sampled ranking losses as a layer."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrec import ops
from fastrec.nn.catalog import Catalog
from fastrec.ops._native import prefer_huge_pages
from fastrec.ops._rows import Rows, flat
from fastrec.ops.sampled import checked_ranking


class SampledLoss(Catalog):
    """A `Catalog` whose forward pass is a loss over sampled items.

    The options are those of `ops.sampled_loss`. `topk` ranks the whole catalog.
    """

    def __init__(
        self,
        width: int,
        items: int,
        bias: bool = True,
        *,
        loss: str = "cross-entropy",
        in_batch: bool = True,
        elu: float = 0.0,
        tanh: bool = False,
        regularization: float = 0.0,
        sparse: bool = True,
        ignore_index: int = -100,
        weight: nn.Parameter | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.options: dict[str, Any] = {
            "in_batch": in_batch,
            "loss": loss,
            "elu": elu,
            "tanh": tanh,
            "regularization": regularization,
        }
        checked_ranking(**self.options)
        self.options |= {"sparse": sparse, "ignore_index": ignore_index}
        super().__init__(width, items, bias, device, dtype, weight=weight)

    def reset_parameters(self) -> None:
        """Glorot uniform, and a zero bias."""
        nn.init.xavier_uniform_(prefer_huge_pages(self.weight))
        if self.bias is not None:
            nn.init.zeros_(prefer_huge_pages(self.bias))

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        target: Tensor,
        negatives: Tensor | None = None,
        log_q: Tensor | None = None,
        exclude: Tensor | None = None,
    ) -> Tensor:
        """The mean loss of `hidden` [..., width] and `target` [...]. `log_q` has an entry for each
        position, in order, and then for each negative."""
        if target.ndim != 1:
            ignore = self.options["ignore_index"]
            flat("target", target, hidden.shape[:-1], 0)  # which checks its shape
            rows = Rows(target != ignore, hidden.shape[:-1])
            if log_q is not None:
                own, shared = log_q[: target.numel()].view_as(target), log_q[target.numel() :]
                log_q = torch.cat([rows.pack("log_q", own, 0), shared])
            hidden, target = rows.pack("hidden", hidden), rows.pack("target", target, 0, ignore)
            exclude = None if exclude is None else rows.pack("exclude", exclude, 1, -1)
        tensors: dict[str, Any] = {"bias": self.bias, "log_q": log_q, "exclude": exclude}
        return ops.sampled_loss(hidden, self.weight, target, negatives, **tensors, **self.options)
