"""The sampled ranking losses, against their definitions in float64."""

import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import _C, nn, ops
from fastrec.ops import _native
from fastrec.ops.sampled import LOSSES
from tests import oracle
from tests.oracle import assert_close, in_float64

routes = pytest.mark.parametrize("route", ["reference", "cpu", "triton"], indirect=True)
losses = pytest.mark.parametrize("loss", LOSSES)


def defined(loss, p, r, regularization=0):
    """The papers' formulas, for a positive score and a vector of negative ones."""
    s, top1 = r.softmax(0), (r - p).sigmoid() + (r**2).sigmoid()
    return {
        "cross-entropy": lambda: -(p.exp() / (p.exp() + r.exp().sum())).log(),
        "bpr": lambda: -(p - r).sigmoid().log().mean(),
        "top1": top1.mean,
        "bpr-max": lambda: -(s @ (p - r).sigmoid()).log() + regularization * s @ r**2,
        "top1-max": lambda: s @ top1,
    }[loss]()


def row_losses(case, loss, in_batch=True, elu=0, tanh=False, regularization=0, normalize=False):
    items, table = case["target"].tolist() + case["negatives"].tolist(), case["weight"]
    table = table / table.norm(dim=1, keepdim=True) if normalize else table
    scores = (case["hidden"] @ table.T + case["bias"])[:, [max(x, 0) for x in items]] - case[
        "log_q"
    ]
    scores = scores.where(scores > 0, elu * scores.expm1()) if elu else scores
    results = [scores[:0, :0].sum(1)]
    for i, row in enumerate(scores.tanh() if tanh else scores):
        barred = {-1, -100, *case["exclude"][i].tolist()}
        columns = range(0 if in_batch else len(scores), len(items))
        others = [j for j in columns if j != i and items[j] not in barred]
        live = others and items[i] >= 0
        results.append(
            (defined(loss, row[i], row[others], regularization) if live else 0 * row[i])[None]
        )
    return torch.cat(results)


def draw(B, S, D, V, L=3, dtype=torch.float32, device="cpu"):
    """With duplicates, padding and ignored rows."""
    torch.manual_seed(B + S + D)
    shapes = {"hidden": (B, D), "weight": (V, D), "bias": (V,), "log_q": (B + S,)}
    case = {name: torch.randn(shape) for name, shape in shapes.items()}
    case["weight"] *= 2 * D**-0.5
    case = {name: x.to(device, dtype).requires_grad_() for name, x in case.items()}
    target = torch.randint(V, (B,))
    target[2::5] = -100
    lists = {"negatives": torch.randint(-1, V, (S,)), "exclude": torch.randint(-1, V, (B, L))}
    return case | {name: x.to(device) for name, x in (lists | {"target": target}).items()}


def check(case, backend, loss, reduction="none", dtype=torch.float32, sparse=True, **options):
    truth = in_float64(case)
    actual = ops.sampled_loss(
        **case, loss=loss, reduction=reduction, backend=backend, sparse=sparse, **options
    )
    expected = row_losses(truth, loss, **options)
    if reduction != "none":
        counted = (truth["target"] >= 0).sum().clamp(min=1)
        expected = expected.sum() / (counted if reduction == "mean" else 1)
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert_close(actual, expected, dtype, floor=1)
    upstream = torch.rand(expected.shape) + 0.5
    actual.backward(upstream.to(actual))
    expected.backward(upstream.double())
    for name, x in case.items():
        if x.requires_grad:
            assert x.grad.is_sparse == (sparse and name in ("weight", "bias"))
            assert x.grad.dtype == x.dtype
            assert_close(x.grad.to_dense(), truth[name].grad, dtype, floor=0.1)


@routes
@losses
@pytest.mark.parametrize(
    "options",
    [{}, {"elu": 0.5, "reduction": "mean"}, {"tanh": True, "in_batch": False, "reduction": "sum"}],
    ids=str,
)
def test_values_and_gradients(route, loss, options):
    strength = {"regularization": 0.7} if loss == "bpr-max" else {}
    check(draw(5, 21, 10, 14, device=route.device), route.backend, loss, **options, **strength)


