"""Drawing negative items by popularity."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fastrec import _C
from fastrec.data.sessions import Sessions
from fastrec.ops._checks import check_count


class Negatives:
    """Draws with replacement, in proportion to an item's count to the power `alpha`."""

    def __init__(self, log: Sessions, count: int, alpha: float) -> None:
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and at least 0, not {alpha}")
        self.count, self.alpha = check_count("negatives", count, 0), alpha
        counts = log.item_counts()
        self.log_counts = np.log(counts.clip(min=1), dtype=np.float32)
        if count and log.events:
            self._table = _C.AliasTable((counts / counts.max()) ** alpha)

    def seed(self, given: int | None) -> int:
        """If none is given, one from torch's generator."""
        if given is None and self.count:
            return int(torch.randint(2**62, (), device="cpu"))
        return given or 0

    def draw(
        self, seed: int, number: int, rows: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Draw `number` of a seed: items [rows, count], and alpha * log of their counts."""
        seed, size = (seed + (number << 32)) % 2**64, rows * self.count
        items = self._table.draw(seed, size) if size else np.empty(0, np.int64)
        items = items.reshape(rows, self.count)
        return items, np.float32(self.alpha) * self.log_counts.take(items)

    def log_counts_of(self, targets: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.log_counts.take(targets, mode="clip")
