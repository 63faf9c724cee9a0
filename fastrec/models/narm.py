"""NARM (Li et al., CIKM 2017), from RepeatNet's layers."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.data import Batch
from fastrec.models.base import Model, check_shares, check_sizes
from fastrec.nn import AdditiveAttention, Dropout, RaggedGRU
from fastrec.nn.linear import Linear


class NARM(Model):
    """A GRU's last state and a weighted sum of its states, scored against the item vectors.

    Args:
        width, state_width: of the item vectors, and of the GRU.
        window: attention sees this many of the newest events.
        embedding_dropout, dropout: on the item vectors, and on the two joined states.
    """

    incremental = True
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {
            "lr": 0.01,
            "momentum": 0.0,
            "clip": None,
            "sampled_warmup": 0.75,
            "shuffle": False,
            "precision": "auto",
        },
        "paper": {"epochs": 30, "batch_size": 512, "lr_decay": 1.0, "clip": None},
    }

    def __init__(
        self,
        items: int,
        *,
        width: int = 50,
        state_width: int = 100,
        window: int = 50,
        embedding_dropout: float = 0.25,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        check_sizes(items=items, width=width, state_width=state_width, window=window)
        check_shares(embedding_dropout=embedding_dropout, dropout=dropout)
        self.window, self.embedding = window, nn.Embedding(items, width)
        self.embedding_dropout, self.dropout = Dropout(embedding_dropout), Dropout(dropout)
        self.gru, self.attention = (
            RaggedGRU(width, state_width),
            AdditiveAttention(state_width, 1, 0),
        )
        self.output = Linear(2 * state_width, width, bias=False)
        for layer in (self.embedding, self.output):
            nn.init.xavier_normal_(layer.weight)

    def advance(
        self,
        items: Tensor,
        offsets: Tensor,
        initial: Tensor | None = None,
        catalog: Any = None,
        sparse: bool = False,
    ) -> Tensor:
        rows = F.embedding(items, self.embedding.weight, sparse=sparse)
        return self.gru(self.embedding_dropout(rows), offsets, initial)

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        if states is None:
            states = self.advance(batch.items, batch.offsets, sparse=batch.negatives is not None)
        last, length = states.index_select(0, batch.stop - 1), batch.history.shape[1]
        scores = self.attention(last, states, batch.start, batch.stop, length)[0][:, 0]
        # The paper's weights are v @ sigmoid(2 x), which is (v @ tanh(x) + sum(v)) / 2.
        weights = (scores.masked_fill(batch.history < 0, 0) + self.attention.vector.sum()) / 2
        context = ops.selected_sum(
            weights[..., None].to(states.dtype), states[:, None], batch.events()
        )
        return self.output(self.dropout(torch.cat([context.to(last.dtype), last], 1)))

    def item_vectors(self) -> Tensor:
        return self.embedding.weight
