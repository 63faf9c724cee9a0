"""Additive attention as a layer."""

import torch
from torch import Tensor, nn

from fastrec import ops
from fastrec.nn.linear import Linear
from fastrec.ops._rows import Rows, Spans


class AdditiveAttention(nn.Module):
    """`heads` attentions v @ tanh(W query + U state) over a ragged or padded batch, in one pass.

    The first `pooled` heads (by default all) also give the weighted mean of the values.
    """

    def __init__(self, width: int, heads: int = 1, pooled: int | None = None) -> None:
        super().__init__()
        self.pooled = pooled
        self.query = Linear(width, heads * width, bias=False)
        self.key = Linear(width, heads * width, bias=False)
        self.vector = nn.Parameter(torch.empty(heads, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot normal, for each head's matrices apart."""
        width = self.vector.shape[1]
        nn.init.normal_(self.query.weight, std=width**-0.5)
        nn.init.normal_(self.key.weight, std=width**-0.5)
        nn.init.normal_(self.vector, std=(2 / (width + 1)) ** 0.5)

    def forward(
        self,
        query: Tensor,
        states: Tensor,
        start: Tensor | None = None,
        stop: Tensor | None = None,
        window: int | None = None,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Scores and contexts. The `values` default to the states.

        Ragged: `query` is [B, width], `states` [T, width] and `values` [T, C]. The spans and the
        results are those of `ops.additive_attention`.

        Padded: `states` is [B, L, width], real where `mask` [B, L] is True. A `query` [B, width]
        attends to its whole sequence, and one [B, L, width] to the events up to its position, in
        both cases the newest `window`. The scores are [..., heads, L], and -inf elsewhere.
        """
        values = states if values is None else values
        if states.ndim == 3:
            return self._padded(query, states, values, mask, window)
        if start is None or stop is None or window is None:
            raise ValueError("states [T, width] need start, stop and window; padded ones are 3-D")
        return ops.additive_attention(
            self.query(query).unflatten(1, self.vector.shape),
            self.key(states).unflatten(1, self.vector.shape),
            self.vector,
            values,
            start,
            stop,
            window,
            pooled=self.pooled,
        )

    def _padded(
        self, query: Tensor, states: Tensor, values: Tensor, mask: Tensor | None, window: int | None
    ) -> tuple[Tensor, Tensor]:
        length = states.shape[1]
        mask = states.new_ones(states.shape[:2], dtype=torch.bool) if mask is None else mask
        rows = Rows(mask if query.ndim == 3 else None, states.shape[: query.ndim - 1])
        spans = Spans(mask, rows, length if window is None else torch.sym_min(window, length))
        keys, values = (spans.events.pack("states", x) for x in (states, values))
        inputs = (
            rows.pack("query", query),
            keys,
            spans.start,
            spans.stop,
            spans.slots.shape[1],
            values,
        )
        scores, context = self.forward(*inputs)
        assert spans.events.places is not None
        columns = spans.take(spans.events.places % length, length)[:, None].expand_as(scores)
        aligned = scores.new_full((*scores.shape[:2], length + 1), -torch.inf).scatter(
            2, columns, scores
        )
        return rows.unpack(aligned[..., :length], -torch.inf), rows.unpack(context)
