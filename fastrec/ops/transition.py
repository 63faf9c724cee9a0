"""Graph convolutions of rows that have features on a few nodes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastrec.ops import _native
from fastrec.ops._checks import (
    INDICES,
    Signature,
    check_amount,
    check_count,
    check_range,
    product_dtype,
    result_dtype,
)
from fastrec.ops._dispatch import choose, first_order, launcher, named, without_autocast

TILE = 1 << 23  # features of all nodes that are held at a time on the tiled route


class Graph(NamedTuple):
    """A symmetric matrix, by rows: node k's entries are offsets[k]:offsets[k + 1]."""

    strengths: Tensor
    offsets: Tensor
    neighbours: Tensor

    @classmethod
    def of(cls, nodes: int, edges: Any, stay: float = 0.0) -> "Graph":
        """D^-1/2 (A + I) D^-1/2 on the CPU, for undirected `edges` [M, 2]. Repeats count once.

        With `stay`, it is that share of the identity and the rest of this matrix.
        """
        check_amount("stay", stay, 1)
        edges = torch.as_tensor(
            edges if len(edges) else torch.empty(0, 2, device="cpu").long(), device="cpu"
        )
        Signature().check("edges", edges, "M2", INDICES)
        check_range("edges", edges, check_count("nodes", nodes), 0)
        every = torch.arange(nodes + 1, device="cpu")
        first, second = torch.cat([edges, edges.flip(1), every[:-1, None].expand(-1, 2)]).T
        pairs = (first * nodes + second).unique()
        offsets = torch.searchsorted(pairs, every * nodes)
        scales, neighbours = offsets.diff().double().rsqrt(), pairs % nodes
        strengths = (1 - stay) * scales[pairs // nodes] * scales[neighbours]
        strengths[pairs // nodes == neighbours] += stay
        return cls(strengths.float(), offsets, neighbours)

    def dense(self) -> Tensor:
        nodes, entries = self.offsets.shape[0] - 1, self.neighbours.shape[0]
        rows = torch.repeat_interleave(self.offsets.diff(), output_size=entries)
        return self.strengths.new_zeros(nodes, nodes).index_put(
            (rows, self.neighbours), self.strengths
        )


def _reference(
    features: Tensor, active: Tensor, matrix: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    rows = F.pad(matrix, (0, 0, 0, 1))[active]  # of the active nodes; zeros for -1
    field = (rows.mT @ (features.masked_fill(active[..., None] < 0, 0) @ weights[0])).relu()
    for layer in range(1, weights.shape[0]):
        field = ((field @ weights[layer]).mT @ matrix).mT.relu()
    field = F.pad(field, (0, 0, 0, active.shape[1]))
    squares, reached = field.detach().square().sum(2).sort(descending=True, stable=True)
    squares, reached = squares[:, : active.shape[1]], reached[:, : active.shape[1]]
    return field.take_along_dim(reached[..., None], 1), reached.masked_fill(squares == 0, -1)


def _tiled(
    features: Tensor, active: Tensor, matrix: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The reference on some rows at a time, each computed again going backward."""
    rows = max(TILE // (matrix.shape[0] * max(features.shape[1:])), 1)
    parts = [
        checkpoint(_reference, *part, matrix, weights, use_reentrant=False)
        for part in zip(features.split(rows), active.split(rows), strict=True)
    ]
    return torch.cat([moved for moved, _ in parts]), torch.cat([reached for _, reached in parts])


def _results(features: Tensor, *rest: Tensor) -> list[Tensor]:
    moved = features.new_empty(features.shape, dtype=torch.float32)
    return [moved, features.new_empty(features.shape[:2], dtype=torch.int64)]


@launcher(_results)
def _transition(
    features: Tensor,
    weights: Tensor,
    strengths: Tensor,
    active: Tensor,
    offsets: Tensor,
    neighbours: Tensor,
) -> list[Tensor]:
    results = _results(features)
    _native.kernels().transition(
        *map(_native.floats, (features, weights, strengths)),
        *map(_native.indices, (active, offsets, neighbours)),
        *(result.numpy() for result in results),
        torch.get_num_threads(),
    )
    return results


def _gradients(inputs: list[Tensor], *rest: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=torch.float32) for x in inputs[:2]]


@launcher(_gradients)
def _transition_backward(inputs: list[Tensor], reached: Tensor, upstream: Tensor) -> list[Tensor]:
    grads = _gradients(inputs)
    _native.kernels().transition_backward(
        *map(_native.floats, inputs[:3]),
        *map(_native.indices, (*inputs[3:], reached)),
        *map(_native.floats, (upstream, *grads)),
        torch.get_num_threads(),
    )
    return grads


class _Transition(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        moved, reached = _transition(*inputs)
        ctx.save_for_backward(*inputs, moved, reached)
        ctx.mark_non_differentiable(reached)
        return moved, reached

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, moved, reached = ctx.saved_tensors
        slopes = upstream.masked_fill(moved <= 0, 0)
        return *_transition_backward(inputs, reached, slopes), *[None] * 4


@named
def graph_transition(
    features: Tensor, active: Tensor, graph: Graph, weights: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The A longest rows of H after `H = relu(graph @ H @ W)` for each W, without a [B, K, E] H.

    Args:
        features: [B, A, E], the rows of the first H that are not zero ...
        active: ... and [B, A], their nodes. -1 pads, and the features of equal nodes add up.
        graph: `Graph.of(K, edges)`, on the features' device. It gets no gradient.
        weights: [layers, E, E].

    Returns:
        Those rows [B, A, E] in float32 (float64 for float64 input), and their nodes [B, A]: longest
        first, then by lower node. A row of zeros has node -1.
    """
    signature = Signature()
    signature.check("features", features, "BAE")
    signature.check("active", active, "BA", INDICES)
    signature.check("weights", weights, "NEE")
    signature.check("graph.strengths", graph.strengths, "M")
    if 0 in (*features.shape[1:], weights.shape[0]):
        raise ValueError("there must be at least one active node, one feature and one layer")
    check_range("active", active, graph.offsets.shape[0] - 1, -1)
    dtype = product_dtype(features=features, weights=weights)
    route = choose(backend, features.device, dtype)
    if route == "native":
        return _Transition.apply(features, weights, graph.strengths, active, *graph[1:])
    features, matrix, weights = (
        x.to(result_dtype(dtype)) for x in (features, graph.dense().detach(), weights)
    )
    with without_autocast(features.device):
        return (_reference if route == "reference" else _tiled)(features, active, matrix, weights)
