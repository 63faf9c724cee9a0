"""Each op and layer beside the plain PyTorch that it replaces, at any size."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec import nn, ops, optim
from fastrec.profiling.dense_intents import dense_intents

Call = Callable[[], Tensor]
K, NEGATIVES, CONCEPTS = 20, 2048, 600


class Size(NamedTuple):
    rows: int = 1024  # targets, or requests
    items: int = 50_000
    width: int = 100
    length: int = 10  # of a session
    device: str = "cpu"

    def random(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(-0.3, 0.3).requires_grad_()

    def some_items(self, *shape: int) -> Tensor:
        return torch.randint(self.items, shape, device=self.device)

    def mask(self) -> Tensor:
        """[sessions, length] with about `rows` positions, of which about half are padding."""
        lengths = torch.linspace(self.length, 1, max(self.rows // self.length, 1))
        return (torch.arange(self.length) < lengths[:, None]).to(self.device)


class Pair(NamedTuple):
    """Two calls with equal results, and the least work that such a result takes."""

    fastrec: Call
    plain: Call
    flops: float
    bytes: float


def _trained(calls: tuple[Call, Call], leaves: Any, flops: float, moved: float) -> Pair:
    leaves = list(leaves)

    def both(call: Call) -> Tensor:
        torch.autograd.grad((result := call()).sum(), leaves, allow_unused=True)
        return result

    return Pair(partial(both, calls[0]), partial(both, calls[1]), 3 * flops, 2 * moved)


def _served(calls: tuple[Call, Call], flops: float, moved: float) -> Pair:
    return Pair(torch.no_grad()(calls[0]), torch.no_grad()(calls[1]), flops, moved)


class _Catalog:
    def __init__(self, size: Size) -> None:
        B, V, D, L, _ = size
        self.hidden, self.weight = size.random(B, D), size.random(V, D)
        self.history, self.target = size.some_items(B, min(L, V // 2)), size.some_items(B)
        self.scores, self.gate = size.random(*self.history.shape), size.random(B, 2)
        self.target[4::5] = self.history[4::5, 0]
        self.inputs = self.hidden, self.weight, self.history, self.scores, self.gate
        self.k, self.work = min(K, V), (2.0 * B * V * D, 4.0 * V * D)

    def logits(self) -> Tensor:
        return self.hidden @ self.weight.T

    def mixture(self) -> Tensor:
        modes = self.gate.softmax(1)
        explore = self.logits().scatter_(1, self.history, -torch.inf).softmax(1) * modes[:, 1:]
        return explore.scatter_add_(1, self.history, self.scores.softmax(1) * modes[:, :1])


def linear_cross_entropy(size: Size) -> Pair:
    x = _Catalog(size)
    fused = partial(ops.linear_cross_entropy, x.hidden, x.weight, x.target)
    return _trained((fused, lambda: F.cross_entropy(x.logits(), x.target)), x.inputs[:2], *x.work)


def repeat_explore_loss(size: Size) -> Pair:
    x = _Catalog(size)
    fused = partial(ops.repeat_explore_loss, *x.inputs, x.target)
    calls = fused, lambda: -x.mixture().gather(1, x.target[:, None]).log().mean()
    return _trained(calls, (*x.inputs[:2], *x.inputs[3:]), 0.8 * x.work[0], x.work[1])


def linear_topk(size: Size) -> Pair:
    x = _Catalog(size)
    calls = lambda: ops.linear_topk(x.hidden, x.weight, x.k)[0], lambda: x.logits().topk(x.k)[0]
    return _served(calls, *x.work)


def catalog_index(size: Size) -> Pair:
    """Its work counts as a quarter, in 8 bits."""
    x = _Catalog(size)
    index = ops.CatalogIndex(x.weight)
    calls = lambda: index.topk(x.hidden, x.k)[0], lambda: x.logits().topk(x.k)[0]
    return _served(calls, x.work[0] / 4, x.work[1] / 4)


def repeat_explore_topk(size: Size) -> Pair:
    x = _Catalog(size)
    fused = partial(ops.repeat_explore_topk, *x.inputs, x.k)
    return _served((lambda: fused()[0], lambda: x.mixture().topk(x.k)[0].log()), *x.work)


def repeat_explore_log_probs(size: Size) -> Pair:
    x = _Catalog(size)
    calls = partial(ops.repeat_explore_log_probs, *x.inputs), lambda: x.mixture().log_()
    return _served(calls, x.work[0], x.work[1] + 4.0 * size.rows * size.items)


def sampled_loss(size: Size) -> Pair:
    x, negatives = _Catalog(size), size.some_items(min(NEGATIVES, size.items))
    own = torch.arange(size.rows, device=size.device)

    def plain() -> Tensor:
        rows = F.embedding(torch.cat([x.target, negatives]), x.weight, sparse=True)
        return F.cross_entropy(x.hidden @ rows.T, own)

    read = (size.rows + len(negatives)) * size.width
    calls = partial(ops.sampled_loss, x.hidden, x.weight, x.target, negatives), plain
    return _trained(calls, x.inputs[:2], 2.0 * size.rows * read, 4.0 * read)


def lazy_adam(size: Size) -> Pair:
    """Against `torch.optim.SparseAdam`."""
    rows, start = size.some_items(1, size.rows + NEGATIVES), size.random(size.items, size.width)
    values = size.random(rows.shape[1], size.width).detach().abs() + 1
    grad = torch.sparse_coo_tensor(rows, values, start.shape, check_invariants=False)

    def stepper(kind: Any) -> Call:
        weight = start.detach().clone().requires_grad_()
        weight.grad, optimizer = grad, kind([weight])
        return lambda: optimizer.step() or weight[rows[0, 0]]

    return Pair(stepper(optim.LazyAdam), stepper(torch.optim.SparseAdam), 0, 7 * values.nbytes)


def catalog_softmax(size: Size) -> Pair:
    """On padded input."""
    mask, head = size.mask(), nn.CatalogSoftmax(size.width, size.items, device=size.device)
    states, target = size.random(*mask.shape, size.width), size.some_items(*mask.shape)
    target[~mask] = -100

    def plain() -> Tensor:
        return F.cross_entropy(
            F.linear(states, head.weight, head.bias).flatten(0, 1), target.flatten()
        )

    flops = 2.0 * int(mask.sum()) * head.weight.numel()
    calls = partial(head, states, target), plain
    return _trained(calls, (states, *head.parameters()), flops, head.weight.nbytes)


def additive_attention(size: Size) -> Pair:
    (S, L), D, window = size.mask().shape, size.width, min(size.length, 50)
    query, key, vector, values = (
        size.random(*x, D) for x in ((S * L, 3), (S * L, 3), (3,), (S * L,))
    )
    stop = torch.arange(1, S * L + 1, device=size.device)
    start = (stop - window).maximum((stop - 1) // L * L)
    events = start[:, None] + torch.arange(window, device=size.device)
    outside, events = (events >= stop[:, None])[..., None], events.clamp(max=S * L - 1)

    def plain() -> Tensor:
        scores = (
            (query[:, None] + F.embedding(events, key.flatten(1)).unflatten(2, (3, D))).tanh()
            * vector
        ).sum(3)
        return scores.masked_fill(outside, -torch.inf).softmax(1).mT @ F.embedding(events, values)

    calls = (
        lambda: ops.additive_attention(query, key, vector, values, start, stop, window)[1],
        plain,
    )
    return _trained(
        calls, (query, key, vector, values), 15.0 * D * int((~outside).sum()), 3 * key.nbytes
    )


def ragged_gru(size: Size) -> Pair:
    """On padded input, against `torch.nn.GRU`."""
    mask, D = size.mask(), size.width
    gru, plain = (
        nn.RaggedGRU(D, D).to(size.device),
        torch.nn.GRU(D, D, batch_first=True).to(size.device),
    )
    plain.load_state_dict(gru.state_dict())
    inputs = size.random(*mask.shape, D)
    calls = partial(gru, inputs, mask=mask), lambda: plain(inputs)[0] * mask[..., None]
    leaves = inputs, *gru.parameters(), *plain.parameters()
    return _trained(calls, leaves, 12.0 * D * D * int(mask.sum()), 24.0 * D * D)


def gru_cell(size: Size) -> Pair:
    B, D = size.rows, size.width
    cell, inputs = (
        torch.nn.GRUCell(D, D, device=size.device),
        (size.random(B, D), size.random(B, D)),
    )
    calls = partial(ops.gru_cell, *inputs, *cell.parameters()), partial(cell, *inputs)
    return _trained(calls, (*inputs, *cell.parameters()), 12.0 * B * D * D, 24.0 * D * D)


def causal_encoder(size: Size) -> Pair:
    """Against the same blocks on all positions, with torch's fused attention."""
    mask, D = size.mask(), size.width
    encoder, inputs = nn.CausalEncoder(D, dropout=0).to(size.device), size.random(*mask.shape, D)

    blocks: list[Any] = list(encoder.blocks)

    def dense(layer: Any, x: Tensor) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def plain() -> Tensor:
        x = inputs
        for block in blocks:
            normal = block.norms[0](x)
            parts = dense(block.query, normal), *dense(block.key_value, x).chunk(2, 2)
            q, k, v = (y[:, None] for y in parts)
            x = block.norms[1](
                normal + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
            )
            x = x + dense(block.feed[3], dense(block.feed[0], x).relu())
        return encoder.norm(x) * mask[..., None]

    flops = 20.0 * D * D * int(mask.sum()) + 4.0 * D * int(mask.sum(1).square().sum())
    calls = partial(encoder, inputs, mask=mask), plain
    return _trained(calls, (inputs, *encoder.parameters()), flops, 40.0 * D * D)


