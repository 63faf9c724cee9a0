"""RepeatNet's choice between repeating and exploring, for any encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.nn.attention import AdditiveAttention
from fastrec.nn.catalog import Catalog
from fastrec.ops._checks import INDICES, Signature, check_count, check_range
from fastrec.ops._reference import masked_logsumexp
from fastrec.ops._rows import Rows, Spans

AGES = (1, 2, 3, 4, 5, 6, 8, 11, 16, 32)  # where the ranges of an event's age start
GAIN = 10.0  # on the tables, so that they learn as fast as a layer with many inputs
_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class RepeatCues(nn.Module):
    """Learned terms for what a state shows poorly: how old each event of a history is, how often
    its item occurs, and how much the session has repeated. They start at zero."""

    ages: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.events = nn.Parameter(torch.zeros((len(AGES) + 1) * 8))
        self.sessions = nn.Parameter(torch.zeros((len(AGES) + 1) * 12))
        self.state, self.likeness = (nn.Parameter(torch.zeros(size)) for size in (width, 1))
        self.register_buffer("ages", torch.tensor(AGES))

    def reset_parameters(self) -> None:
        self.ages.copy_(torch.tensor(AGES))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, history: Tensor, scores: Tensor, gate: Tensor, last: Tensor, likeness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """New repeat `scores` [B, L] and `gate` [B, 2].

        Args:
            history: [B, L], oldest first, padded at the end with -1.
            last: [B, width], the state after it.
            likeness: [B, L], the explore decoder's score of each of its items.
        """
        real, places = history >= 0, torch.arange(history.shape[1], device=history.device)
        items, order = history.sort(dim=1, stable=True)
        first, end = (torch.searchsorted(items, history, right=right) for right in (False, True))
        again, latest = (end - first - 1), order.gather(1, end - 1) == places
        lengths = real.sum(1, keepdim=True).clamp(min=1)
        ages = torch.bucketize(lengths - 1 - places, self.ages, right=True)
        repeats = (real & ~latest).sum(1, keepdim=True)
        habit = (6 * repeats // lengths).clamp(max=2) + (repeats > 0)
        session = (ages[:, :1] * 4 + habit) * 3 + again.gather(1, lengths - 1).clamp(max=2)
        event = (ages * 4 + again.clamp(max=3)) * 2 + latest
        terms = self.events.gather(0, event.flatten()).view_as(event)
        scores = scores + GAIN * terms + 2 * self.likeness * likeness
        # The gate leans to repeating when some event scores high.
        evidence = masked_logsumexp(scores, real).masked_fill(~real[:, 0], 0)
        lean = (
            GAIN * self.sessions.gather(0, session[:, 0])
            + (last * self.state).sum(1)
            + evidence / 2
        )
        return scores, gate + F.pad(lean[:, None], (0, 1))


class RepeatExplore(Catalog):
    """A `Catalog` that mixes its softmax with repeats of the history, as RepeatNet does.

    An encoder's state scores the unseen items. Attention over the earlier states scores the seen
    ones, and a gate weighs the two.

    Args:
        window: the newest events that can be repeated.
        padding: the value that pads a history. Negative ones always do.
        ignore_index: that of a position without a target.
    """

    def __init__(
        self,
        width: int,
        items: int,
        bias: bool = False,
        *,
        weight: nn.Parameter | None = None,
        window: int = 50,
        padding: int = -1,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(width, items, bias, weight=weight)
        self.window, self.padding, self.ignore_index = (
            check_count("window", window),
            padding,
            ignore_index,
        )
        self.attention, self.gate = AdditiveAttention(width, 2, 1), nn.Linear(width, 2)
        self.cues = RepeatCues(width)
        for layer in self.children():
            layer.to(self.weight.device, self.weight.dtype)

    def _inputs(
        self, states: Tensor, history: Tensor, wanted: Tensor | None
    ) -> tuple[Rows, _Inputs]:
        """The arguments of the ops for the `wanted` of [B] sequences or [B, L] positions."""
        signature = Signature()
        signature.sizes["D"] = self.in_features
        signature.check("states", states, "BLD")
        signature.check("history", history, "BL", INDICES)
        if wanted is not None and wanted.shape not in (history.shape, history.shape[:1]):
            raise ValueError(f"target must have shape [B] or [B, L], not {list(wanted.shape)}")
        check_range(
            "history",
            history.masked_fill(history == self.padding, 0).clamp(min=0),
            self.out_features,
            -1,
        )
        rows = Rows(wanted, history.shape[: 1 if wanted is None else wanted.ndim])
        window = torch.sym_min(self.window, history.shape[1])
        spans = Spans((history >= 0) & (history != self.padding), rows, window)
        events = F.pad(spans.events.pack("states", states), (0, 0, 0, 1))
        last = F.embedding(
            (spans.stop - 1).where(spans.stop > spans.start, events.shape[0] - 1), events
        )
        seen = spans.take(items := spans.events.pack("history", history.long(), 0), -1)
        scores, context = self.attention(last, events, spans.start, spans.stop, window)
        vectors = F.embedding(items, self.weight).to(last.dtype)[:, None]
        likeness = ops.selected_linear(last, vectors, spans.slots)[..., 0]
        scores, gate = self.cues(
            seen, scores[:, 1], self.gate(context[:, 0].to(last.dtype)), last, likeness
        )
        return rows, (last, self.weight, seen, scores, gate)

    def forward(self, states: Tensor, history: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        """The mean loss.

        Args:
            states: [B, L, width], from a causal encoder.
            history: [B, L], its input items, padded at any position.
            target: [B, L], the item after each position; or [B], after each sequence.
        """
        wanted = target != self.ignore_index
        if target.shape == history.shape:
            wanted = wanted & (history >= 0) & (history != self.padding)
        rows, inputs = self._inputs(states, history, wanted)
        target = rows.pack("target", target, 0, self.ignore_index)
        return ops.repeat_explore_loss(
            *inputs, target, bias=self.bias, ignore_index=self.ignore_index
        )

    def log_probs(self, states: Tensor, history: Tensor) -> Tensor:
        """[B, items], after each sequence."""
        return ops.repeat_explore_log_probs(*self._inputs(states, history, None)[1], bias=self.bias)

    def topk(  # type: ignore[override]
        self, states: Tensor, history: Tensor, k: int, **filters: Any
    ) -> tuple[Tensor, Tensor]:
        """The best after each sequence. The filters are those of `ops.repeat_explore_topk`."""
        return ops.repeat_explore_topk(
            *self._inputs(states, history, None)[1], k, bias=self.bias, **filters
        )
