"""The baselines that only count: popularity, popularity in the session, and Item-KNN."""

from typing import Any

import torch
from torch import Tensor

from fastrec.data import Batch, Sessions
from fastrec.models.base import Model, check_sizes, most_popular, refuse_repeat_bias
from fastrec.ops._checks import check_amount
from fastrec.ops._reference import NO_FILTERS, Filters, best_among


class Pop(Model):
    """An item's score is its number of training events."""

    window = 1
    counts: Tensor

    def __init__(self, items: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(items, dtype=torch.int64))

    def observe(self, log: Sessions, more: bool = False) -> None:
        counts = log.added_to(self.counts.numpy(force=True)) if more else log.item_counts()
        self.counts = torch.from_numpy(counts).to(self.counts)

    def prepare(self) -> Tensor:
        return self.counts.float()[:, None]

    def favoured(self, batch: Batch) -> Tensor:
        """[B, N]: the items that may score above more popular ones."""
        return batch.history[:, :0]

    def scores(self, batch: Batch, items: Tensor) -> Tensor:
        """Of `items` [B, N], in float64."""
        return self.counts[items].double()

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
        if (items := filters.candidates) is None:
            # One more, since Item-KNN puts an item last.
            popular = most_popular(self.prepare() if catalog is None else catalog, k + 1, filters)[
                1
            ]
            items = torch.cat([popular.expand(len(batch.stop), -1), self.favoured(batch)], 1)
        items = items.sort(1).values
        return best_among(self.scores(batch, items), items, k, filters)


def _lookup(keys: Tensor, values: Tensor, items: Tensor) -> Tensor:
    """For each of `items` [B, N], the sum of the `values` [B, M] whose `keys` are that item."""
    keys, order = keys.long().sort(1)
    totals = torch.nn.functional.pad(values.double().gather(1, order).cumsum(1), (1, 0))
    low, high = (torch.searchsorted(keys, items, side=side) for side in ("left", "right"))
    return totals.gather(1, high) - totals.gather(1, low)


class SessionPop(Pop):
    """An item's count among the newest `window` events, plus n / (n + 1) for its training count."""

    needs = frozenset({"repeats"})

    def __init__(self, items: int, *, window: int = 200) -> None:
        super().__init__(items)
        check_sizes(window=window)
        self.window = window

    def favoured(self, batch: Batch) -> Tensor:
        return batch.history

    def scores(self, batch: Batch, items: Tensor) -> Tensor:
        counts = super().scores(batch, items)
        return _lookup(batch.history, batch.history >= 0, items) + counts / (counts + 1)


class ItemKNN(Pop):
    """Scores the `neighbours` that share most sessions with the last item.

    Neighbour j of item i scores shared / sqrt((n_i + shrink) (n_j + shrink)), for training counts
    n. The others follow by popularity, at -1 / (n + 1), and the last item itself gets -2.
    """

    nearest: Tensor
    similarities: Tensor

    def __init__(self, items: int, *, neighbours: int = 100, shrink: float = 20.0) -> None:
        super().__init__(items)
        check_sizes(neighbours=neighbours)
        check_amount("shrink", shrink)
        self.shrink, shape = shrink, (items, min(neighbours, items))
        self.register_buffer("nearest", torch.full(shape, -1, dtype=torch.int32))
        self.register_buffer("similarities", torch.zeros(shape))

    def inherited(self, name: str, old: Tensor, fresh: Tensor) -> Tensor:
        raise ValueError("item-knn keeps only each item's best neighbours: fit it to the whole log")

    def observe(self, log: Sessions, more: bool = False) -> None:
        from fastrec.data.neighbours import nearest  # loads numba

        super().observe(log)
        found = nearest(log, self.nearest.shape[1], self.shrink)
        self.nearest, self.similarities = (
            torch.from_numpy(x).to(self.counts.device) for x in found
        )

    def favoured(self, batch: Batch) -> Tensor:
        return self.nearest[batch.items[batch.stop - 1]].long()

    def scores(self, batch: Batch, items: Tensor) -> Tensor:
        last = batch.items[batch.stop - 1]
        similar = _lookup(self.nearest[last], self.similarities[last], items).float().double()
        scores = similar.where(similar > 0, -1 / (super().scores(batch, items) + 1))
        return scores.masked_fill(items == last[:, None], -2)
