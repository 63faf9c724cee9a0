"""A causal transformer over sequences laid end to end."""

import torch
from torch import Tensor, nn

from fastrec.nn.dropout import Dropout
from fastrec.nn.linear import Linear
from fastrec.ops import _causal
from fastrec.ops._checks import INDICES, Signature, check_count, is_traced
from fastrec.ops._rows import sequences


class _Block(nn.Module):
    """SASRec's: queries and both residuals come from normalised inputs, keys and values do not."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, 1e-8) for _ in range(2))
        self.query, self.key_value = Linear(width, width), Linear(width, 2 * width)
        self.feed = nn.Sequential(
            Linear(width, width),
            Dropout(dropout),
            nn.ReLU(),
            Linear(width, width),
            Dropout(dropout),
        )

    def forward(self, x: Tensor, attend: _causal.Attend) -> Tensor:
        normal = self.norms[0](x)
        y = self.norms[1](normal + attend(self.query(normal), self.key_value(x)))
        return y + self.feed(y)


class CausalEncoder(nn.Module):
    """Transformer blocks in which each event sees itself and its sequence's earlier events.

    Args:
        dropout: inside the feed-forward layers.
        attention_dropout: on the attention's weights. Above 0, a CPU loses its fused attention.
    """

    def __init__(
        self,
        width: int,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.2,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if check_count("width", width) % check_count("heads", heads):
            raise ValueError(f"width must be a multiple of heads, not {width} with {heads} heads")
        self.heads, self.attention_dropout = heads, attention_dropout
        self.blocks = nn.ModuleList(
            _Block(width, dropout) for _ in range(check_count("layers", layers))
        )
        self.norm = nn.LayerNorm(width, 1e-8)

    def _encode(self, events: Tensor, attend: _causal.Attend) -> Tensor:
        for block in self.blocks:
            events = block(events, attend)
        return self.norm(events)

    def forward(
        self, inputs: Tensor, offsets: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """States [T, D] of `inputs` [T, D], where sequence s is offsets[s]:offsets[s + 1].

        Or [B, L, D] of padded ones, with zeros where `mask` [B, L] is False. Compiled, attention
        covers all pairs of a padded row, or of the T events.
        """
        signature, dropout = Signature(), self.attention_dropout * self.training
        signature.sizes["D"] = self.norm.normalized_shape[0]
        signature.check("inputs", inputs, "BLD" if offsets is None else "TD")
        if offsets is None:
            if mask is not None:
                signature.check("mask", mask, "BL", (torch.bool,))
            return self._padded(inputs, mask, dropout)
        Signature().check("offsets", offsets, "S", INDICES)
        if is_traced(inputs):
            events = torch.arange(inputs.shape[0], device=inputs.device)
            owners = torch.searchsorted(offsets.to(events), events, right=True)
            attend = _causal.padded((1, inputs.shape[0]), owners[None], self.heads, dropout)
            return self._encode(inputs, attend)
        ends = offsets[:1].tolist() + offsets[-1:].tolist() if offsets.is_cpu else None
        if ends != [0, len(inputs)] or (offsets.diff() < 0).any():
            raise ValueError("offsets must be on the CPU, and rise from 0 to the number of events")
        return self._encode(inputs, _causal.ragged(inputs, offsets, self.heads, dropout))

    def _padded(self, inputs: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        rows, length, _ = inputs.shape
        if mask is not None and is_traced(inputs):
            hidden, attend = (
                ~mask[..., None],
                _causal.padded((rows, length), mask, self.heads, dropout),
            )
            states = self._encode(inputs.masked_fill(hidden, 0).flatten(0, 1), attend)
            return states.view_as(inputs).masked_fill(hidden, 0)
        if mask is not None and not mask.all():
            real, offsets = sequences(inputs, mask)
            events = real.pack("inputs", inputs)
            attend = _causal.ragged(events, offsets, self.heads, dropout)
            return real.unpack(self._encode(events, attend))
        if _causal.is_native(inputs, dropout):
            offsets = torch.arange(rows + 1, device="cpu") * length
            attend = _causal.ragged(inputs, offsets, self.heads, dropout)
        else:
            attend = _causal.padded((rows, length), None, self.heads, dropout)
        return self._encode(inputs.flatten(0, 1), attend).view_as(inputs)
