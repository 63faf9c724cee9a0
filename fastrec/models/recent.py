"""The baseline of what has been popular lately."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrec.data import Batch, Sessions
from fastrec.data.moments import NO_TIME
from fastrec.data.splitting import nanoseconds
from fastrec.models.base import Model, most_popular, refuse_repeat_bias, topk_by_period
from fastrec.ops._reference import NO_FILTERS, Filters

PERIODS = 200  # by default, in the middle 90% of the events


class RecentPop(Model):
    """An item's count in each period before that of asking, times `discount` for each since.

    From the log's end on, all of its periods count. Without times, its sessions' order is the time.

    Args:
        period: such as "1d". By default 200 of them span the middle 90% of the events.
    """

    window, timed, needs = 1, True, frozenset({"times"})
    elastic = ("counts",)
    counts: Tensor  # [3, N]: a period, an item and its count, by rising period
    clock: Tensor  # the length of a period, and the time of the last event

    def __init__(self, items: int, *, period: str | None = None, discount: float = 0.8) -> None:
        super().__init__()
        if not 0 < discount <= 1:
            raise ValueError(f"discount must be above 0 and at most 1, not {discount}")
        self.items, self.discount = items, discount
        self.register_buffer("counts", torch.zeros(3, 0, dtype=torch.int64))
        self.register_buffer(
            "clock", torch.tensor([0 if period is None else nanoseconds(period), 0])
        )

    def observe(self, log: Sessions, more: bool = False) -> None:
        (length, end), own = self.clock.tolist(), log.is_from(log.carried * more)
        order = (end + 1 + np.arange(len(log))).repeat(log.lengths)
        times = (order if log.times is None else log.times)[own]
        length = length or max(int(np.ptp(np.quantile(times, [0.05, 0.95])) / PERIODS), 1)
        periods, which = np.unique(times // length, return_inverse=True)
        pairs, counts = np.unique(which * self.items + log.items[own], return_counts=True)
        found = torch.from_numpy(
            np.stack([periods[pairs // self.items], pairs % self.items, counts])
        )
        found = torch.cat([self.counts, found.to(self.counts)], 1)
        self.counts = found[:, found[0].argsort(stable=True)]
        self.clock = self.clock.new_tensor([length, max(times.max(), end) if more else times.max()])

    def _table(self, period: int) -> Tensor:
        """[items, 1]. In logarithms, so that old counts do not underflow."""
        periods, items, counts = self.counts[:, : int(torch.searchsorted(self.counts[0], period))]
        values = counts * self.discount ** (period - 1 - periods).double()
        totals = values.new_zeros(self.items).index_add_(0, items, values)
        return totals.clamp(min=1e-300).log().float()[:, None]

    def prepare(self) -> Callable[[int], Tensor]:
        return functools.lru_cache(2)(self._table)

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
        length, end = self.clock.tolist()
        at = np.full(len(batch.stop), NO_TIME) if batch.at is None else batch.at.numpy()
        periods = np.where((at == NO_TIME) | (at > end), end // length + 1, at // length)
        table = catalog or self._table
        return topk_by_period(
            periods,
            k,
            filters,
            self.clock.new_empty(0, dtype=torch.float32),
            lambda period, _, own: most_popular(table(period), k, own),
        )
