"""PrepRec (Wang, Rathi and Sundaram, RecSys 2024): items are known only by their popularity."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastrec import ops
from fastrec.data import Batch, Sessions, Vocabulary
from fastrec.data.moments import NO_TIME
from fastrec.data.splitting import times_of
from fastrec.models.base import Recipe, check_sizes, refuse_repeat_bias, topk_by_period
from fastrec.models.windowed import Windowed, Windows
from fastrec.nn import PopularityEncoder
from fastrec.ops._reference import NO_FILTERS, Filters, best_among

if TYPE_CHECKING:
    from fastrec.data.popularity import PopularityDynamics

LOSSES = ("cross-entropy", "binary")
ENCODED_AT_ONCE = 1 << 11  # items, so that their features stay in cache


def _sinusoids(count: int, width: int) -> Tensor:
    columns = torch.arange(width, dtype=torch.float64)
    angles = torch.arange(count)[:, None] / 10_000 ** ((columns - columns % 2) / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(torch.get_default_dtype())


class PrepRec(Windowed):
    """A causal transformer over items encoded from their popularity dynamics.

    No weight belongs to an item. Call `observe` with a log before anything else.

    Args:
        items: not used: the catalog is that of the observed log.
        window: it sees this many of the newest events.
        loss: "cross-entropy", or the paper's "binary", against `samples` uniform negatives.
        layers, heads, dropout, attention_dropout: as in `nn.CausalEncoder`.
        period, coarse, discount, coarse_history, fine_history: as in `data.PopularityDynamics`.
    """

    timed = itemless = True
    needs = frozenset({"times"})
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {"lr": 0.003},
        "paper": {
            "window": 200,
            "dropout": 0.2,
            "attention_dropout": 0.2,
            "loss": "binary",
            "samples": 1,
            "period": "2d",
            "coarse_history": 12,
            "fine_history": 1,
            "epochs": 80,
            "batch_size": 1024,
            "lr_decay": 1.0,
            "clip": None,
            "weight_decay": 1e-5,
        },
    }

    def __init__(
        self,
        items: int,
        *,
        width: int = 50,
        window: int = 50,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        loss: str = "cross-entropy",
        samples: int = 15,
        period: str | None = None,
        coarse: int = 5,
        discount: float = 0.5,
        coarse_history: int = 24,
        fine_history: int = 10,
    ) -> None:
        check_sizes(samples=samples)
        if loss not in LOSSES:
            raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {loss!r}")
        super().__init__(width, window, layers, heads, dropout, attention_dropout)
        self.binary, self.samples = loss == "binary", samples
        self._settings: dict[str, Any] = {
            "period": period,
            "coarse": coarse,
            "discount": discount,
            "coarse_history": coarse_history,
            "fine_history": fine_history,
        }
        self.dynamics: PopularityDynamics
        self.observe(Sessions([0], [0, 1], Vocabulary([0]), times=[0]))
        self.item_encoder = PopularityEncoder(self.dynamics.width, width)
        self.sinusoids: Tensor
        self.register_buffer("sinusoids", _sinusoids(window, width))
        self.reset_matrices()

    def observe(self, log: Sessions, more: bool = False) -> None:
        from fastrec.data.popularity import PopularityDynamics  # loads numba

        if more:
            own = log.is_from(log.carried)
            self.dynamics.update(log.items[own], times_of(log, "PrepRec")[own], len(log.vocabulary))
        else:
            self.dynamics = PopularityDynamics(log, **self._settings)

    def optimizer(self, recipe: Recipe) -> torch.optim.Optimizer:
        if recipe.negatives:
            raise ValueError("PrepRec draws negatives for each target: set samples, not negatives")
        return super().optimizer(recipe)

    def _drawn(self, batch: Batch) -> Tensor:
        return torch.randint(self.dynamics.items, (len(batch.target), self.samples), device="cpu")

    def batches(self, log: Sessions, recipe: Recipe, seed: int | None) -> Iterable[Any]:
        return (x._replace(negatives=self._drawn(x)) for x in super().batches(log, recipe, seed))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self.dynamics.packed())

    def set_extra_state(self, state: Tensor) -> None:
        self.dynamics.unpack(state.numpy(force=True))

    def _vectors(self, items: NDArray[Any], times: NDArray[Any]) -> Tensor:
        features = torch.from_numpy(self.dynamics.encode(items, times))
        return self.item_encoder(features.to(self.sinusoids))

    def _times(self, batch: Batch) -> tuple[NDArray[Any], NDArray[Any]]:
        """Of the events and of asking. One that is not given is the log's end, or for asking the
        session's last event if that is later."""
        end, stop = self.dynamics.end, batch.stop.numpy(force=True)
        times = np.full(len(batch.items), NO_TIME) if batch.times is None else batch.times.numpy()
        times = np.where(times == NO_TIME, end, times)
        at = np.full(len(stop), NO_TIME) if batch.at is None else batch.at.numpy()
        return times, np.where(at == NO_TIME, times[stop - 1].clip(min=end), at)

    def inputs(self, batch: Batch, windows: Windows) -> Tensor:
        from fastrec.data._percentiles import gap_ranks

        events = windows.events.numpy(force=True)
        items, times = batch.items.numpy(force=True)[events], self._times(batch)[0][events]
        ranks = torch.from_numpy(gap_ranks(times, windows.offsets.diff().numpy()))
        places = self.sinusoids[windows.positions] + self.sinusoids[ranks.to(self.sinusoids.device)]
        return self._vectors(items, times) + places

    def loss(self, batch: Batch, progress: float = 1.0) -> Tensor:
        """Every candidate is described as it was at the target's time."""
        own_rows = batch.negatives is not None and batch.negatives.dim() == 2
        drawn = (
            batch.negatives.cpu()
            if batch.negatives is not None and own_rows
            else self._drawn(batch)
        )
        items = torch.cat([batch.target[:, None].cpu(), drawn], 1)
        vectors = self._vectors(items.numpy(), self._times(batch)[1])
        scores = (vectors * self.queries(batch)[:, None]).sum(2).float()
        own = (
            torch.cat([batch.target[:, None], batch.history], 1)
            if self.binary
            else batch.target[:, None]
        )
        known = (drawn.to(own.device)[:, :, None] == own[:, None]).any(2)
        others = scores[:, 1:].masked_fill(known, -torch.inf)
        if self.binary:
            return (F.softplus(-scores[:, 0]) + F.softplus(others).mean(1)).mean()
        return (torch.cat([scores[:, :1], others], 1).logsumexp(1) - scores[:, 0]).mean()

    def _table(self, period: int) -> Tensor:
        """The catalog's vectors during a fine period."""
        items, time = (
            np.arange(self.dynamics.items)[None],
            np.array([period * self.dynamics.period]),
        )
        parts = range(0, items.shape[1], ENCODED_AT_ONCE)
        return torch.cat([self._vectors(items[:, i : i + ENCODED_AT_ONCE], time)[0] for i in parts])

    def item_vectors(self) -> Tensor:
        """At the log's end."""
        return self._table(self.dynamics.end // self.dynamics.period)

    def prepare(self) -> Callable[[int], Tensor]:
        return functools.lru_cache(2)(self._table)

    def _rerank(
        self, hidden: Tensor, at: NDArray[Any], k: int, filters: Filters
    ) -> tuple[Tensor, Tensor]:
        """Encodes only the candidates."""
        assert filters.candidates is not None
        items = filters.candidates.sort(1).values
        size, rows = ENCODED_AT_ONCE // max(items.shape[1], 1) + 1, items.numpy(force=True)
        scores = torch.cat(
            [
                torch.einsum(
                    "bcd,bd->bc",
                    self._vectors(rows[i : i + size], at[i : i + size]),
                    hidden[i : i + size],
                )
                for i in range(0, len(rows), size)
            ]
        )
        return best_among(scores.float(), items, k, filters)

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
        hidden, at = self.queries(batch), self._times(batch)[1]
        periods = np.unique(at // self.dynamics.period)
        if len(periods) and periods[-1] <= self.dynamics.start // self.dynamics.period:
            warnings.warn(
                "PrepRec has no period before the time of asking, so all items score alike: "
                "check at=, or choose a shorter period=",
                stacklevel=1,
            )
        if (
            filters.candidates is not None
            and filters.candidates.numel() < len(periods) * self.dynamics.items
        ):
            return self._rerank(hidden, at, k, filters)
        table = catalog or self._table

        def rank(period: int, rows: Tensor, own: Filters) -> tuple[Tensor, Tensor]:
            return ops.linear_topk(hidden[rows], table(period), k, **own._asdict())

        return topk_by_period(at // self.dynamics.period, k, filters, hidden, rank)
