"""Every op and layer as a module, with inputs of any batch size and length."""

import torch
from torch import nn as plain

from fastrec import nn, ops

D, V = 8, 40


def inputs(B=4, L=5, device="cpu"):
    """States, items padded with -1 at the start, and targets."""
    generator = torch.Generator().manual_seed(B)
    padding = torch.arange(L) < torch.arange(B)[:, None] % L
    items, target = torch.randint(V // 4, (2, B, L), generator=generator)
    states = torch.randn(B, L, D, generator=generator).to(device).requires_grad_()
    return (
        states,
        items.masked_fill(padding, -1).to(device),
        target.masked_fill(padding, -100).to(device),
    )


class Case(plain.Module):
    def __init__(self, name):
        super().__init__()
        make, self.call = CASES[name]
        torch.manual_seed(0)
        self.layer = make()

    def forward(self, states, items, target):
        return self.call(self.layer, states, items, target)


def table():
    return nn.Catalog(D, V)


def repeats(layer, x, items):
    return x[:, -1], layer.weight, items, x[..., 0], x[:, -1, :2]


def intents():
    edges = [[i, (3 * i + 1) % 12] for i in range(12)]
    layers = (
        nn.IntentExtractor(D, 12, 3, noise=0),
        nn.IntentTransition(12, edges),
        nn.IntentDecoder(D, 12),
    )
    return plain.ModuleList(layers)


def ragged(x):
    offsets = torch.arange(x.shape[0] + 1, device="cpu") * x.shape[1]
    return x.flatten(0, 1), offsets


CASES = {
    "linear_cross_entropy": (
        lambda: nn.CatalogSoftmax(D, V, learn_scale=True, label_smoothing=0.1),
        lambda m, x, items, y: m(x, y),
    ),
    "linear_topk": (table, lambda m, x, items, y: m.topk(x[:, -1], 3, items)[0]),
    "repeat_explore_loss": (lambda: nn.RepeatExplore(D, V, True, window=4), lambda m, *x: m(*x)),
    "repeat_explore_topk": (
        lambda: nn.RepeatExplore(D, V),
        lambda m, x, items, y: m.topk(x, items, 3)[0],
    ),
    "repeat_explore_log_probs": (
        table,
        lambda m, x, items, y: ops.repeat_explore_log_probs(*repeats(m, x, items), bias=m.bias),
    ),
    "sampled_loss": (
        lambda: nn.SampledLoss(D, V, loss="bpr-max", sparse=False),
        lambda m, x, items, y: m(x, y, items[0]),
    ),
    "additive_attention": (
        lambda: nn.AdditiveAttention(D, 2),
        lambda m, x, items, y: m(x, x, mask=items >= 0)[1],
    ),
    "ragged_gru": (lambda: nn.RaggedGRU(D, 6), lambda m, x, items, y: m(x, mask=items >= 0)),
    "gru_cell": (
        lambda: plain.GRUCell(D, D),
        lambda m, x, items, y: ops.gru_cell(x[:, 0], x[:, 1], *m.parameters()),
    ),
    "dropout": (lambda: plain.Sequential(plain.Linear(D, D), nn.Dropout(0)), lambda m, x, *_: m(x)),
    "graph_transition": (intents, lambda m, x, items, y: m[2](m[1](m[0](x, items >= 0)))),
    "PopularityEncoder": (
        lambda: nn.PopularityEncoder(D, 4),
        lambda m, x, items, y: m(x, items >= 0),
    ),
    "CausalEncoder": (
        lambda: nn.CausalEncoder(D, 1, 2, 0),
        lambda m, x, items, y: m(x, mask=items >= 0),
    ),
    "CausalEncoder, ragged": (lambda: nn.CausalEncoder(D, 1, 2, 0), lambda m, x, *_: m(*ragged(x))),
}
TRAINABLE = [name for name in CASES if "topk" not in name]
