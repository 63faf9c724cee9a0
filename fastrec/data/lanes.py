"""Session-parallel batches, built in C++."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrec import _C
from fastrec.data.negatives import Negatives
from fastrec.data.sessions import Sessions
from fastrec.ops._checks import check_count, check_seed

BLOCK_ENTRIES = 1 << 17  # targets and negatives in a block of steps


class Step(NamedTuple):
    """One event for each of the B lanes that are still running. In a block, [steps, ...]."""

    items: Tensor  # [B]
    target: Tensor  # [B], the next item of the same session; -100 if that is only history
    lane: Tensor  # [B], rising: 0..B-1 until lanes run out of sessions
    reset: Tensor  # [B], whether the item starts a session, so that the lane's state must be zeroed
    negatives: Tensor  # [S]
    log_q: Tensor  # [B + S]: log count of each target, then alpha * log count of each negative

    def share(self, rank: int, ranks: int) -> tuple["Step", bool]:
        """As `Batch.share`. A lane stays with its rank. The others' targets become negatives."""
        own = self.lane % ranks == rank
        if not (found := bool(own.any())):
            own[0] = True
        rows, negatives = self.log_q.split([len(own), len(self.negatives)])
        part = Step(
            self.items[own],
            self.target[own],
            self.lane[own] // ranks * found,
            self.reset[own],
            torch.cat([self.target[~own].clamp(min=-1), self.negatives]),
            torch.cat([rows[own], rows[~own], negatives]),
        )
        return part, found

    def to(self, device: torch.device | str) -> "Step":
        if self.items.device == device:
            return self
        return Step(*(x.to(device, non_blocking=True) for x in self))


class Lanes:
    """Passes over a log in which each lane walks through one session, then takes the next.

    When no session is left, the steps shrink until every target has been given once.

    Args:
        negatives: how many items to draw for each step.
        alpha: they are drawn in proportion to their count to this power.
        seed: shuffles the sessions and fixes the negatives. With None, sessions come in the order
            of their first events (without times, the log's), and each pass seeds its negatives
            from torch's generator.
        device: where the steps go, a block at a time.
    """

    def __init__(
        self,
        log: Sessions,
        lanes: int = 128,
        *,
        negatives: int = 0,
        alpha: float = 0.5,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.lanes, self.targets = check_count("lanes", lanes), log.targets
        self._log, self._device = log, device
        self._seed = None if seed is None else check_seed(seed)
        self._negatives = Negatives(log, negatives, alpha)

    def _order(self) -> NDArray[np.int64]:
        if self._seed is None:
            return self._log.order_of_age()
        return np.random.default_rng(self._seed).permutation(len(self._log))

    def blocks(self) -> Iterator[Step]:
        """Runs of steps of equal width, stacked."""
        log, sampler, lanes = self._log, self._negatives, min(self.lanes, len(self._log))
        walk = _C.Lanes(log.items, log.offsets, log.first_target, self._order(), lanes)
        seed = sampler.seed(self._seed)
        for number in count():
            arrays = walk.next(BLOCK_ENTRIES // (lanes + sampler.count + 1) + 1)
            if not len(target := arrays[1]):
                return
            negatives, log_q = sampler.draw(seed, number, len(target))
            log_q = np.concatenate([sampler.log_counts_of(target), log_q], 1)
            yield Step(*map(torch.from_numpy, (*arrays, negatives, log_q))).to(self._device)

    def __iter__(self) -> Iterator[Step]:
        for block in self.blocks():
            yield from map(Step, *block)
