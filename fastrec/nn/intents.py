"""ISRec's layers: a few active concepts of many, their move along a graph, and their decoding.

Inputs may have any leading dimensions. A position without intents costs next to nothing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrec import ops
from fastrec.ops._checks import check_count, result_dtype
from fastrec.ops._rows import Rows


class Intents(NamedTuple):
    concepts: Tensor  # [..., A], strongest first; -1 for none
    features: Tensor  # [..., A, E]
    log_shares: Tensor | None = None  # [..., concepts]: the extractor's log w

    def strengths(self) -> Tensor:
        return torch.linalg.vector_norm(self.features, dim=-1)


def _rows(intents: Intents) -> tuple[Tensor, Tensor]:
    concepts, features = intents[:2]
    return features.reshape(-1, *features.shape[-2:]), concepts.reshape(-1, concepts.shape[-1])


class IntentExtractor(nn.Module):
    """Picks the `active` concepts whose vectors have the highest cosine with a state, and gives
    each the features of a linear layer of its own.

    In training, the pick is the top of w = softmax((sharpness * cosine + noise * Gumbel) /
    temperature). Going forward the picked features count in full; going backward, as if they were
    multiplied by their w.
    """

    def __init__(
        self,
        width: int,
        concepts: int,
        active: int = 10,
        features: int = 8,
        *,
        sharpness: float = 10.0,
        noise: float = 1.0,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        if check_count("active", active) > check_count("concepts", concepts):
            raise ValueError(f"{active} intents cannot be active among {concepts} concepts")
        if not (sharpness > 0 and temperature > 0 and noise >= 0):
            raise ValueError("sharpness and temperature must be above 0, and noise at least 0")
        self.active, self.sharpness = active, sharpness
        self.noise, self.temperature = noise, temperature
        self.vectors = nn.Parameter(torch.empty(concepts, width))
        self.weight = nn.Parameter(torch.empty(concepts, check_count("features", features), width))
        self.bias = nn.Parameter(torch.empty(concepts, features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.vectors, std=0.01)
        nn.init.normal_(self.weight, std=self.weight.shape[2] ** -0.5)
        nn.init.zeros_(self.bias)

    def forward(self, states: Tensor, mask: Tensor | None = None) -> Intents:
        """`states` is [..., width]. Where `mask` [...] is False there are no intents."""
        packing = Rows(mask, states.shape[:-1])
        rows = packing.pack("states", states)
        pair = F.normalize(rows) * (self.sharpness / self.temperature), F.normalize(self.vectors)
        logits = F.linear(*pair).to(result_dtype(rows.dtype))
        if self.training and self.noise:
            gumbels = torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
            logits = logits.sub(gumbels, alpha=self.noise / self.temperature)
            chosen = logits.topk(self.active).indices
        else:
            chosen = ops.linear_topk(*pair, self.active)[1]
        log_shares = logits.log_softmax(1)
        shares = log_shares.gather(1, chosen).exp()[..., None]
        features = ops.selected_linear(rows, self.weight, chosen) + F.embedding(chosen, self.bias)
        features = (features * (1 + (shares - shares.detach()))).to(rows.dtype)
        fields = zip((chosen, features, log_shares), (-1, 0, 0), strict=True)
        return Intents(*(packing.unpack(x, fill) for x, fill in fields))


class IntentTransition(nn.Module):
    """Graph convolutions along undirected `edges` [M, 2], after which as many intents as came in
    are kept: those with the longest features. See `ops.graph_transition` and `ops.Graph`."""

    def __init__(
        self, concepts: int, edges: Any, features: int = 8, layers: int = 2, stay: float = 0.0
    ) -> None:
        super().__init__()
        shape = check_count("layers", layers), check_count("features", features), features
        self.weights = nn.Parameter(torch.empty(shape))
        self._given = ops.Graph.of(concepts, edges, stay)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Near the identity, so that intents start out where they were."""
        for name, tensor in self._given._asdict().items():
            self.register_buffer(name, tensor.to(self.weights.device, copy=True))
        with torch.no_grad():
            nn.init.normal_(self.weights, std=0.1).diagonal(0, 1, 2).add_(1)

    @property
    def graph(self) -> ops.Graph:
        return ops.Graph(*(getattr(self, name) for name in ops.Graph._fields))

    def forward(self, intents: Intents) -> Intents:
        moved, reached = ops.graph_transition(*_rows(intents), self.graph, self.weights)
        return Intents(
            reached.view_as(intents.concepts),
            moved.view_as(intents.features).to(intents.features.dtype),
        )


class IntentDecoder(nn.Module):
    """The sum of each intent's features through a linear layer of its concept's own."""

    def __init__(self, width: int, concepts: int, features: int = 8) -> None:
        super().__init__()
        # The last line of each layer is its bias.
        self.weight = nn.Parameter(
            torch.empty(concepts, check_count("features", features) + 1, width)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)
        nn.init.zeros_(self.weight[:, -1])

    def forward(self, intents: Intents) -> Tensor:
        """[..., width]"""
        features, concepts = _rows(intents)
        decoded = ops.selected_sum(F.pad(features, (0, 1), value=1), self.weight, concepts)
        return decoded.view(*intents.concepts.shape[:-1], self.weight.shape[2]).to(features.dtype)
