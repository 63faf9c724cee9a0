"""Exchanges between ranks that hold unequal numbers of rows."""

import atexit
import functools
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@functools.cache
def pause_at_exit() -> None:
    """Gloo's threads take the GIL to drop a collective's tensors, after the caller has gone on.
    One that asks for it once Python is finalising aborts the process, and they can outlive
    `destroy_process_group` (pytorch/pytorch#190489). They cannot be joined, so they get a turn."""
    atexit.register(time.sleep, 0.25)


class _Transposes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, forward: Any, backward: Any, factor: float) -> Tensor:
        ctx.transposed, ctx.factor = backward, factor
        return forward(rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed(upstream) * ctx.factor, None, None, None


class Exchange:
    """Between each rank's own `rows` and those of all ranks in order.

    Between `gather` and `sum_back`, gradients are those of the mean of the ranks' losses. Before
    and after, they are those of the rank's own.

    Args:
        widths: of the rank's padded lists, for `lists`.
    """

    def __init__(self, rows: Tensor, widths: list[int], group: Any = None) -> None:
        pause_at_exit()
        self.group, self.rank = group, dist.get_rank(group)
        own = rows.new_tensor([len(rows), rows.requires_grad, *widths], dtype=torch.int64)
        sizes = own.new_empty(dist.get_world_size(group), len(own))
        dist.all_gather(list(sizes), own, group)
        self.counts, trained, *others = sizes.T.tolist()
        self._trained = any(trained)
        self._widths, self._like = list(map(max, others)), own

    def _gathered(self, rows: Tensor) -> Tensor:
        padded = torch.cat([rows, rows.new_zeros(max(self.counts) - len(rows), *rows.shape[1:])])
        parts = [torch.empty_like(padded) for _ in self.counts]
        if padded.numel():
            dist.all_gather(parts, padded, self.group)
        return torch.cat([part[:count] for part, count in zip(parts, self.counts, strict=True)])

    def _summed(self, rows: Tensor) -> Tensor:
        if (rows := rows.clone(memory_format=torch.contiguous_format)).numel():
            dist.all_reduce(rows, group=self.group)
        return rows.split(self.counts)[self.rank].clone()

    def gather(self, rows: Tensor) -> Tensor:
        if self._trained and rows.is_floating_point() and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # the others will wait for this rank's backward
        return _Transposes.apply(rows, self._gathered, self._summed, len(self.counts))

    def sum_back(self, rows: Tensor) -> Tensor:
        """This rank's part of the sum of what each holds for all rows."""
        return _Transposes.apply(rows, self._summed, self._gathered, 1 / len(self.counts))

    def lists(self, lists: Tensor | None, number: int) -> Tensor:
        """All ranks', padded with -1 to the largest of their `widths[number]`."""
        lists = self._like.new_empty(self.counts[self.rank], 0) if lists is None else lists.long()
        return self._gathered(F.pad(lists, (0, self._widths[number] - lists.shape[1]), value=-1))

    def side_by_side(self, rows: Tensor) -> Tensor:
        """[own rows, ranks * C] of the [all rows, C] that each holds."""
        ranks, own = len(self.counts), self.counts[self.rank]
        parts = rows.new_empty(ranks * own, rows.shape[1])
        dist.all_to_all_single(parts, rows.contiguous(), [own] * ranks, self.counts, self.group)
        return parts.view(ranks, own, rows.shape[1]).transpose(0, 1).flatten(1)