def intent_layers(size: Size) -> Pair:
    """600 concepts with 2,800 edges, against their dense form with a sparse graph."""
    extractor, edges = (
        nn.IntentExtractor(size.width, CONCEPTS, noise=0),
        torch.randint(CONCEPTS, (2800, 2)),
    )
    transition, decoder = (
        nn.IntentTransition(CONCEPTS, edges),
        nn.IntentDecoder(size.width, CONCEPTS),
    )
    layers = torch.nn.Sequential(extractor, transition, decoder).to(size.device)
    states, matrix = size.random(size.rows, size.width), transition.graph.dense().to_sparse_csr()
    calls = partial(layers, states), partial(dense_intents, layers, states, matrix)
    flops = 2.0 * size.rows * size.width * (CONCEPTS + 170)
    return _trained(calls, (states, *layers.parameters()), flops, 2 * decoder.weight.nbytes)


PAIRS = {
    make.__name__: make
    for make in (
        *(linear_cross_entropy, repeat_explore_loss, catalog_softmax, sampled_loss, lazy_adam),
        *(linear_topk, catalog_index, repeat_explore_topk, repeat_explore_log_probs),
        *(additive_attention, ragged_gru, gru_cell, causal_encoder, intent_layers),
    )
}


def checked_pair(name: str, size: Size) -> Pair:
    """Runs both calls once, and raises unless they agree.

    A few results may differ, since rounding can tip a choice between intents.
    """
    pair = PAIRS[name](size)
    with torch.no_grad():
        ours, theirs = (torch.enable_grad()(call)().flatten()[: 1 << 22] for call in pair[:2])
        if torch.isclose(ours, theirs, rtol=5e-3, atol=5e-3).float().mean() < 0.98:
            raise RuntimeError(f"{name} and its plain form give different results at {size}")
    return pair
