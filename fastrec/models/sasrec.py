"""SASRec (Kang and McAuley, ICDM 2018), trained with a softmax over the catalog."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from fastrec.data import Batch
from fastrec.models.base import check_sizes
from fastrec.models.windowed import Windowed, Windows
from fastrec.nn import Dropout


class SASRec(Windowed):
    """A causal transformer over item and position vectors, scored against the same item vectors.

    Args:
        items: the size of the catalog.
        window: it sees this many of the newest events.
        dropout: on the inputs and inside the feed-forward layers.
        layers, heads, attention_dropout: as in `nn.CausalEncoder`.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {"lr": 0.005, "momentum": 0.5},
        "paper": {
            "window": 200,
            "dropout": 0.2,
            "attention_dropout": 0.2,
            "epochs": 100,
            "batch_size": 16_384,
            "lr_decay": 1.0,
            "clip": None,
        },
    }

    def __init__(
        self,
        items: int,
        *,
        width: int = 64,
        window: int = 50,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.3,
        attention_dropout: float = 0.0,
    ) -> None:
        check_sizes(items=items)
        super().__init__(width, window, layers, heads, dropout, attention_dropout)
        self.embedding, self.positions = nn.Embedding(items, width), nn.Embedding(window, width)
        self.dropout = Dropout(dropout)
        self.reset_matrices()

    def rows(self, items: Tensor, sparse: bool) -> Tensor:
        return F.embedding(items, self.embedding.weight, sparse=sparse)

    def inputs(self, batch: Batch, windows: Windows) -> Tensor:
        rows = self.rows(batch.items[windows.events], batch.negatives is not None)
        return self.dropout(self.positions(windows.positions).add(rows, alpha=rows.shape[1] ** 0.5))

    def item_vectors(self) -> Tensor:
        return self.embedding.weight
