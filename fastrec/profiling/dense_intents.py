"""The intent layers as the paper writes them: all K concepts at every position."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def dense_intents(layers: Any, states: Tensor, matrix: Tensor) -> Tensor:
    """With the weights of an extractor, a transition and a decoder. `matrix` may be sparse."""
    extractor, transition, decoder = layers
    (concepts, features, width), rows = extractor.weight.shape, len(states)
    logits = extractor.sharpness * F.normalize(states) @ F.normalize(extractor.vectors).T
    if extractor.training and extractor.noise:
        logits = logits - extractor.noise * (-torch.rand_like(logits).clamp(min=1e-20).log()).log()
    shares = (logits / extractor.temperature).softmax(1)
    mask = torch.zeros_like(shares).scatter(1, logits.topk(extractor.active).indices, 1)
    mask = mask * (1 + shares - shares.detach())
    field = F.linear(states, extractor.weight.view(-1, width), extractor.bias.flatten())
    field = (field.view(rows, concepts, features) * mask[..., None]).transpose(0, 1)
    for weight in transition.weights:
        field = (matrix @ (field @ weight).reshape(concepts, -1)).relu().view_as(field)
    norms = field.detach().norm(dim=2).T
    kept = torch.zeros_like(norms).scatter(1, norms.topk(extractor.active).indices, 1) * (norms > 0)
    field = (field.transpose(0, 1) * kept[..., None]).flatten(1)
    return field @ decoder.weight[:, :-1].flatten(0, 1) + kept @ decoder.weight[:, -1]
