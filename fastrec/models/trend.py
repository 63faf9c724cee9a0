"""A bias for each item, from how often it has been chosen lately."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fastrec.data import Batch

SHARE, SHORTEST = 0.03, 10_000  # the half-life: of the log's targets, and at least
DECAYS = 16  # in a half-life. They take a pass over the catalog, so not every step has one


class Trend(nn.Module):
    """A learned multiple of log(1 + count), where the counts fade as training goes through the log.

    A batch is scored with the counts of those before it, and serving with those at the log's end.
    """

    counts: Tensor
    half_life: Tensor  # in targets

    def __init__(self, items: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.register_buffer("counts", torch.zeros(items))
        self.register_buffer("half_life", torch.tensor(SHORTEST))

    def cover(self, targets: int) -> None:
        self.half_life.clamp_(min=round(SHARE * targets))

    def following(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Counts each batch after its use: its sessions' first items and its new targets."""
        half_life, passed = int(self.half_life), 0
        for batch in batches:
            yield batch
            if (passed := passed + len(batch.target)) * DECAYS >= half_life:
                self.counts *= 0.5 ** (passed / half_life)
                passed = 0
            chosen = torch.cat([batch.items[batch.offsets[:-1]], batch.target[~batch.repeat]])
            chosen = chosen.to(self.counts.device, non_blocking=True)
            self.counts.index_add_(0, chosen, self.counts.new_ones(len(chosen)))

    def forward(self, items: Tensor | None = None) -> Tensor:
        return 10 * self.weight * (self.counts if items is None else self.counts[items]).log1p()
