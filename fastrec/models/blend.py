"""A weighted sum of several models' scores."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec.data import Batch
from fastrec.models.base import Model
from fastrec.ops._reference import NO_FILTERS, Filters, best_among

SHORTLIST = 200  # of each member's best items, when the whole catalog is ranked
REFERENCE = 256  # items, spread evenly over the catalog, that set a row's scale


class Blend(Model):
    """Each member's scores for a row are standardised by those that it gives the reference items,
    so an item's blended score does not depend on what it is ranked against."""

    def __init__(self, items: int, members: Sequence[Model], weights: Sequence[float]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.weights, self.window = list(weights), max(x.window for x in members)
        self.timed = any(x.timed for x in members)
        evenly = torch.linspace(0, items - 1, min(items, REFERENCE), dtype=torch.float64)
        self._reference = evenly.round().long()

    def prepare(self) -> list[Any]:
        return [member.prepare() for member in self.members]

    def member_scores(
        self, batch: Batch, k: int, filters: Filters, catalog: Any = None, repeat_bias: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Standardised scores [B, C, members] of rising items [B, C], among them the best k."""
        if repeat_bias:
            raise ValueError("a blend takes no repeat_bias")
        catalogs = catalog or [None] * len(self.members)
        members = [
            (x, batch.within(x.window), y) for x, y in zip(self.members, catalogs, strict=True)
        ]
        items = filters.candidates
        if items is None:
            size = max(2 * k, SHORTLIST)
            lists = [x.topk(own, size, filters=filters, catalog=y)[1] for x, own, y in members]
            items = torch.cat(lists, 1)
        items = items.sort(1).values
        reference = self._reference.to(items).expand(len(items), -1)
        asked, columns = torch.cat([reference, items], 1), []
        for member, own, prepared in members:
            scores, listed = member.topk(
                own, asked.shape[1], filters=Filters(candidates=asked), catalog=prepared
            )
            listed, order = listed.sort(1)
            places = torch.searchsorted(listed, asked).clamp(max=asked.shape[1] - 1)
            scores = scores.gather(1, order).gather(1, places)
            usual, scores = scores.split([reference.shape[1], items.shape[1]], 1)
            spread, centre = torch.std_mean(usual, 1, correction=0, keepdim=True)
            columns.append((scores - centre) / spread.masked_fill(spread == 0, 1))
        return torch.stack(columns, 2).masked_fill(items[..., None] < 0, 0), items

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
        scores, items = self.member_scores(batch, k, filters, catalog, repeat_bias)
        return best_among(F.linear(scores, scores.new_tensor(self.weights)), items, k, filters)
