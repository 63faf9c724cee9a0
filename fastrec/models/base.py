"""What training, serving and storage know of a model."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from fastrec import ops, optim
from fastrec.data import Batch, Batches, Sessions
from fastrec.limits import LIMITS, check_limit
from fastrec.ops._checks import check_amount, check_count, result_dtype
from fastrec.ops._reference import NO_FILTERS, Filters

# Sampling saves little below the first size, and above the second a whole softmax is too slow.
SMALL_CATALOG, LARGE_CATALOG = 8192, 250_000
WARMUP_NEGATIVES, LATE_NEGATIVES = 2048, 32_768


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train. Each field is also an option of `fit`."""

    epochs: int | None = None  # None: 4, or more for a small log
    batch_size: int | None = None  # targets; None: 1,024, or fewer for a small log
    lr: float = 1e-3
    lr_decay: float = 0.3  # a factor on the learning rate ...
    lr_step: int | None = None  # ... every this many epochs; None: after 3/4 of them
    patience: int = 3  # with validation, the epochs without a gain that end training
    clip: float | None = 5.0  # limit on the norm of all gradients together
    shuffle: bool = True  # False takes the sessions oldest first, or without times in order
    momentum: float = 0.9  # Adam's first beta, or Adagrad's momentum
    weight_decay: float = 0.0  # torch.optim.Adam's
    negatives: int = 0  # items drawn for each batch; with none, Adam's models score all
    alpha: float = 0.5  # they are drawn in proportion to their count to this power

    # Without negatives, this share of the epochs at the start draws some all the same.
    sampled_warmup: float = 0.0
    precision: str = "fp32"  # of products: "bf16", or "auto" for that where it pays

    def replace(self, **changes: Any) -> "Recipe":
        return dataclasses.replace(self, **changes)

    def of_epoch(self, epoch: int, items: int) -> "Recipe":
        """With the negatives that `sampled_warmup` asks for. Epoch -1 is the last."""
        if not self.sampled_warmup or self.negatives or self.weight_decay or items <= SMALL_CATALOG:
            return self
        assert self.epochs
        if 0 <= epoch < int(self.sampled_warmup * self.epochs):
            return self.replace(negatives=WARMUP_NEGATIVES)
        return self.replace(negatives=LATE_NEGATIVES) if items > LARGE_CATALOG else self

    def sampling(self) -> dict[str, Any]:
        return {"negatives": self.negatives, "alpha": self.alpha}


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        check_count(name, size)
        if name in LIMITS:
            check_limit(name, size)


def check_shares(**shares: float) -> None:
    for name, share in shares.items():
        check_amount(name, share, 1)


def refuse_repeat_bias(model: nn.Module, repeat_bias: float) -> None:
    if repeat_bias:
        raise ValueError(
            f"repeat_bias shifts RepeatNet's gate, and {type(model).__name__} has none"
        )


def most_popular(scores: Tensor, k: int, filters: Filters) -> tuple[Tensor, Tensor]:
    """The best by `scores` [items, 1] that pass: one row, unless each has filters of its own."""
    own = (x for x in (filters.exclude, filters.candidates) if x is not None)
    ones = scores.new_ones(max(map(len, own), default=1), 1)
    return ops.linear_topk(ones, scores, k, **filters._asdict())


