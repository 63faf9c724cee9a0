"""What the transformer models share: they encode a window of the newest events."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastrec.data import Batch, Sessions
from fastrec.data.sessions import offsets_of, spans
from fastrec.models.base import Model, Recipe, check_shares, check_sizes
from fastrec.nn import CausalEncoder


class Windows(NamedTuple):
    """The sequences to encode, end to end. Prefixes that start at one event share a sequence."""

    events: Tensor  # [N], places in the batch's `items`
    positions: Tensor  # [N], from the start of each sequence
    offsets: Tensor  # on the CPU
    last: Tensor  # [B], each prefix's last place among the N

    @classmethod
    def of(cls, batch: Batch) -> "Windows":
        start, stop = batch.start.numpy(force=True), batch.stop.numpy(force=True)
        starts, shared = np.unique(start, return_inverse=True)
        lengths = np.zeros_like(starts)
        np.maximum.at(lengths, shared, stop - start)
        offsets, covered = offsets_of(lengths), spans(starts, lengths)
        arrays = covered, covered - starts.repeat(lengths), offsets[shared] + stop - start - 1
        events, places, last = (torch.from_numpy(x).to(batch.items.device) for x in arrays)
        return cls(events, places, torch.from_numpy(offsets), last)


class Windowed(Model):
    def __init__(
        self,
        width: int,
        window: int,
        layers: int,
        heads: int,
        dropout: float,
        attention_dropout: float,
    ) -> None:
        super().__init__()
        check_sizes(window=window)
        check_shares(dropout=dropout, attention_dropout=attention_dropout)
        self.window = window
        self.encoder = CausalEncoder(width, layers, heads, dropout, attention_dropout)

    def reset_matrices(self) -> None:
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.xavier_normal_(parameter)

    def batches(self, log: Sessions, recipe: Recipe, seed: int | None) -> Iterable[Any]:
        """Long sessions come in pieces of one window, so that each event is encoded once."""
        return super().batches(log.pieces(self.window, seed), recipe, seed)

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        return self.adam(recipe, 0.98)

    def inputs(self, batch: Batch, windows: Windows) -> Tensor:
        raise NotImplementedError

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        windows = Windows.of(batch)
        states = self.encoder(self.inputs(batch, windows), windows.offsets)
        return states.index_select(0, windows.last)
