"""An item table whose rows are spread over the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fastrec import ops
from fastrec.ops import _reference
from fastrec.ops._checks import INDICES, Signature, check_count, check_range, result_dtype, scale_of
from fastrec.ops._collectives import Exchange
from fastrec.ops._rows import flat


class ShardedCatalog(nn.Module):
    """Lookup, losses and top-k on a table [items, width] of which each rank holds a run of rows.

    Every rank makes the same calls, each with its own rows of input, which may be none. The
    parameters are DTensors, which `torch.distributed.checkpoint` saves and reshards. As under
    `DistributedDataParallel`, their gradient is that of the mean of the ranks' losses.

    Args:
        std: of the table's normal start.
        group: by default all ranks.
    """

    def __init__(
        self,
        width: int,
        items: int,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        std: float = 0.02,
        group: Any = None,
    ) -> None:
        super().__init__()
        if not dist.is_initialized():
            raise RuntimeError("a sharded catalog needs torch.distributed.init_process_group first")
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        each = -(-check_count("items", items) // ranks)
        if each * (ranks - 1) >= items:
            raise ValueError(f"{items} items leave one of {ranks} ranks with none")
        self.items, self.own = items, slice(rank * each, min((rank + 1) * each, items))
        rows = torch.empty(
            self.own.stop - self.own.start, check_count("width", width), device=device, dtype=dtype
        )
        seed = int(torch.randint(2**62, (), device="cpu")) + rank  # ranks may share a seed
        self._std, self._seed, kind = std, seed, rows.device.type
        if rows.is_meta:
            kind = "cuda" if "nccl" in dist.get_backend(group) else "cpu"
        mesh = DeviceMesh.from_group(group or dist.group.WORLD, kind)  # type: ignore[arg-type]

        def sharded(local: Tensor) -> nn.Parameter:
            shape = torch.Size([items, *local.shape[1:]])
            return nn.Parameter(
                DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=local.stride())
            )

        self.weight: Any = sharded(rows)
        self.bias: Any = sharded(rows.new_zeros(len(rows))) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            weight, bias = self._local()
            if not weight.is_meta:
                generator = torch.Generator(weight.device).manual_seed(self._seed)
                weight.normal_(std=self._std, generator=generator)
            if bias is not None:
                bias.zero_()

    def _local(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to_local(), None if self.bias is None else self.bias.to_local()

    def _exchange(self, rows: Tensor, *lists: Tensor | None) -> Exchange:
        widths = (0 if x is None else x.shape[1] for x in lists)
        return Exchange(rows, list(widths), self.weight.device_mesh.get_group())

    def _here(self, name: str, items: Tensor, filler: int = -1) -> Tensor:
        """The local row of all ranks' `items`, or -1. A bad one raises on every rank."""
        check_range(name, items, self.items, filler)
        inside = (items >= self.own.start) & (items < self.own.stop) & (items != filler)
        return torch.where(inside, items - self.own.start, -1)

    def _checked(self, hidden: Tensor, **others: tuple[Tensor | None, str]) -> list[Any]:
        signature, leading = Signature(), hidden.shape[:-1]
        signature.sizes["D"], found = self.weight.shape[1], [flat("hidden", hidden, leading, 1)]
        signature.check("hidden", found[0], "BD")
        for name, (tensor, letters) in others.items():
            found.append(flat(name, tensor, leading, len(letters) - 1))
            if tensor is not None and name in ("repeat_scores", "gate"):
                signature.check(name, found[-1], letters)
            elif tensor is not None:
                signature.check(name, found[-1], letters, INDICES)
        return found

    def lookup(self, items: Tensor) -> Tensor:
        """[..., width]: the rows of `items` [...], and zeros for -1."""
        Signature().check("items", wanted := items.flatten(), "B", INDICES)
        exchange = self._exchange(wanted := wanted.long())
        here = self._here("items", exchange.gather(wanted))
        rows = F.embedding(here.clamp(min=0), self._local()[0]).masked_fill(here[:, None] < 0, 0)
        return exchange.sum_back(rows).view(*items.shape, rows.shape[1])

    def _terms(
        self, hidden: Tensor, target: Tensor, exclude: Tensor, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        """For all rows: the log-sum-exp of this rank's scores, and the target's if it is here."""
        (weight, bias), here = self._local(), self._here("target", target, ignore_index)
        # The loss of any item that is not left out, plus its score, is the log-sum-exp.
        tries = exclude.shape[1] + 1
        free = torch.arange(len(hidden) * tries, device=hidden.device).view(-1, tries) % len(weight)
        if bias is not None:
            free = torch.cat(
                [free, bias.topk(min(tries, len(bias))).indices.expand(len(free), -1)], 1
            )
        free = torch.cat([here[:, None], free], 1)
        usable = ~_reference.listed(free, exclude) & (target != ignore_index)[:, None]
        named, reached = here.clamp(min=0), usable[:, 0].clone()
        if bias is not None:  # one far below the others would drown them in its rounding
            offsets = bias.detach()[free].masked_fill(~usable, -torch.inf)
            usable = offsets + 10 >= offsets.amax(1, keepdim=True).clamp(
                min=torch.finfo(bias.dtype).min
            )
        chosen = usable.int().argmax(1, keepdim=True)
        item, found = free.gather(1, chosen)[:, 0].clamp(min=0), usable.any(1)
        losses = ops.linear_cross_entropy(
            hidden,
            weight,
            item.masked_fill(~found, -100),
            bias=bias,
            exclude=exclude,
            reduction="none",
        )
        pair = torch.stack([item, named], 1)
        rows = F.embedding(pair, weight, sparse=True).to(losses.dtype)
        both = (hidden.masked_fill(~found[:, None], 0)[:, None] * rows).sum(2)
        scores, own = (both if bias is None else both + bias[pair]).unbind(1)
        own = own.where(reached, -torch.inf).masked_fill(here < 0, 0)
        return (losses + scores).masked_fill(~found, -torch.inf), own

    def _losses(
        self, hidden: Tensor, target: Tensor, exclude: Tensor | None, ignore_index: int
    ) -> Tensor:
        exchange = self._exchange(hidden, exclude)
        inputs = exchange.gather(hidden), exchange.gather(target.long())
        lse, own = self._terms(
            *inputs, self._here("exclude", exchange.lists(exclude, 0)), ignore_index
        )
        columns = F.pad(lse[:, None], (exchange.rank, len(exchange.counts) - exchange.rank - 1))
        terms = exchange.sum_back(torch.cat([columns, own[:, None]], 1))
        lse = _reference.masked_logsumexp(terms[:, :-1], (target != ignore_index)[:, None])
        losses = (lse - terms[:, -1]).masked_fill(lse == -torch.inf, torch.inf)
        return losses.masked_fill(target == ignore_index, 0)

    def _reduced(self, losses: Tensor, ignored: Tensor, reduction: str) -> Tensor:
        if scale_of(ignored, reduction, losses.dtype) is None:
            return losses.view(ignored.shape)
        if reduction == "sum":
            return losses.sum()
        count, mesh = (~ignored).sum(), self.weight.device_mesh
        dist.all_reduce(count, group=mesh.get_group())
        return losses.sum() * mesh.size() / count.clamp(min=1)

    def cross_entropy(
        self,
        hidden: Tensor,
        target: Tensor,
        exclude: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> Tensor:
        """`ops.linear_cross_entropy` of this rank's rows.

        "mean" divides by the ranks' mean number of targets, so that the mean of their results is
        the loss of all rows.
        """
        hidden, wanted, exclude = self._checked(
            hidden, target=(target, "B"), exclude=(exclude, "BL")
        )
        return self._reduced(
            self._losses(hidden, wanted, exclude, ignore_index), target == ignore_index, reduction
        )

    forward = cross_entropy

    def _mixture(
        self, hidden: Tensor, history: Tensor, scores: Tensor, gate: Tensor, **more: Any
    ) -> list[Any]:
        wide = result_dtype(hidden.dtype)
        small = {"repeat_scores": (scores.to(wide), "BL"), "gate": (gate.to(wide), "B2")}
        return self._checked(hidden, history=(history, "BL"), **small, **more)

    def repeat_explore_loss(
        self,
        hidden: Tensor,
        history: Tensor,
        repeat_scores: Tensor,
        gate: Tensor,
        target: Tensor,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> Tensor:
        """`ops.repeat_explore_loss`, reduced as in `cross_entropy`."""
        hidden, history, *small, wanted = self._mixture(
            hidden, history, repeat_scores, gate, target=(target, "B")
        )
        hits, ignored = history == wanted[:, None], wanted == ignore_index
        losses = self._losses(
            hidden, wanted.masked_fill(hits.any(1), ignore_index), history, ignore_index
        )
        scores, gate = (x.masked_fill(ignored[:, None], 0) for x in small)
        rest = _reference.mode_and_repeat_nll(history, scores, gate, hits, self.items)
        return self._reduced(
            losses + rest.masked_fill(ignored, 0), target == ignore_index, reduction
        )

    def _best(
        self,
        hidden: Tensor,
        k: int,
        exclude: Tensor | None,
        available: Tensor | None,
        history: Tensor | None = None,
    ) -> list[Tensor]:
        """For this rank's rows, every rank's best scores and items, and with a `history` the
        log-sum-exp of the scores outside it."""
        exchange, (weight, bias) = self._exchange(hidden, exclude, history), self._local()
        hidden = exchange.gather(hidden)
        hidden_items = [
            self._here("exclude", exchange.lists(x, i)) for i, x in enumerate((exclude, history))
        ]
        filters: dict[str, Any] = {"exclude": torch.cat(hidden_items, 1)}
        if available is not None and available.shape != (self.items,):
            raise ValueError(
                f"available must have shape [{self.items}], not {list(available.shape)}"
            )
        filters["available"] = None if available is None else available[self.own]
        scores, items = ops.linear_topk(hidden, weight, k, bias=bias, **filters)
        found = [scores, items.where(items < 0, items + self.own.start)]
        if history is not None:
            found.append(
                self._terms(hidden, items.new_zeros(len(items)), hidden_items[1], -100)[0][:, None]
            )
        return list(map(exchange.side_by_side, found))

    @torch.no_grad()
    def topk(
        self,
        hidden: Tensor,
        k: int,
        exclude: Tensor | None = None,
        *,
        available: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`ops.linear_topk` for this rank's rows. Each rank reads its own part of `available`."""
        rows, exclude = self._checked(hidden, exclude=(exclude, "BL"))
        scores, items = self._best(rows, k, exclude, available)
        scores, items = _reference.best_first(scores, items, k)
        return scores.view(*hidden.shape[:-1], k), items.view(*hidden.shape[:-1], k)

    @torch.no_grad()
    def repeat_explore_topk(
        self,
        hidden: Tensor,
        history: Tensor,
        repeat_scores: Tensor,
        gate: Tensor,
        k: int,
        exclude: Tensor | None = None,
        *,
        available: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`ops.repeat_explore_topk` for this rank's rows."""
        rows, history, repeat_scores, gate, exclude = self._mixture(
            hidden, history, repeat_scores, gate, exclude=(exclude, "BE")
        )
        scores, items, lse = self._best(rows, k, exclude, available, history)
        modes = _reference.mode_log_probs(gate, history, self.items)
        seen, repeat = _reference.repeat_log_probs(history, repeat_scores, self.items)
        explore = (scores - lse.logsumexp(1, keepdim=True) + modes[:, 1:]).masked_fill(
            items < 0, -torch.inf
        )
        items, order = torch.cat([items, seen], 1).sort(dim=1)
        scores = torch.cat([explore, repeat + modes[:, :1]], 1).gather(1, order)
        scores, items = _reference.best_among(
            scores, items, k, _reference.Filters(exclude, available)
        )
        return scores.view(*hidden.shape[:-1], k), items.view(*hidden.shape[:-1], k)
