"""ISRec (Li et al., TKDE 2021): intents are read off a history and moved along a concept graph."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.data import Batch, Sessions
from fastrec.data.concepts import read_concepts
from fastrec.data.graphs import read_edges
from fastrec.models.sasrec import SASRec
from fastrec.nn import IntentDecoder, IntentExtractor, Intents, IntentTransition
from fastrec.ops._checks import check_amount, check_count
from fastrec.ops._reference import masked_logsumexp


class Reading(NamedTuple):
    """A pass over each prefix of a batch."""

    states: Tensor
    active: Intents
    predicted: Intents


class ISRec(SASRec):
    """SASRec over items and their concepts, with the intent layers between encoder and softmax.

    Args:
        names, edges: the concepts, and pairs of their indices.
        columns: those of the item table that named the concepts.
        intents: False scores the encoder's states, as SASRec does.
        active: how many intents. By default a sixth of the concepts, and at most 10.
        features, sharpness, noise: as in `nn.IntentExtractor`.
        graph_layers, stay: as in `nn.IntentTransition`. With no layers, the active intents are
            the predicted ones.
        residual: add the encoder's state to the decoded intents, which then get dropout.
        shared: score the sum of an item's and its concepts' vectors, as the input has it.
        intent_loss: weight of the loss that ties the intents to the next item's concepts.

    Attributes:
        carried: [items, most that one has], each item's concepts, padded with -1.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": SASRec.presets["default"],
        "paper": {
            "active": 10,
            "noise": 1.0,
            "stay": 0.0,
            "residual": False,
            "shared": False,
            "intent_loss": 0.0,
            "epochs": 12,
            "lr": 0.003,
            "lr_decay": 1.0,
            "weight_decay": 1e-6,
        },
    }
    needs, elastic = frozenset({"items"}), ("carried",)
    carried: Tensor

    def __init__(
        self,
        items: int,
        names: Sequence[str],
        edges: Sequence[Sequence[int]],
        columns: Sequence[str] = (),
        *,
        width: int = 64,
        window: int = 50,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.3,
        attention_dropout: float = 0.0,
        intents: bool = True,
        active: int | None = None,
        features: int = 8,
        sharpness: float = 10.0,
        noise: float = 0.0,
        graph_layers: int = 2,
        stay: float = 0.6,
        residual: bool = True,
        shared: bool = True,
        intent_loss: float = 0.05,
    ) -> None:
        super().__init__(
            items,
            width=width,
            window=window,
            layers=layers,
            heads=heads,
            dropout=dropout,
            attention_dropout=attention_dropout,
        )
        check_amount("intent_loss", intent_loss)
        self.names, self.intents, self.intent_loss = list(names), intents, intent_loss
        self.columns = list(columns)
        self.residual, self.shared, concepts = residual, shared, len(names)
        active = min(10, math.ceil(concepts / 6)) if active is None else min(active, concepts)
        self.extractor = IntentExtractor(
            width, concepts, active, features, sharpness=sharpness, noise=noise
        )
        self.transition = None
        if check_count("graph_layers", graph_layers, 0):
            self.transition = IntentTransition(concepts, edges, features, graph_layers, stay)
        self.decoder = IntentDecoder(width, concepts, features)
        nn.init.normal_(self.decoder.weight[:, :-1], std=0.01 if residual else 0.1)
        self.register_buffer("carried", torch.full((items, 1), -1, dtype=torch.int32))

    @classmethod
    def start(
        cls,
        log: Sessions,
        options: dict[str, Any],
        before: Self | None = None,
        *,
        items: Any = None,
        concepts: Any = None,
        graph: Any = None,
        max_concepts: int = 1000,
        language: str = "en",
        item_column: str | None = None,
    ) -> tuple[Self, dict[str, Any]]:
        """See `data.concepts.read_concepts` and `data.graphs.read_edges`."""
        if before is not None and graph is not None:
            raise ValueError("a trained ISRec keeps its graph: leave out graph=")
        if items is None and before is None:
            raise ValueError("ISRec needs items= (--items), a table of each item's tags or text")
        if items is None:
            return super().start(log, options, before)
        names = None if before is None else before.names
        concepts = concepts or (before and before.columns) or None
        found = read_concepts(items, log.vocabulary, concepts, max_concepts, names, item_column)
        if before is None:
            options = options | {
                "names": found.names,
                "columns": found.columns,
                "edges": read_edges(graph, found, language),
            }
        model, _ = super().start(log, options, before)
        model._describe(torch.from_numpy(found.carried))
        return model, options

    def _describe(self, carried: Tensor) -> None:
        """Takes the concepts of the first items. One that is given none keeps what it has."""
        width = max(carried.shape[1], self.carried.shape[1])
        old, new = (
            F.pad(x.int(), (0, width - x.shape[1]), value=-1) for x in (self.carried, carried)
        )
        old[: len(new)] = new.where(new[:, :1] >= 0, old[: len(new)])
        self.carried = old

    def inherited(self, name: str, old: Tensor, fresh: Tensor) -> Tensor:
        if name == "carried":
            return F.pad(old, (0, 0, 0, len(fresh) - len(old)), value=-1)
        return super().inherited(name, old, fresh)

    def _with_concepts(self, rows: Tensor, carried: Tensor) -> Tensor:
        ones = rows.new_ones(*carried.shape, 1)
        sums = ops.selected_sum(ones, self.extractor.vectors[:, None], carried)
        return rows + sums.to(rows.dtype)

    def rows(self, items: Tensor, sparse: bool) -> Tensor:
        return self._with_concepts(super().rows(items, sparse), self.carried[items])

    def item_vectors(self) -> Tensor:
        table = self.embedding.weight
        return self._with_concepts(table, self.carried) if self.shared else table

    def read(self, batch: Batch) -> Reading:
        states = super().queries(batch)
        active = self.extractor(states)
        return Reading(states, active, self.transition(active) if self.transition else active)

    def decode(self, states: Tensor, predicted: Intents) -> Tensor:
        decoded = self.decoder(predicted).to(states.dtype)
        return states + self.dropout(decoded) if self.residual else decoded

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        if not self.intents:
            return super().queries(batch)
        return self.explain(batch)[0]

    def nll(self, hidden: Tensor, batch: Batch) -> Tensor:
        if batch.negatives is None or not self.shared:
            return super().nll(hidden, batch)
        table = self.rows(torch.cat([batch.target, batch.negatives]), True)
        places = torch.arange(len(table), device=table.device).tensor_split([len(hidden)])
        return ops.sampled_loss(hidden, table, *places, log_q=batch.log_q, in_batch=False)

    def loss(self, batch: Batch, progress: float = 1.0) -> Tensor:
        if not (self.intents and self.intent_loss):
            return super().loss(batch)
        states, active, predicted = self.read(batch)
        stray = _stray(active, predicted, self.carried[batch.target].long())
        return self.nll(self.decode(states, predicted), batch) + self.intent_loss * stray

    def explain(self, batch: Batch) -> tuple[Tensor, Reading]:
        """The queries, and the pass that gave them."""
        if not self.intents:
            raise ValueError("this ISRec has intents=False, so it has none to show")
        reading = self.read(batch)
        return self.decode(reading.states, reading.predicted), reading


def _stray(active: Intents, predicted: Intents, wanted: Tensor) -> Tensor:
    """How far the intents are from the concepts [B, M] that the targets carry.

    The extractor's softmax should find each of them, and any of them. A predicted intent's squared
    strength should be the odds that it is one.
    """
    assert active.log_shares is not None
    real = wanted >= 0
    counts, log_shares = real.sum(1), active.log_shares.gather(1, wanted.clamp(min=0))
    found = (log_shares * real).sum(1) / counts.clamp(min=1) + masked_logsumexp(log_shares, real)
    hits = ((predicted.concepts[:, :, None] == wanted[:, None]) & real[:, None]).any(2)
    odds = 2 * (predicted.strengths() + 1e-3).log()
    errors = F.binary_cross_entropy_with_logits(odds, hits.to(odds.dtype), reduction="none")
    return (errors.mean(1) - found).masked_fill(counts == 0, 0).mean()
