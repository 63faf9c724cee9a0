"""The intent ops and layers, against a dense float64 statement of ISRec's equations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastrec import nn, ops
from fastrec.ops import transition


def adjacency(nodes, edges, stay=0.0):
    links = torch.eye(nodes, dtype=torch.float64)
    for a, b in edges:
        links[a, b] = links[b, a] = 1
    scales = links.sum(1) ** -0.5
    return stay * torch.eye(nodes) + (1 - stay) * scales[:, None] * links * scales


def convolved(field, matrix, weights):
    for weight in weights:
        field = (matrix @ field @ weight).relu()
    return field


def same_gradients(got, wanted, leaves, twins):
    slopes = torch.randn(wanted.shape, dtype=torch.float64)
    assert_close(got.double().cpu(), wanted, rtol=1e-4, atol=1e-4)
    ours = torch.autograd.grad(got, leaves, slopes.to(got))
    for x, y in zip(ours, torch.autograd.grad(wanted, twins, slopes), strict=True):
        assert_close(x.double().cpu(), y, rtol=2e-4, atol=2e-4)


def pair(*shape, device="cpu"):
    x = torch.randn(shape)
    return x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()


@pytest.mark.parametrize(
    ("B", "A", "K", "E", "D"), [(0, 2, 3, 2, 4), (7, 3, 5, 1, 50), (19, 5, 2, 9, 130)]
)
def test_selected_layers(route, B, A, K, E, D):
    torch.manual_seed(0)
    chosen = torch.randint(-1, K, (B, A))
    hot = F.one_hot(chosen + 1, K + 1)[..., 1:].double()
    (x, values, weight), twins = zip(
        *(pair(*shape, device=route.device) for shape in ((B, D), (B, A, E), (K, E, D))),
        strict=True,
    )
    rest = {"weight": weight, "chosen": chosen.to(route.device), "backend": route.backend}
    wanted = torch.einsum("bak,ked,bd->bae", hot, twins[2], twins[0])
    same_gradients(ops.selected_linear(x, **rest), wanted, (x, weight), twins[::2])
    wanted = torch.einsum("bak,ked,bae->bd", hot, twins[2], twins[1])
    same_gradients(ops.selected_sum(values, **rest), wanted, (values, weight), twins[1:])


@given(
    sizes=st.tuples(*(st.integers(1, n) for n in (40, 6, 60, 19, 3))),
    density=st.sampled_from([0, 1, 4]),
    backend=st.sampled_from(["cpu", "reference", "triton"]),
)
def test_transition(sizes, density, backend):
    B, A, K, E, layers = sizes
    torch.manual_seed(0)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    edges, active = torch.randint(K, (density * K, 2)), torch.randint(-1, K, (B, A))
    leaves, twins = zip(
        pair(B, A, E, device=device), pair(layers, E, E, device=device), strict=True
    )
    graph = ops.Graph(*(x.to(device) for x in ops.Graph.of(K, edges, 0.2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transition, "TILE", 4000)
        moved, reached = ops.graph_transition(
            leaves[0], active.to(device), graph, leaves[1], backend=backend
        )
    first = F.one_hot(active + 1, K + 1)[..., 1:].double().mT @ twins[0]
    field = F.pad(convolved(first, adjacency(K, edges.tolist(), 0.2), twins[1]), (0, 0, 0, A))
    longest = field.norm(dim=2).topk(A).values
    assert_close(moved.norm(dim=2).double().cpu(), longest, rtol=1e-4, atol=1e-4)
    assert torch.equal(reached.cpu() < 0, longest == 0)
    same_gradients(moved, field[torch.arange(B)[:, None], reached.cpu()], leaves, twins)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_equal_rows_go_to_the_lower_node_and_nan_shows(backend):
    graph, weights = ops.Graph.of(5, [[4, 3], [4, 1], [4, 2]]), torch.eye(2)[None]
    features = torch.tensor([[[1.0, 1], [0, 0]], [[torch.nan, 1], [0, 0]]])
    active = torch.tensor([[4, -1], [4, -1]])
    moved, reached = ops.graph_transition(features, active, graph, weights, backend=backend)
    assert reached[0].tolist() == [1, 2]
    assert moved[1].isnan().any()


def stack(noise):
    torch.manual_seed(0)
    edges = torch.randint(30, (50, 2))
    layers = torch.nn.Sequential(
        nn.IntentExtractor(12, 30, 4, 5, noise=noise, temperature=2.0),
        nn.IntentTransition(30, edges, 5),
        nn.IntentDecoder(12, 30, 5),
    )
    for parameter in layers.parameters():
        torch.nn.init.normal_(parameter)
    return layers, adjacency(30, edges.tolist())


@pytest.mark.parametrize("noise", [0.0, 0.7])
def test_the_layers_are_the_dense_model(noise):
    (layers, matrix), (states, twin) = stack(noise), pair(3, 7, 12)
    extractor, moving, decoder = twins = copy.deepcopy(layers).double()
    torch.manual_seed(1)
    gumbels = -(-torch.rand(3, 7, 30).log()).log()
    cosines = F.cosine_similarity(twin[:, :, None], extractor.vectors, dim=-1)
    shares = ((10 * cosines + noise * gumbels) / 2).softmax(-1)
    hard = (shares >= shares.topk(4).values[..., -1:]).double()
    mask = hard + hard * (shares - shares.detach())
    field = mask[..., None] * (
        torch.einsum("ked,bld->blke", extractor.weight, twin) + extractor.bias
    )
    field = convolved(field, matrix, moving.weights)
    norms = field.norm(dim=-1)
    kept = ((-norms).round(decimals=9).argsort(stable=True).argsort() < 4) & (norms > 0)
    each = torch.einsum("blke,ked->blkd", field, decoder.weight[:, :-1]) + decoder.weight[:, -1]
    torch.manual_seed(1)
    wanted = (each * kept[..., None]).sum(2)
    same_gradients(
        layers(states), wanted, (states, *layers.parameters()), (twin, *twins.parameters())
    )


def test_evaluation_draws_nothing_and_masked_positions_have_no_intents():
    layers, states = stack(5.0)[0].eval(), torch.randn(3, 7, 12)
    mask = torch.rand(3, 7) < 0.5
    padded = states.masked_fill(~mask[..., None], torch.nan)
    assert_close(layers[1:](layers[0](padded, mask)), layers(states) * mask[..., None])


def test_bad_arguments():
    with pytest.raises(ValueError, match="5 intents cannot be active among 3"):
        nn.IntentExtractor(4, 3, 5)
    with pytest.raises(IndexError, match="edges holds 3"):
        nn.IntentTransition(3, [[0, 3]])
    with pytest.raises(IndexError, match="chosen holds 2"):
        ops.selected_linear(torch.ones(1, 4), torch.ones(2, 3, 4), torch.tensor([[2]]))