@routes
@pytest.mark.parametrize("sizes", [(0, 4, 3, 5), (0, 0, 3, 5), (1, 0, 1, 1), (3, 1100, 1030, 9)])
def test_odd_shapes(route, sizes):
    check(draw(*sizes, device=route.device), route.backend, "bpr-max", "mean")


@routes
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_dtypes_and_dense_gradients_of_unit_rows(route, dtype):
    case = draw(4, 9, 6, 50, dtype=dtype, device=route.device)
    check(case, route.backend, "cross-entropy", dtype=dtype, sparse=False, normalize=True)


def test_many_exclusions_from_a_catalog_larger_than_the_sample():
    case = draw(9, 40, 6, 5000, L=30)
    case["exclude"][:, :9] = case["negatives"][:9]
    check(case, "cpu", "cross-entropy", normalize=True)


@losses
@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
def test_every_instruction_set_on_several_threads_and_chunks(monkeypatch, kernels, loss):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(draw(170, 400, 37, 300), "cpu", loss, "mean", elu=1.0)


@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_rows_in_several_pieces(route, monkeypatch):
    from fastrec.kernels import sampled

    monkeypatch.setattr(sampled, "get_scratch_bytes", lambda device: 100)
    check(draw(5, 9, 4, 7, device=route.device), "triton", "top1-max")


@given(
    st.tuples(st.integers(0, 40), st.integers(0, 200), st.integers(1, 70), st.integers(1, 99)),
    st.sampled_from(LOSSES),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
    st.sets(st.sampled_from(["hidden", "weight", "bias"])),
)
def test_drawn_shapes_and_frozen_inputs(sizes, loss, reduction, in_batch, frozen):
    case = draw(*sizes)
    case |= {name: case[name].detach() for name in frozen}
    check(case, "cpu", loss, reduction, in_batch=in_batch)


@routes
@losses
@pytest.mark.parametrize(
    "scores", [(-500, 400, 0), (500, -400, -600), (-300, -1e30, -900), (2e4, 2e4, -7)], ids=str
)
def test_extreme_scores(route, loss, scores):
    """Against the formulas in numbers that do not overflow. A log of zero, or an epsilon, fails."""

    def exact(p, *r):
        def sigmoid(x):
            return 1 / (1 + mpmath.exp(-x))

        total = sum(map(mpmath.exp, r))
        s = [mpmath.exp(x) / total if "max" in loss else mpmath.mpf(1) / len(r) for x in r]
        if loss == "cross-entropy":
            return mpmath.log(total + mpmath.exp(p)) - p
        if loss == "bpr-max":
            return -mpmath.log(mpmath.fdot(s, [sigmoid(p - x) for x in r]))
        if loss == "bpr":
            return -mpmath.fdot(s, [mpmath.log(sigmoid(p - x)) for x in r])
        return mpmath.fdot(s, [sigmoid(x - p) + sigmoid(x * x) for x in r])

    weight = torch.tensor(scores, dtype=torch.float32, device=route.device)[
        :, None
    ].requires_grad_()
    items = torch.arange(3, device=route.device)
    actual = ops.sampled_loss(
        torch.ones_like(weight[:1]), weight, items[:1], items[1:], loss=loss, backend=route.backend
    )
    actual.backward()
    with mpmath.workdps(80):
        point = list(map(mpmath.mpf, scores))
        slopes = [float(mpmath.diff(exact, point, order)) for order in torch.eye(3).int().tolist()]
        assert actual.item() == pytest.approx(float(exact(*point)), rel=1e-5, abs=2e-3)
    assert weight.grad.to_dense()[:, 0].tolist() == pytest.approx(slopes, abs=2e-3)


@routes
def test_only_sampled_rows_are_read_or_stepped(route):
    """The other rows of the table hold NaN, and so does an ignored row of hidden."""
    weight = torch.full((1000, 4), torch.nan, device=route.device)
    weight[[5, 7, 900]], hidden = 1, torch.ones(3, 4, device=route.device)
    hidden[1] = torch.nan
    target, negatives = (torch.tensor(x, device=route.device) for x in ([5, -100, 7], [900, -1]))
    loss = ops.sampled_loss(
        hidden, weight.requires_grad_(), target, negatives, backend=route.backend
    )
    loss.backward()
    assert loss.item() == pytest.approx(math.log(3))
    assert weight.grad.coalesce().indices().tolist() == [[5, 7, 900]]
    assert weight.grad._values().isfinite().all()


