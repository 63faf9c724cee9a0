"""Additive attention and the ragged GRU."""

import pytest
import torch

from fastrec import _C, nn, ops
from fastrec.ops import _native, attention
from tests.oracle import assert_close, assert_same_gradients, in_float64, pick

routes = pytest.mark.parametrize("route", ["reference", "cpu", "triton"], indirect=True)
instruction_sets = pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda x: x[0])


def draw(lengths, window, A, H, C, dtype=torch.float32, device="cpu", every=1):
    spans, first = [], 0
    for length in lengths:
        spans += [(max(first, first + n - window), first + n) for n in range(0, length + 1, every)]
        first += length
    start, stop = torch.tensor(spans, dtype=torch.int64, device=device).reshape(-1, 2).T
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "query": (len(spans), A, H),
        "key": (first, A, H),
        "vector": (A, H),
        "values": (first, C),
    }
    case = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    case["vector"] *= H**-0.5
    case = {name: x.to(device, dtype).requires_grad_() for name, x in case.items()}
    return case | {"start": start, "stop": stop}


def check_attention(case, window, pooled, backend, dtype=torch.float32):
    scores, context = ops.additive_attention(**case, window=window, pooled=pooled, backend=backend)
    truth = in_float64(case)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator) for x in (scores, context)]
    for row, (start, stop) in enumerate(zip(truth["start"], truth["stop"], strict=True)):
        hidden = (truth["query"][row] + truth["key"][start:stop]).tanh()
        own = torch.einsum("lah,ah->al", hidden, truth["vector"])
        mean = own[:pooled].softmax(1) @ truth["values"][start:stop]
        assert_close(scores[row, :, : stop - start], own, floor=1)
        assert (scores[row, :, stop - start :] == -torch.inf).all()
        assert_close(context[row], mean, floor=1)
        (
            (own * upstream[0][row, :, : stop - start]).sum() + (mean * upstream[1][row]).sum()
        ).backward()
    torch.autograd.backward([scores, context], [x.to(scores) for x in upstream])
    assert_same_gradients(case, truth, dtype, floor=1)


@routes
@pytest.mark.parametrize(
    ("lengths", "window", "sizes", "pooled", "every"),
    [
        ([], 3, (1, 4, 4), 1, 1),
        ([1], 1, (1, 1, 1), 1, 1),
        ([3, 0, 2], 2, (3, 100, 100), 2, 1),
        ([2], 5, (1, 150, 7), 0, 1),
        ([19], 18, (1, 8, 140), 1, 1),
        ([36], 40, (1, 8, 8), 1, 18),
    ],
)
def test_attention(route, lengths, window, sizes, pooled, every):
    case = draw(lengths, window, *sizes, device=route.device, every=every)
    check_attention(case, window, pooled, route.backend)


@routes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_in_half_precision(route, dtype):
    check_attention(draw([3], 3, 2, 20, 20, dtype, route.device), 3, 1, route.backend, dtype)


def test_attention_in_tiles(monkeypatch):
    monkeypatch.setattr(attention, "TILE", 200)
    check_attention(draw([9, 4], 5, 2, 6, 3, torch.float64), 5, 1, "cpu", torch.float64)


@instruction_sets
def test_attention_over_long_histories(monkeypatch, kernels):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check_attention(draw([230, 5], 200, 3, 21, 13), 200, 2, "cpu")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("name", "row", "value"), [("start", 0, -1), ("stop", 3, 4), ("stop", 2, 0), ("start", 3, 0)]
)
def test_bad_spans_are_refused(backend, name, row, value):
    case = draw([3], 2, 1, 4, 4)
    case[name][row] = value
    with pytest.raises(ValueError, match="start and stop"):
        ops.additive_attention(**case, window=2, backend=backend)


@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_unchecked_bad_span_gives_nan(route, monkeypatch):
    case = draw([3], 2, 1, 4, 4, device=route.device)
    case["stop"][3] = 2**40
    monkeypatch.setattr(attention, "_bad_spans", lambda *_: torch.tensor(False))
    scores, context = ops.additive_attention(**case, window=2, backend="triton")
    assert scores[3].isnan().all()
    assert context.isnan().flatten(1).all(1).tolist() == [False, False, False, True]
    context[:3].sum().backward()
    assert case["key"].grad.isfinite().all()