def topk_by_period(
    periods: NDArray[np.int64],
    k: int,
    filters: Filters,
    like: Tensor,
    rank: Callable[[int, Tensor, Filters], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """Joins what `rank` gives for each period, its rows and their filters."""
    scores = like.new_empty(len(periods), k, dtype=result_dtype(like.dtype))
    items = torch.empty_like(scores, dtype=torch.int64)
    for period in np.unique(periods).tolist():
        rows = torch.from_numpy(np.flatnonzero(periods == period)).to(like.device)
        scores[rows], items[rows] = rank(period, rows, filters.of_rows(rows))
    return scores, items


class Model(nn.Module):
    """Built as `Model(items, **options)`, with options that JSON can hold.

    With `queries` and `item_vectors`, it gets a softmax loss and top-k over their inner products.
    One without parameters only counts, in `observe`.
    """

    # For each preset, the model options and `Recipe` fields that differ from their defaults.
    presets: ClassVar[dict[str, dict[str, Any]]] = {"default": {}, "paper": {}}
    window: int
    incremental: ClassVar[bool] = False  # whether it has `advance`
    # Whether a batch's summed gradient is divided by `batch_size`, however few targets it has.
    nominal_divisor: ClassVar[bool] = False
    # What a log must come with for the model to be worth trying: "times", "repeats" or "items".
    needs: ClassVar[frozenset[str]] = frozenset()
    elastic: ClassVar[tuple[str, ...]] = ()  # buffers whose shape comes from the data
    timed = False  # whether it reads the times of a batch
    itemless: ClassVar[bool] = False  # whether `observe` can give it another catalog
    replayable: ClassVar[bool] = False  # whether a CUDA graph can hold its training step

    @classmethod
    def start(
        cls, log: Sessions, options: dict[str, Any], before: Self | None = None
    ) -> tuple[Self, dict[str, Any]]:
        """A model to train on a log, and the options that build it again.

        It goes on from `before`, whose items are the first of the log's vocabulary. Keyword
        arguments that a model adds here are options of `fit` that are not stored.
        """
        model = cls(len(log.vocabulary), **options)
        if before is not None:
            fresh, state = model.state_dict(), before.state_dict()
            model.load_state_dict({x: model.inherited(x, state[x], fresh[x]) for x in state})
        model.observe(log, more=before is not None)
        return model, options

    @property
    def only_counts(self) -> bool:
        return next(self.parameters(), None) is None

    def inherited(self, name: str, old: Tensor, fresh: Tensor) -> Tensor:
        """An entry of the `state_dict`, for a catalog that may have grown."""
        if name == "_extra_state" or name in self.elastic or old.shape == fresh.shape:
            return old
        return torch.cat([old.to(fresh), fresh[len(old) :]])

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        for name in self.elastic:
            if prefix + name in state:
                setattr(self, name, getattr(self, name).new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def observe(self, log: Sessions, more: bool = False) -> None:
        """Takes what it counts from a log: in place of what it had, or as `more` events."""

    def batches(self, log: Sessions, recipe: Recipe, seed: int | None) -> Iterable[Any]:
        """One epoch of what `loss` takes: anything with `target` and `to(device)`."""
        assert recipe.batch_size
        return Batches(
            log.oldest_first() if seed is None else log,
            recipe.batch_size,
            window=self.window,
            seed=seed,
            timed=self.timed,
            **recipe.sampling(),
        )

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        return self.adam(recipe, 0.999)

    def adam(self, recipe: Recipe, decay: float) -> torch.optim.Optimizer:
        betas = float(recipe.momentum), decay
        if recipe.negatives:
            return optim.LazyAdam(self.parameters(), recipe.lr, betas)
        return torch.optim.Adam(
            self.parameters(), recipe.lr, betas, weight_decay=recipe.weight_decay, fused=True
        )

    def forward(self, batch: Batch) -> Tensor:
        """Scores [B, items] of the item that follows each prefix."""
        return F.linear(self.queries(batch), self.item_vectors())

    def loss(self, batch: Any, progress: float = 1.0) -> Tensor:
        """The mean loss of a batch, when a share `progress` of training is over."""
        return self.nll(self.queries(batch), batch)

    def nll(self, hidden: Tensor, batch: Batch) -> Tensor:
        inputs = hidden, self.item_vectors(), batch.target
        if batch.negatives is None:
            return ops.linear_cross_entropy(*inputs)
        return ops.sampled_loss(*inputs, batch.negatives, log_q=batch.log_q, in_batch=False)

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
        """Scores and items [B, k] for each prefix. The batch's targets are not read.

        Args:
            catalog: the result of `prepare`, if it is at hand.
            states: those of `advance` for the batch's events, if they are at hand. The batch then
                needs only each session's newest `window` events.
        """
        refuse_repeat_bias(self, repeat_bias)
        queries = self.queries(batch, catalog, states)
        if catalog is None:
            return ops.linear_topk(queries, self.item_vectors(), k, **filters._asdict())
        return catalog.topk(queries, k, **filters._asdict())

    def item_vectors(self) -> Tensor:
        """[items, D]: the table that is scored."""
        raise TypeError(f"{type(self).__name__} has no vectors of its own")

    def item_directions(self) -> Tensor:
        """Unit vectors, whose inner products say how similar items are."""
        return F.normalize(self.item_vectors(), dim=1)

    def queries(self, batch: Batch, catalog: Any = None, states: Tensor | None = None) -> Tensor:
        """[B, D]: for each prefix, the vector that scores the table by inner product."""
        raise TypeError(f"{type(self).__name__} has no vectors of its own")

    def prepare(self) -> Any:
        """What serving can keep for as long as the weights do not change."""
        return ops.CatalogIndex(self.item_vectors())

    def advance(
        self, items: Tensor, offsets: Tensor, initial: Tensor | None = None, catalog: Any = None
    ) -> Tensor:
        """The state after each of `items` [T], from each session's last state so far, or zeros."""
        raise NotImplementedError