@routes
def test_backward_twice_under_autocast(route):
    case = draw(4, 9, 6, 50, device=route.device)
    with torch.autocast(route.device, torch.bfloat16):
        loss = ops.sampled_loss(
            **case | {"hidden": case["hidden"].bfloat16()}, backend=route.backend
        )
    grads = [torch.autograd.grad(3 * loss, case["weight"], retain_graph=True)[0] for _ in range(2)]
    assert_close(grads[0].to_dense(), grads[1].to_dense())
    assert_close(loss, ops.sampled_loss(**case), torch.bfloat16)


def test_compiled_with_dense_gradients():
    case = draw(6, 9, 6, 50)
    compiled = torch.compile(ops.sampled_loss, fullgraph=True, backend="aot_eager")
    results = [call(**case, loss="bpr-max", sparse=False) for call in (compiled, ops.sampled_loss)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(x, case["weight"])[0] for x in results))
    case["negatives"][0] = 50
    assert compiled(**case, loss="bpr-max", sparse=False).isnan()


def test_the_layer_owns_the_table_and_ranks_it():
    layer, case = nn.SampledLoss(6, 50, loss="bpr-max", elu=0.5), draw(4, 9, 6, 50)
    case |= {"weight": layer.weight, "bias": layer.bias}
    loss = layer(*(case[name] for name in ("hidden", "target", "negatives", "log_q", "exclude")))
    assert_close(loss, row_losses(in_float64(case), "bpr-max", elu=0.5).sum() / 3)
    assert torch.equal(
        layer.topk(case["hidden"], 3)[1], (case["hidden"] @ layer.weight.T).topk(3)[1]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss": "bprmax"}, "loss must be one of"),
        ({"regularization": 1}, "belongs to 'bpr-max'"),
        ({"elu": 1, "tanh": True}, "two activations"),
        ({"elu": -1}, "elu"),
        ({"negatives": torch.tensor([50] * 9)}, "negatives holds 50"),
        ({"negatives": torch.zeros(4, 9).long()}, "negatives must have shape"),
        ({"negatives": None, "in_batch": False}, "negatives must be given"),
        ({"target": torch.tensor([0, 1, 2, -1])}, "target holds -1"),
        ({"log_q": torch.zeros(50)}, r"log_q must have shape \[N=13\]"),
        ({"reduction": "max"}, "reduction"),
    ],
)
def test_errors_name_the_cause(change, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        ops.sampled_loss(**draw(4, 9, 6, 50) | change)


def test_a_computed_table_gets_a_dense_gradient():
    torch.manual_seed(0)
    hidden, weight, target = torch.randn(3, 4), torch.randn(7, 4), torch.tensor([0, 5, 2])
    ops.sampled_loss(hidden, weight.requires_grad_()[1:].tanh(), target).backward()
    truth = weight.detach().double().requires_grad_()
    scores = hidden.double() @ truth[1:].tanh()[target].T
    torch.nn.functional.cross_entropy(scores, torch.arange(3)).backward()
    assert_close(weight.grad, truth.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dense_gradient_sums_a_repeated_negative_in_float32(dtype):
    case = oracle.pick(oracle.draw(32, 0, 8, 50, dtype), "hidden", "weight", "bias", "target")
    expected, negatives = oracle.in_float64(case), torch.zeros(3000, dtype=torch.int64)
    ops.sampled_loss(**case, negatives=negatives, in_batch=False, sparse=False).backward()
    logits = expected["hidden"] @ expected["weight"].T + expected["bias"]
    positives = logits.gather(1, expected["target"][:, None])
    (
        torch.cat([positives, logits[:, negatives]], 1).logsumexp(1) - positives[:, 0]
    ).mean().backward()
    for name in ("weight", "bias"):
        oracle.assert_close(case[name].grad[0], expected[name].grad[0], dtype)