def check_gru(lengths, width, backend, device="cpu", initial=False):
    torch.manual_seed(0)
    plain = torch.nn.GRU(5, width)
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    case = {name: getattr(plain, f"{name}_l0") for name in names} | {
        "inputs": torch.randn(sum(lengths), 5)
    }
    if initial:
        case["initial"] = torch.randn(len(lengths), width)
    case = {name: x.detach().to(device).requires_grad_() for name, x in case.items()}
    truth, expected = in_float64(case), [torch.zeros(0, width).double()]
    starts = truth.get("initial", torch.zeros(len(lengths), width).double()).split(1)
    for state, session in zip(starts, truth["inputs"].split(lengths), strict=True):
        for event in session:
            state = torch.gru_cell(event[None], state, *pick(truth, *names).values())
            expected.append(state)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        states = ops.ragged_gru(
            **case, offsets=torch.tensor([0, *lengths]).cumsum(0), backend=backend
        )
        upstream = torch.randn(states.shape)
        states.backward(upstream.to(device))
    assert_close(states, torch.cat(expected))
    torch.cat(expected).backward(upstream.double())
    assert_same_gradients(case, truth)


@routes
@pytest.mark.parametrize(
    ("lengths", "width"), [([1], 1), ([3, 0, 7, 1, 0], 100), ([60], 16), ([2, 1], 50)]
)
@pytest.mark.parametrize("initial", [False, True])
def test_gru(route, lengths, width, initial):
    check_gru(lengths, width, route.backend, route.device, initial)


@instruction_sets
def test_gru_with_many_sessions(monkeypatch, kernels):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    check_gru([1, 2, 5] * 40, 37, "cpu", initial=True)


def check_cell(rows, inputs, width, backend, device="cpu", learn_state=False):
    """With `inputs` None, they are the input terms themselves."""
    generator, G = torch.Generator().manual_seed(0), 3 * width
    shapes = {"inputs": (rows, inputs or G), "state": (rows, width), "weight_hh": (G, width)}
    shapes |= {"bias_ih": (G,), "bias_hh": (G,)} | ({"weight_ih": (G, inputs)} if inputs else {})
    case = {
        name: (torch.randn(shape, generator=generator) * shape[-1] ** -0.25).to(device)
        for name, shape in shapes.items()
    }
    for name, x in case.items():
        x.requires_grad_(learn_state or name != "state")
    truth, upstream = in_float64(case), torch.randn(rows, width, generator=generator)
    terms = truth["inputs"] @ truth["weight_ih"].T if inputs else truth["inputs"]
    inward = (terms + truth["bias_ih"]).chunk(3, 1)
    carried = (truth["state"] @ truth["weight_hh"].T + truth["bias_hh"]).chunk(3, 1)
    r, z = (inward[0] + carried[0]).sigmoid(), (inward[1] + carried[1]).sigmoid()
    expected = z * truth["state"] + (1 - z) * (inward[2] + r * carried[2]).tanh()
    states = ops.gru_cell(**{"weight_ih": None} | case, backend=backend)
    assert_close(states, expected)
    states.backward(upstream.to(device))
    expected.backward(upstream.double())
    assert_same_gradients({name: x for name, x in case.items() if x.requires_grad}, truth)


@routes
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 100, 100), (9, None, 7), (50, 5, 33)], ids=str)
@pytest.mark.parametrize("learn_state", [False, True])
def test_gru_cell(route, sizes, learn_state):
    check_cell(*sizes, route.backend, route.device, learn_state)


@instruction_sets
def test_gru_cell_past_one_panel_and_one_band(monkeypatch, kernels):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check_cell(401, 131, 150, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("offsets", [[0, 5], [1, 4], [0, 3, 2, 4]])
def test_bad_offsets_are_refused(dtype, offsets):
    with pytest.raises(ValueError, match="offsets"):
        nn.RaggedGRU(3, 3).to(dtype)(torch.zeros(4, 3, dtype=dtype), torch.tensor(offsets))


@instruction_sets
@pytest.mark.parametrize("p", [0.05, 0.5, 0.9])
def test_dropout_drops_its_share_independently(monkeypatch, kernels, p):
    torch.manual_seed(0)
    x = (torch.rand(1001, 203) + 1).requires_grad_()
    usual, later = ops.dropout(x, p), ops.dropout(x, p)
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    torch.rand(x.shape)
    assert torch.equal(ops.dropout(x, p), usual)
    dropped = usual == 0
    assert_close(usual, x.double() * ~dropped / (1 - p))
    assert_close(torch.autograd.grad(usual.sum(), x)[0], ~dropped / (1 - p))
    assert dropped.double().mean() == pytest.approx(p, abs=0.004)
    for other in (later == 0, dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(16, 1)):
        assert (dropped & other).double().mean() == pytest.approx(p * p, abs=0.004)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_dropout_at_the_edges(shape):
    x = torch.ones(shape)
    assert ops.dropout(x, 0) is ops.dropout(x, training=False) is x
    assert not ops.dropout(x, 1).any()
    assert ops.dropout(x).shape == shape
    with pytest.raises(ValueError, match="between 0 and 1"):
        ops.dropout(x, 2)
