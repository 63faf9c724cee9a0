"""Catalog sweeps as torch calls on tiles, for what the kernels do not cover: float64, bfloat16 on
a CPU with bfloat16 hardware, and wide tables or old cards on CUDA. Nothing here synchronises."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastrec.ops import _native, _reference
from fastrec.ops._checks import probability_dtype, result_dtype
from fastrec.ops._reference import Filters, Mixture, best_first, filtered

# Rows and scores of a tile: on a CPU it stays in cache, on a GPU it fills the card.
TILES = {"cpu": (1024, 1 << 19), "cuda": (8192, 1 << 24)}


def _tiles(device: torch.device, rows: int, items: int) -> Iterator[slice]:
    size = max(TILES[device.type][1] // max(rows, 1), 1)
    return (slice(first, min(first + size, items)) for first in range(0, items, size))


def _slots(indices: Tensor, tile: slice) -> Tensor:
    """Each index's column in a tile. Those outside it go to a spare last column."""
    inside = (indices >= tile.start) & (indices < tile.stop)
    return torch.where(inside, indices - tile.start, tile.stop - tile.start).long()


def _scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, exclude: Tensor, tile: slice
) -> Tensor:
    """A tile's masked scores, with the spare column at -inf."""
    shape = len(hidden), tile.stop - tile.start + 1
    scores = hidden.new_empty(shape, dtype=result_dtype(hidden.dtype))
    scores[:, :-1] = hidden @ weight[tile].to(hidden.dtype).T
    scores[:, -1] = -torch.inf
    if bias is not None:
        scores[:, :-1] += bias[tile]
    return scores.scatter_(1, _slots(exclude, tile), -torch.inf)


def _exponentiate(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Turns scores into exp(score - shift) in place. Returns the shift and the log-sum-exp."""
    shift = scores.amax(1).clamp_(min=torch.finfo(scores.dtype).min)
    return shift, scores.sub_(shift[:, None]).exp_().sum(1).log_().add_(shift)


def nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exclude: Tensor,
    target: Tensor,
    scale: Tensor,
    lse: Tensor | None,
    needs: list[bool],
    dtype: torch.dtype,
) -> list[Tensor]:
    """See `_sweep.sweep_nll`."""
    wide, items, known = result_dtype(dtype), len(weight), lse is not None
    narrow = probability_dtype(dtype)
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    lse = torch.zeros_like(losses) if lse is None else lse.clone()
    grad_hidden, grad_weight, grad_bias = (
        hidden.new_zeros(shape if needed else (0,), dtype=wide)
        for shape, needed in zip((hidden.shape, weight.shape, (items,)), needs, strict=True)
    )
    active = (target >= 0) & (target < items)
    # Dropping the skipped rows would stall a GPU, so there they are zeroed instead.
    order = (
        active.nonzero()[:, 0] if hidden.is_cpu else torch.arange(len(active), device=lse.device)
    )
    for rows in order.split(TILES[hidden.device.type][0]):
        live, masked = active[rows], exclude[rows]
        query = torch.where(live[:, None], hidden[rows], 0).to(dtype)
        wanted = target[rows, None].long()
        wanted = wanted.masked_fill((masked == wanted).any(1, keepdim=True), -1)
        tiles = list(_tiles(hidden.device, len(rows), items))
        kept: dict[int, tuple[Tensor, Tensor]] = {}
        if not known:
            room = _native.KEEP_BYTES if any(needs) else 0
            picked = query.new_full((len(rows),), -torch.inf, dtype=wide)
            total = torch.full_like(picked, -torch.inf, dtype=torch.float64)
            for tile in tiles:
                scores = _scores(query, weight, bias, masked, tile)
                picked = picked.maximum(scores.gather(1, _slots(wanted, tile))[:, 0])
                shift, part = _exponentiate(scores)
                total = total.logaddexp(part.double())
                room -= scores.numel() * narrow.itemsize
                if room >= 0:
                    kept[tile.start] = shift, scores.to(narrow)
            lse[rows] = total.to(wide)
            loss = torch.where(total == -torch.inf, torch.inf, total - picked)
            losses[rows] = torch.where(live, loss, 0).to(wide)
        if not any(needs):
            continue
        live = live & (lse[rows] != -torch.inf)
        normaliser, factor = lse[rows].where(live, 0), scale[rows].where(live, 0)[:, None]
        grad_query = torch.zeros_like(query, dtype=wide)
        for tile in tiles:
            if tile.start in kept:
                shift, exps = kept.pop(tile.start)
                grad = exps * ((shift - normaliser).exp().where(live, 0)[:, None] * factor)
            else:
                grad = _scores(query, weight, bias, masked, tile)
                grad.sub_(normaliser.where(live, torch.inf)[:, None]).exp_().mul_(factor)
            grad = grad.scatter_add_(1, _slots(wanted, tile), -factor)[:, :-1]
            if needs[2]:
                grad_bias[tile] += grad.sum(0)
            grad = grad.to(narrow)
            if needs[0]:
                grad_query += grad @ weight[tile].to(grad.dtype)
            if needs[1]:
                grad_weight[tile] += grad.T @ query.to(grad.dtype)
        if needs[0]:
            grad_hidden[rows] = grad_query
    grads = zip((grad_hidden, grad_weight, grad_bias), needs, strict=True)
    return [losses, lse, *(grad for grad, needed in grads if needed)]


def _mix(
    scores: Tensor, best: Tensor, lse: Tensor, mixture: Mixture, filters: Filters, items: int
) -> tuple[Tensor, Tensor]:
    """Merges the repeat decoder's items into the explore decoder's `best`."""
    modes = _reference.mode_log_probs(mixture.gate, mixture.history, items)
    explore = (scores - lse[:, None] + modes[:, 1:]).masked_fill(best < 0, -torch.inf)
    seen, repeat = _reference.repeat_log_probs(mixture.history, mixture.repeat_scores, items)
    repeat = filtered((repeat + modes[:, :1]).masked_fill(seen == items, -torch.inf), seen, filters)
    both, order = torch.cat([best, seen], 1).sort(dim=1)
    return best_first(torch.cat([explore, repeat], 1).gather(1, order), both, best.shape[1])


def topk(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mixture: Mixture | None,
    filters: Filters,
    k: int,
) -> tuple[Tensor, Tensor]:
    """See `_ranking.topk`."""
    results = []
    size = TILES[hidden.device.type][0]
    hidden = hidden.to(result_dtype(hidden.dtype))
    history = mixture.history if mixture else hidden.new_empty(len(hidden), 0, dtype=torch.int64)
    for first in range(0, max(len(hidden), 1), size):
        rows = slice(first, first + size)
        query, own = hidden[rows], filters.of_rows(rows)
        scores = query.new_empty(len(query), 0)
        best = torch.empty_like(scores, dtype=torch.int64)
        total = query.new_full((len(query),), -torch.inf, dtype=torch.float64)
        for tile in _tiles(hidden.device, len(query), len(weight)):
            part = _scores(query, weight, bias, history[rows], tile)[:, :-1]
            items = torch.arange(tile.start, tile.stop, device=hidden.device).expand_as(part)
            scores, best = best_first(
                torch.cat([scores, filtered(part, items, own)], 1), torch.cat([best, items], 1), k
            )
            if mixture:
                total = total.logaddexp(_exponentiate(part)[1].double())
        results.append((scores, best, total.to(hidden.dtype)))
    scores, best, lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    if mixture:
        scores, best = _mix(scores, best, lse, mixture, filters, len(weight))
    lists = history, filters.exclude, filters.candidates
    return _reference.poison(scores, best, len(weight), *lists)
