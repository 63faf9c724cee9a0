"""The ops in plain PyTorch: their specification, and the route on devices without a kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.ops._checks import result_dtype


class Mixture(NamedTuple):
    """What RepeatNet's decoder takes beyond the explore scores."""

    history: Tensor
    repeat_scores: Tensor
    gate: Tensor


class Filters(NamedTuple):
    """What may be listed; see `ops.linear_topk`."""

    exclude: Tensor | None = None
    available: Tensor | None = None
    candidates: Tensor | None = None

    def of_rows(self, rows: slice | Tensor) -> "Filters":
        exclude, candidates = (x if x is None else x[rows] for x in (self.exclude, self.candidates))
        return Filters(exclude, self.available, candidates)


NO_FILTERS = Filters()


def out_of_range(indices: Tensor, items: int) -> Tensor:
    """[B]: whether a row of `indices` [B, L] holds anything but items and padding."""
    return ((indices < -1) | (indices >= items)).any(1)


def slots(indices: Tensor, items: int) -> Tensor:
    """Indices into a catalog with one spare column, which takes padding and invalid values."""
    return torch.where((indices >= 0) & (indices < items), indices, items).long()


def masked_log_softmax(scores: Tensor, hide: Tensor) -> Tensor:
    """Log-softmax over the last dimension. A row with nothing left is -inf, without gradient."""
    hide = hide | (scores == -torch.inf)
    scores = scores.masked_fill(hide, -torch.inf).masked_fill(hide.all(-1, keepdim=True), 0)
    return scores.log_softmax(-1).masked_fill(hide, -torch.inf)


def masked_logsumexp(scores: Tensor, keep: Tensor) -> Tensor:
    """Log-sum-exp over the last dimension. A row with nothing kept is -inf, without gradient."""
    keep = keep & (scores != -torch.inf)
    empty = ~keep.any(-1)
    scores = scores.masked_fill(~keep, -torch.inf).masked_fill(empty[..., None], 0)
    return scores.logsumexp(-1).masked_fill(empty, -torch.inf)


