"""RepeatNet (Ren et al., AAAI 2019): a gate chooses between repeating and exploring."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.data import Batch, Sessions
from fastrec.models.base import Model, Recipe, check_shares, check_sizes
from fastrec.models.trend import Trend
from fastrec.nn import AdditiveAttention, Dropout, RaggedGRU, RepeatCues
from fastrec.nn.linear import Linear
from fastrec.ops._checks import check_amount
from fastrec.ops._reference import NO_FILTERS, Filters, mode_and_repeat_nll


class Table(NamedTuple):
    vectors: Tensor
    bias: Tensor | None


class RepeatNet(Model):
    """A GRU, three attentions (explore, mode, repeat) and the fused repeat-explore decoder.

    Args:
        items: the size of the catalog.
        width: of item vectors and states.
        window: attention and the repeat decoder see this many of the newest events.
        dropout: on the states, and on the item vectors too if `tied`.
        tied: one table of unit vectors for input and output, scored by cosine, instead of the
            paper's two tables.
        scale: the factor on those cosines.
        cues: give the repeat decoder and the gate `nn.RepeatCues`.
        trend: give the explore decoder a bias for what has been popular lately.
        label_smoothing: of the explore decoder, when it scores the whole catalog.
        repeat: False leaves the explore decoder alone, over the whole catalog.
        attention: False gives the gate and the explore decoder the last state as their context.
        mode_loss: weight of the extra loss on the gate.
        mode_warmup: share of the epochs, at the start, that train on the mode loss alone.
    """

    incremental, needs = True, frozenset({"repeats"})
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {
            "label_smoothing": 0.25,
            "lr": 0.002,
            "momentum": 0.0,
            "clip": None,
            "shuffle": False,
            "sampled_warmup": 0.75,
            "precision": "auto",
        },
        "paper": {
            "tied": False,
            "cues": False,
            "trend": False,
            "dropout": 0.5,
            "epochs": 18,
            "batch_size": 1024,
            "lr_decay": 0.5,
            "lr_step": 3,
        },
    }

    def __init__(
        self,
        items: int,
        *,
        width: int = 100,
        window: int = 50,
        dropout: float = 0.2,
        tied: bool = True,
        scale: float = 11.0,
        cues: bool = True,
        trend: bool = True,
        label_smoothing: float = 0.0,
        repeat: bool = True,
        attention: bool = True,
        mode_loss: float = 0.0,
        mode_warmup: float = 0.0,
    ) -> None:
        super().__init__()
        check_sizes(items=items, width=width, window=window)
        check_shares(dropout=dropout, mode_warmup=mode_warmup, label_smoothing=label_smoothing)
        check_amount("mode_loss", mode_loss)
        check_amount("scale", scale)
        if not repeat and (mode_loss or mode_warmup):
            raise ValueError("mode_loss and mode_warmup train the gate, which repeat=False removes")
        self.window, self.tied, self.mode_loss, self.mode_warmup = (
            window,
            tied,
            mode_loss,
            mode_warmup,
        )
        self.label_smoothing = label_smoothing
        self.pooled = attention * (1 + repeat)
        heads = self.pooled + repeat
        self.embedding = nn.Embedding(items, width)
        self.gru = RaggedGRU(width, width)
        self.dropout = Dropout(dropout)
        self.attention = AdditiveAttention(width, heads, self.pooled) if heads else None
        self.gate = nn.Linear(width, 2, bias=False) if repeat else None
        self.output = Linear(2 * width, width if tied else items, bias=False)
        for layer in (self.embedding, self.gate, self.output):
            if layer is not None:
                nn.init.xavier_normal_(layer.weight)
        if tied:
            nn.init.normal_(self.embedding.weight, std=0.02)
            nn.init.normal_(self.output.weight, std=0.01)
        self.cues = RepeatCues(width) if cues and repeat else None
        self.scale, self.trend = scale, Trend(items) if trend else None

    def observe(self, log: Sessions, more: bool = False) -> None:
        if self.trend is not None:
            self.trend.cover(log.targets)

    def batches(self, log: Sessions, recipe: Recipe, seed: int | None) -> Iterable[Any]:
        batches = super().batches(log, recipe, seed)
        return batches if self.trend is None else self.trend.following(batches)

    def prepare(self) -> Table:
        table = (self.embedding if self.tied else self.output).weight
        if self.tied:  # F.normalize in one fused pass, forward and backward
            table = torch._weight_norm(table, table.new_ones(len(table), 1))
        return Table(table, None if self.trend is None else self.trend())

    def item_vectors(self) -> Tensor:
        """With `trend`, the bias is the last column."""
        table, bias = self.prepare()
        return table if bias is None else torch.cat([table, bias[:, None]], 1)

    def item_directions(self) -> Tensor:
        return F.normalize(self.prepare().vectors, dim=1)

    def _inputs(self, items: Tensor, catalog: Table | None, sparse: bool = False) -> Tensor:
        if self.tied and catalog is not None:
            return catalog.vectors.index_select(0, items)
        rows = F.embedding(items, self.embedding.weight, sparse=sparse)
        return self.dropout(F.normalize(rows, dim=1)) if self.tied else rows

    def advance(
        self, items: Tensor, offsets: Tensor, initial: Tensor | None = None, catalog: Any = None
    ) -> Tensor:
        return self.gru(self._inputs(items, catalog), offsets, initial)

    def _decoder_inputs(
        self, batch: Batch, catalog: Table | None = None, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The explore query, the history, the repeat scores and the gate."""
        inputs = self._inputs(batch.items, catalog, batch.negatives is not None)
        if states is None:
            states = self.gru(inputs, batch.offsets)
        last = states.index_select(0, batch.stop - 1)
        if self.training:
            last, states = self.dropout(last), self.dropout(states)
        if self.attention is not None:
            values = torch.cat([states, inputs], 1) if self.tied else states
            spans = batch.start, batch.stop, batch.history.shape[1]
            scores, context = self.attention(last, states, *spans, values)
        if not self.pooled:
            context = torch.cat([last, inputs[batch.stop - 1]], 1)[:, None]
        width, context = last.shape[1], context.to(last.dtype)
        hidden = torch.cat([last, context[:, 0, :width]], 1)
        if self.tied:
            hidden = self.scale * F.normalize(self.output(hidden) + context[:, 0, width:], dim=1)
        if self.gate is None:  # an empty history always explores
            zeros = last.new_zeros(len(last), 2)
            return hidden, batch.history[:, :0], zeros[:, :0], zeros
        scores, gate = scores[:, -1], self.gate(context[:, -1, :width])
        if self.cues is not None:
            query = (hidden if self.tied else last).to(inputs.dtype)
            likeness = ops.selected_linear(query, inputs[:, None], batch.events())[..., 0]
            scores, gate = self.cues(batch.history, scores, gate, last, likeness)
        return hidden, batch.history, scores, gate

    def forward(self, batch: Batch) -> Tensor:
        """Log-probabilities [B, items] of the item that follows each prefix."""
        hidden, history, scores, gate = self._decoder_inputs(batch)
        table, bias = self.prepare()
        return ops.repeat_explore_log_probs(hidden, table, history, scores, gate, bias=bias)

    def loss(self, batch: Batch, progress: float = 1.0) -> Tensor:
        """Over the whole catalog, or with sparse gradients over the batch's negatives."""
        hidden, *mixture = self._decoder_inputs(batch)
        mode = F.cross_entropy(mixture[-1], (~batch.repeat).long())
        if progress < self.mode_warmup:
            return mode
        if batch.negatives is None:
            history, scores, gate = mixture
            table, bias = self.prepare()
            nll = ops.repeat_explore_loss(
                hidden,
                table,
                history,
                scores,
                gate,
                batch.target,
                bias=bias,
                label_smoothing=self.label_smoothing,
            )
        else:
            nll = self._sampled_nll(batch, hidden, *mixture)
        return nll + self.mode_loss * mode

    def _sampled_nll(
        self, batch: Batch, hidden: Tensor, history: Tensor, scores: Tensor, gate: Tensor
    ) -> Tensor:
        table = (self.embedding if self.tied else self.output).weight
        hits = history == batch.target[:, None]
        rest = mode_and_repeat_nll(
            history, scores.to(table.dtype), gate.to(table.dtype), hits, len(table)
        )
        log_q = batch.log_q
        if self.trend is not None and batch.negatives is not None:
            bias = self.trend(torch.cat([batch.target, batch.negatives]))
            log_q = -bias if log_q is None else log_q - bias
        explore = ops.sampled_loss(
            hidden,
            table,
            batch.target.masked_fill(hits.any(1), -100),
            batch.negatives,
            log_q=log_q,
            exclude=history,
            in_batch=False,
            normalize=self.tied,
            reduction="sum",
        )
        return rest.mean() + explore / len(hidden)

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        """The explore decoder's."""
        hidden = self._decoder_inputs(batch, catalog, states)[0]
        return hidden if self.trend is None else F.pad(hidden, (0, 1), value=1)

    def topk(
        self,
        batch: Batch,
        k: int,
        *,
        filters: Filters = NO_FILTERS,
        repeat_bias: float = 0.0,
        catalog: Any = None,
        states: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if repeat_bias and self.gate is None:
            raise ValueError("repeat_bias shifts the gate, which repeat=False removes")
        hidden, history, scores, gate = self._decoder_inputs(batch, catalog, states)
        table, bias = catalog or self.prepare()
        if repeat_bias:
            gate = gate + gate.new_tensor([repeat_bias, 0])
        return ops.repeat_explore_topk(
            hidden, table, history, scores, gate, k, bias=bias, **filters._asdict()
        )
