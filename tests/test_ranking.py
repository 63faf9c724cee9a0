"""Top-k and dense log-probabilities."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import _C, ops
from fastrec.ops import _native, catalog
from tests import oracle
from tests.oracle import assert_close, assert_same_gradients, draw, in_float64

both_ops = pytest.mark.parametrize("mixture", [False, True], ids=["linear", "repeat_explore"])
BOTH = "cpu", "reference"
SHAPES = [
    (0, 3, 8, 17),
    (1, 1, 1, 3),
    (3, 0, 50, 17),
    (4, 40, 8, 3),
    (3, 70, 100, 301),
    (3, 4, 300, 70),
]


def inputs(case):
    return {name: x for name, x in case.items() if name != "target"}


def topk(case, mixture, k, backend):
    if mixture:
        return ops.repeat_explore_topk(**inputs(case), k=k, backend=backend)
    plain = oracle.pick(case, "hidden", "weight", "bias")
    return ops.linear_topk(**plain, k=k, exclude=case["history"], backend=backend)


def check(case, mixture, k, backend):
    truth = in_float64(case)
    table = oracle.probabilities(truth).log() if mixture else oracle.scores(truth)
    oracle.assert_ranks(topk(case, mixture, k, backend), table)


@both_ops
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_topk_of_odd_shapes(route, mixture, shape):
    check(draw(*shape, device=route.device), mixture, 5, route.backend)


@both_ops
@pytest.mark.parametrize("k", [1, 130, 4096])
def test_any_k(route, mixture, k):
    check(draw(1, 6, 16, 200, device=route.device), mixture, k, route.backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [40, 200])
def test_topk_accumulates_in_float32(route, dtype, width):
    route.skip_unless_it_runs(dtype)
    check(draw(2, 4, width, 300, dtype, route.device), True, 3, route.backend)


def test_many_rows_in_pieces(route, monkeypatch):
    if route.name == "triton":
        monkeypatch.setattr("fastrec.kernels.launch.SCRATCH_FRACTION", 1e-9)
    check(draw(131, 2, 16, 200, device=route.device), False, 1, route.backend)


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize(
    "shape",
    [
        *((rows, 5, 101, 2001) for rows in (1, 2, 4)),
        (300, 5, 9, 16_400),  # too many items for whole rows
        (300, 5, 37, 2001),
        (31, 400, 8, 500),  # the history is a mask of bits
        (50, 400, 8, 500),
    ],
    ids=str,
)
def test_every_instruction_set(monkeypatch, kernels, shape):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(draw(*shape), True, 20, "cpu")


@given(
    st.lists(st.sampled_from([0.0, 1, 2, -1, torch.nan, torch.inf, -torch.inf]), min_size=1),
    st.integers(1, 90),
    st.integers(1, 120),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_whole_rows_keep_the_order_of_ties_and_special_values(values, times, k, dtype):
    weight, hidden = torch.tensor(values * times, dtype=dtype)[:, None], torch.ones(32, 1).to(dtype)
    exclude = torch.arange(-1, 31)[:, None].clamp(max=len(weight) - 1)
    found = (ops.linear_topk(hidden, weight, k, exclude=exclude, backend=x) for x in BOTH)
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@given(
    st.integers(0, 40),
    st.integers(0, 12),
    st.integers(1, 70),
    st.integers(1, 400),
    st.integers(1, 50),
    st.booleans(),
)
def test_drawn_shapes(B, L, D, V, k, mixture):
    check(draw(B, L, D, V, seed=V), mixture, k, "cpu")


def ranked(values, k, route, exclude=()):
    weight = torch.tensor(values, dtype=torch.float32, device=route.device)[:, None]
    exclude = torch.tensor([exclude], dtype=torch.int32, device=route.device)
    hidden = weight.new_ones(1, 1)
    return ops.linear_topk(hidden, weight, k, exclude=exclude, backend=route.backend)[1][0].tolist()


def test_ties_go_to_the_lower_item(route):
    assert ranked([3, 2, 3, 2], 3, route) == [0, 2, 1]
    assert ranked([0.0, -0.0] * 300, 3, route, exclude=[1]) == [0, 2, 3]
    assert ranked([1] * 500 + [2], 3, route) == [500, 0, 1]


def test_special_values(route):
    nan, inf = torch.nan, torch.inf
    values = [1, -inf, -nan, inf, nan, -5, nan]
    assert ranked(values, 7, route, exclude=[6]) == [2, 4, 3, 0, 5, -1, -1]
    assert ranked([0] * 200 + [nan], 1, route) == [200]


def test_duplicates_add_up_and_are_listed_once(route):
    case = draw(1, 4, 8, 10, device=route.device)
    case["history"][:] = torch.tensor([7, 7, 7, 3])
    with torch.no_grad():
        case["repeat_scores"].zero_()
        case["gate"][:] = torch.tensor([0.8, 0.2]).log()
    scores, items = topk(case, True, 10, route.backend)
    assert items[0, :2].tolist() == [7, 3]
    assert sorted(items[0].tolist()) == list(range(10))
    assert_close(scores.exp()[0, :2], torch.tensor([0.6, 0.2]))
    assert_close(scores.exp().sum(), torch.tensor(1.0))


@pytest.mark.parametrize("k", [0, -1, 2.0, True])
def test_bad_k(k):
    with pytest.raises((TypeError, ValueError), match=r"^k must"):
        topk(draw(1, 1, 4, 5), False, k, None)


def check_log_probs(case, backend, dtype=torch.float32):
    truth = in_float64(case)
    actual = ops.repeat_explore_log_probs(**inputs(case), backend=backend)
    expected = oracle.probabilities(truth).log()
    assert_close(actual, expected, floor=1)
    upstream = torch.randn(expected.shape[::-1], generator=torch.Generator().manual_seed(0)).T
    actual.backward(upstream.to(actual))
    expected.backward(upstream.double())
    assert_same_gradients(case, truth, dtype, floor=1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_log_probs_and_their_gradients(route, shape):
    check_log_probs(draw(*shape, device=route.device), route.backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_log_probs_in_half_precision(route, dtype):
    route.skip_unless_it_runs(dtype)
    check_log_probs(draw(18, 4, 24, 90, dtype, route.device), route.backend, dtype)


def test_unchecked_bad_history_gives_nan_in_its_row_only(route, monkeypatch):
    case = draw(2, 3, 8, 40, device=route.device)
    case["history"][0, 1] = 2**32 + 3
    monkeypatch.setattr(catalog, "check_range", lambda *_: None)
    log_probs = ops.repeat_explore_log_probs(**inputs(case), backend=route.backend)
    scores, items = topk(case, True, 2, route.backend)
    for result in (log_probs, scores):
        assert result[0].isnan().all()
        assert result[1].isfinite().all()
    assert items[0].tolist() == [-1, -1]


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_compiles_whole(backend):
    pytest.importorskip("triton")
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    case = draw(3, 3, 16, 40, device=device)

    def both():
        log_probs = ops.repeat_explore_log_probs(**inputs(case), backend=backend)
        return log_probs, *topk(case, True, 4, backend)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), both())


@pytest.mark.parametrize("backend", [None, "reference"])
def test_k_above_the_limit_is_refused(backend):
    with pytest.raises(ValueError, match="k is limited to 10,000,000"):
        topk(draw(1, 1, 4, 5), False, 2**40, backend)