def best_first(scores: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best of each row, NaN first. Equal scores keep their order; empty slots hold -1."""
    missing = (0, max(k - scores.shape[1], 0))
    scores, items = F.pad(scores, missing, value=-torch.inf), F.pad(items, missing, value=-1)
    scores, order = (part[:, :k] for part in scores.sort(dim=1, descending=True, stable=True))
    return scores.contiguous(), items.gather(1, order).masked_fill(scores == -torch.inf, -1)


def listed(items: Tensor, lists: Tensor) -> Tensor:
    """Whether each of `items` [B, N] is in its row of `lists` [B, L]."""
    lists, items = F.pad(lists.long(), (0, 1), value=-1).sort(dim=1).values, items.contiguous()
    return lists.gather(1, torch.searchsorted(lists, items).clamp(max=lists.shape[1] - 1)) == items


def filtered(scores: Tensor, items: Tensor, filters: Filters) -> Tensor:
    """The `scores` of `items`, both [B, N], with -inf for those that may not be listed."""
    if filters.exclude is not None:
        scores = scores.masked_fill(listed(items, filters.exclude), -torch.inf)
    if filters.available is not None:
        last = len(filters.available) - 1
        scores = scores.masked_fill(~filters.available[items.clamp(max=last)], -torch.inf)
    if filters.candidates is not None:
        scores = scores.masked_fill(~listed(items, filters.candidates), -torch.inf)
    return scores


def best_among(scores: Tensor, items: Tensor, k: int, filters: Filters) -> tuple[Tensor, Tensor]:
    """The k best that pass, each once, of rising `items` [B, N]. Item -1 is none."""
    repeated = items == F.pad(items, (1, 0), value=-1)[:, :-1]
    scores = filtered(scores, items, filters._replace(candidates=None))
    return best_first(scores.masked_fill(repeated, -torch.inf), items, k)


def poison(
    scores: Tensor, items: Tensor, catalog: int, *lists: Tensor | None
) -> tuple[Tensor, Tensor]:
    """NaN and -1 for the rows where one of the `lists` holds an invalid index."""
    for indices in lists:
        if indices is not None:
            bad = out_of_range(indices, catalog)[:, None]
            scores, items = scores.masked_fill(bad, torch.nan), items.masked_fill(bad, -1)
    return scores, items


def topk(scores: Tensor, history: Tensor, filters: Filters, k: int) -> tuple[Tensor, Tensor]:
    items = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    best = best_first(filtered(scores, items, filters), items, k)
    return poison(*best, scores.shape[1], history, filters.exclude, filters.candidates)


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, exclude: Tensor) -> Tensor:
    dtype = result_dtype(hidden.dtype)
    scores = F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    excluded = scores.new_zeros(scores.shape[0], weight.shape[0] + 1, dtype=torch.bool)
    excluded = excluded.scatter(1, slots(exclude, weight.shape[0]), True)[:, :-1]
    return scores.masked_fill(excluded, -torch.inf)


def lead(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exclude: Tensor,
    target: Tensor,
    ignored: Tensor,
) -> Tensor:
    """[B]: the target's score less the mean score of the items that are not excluded.

    A smoothed loss is the plain one plus a share of this, which takes no sweep.
    """
    items, wide = weight.shape[0], result_dtype(hidden.dtype)
    gone = slots(exclude, items).sort(dim=1).values
    distinct = (gone < items) & (gone != F.pad(gone, (1, 0), value=-1)[:, :-1])
    named = torch.cat([target[:, None], gone], 1).clamp(0, items - 1)
    share = 1 / (items - distinct.sum(1, keepdim=True)).clamp(min=1).to(wide)
    # The target's row, less the table's sum, plus the excluded rows that the sum should not hold.
    factors, weight = F.pad(distinct * share, (1, 0), value=1), weight.to(wide)
    mean = share * weight.sum(0)  # first, so that its gradient is added in place to the next's
    rows = F.embedding_bag(named, weight, mode="sum", per_sample_weights=factors)
    hidden = hidden.masked_fill(ignored[:, None], 0).to(wide)
    result = (hidden * (rows - mean)).sum(1)
    if bias is not None:  # one that masks its item is summed apart, since it would not cancel
        low = bias < -1e3
        usual, left = bias.masked_fill(low, 0), low.sum() - (low[named[:, 1:]] & distinct).sum(1)
        masks = (bias.masked_fill(~low, 0).to(wide) / low.sum().clamp(min=1)).sum()
        total = usual.sum(dtype=wide) + left * masks.where(left > 0, 0)
        total = total - (F.embedding(named[:, 1:], usual[:, None])[..., 0] * distinct).sum(
            1, dtype=wide
        )
        result = result + bias[named[:, 0]] - share[:, 0] * total
    return result.masked_fill(ignored, 0)


def mode_log_probs(gate: Tensor, history: Tensor, items: int) -> Tensor:
    """[B, 2]: log P(repeat) and log P(explore). A mode with no item to offer is closed."""
    empty = (history < 0).all(1)
    covered = torch.zeros_like(empty)
    if history.shape[1] >= items:
        seen = empty.new_zeros(history.shape[0], items + 1).scatter(1, slots(history, items), True)
        covered = seen[:, :-1].all(1)
    return gate.masked_fill(torch.stack([empty, covered], 1), -torch.inf).log_softmax(1)


def mode_and_repeat_nll(
    history: Tensor, repeat_scores: Tensor, gate: Tensor, hits: Tensor, items: int
) -> Tensor:
    """The gate's loss, plus the repeat decoder's for rows whose target is in the history."""
    modes = mode_log_probs(gate, history, items)
    weights = masked_log_softmax(repeat_scores, history < 0)
    repeat = modes[:, 0] + masked_logsumexp(weights, hits)
    return -torch.where(hits.any(1), repeat, modes[:, 1])


def repeat_log_probs(history: Tensor, repeat_scores: Tensor, items: int) -> tuple[Tensor, Tensor]:
    """The distinct items of each history, rising, and their log-probabilities under the repeat
    decoder. Both are [B, L]; the other slots hold `items` and -inf."""
    seen, order = slots(history, items).sort(dim=1)
    weights = masked_log_softmax(repeat_scores.gather(1, order), seen == items)
    first = torch.ones_like(seen, dtype=torch.bool)
    first[:, 1:] = seen[:, 1:] != seen[:, :-1]
    run = first.cumsum(1) - 1
    # Each item sums its weights from its own largest, so that none underflows.
    high = torch.full_like(weights, torch.finfo(weights.dtype).min)
    high = high.scatter_reduce(1, run, weights.detach(), "amax").gather(1, run)
    total = torch.zeros_like(weights).scatter_add(1, run, (weights - high).exp()).gather(1, run)
    unused = ~first | (total == 0)
    log_probs = (total.masked_fill(unused, 1).log() + high).masked_fill(unused, -torch.inf)
    return seen.masked_fill(~first, items), log_probs


def mixture(scores: Tensor, history: Tensor, repeat_scores: Tensor, gate: Tensor) -> Tensor:
    """[B, V] log-probabilities, from explore `scores` in which the history is masked."""
    items = scores.shape[1]
    modes = mode_log_probs(gate, history, items)
    explore = masked_log_softmax(scores, scores == -torch.inf) + modes[:, 1:]
    seen, repeat = repeat_log_probs(history, repeat_scores, items)
    mixed = F.pad(explore, (0, 1)).scatter(1, seen, repeat + modes[:, :1])[:, :-1]
    return mixed.masked_fill(out_of_range(history, items)[:, None], torch.nan)


def nll(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    exclude: Tensor,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignored: Tensor,
) -> Tensor:
    items, skip = weight.shape[0], ignored[:, None]
    scores = logits(hidden.masked_fill(skip, 0), weight, bias, exclude)
    wanted = target.clamp(0, items - 1).long()[:, None]
    if repeat_scores is None or gate is None:
        picked = scores.gather(1, wanted)[:, 0]
        lse = masked_logsumexp(scores, scores != -torch.inf)
        losses = torch.where(lse == -torch.inf, torch.inf, lse - picked)
    else:
        small = repeat_scores.masked_fill(skip, 0), gate.masked_fill(skip, 0)
        losses = -mixture(scores, exclude, *small).gather(1, wanted)[:, 0]
    bad = (target < 0) | (target >= items) | out_of_range(exclude, items)
    return losses.masked_fill(bad, torch.nan).masked_fill(ignored, 0)
