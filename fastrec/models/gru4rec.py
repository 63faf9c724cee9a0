"""GRU4Rec (Hidasi et al., ICLR 2016; Hidasi and Karatzoglou, CIKM 2018)."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops, optim
from fastrec.data import Batch, Lanes, Sessions, Step
from fastrec.models.base import Model, Recipe, check_shares, check_sizes, refuse_repeat_bias
from fastrec.nn import SampledLoss
from fastrec.ops._native import prefer_huge_pages
from fastrec.ops._reference import NO_FILTERS, Filters
from fastrec.ops._shared import shared_rows

EMBEDDINGS = ("shared", "separate", "one-hot")
_ADAGRAD = {"clip": None, "shuffle": False, "negatives": 2048, "momentum": 0.0}
_COLUMNS = "loss width batch_size embedding_dropout dropout lr momentum alpha regularization elu"


def _published(*row: object, **others: object) -> dict[str, Any]:
    settings = dict(zip(_COLUMNS.split(), row, strict=False))
    return _ADAGRAD | {"epochs": 10, "lr_decay": 1.0} | settings | others


def _glorot(weight: Tensor, gates: int, dim: int) -> None:
    for block in prefer_huge_pages(weight).chunk(gates, dim):
        nn.init.xavier_uniform_(block)


class GRU4Rec(Model):
    """GRU layers, trained a step at a time on session-parallel batches with a sampled loss.

    Args:
        items: the size of the catalog.
        width: of the states and the output table.
        embedding: "shared" reads the output table, "separate" has its own of `embedding_width`
            (by default `width`), and "one-hot" holds the first layer's input terms directly.
        embedding_dropout: on the first layer's input.
        dropout: on each layer's new state, which is carried forward as it is dropped.
        loss: one of those of `ops.sampled_loss`.
        log_q: for cross-entropy, the weight of the correction for sampling.
        regularization, elu: for BPR-max, as in `ops.sampled_loss`.
        tanh: on the scores in training, as in the 2016 paper. It replaces `elu` and `log_q`.
    """

    incremental = nominal_divisor = replayable = True
    window = 1
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": _ADAGRAD | {"batch_size": 128, "lr": 0.15},
        "paper": _published("bpr-max", 100, 32, 0, 0, 0.2, 0.3, 0, 1, 0.5, embedding="one-hot"),
        "paper-2016": _published(
            "top1", 100, 50, 0, 0.5, 0.01, embedding="one-hot", tanh=True, negatives=0
        ),
        "rsc15": _published("cross-entropy", 100, 32, 0, 0.4, 0.2, 0.2, 0.5),
        "yoochoose": _published("cross-entropy", 480, 48, 0, 0.2, 0.07, 0, 0.2),
        "rees46": _published("cross-entropy", 512, 240, 0.45, 0, 0.065, 0, 0.5),
        "coveo": _published("bpr-max", 512, 144, 0.35, 0, 0.05, 0.4, 0.2, 1.85, 1),
        "retailrocket": _published("bpr-max", 224, 80, 0.5, 0.05, 0.05, 0.4, 0.4, 1.95, 0.5),
        "diginetica": _published("bpr-max", 512, 128, 0.5, 0.3, 0.05, 0.15, 0.3, 0.9, 1),
    }

    def __init__(
        self,
        items: int,
        *,
        width: int = 100,
        layers: int = 1,
        embedding: str = "shared",
        embedding_width: int | None = None,
        embedding_dropout: float = 0.3,
        dropout: float = 0.2,
        loss: str = "cross-entropy",
        log_q: float = 1.0,
        regularization: float = 1.0,
        elu: float = 1.0,
        tanh: bool = False,
    ) -> None:
        super().__init__()
        inputs = width if embedding_width is None else embedding_width
        check_sizes(items=items, width=width, layers=layers, embedding_width=inputs)
        check_shares(dropout=dropout, embedding_dropout=embedding_dropout)
        if embedding not in EMBEDDINGS:
            raise ValueError(f"embedding must be one of {', '.join(EMBEDDINGS)}, not {embedding!r}")
        if embedding_width is not None and embedding != "separate":
            raise ValueError(f"embedding_width needs embedding='separate', not {embedding!r}")
        if not 0 <= log_q <= 1:
            raise ValueError(f"log_q must lie in 0..1, not {log_q}")
        self.dropout, self.embedding_dropout = dropout, embedding_dropout
        self.log_q = log_q if loss == "cross-entropy" and not tanh else 0
        bpr_max: dict[str, Any] = {"regularization": regularization, "elu": 0 if tanh else elu}
        self.output = SampledLoss(
            width, items, loss=loss, tanh=tanh, **(bpr_max if loss == "bpr-max" else {})
        )
        self.cells = nn.ModuleList(nn.GRUCell(width if i else inputs, width) for i in range(layers))
        self.embedding: nn.Parameter | None = None
        if embedding != "shared":
            gates = 3 if embedding == "one-hot" else 1
            self.embedding = nn.Parameter(torch.empty(items, gates * inputs))
            _glorot(self.embedding, gates, 1)
        if embedding == "one-hot":
            self.cells[0].register_parameter("weight_ih", None)
        for name, parameter in self.cells.named_parameters():
            if "weight" in name:
                _glorot(parameter.detach(), 3, 0)
            else:
                nn.init.zeros_(parameter)
        self.carried: list[Tensor] = []  # each layer's [lanes, width], between training steps

    def batches(self, log: Sessions, recipe: Recipe, seed: int | None) -> Lanes:
        assert recipe.batch_size
        device, sampling = self.output.weight.device, recipe.sampling()
        return Lanes(log, recipe.batch_size, seed=seed, device=device, **sampling)

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        if recipe.weight_decay:
            raise ValueError("GRU4Rec's Adagrad has no weight_decay")
        return optim.Adagrad(self.parameters(), recipe.lr, recipe.momentum)

    def _inputs(self, items: Tensor) -> Tensor:
        table = self.output.weight if self.embedding is None else self.embedding
        return F.embedding(items, table, sparse=True)

    def loss(self, batch: Step, progress: float = 1.0) -> Tensor:
        """Takes the steps of `Lanes` in order, each once: it advances the lanes' states, so it
        cannot be checkpointed. Nothing is propagated back through time."""
        output, lanes = self.output, len(batch.lane)
        if self.embedding is None:
            table, x = shared_rows(output.weight, batch.items)
        else:
            table, x = output.weight, self._inputs(batch.items)
        old = self.carried[0] if self.carried else None
        if old is None or len(old) < lanes or (old.device, old.dtype) != (x.device, x.dtype):
            with torch.inference_mode(False):
                shape = lanes, output.in_features
                self.carried = [
                    torch.zeros(shape, dtype=x.dtype, device=x.device) for _ in self.cells
                ]
        x, reset = ops.dropout(x, self.embedding_dropout, self.training), batch.reset.unsqueeze(1)
        for cell, carried in zip(self.cells, self.carried, strict=True):
            state = carried.index_select(0, batch.lane).masked_fill_(reset, 0)
            x = ops.dropout(ops.gru_cell(x, state, *_weights(cell)), self.dropout, self.training)
            carried.index_copy_(0, batch.lane, x.detach())
        log_q = batch.log_q * self.log_q if self.log_q else None
        columns = batch.target, batch.negatives
        return ops.sampled_loss(x, table, *columns, bias=output.bias, log_q=log_q, **output.options)

    def advance(
        self, items: Tensor, offsets: Tensor, initial: Tensor | None = None, catalog: Any = None
    ) -> Tensor:
        """The layers' states lie side by side."""
        states = [self._inputs(items)]
        for i, cell in enumerate(self.cells):
            start = None if initial is None else initial.chunk(len(self.cells), 1)[i]
            states.append(ops.ragged_gru(states[-1], offsets, *_weights(cell), initial=start))
        return torch.cat(states[1:], 1)

    def _hidden(self, batch: Batch, states: Tensor | None = None) -> Tensor:
        states = self.advance(batch.items, batch.offsets) if states is None else states
        return states[:, -self.output.in_features :].index_select(0, batch.stop - 1)

    def forward(self, batch: Batch) -> Tensor:
        """Scores [B, items] of the item that follows each prefix, without dropout."""
        return F.linear(self._hidden(batch), self.output.weight, self.output.bias)

    def item_vectors(self) -> Tensor:
        """The bias is the last column."""
        return torch.cat([self.output.weight, self.output.bias[:, None]], 1)

    def item_directions(self) -> Tensor:
        return F.normalize(self.output.weight, dim=1)

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        return F.pad(self._hidden(batch, states), (0, 1), value=1)

    def prepare(self) -> ops.CatalogIndex:
        return ops.CatalogIndex(self.output.weight, self.output.bias)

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
        refuse_repeat_bias(self, repeat_bias)
        table = self.output if catalog is None else catalog
        return table.topk(self._hidden(batch, states), k, **filters._asdict())


def _weights(cell: Any) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    return cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
