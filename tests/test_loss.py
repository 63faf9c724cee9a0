import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fastrec import _C, nn, ops
from fastrec.ops import _native, catalog
from tests import oracle
from tests.oracle import assert_close, assert_same_gradients, draw, in_float64

both_ops = pytest.mark.parametrize("mixture", [False, True], ids=["linear", "repeat_explore"])


def loss(case, mixture, backend, **options):
    if mixture:
        return ops.repeat_explore_loss(**case, backend=backend, **options)
    inputs = oracle.pick(case, "hidden", "weight", "target")
    rest = {"bias": case.get("bias"), "exclude": case["history"], "backend": backend}
    return ops.linear_cross_entropy(**inputs, **rest, **options)


def reachable(case, mixture):
    """The plain loss cannot reach an excluded target, so such rows are ignored."""
    if not mixture:
        case["target"][(case["history"] == case["target"][:, None]).any(1)] = -100
    return case


def check(case, mixture, backend, reduction="mean", dtype=torch.float32):
    truth = in_float64(reachable(case, mixture))
    expected = oracle.losses(truth, mixture)
    if reduction != "none":
        count = (truth["target"] != -100).sum().clamp(min=1) if reduction == "mean" else 1
        expected = expected.sum() / count
    actual = loss(case, mixture, backend, reduction=reduction)
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert_close(actual, expected, dtype, floor=1)
    upstream = torch.tensor([0, 1, 2, 0.5]).repeat(len(truth["target"]))[: actual.numel()]
    upstream = upstream if reduction == "none" else torch.tensor(1.5)
    actual.backward(upstream.to(actual))
    expected.backward(upstream.double())
    assert_same_gradients(case, truth, dtype, floor=0.1)


@both_ops
@pytest.mark.parametrize(
    "shape",
    [
        (0, 3, 8, 17),
        (1, 1, 1, 3),
        (3, 0, 50, 17),
        (5, 40, 8, 3),
        (7, 70, 100, 301),
        (4, 5, 200, 130),
        (3, 4, 300, 70),
    ],
    ids=str,
)
def test_odd_shapes(route, mixture, shape):
    check(draw(*shape, device=route.device), mixture, route.backend)


@both_ops
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_with_ignored_rows(route, mixture, reduction):
    case = draw(9, 6, 24, 200, device=route.device)
    case["target"][[1, 6]] = -100
    check(case, mixture, route.backend, reduction)


@both_ops
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [40, 100, 256])
def test_dtypes(route, mixture, dtype, width):
    route.skip_unless_it_runs(dtype)
    check(draw(6, 5, width, 150, dtype, route.device), mixture, route.backend, dtype=dtype)


def test_many_rows_and_a_catalog_in_pieces(route, monkeypatch):
    if route.name == "triton":
        monkeypatch.setattr("fastrec.kernels.launch.SCRATCH_FRACTION", 1e-9)
    check(draw(140, 4, 16, 600, device=route.device), True, route.backend, "sum")


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize("keep_bytes", [0, 200_000, 1 << 28], ids=["none", "some", "all"])
@pytest.mark.parametrize(("threads", "items"), [(1, 1501), (3, 1501), (3, 101)])
def test_every_instruction_set_and_chunking(monkeypatch, kernels, keep_bytes, threads, items):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(_native, "KEEP_BYTES", keep_bytes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(draw(450, 3, 37, items), False, "cpu", "sum")


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize("spread", [1, 60], ids=["close", "apart"])
@pytest.mark.parametrize(("backend", "reduction"), [(None, "mean"), ("cpu", "none")])
def test_histories_that_cover_much_of_the_catalog(monkeypatch, kernels, spread, backend, reduction):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    case = draw(300, 150, 9, 401)
    case["repeat_scores"].data *= spread
    case["target"][::7] = -100
    check(case, True, backend, reduction)


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize("shape", [(1, 0, 1, 2), (35, 3, 33, 97), (301, 3, 130, 1501)], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_bfloat16_products_of_odd_depths(monkeypatch, kernels, shape, reduction):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(catalog, "_CPU_HAS_AMX", False)
    check(draw(*shape, torch.bfloat16), False, "cpu", reduction, torch.bfloat16)


@given(
    st.integers(0, 70), st.integers(0, 12), st.integers(1, 70), st.integers(1, 400), st.booleans()
)
def test_drawn_shapes(B, L, D, V, mixture):
    check(draw(B, L, D, V, seed=V), mixture, "cpu", "sum")


def test_equals_torch_without_bias_or_exclusions(route):
    case = draw(5, 0, 16, 90, device=route.device)
    hidden, weight, target = case["hidden"], case["weight"], case["target"].int()
    target[0] = 3
    actual = ops.linear_cross_entropy(hidden, weight, target, ignore_index=3, backend=route.backend)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, target.long(), ignore_index=3)
    assert_close(actual, expected)
    for pair in zip(
        *(torch.autograd.grad(x, (hidden, weight)) for x in (actual, expected)), strict=True
    ):
        assert_close(*pair)


@both_ops
def test_history_that_masks_whole_tiles_or_dominates(route, mixture):
    case = draw(3, 199, 16, 200, device=route.device)
    case["history"][:] = torch.arange(199)
    case["history"][1, 130:] = -1
    case["target"][:] = torch.tensor([199, 150, 5])
    with torch.no_grad():
        case["bias"][:130] += 200
    check(case, mixture, route.backend, "none")


def test_excluded_target_and_excluded_catalog(route):
    case = draw(3, 4, 8, 4, device=route.device)
    case["history"][:] = torch.tensor([[0, 1, 2, 3], [2, -1, -1, -1], [0, -1, -1, -1]])
    case["target"][:] = 2
    losses = loss(case, False, route.backend, reduction="none")
    assert losses[:2].tolist() == [torch.inf, torch.inf]
    assert_close(losses[2], oracle.losses(in_float64(case), False)[2])
    losses.sum().backward()
    assert case["weight"].grad.isfinite().all()
    assert not case["hidden"].grad[0].any()


@both_ops
def test_every_target_ignored_gives_zero(route, mixture):
    case = draw(3, 4, 8, 30, device=route.device)
    case["target"][:] = -100
    with torch.no_grad():
        for name in ("hidden", "repeat_scores", "gate"):
            case[name].fill_(torch.nan)
    result = loss(case, mixture, route.backend)
    result.backward()
    assert result == 0
    assert not any(x.grad.any() for x in case.values() if x.grad is not None)


def test_scores_at_padding_are_never_read(route):
    case = draw(6, 5, 8, 30, device=route.device)
    with torch.no_grad():
        case["repeat_scores"][case["history"] < 0] = torch.nan
    check(case, True, route.backend)


def test_a_repeat_with_a_tiny_weight_does_not_underflow(route):
    case = draw(1, 2, 8, 30, device=route.device)
    case["history"][:], case["target"][:] = torch.tensor([3, 7]), 7
    with torch.no_grad():
        case["repeat_scores"][:] = torch.tensor([150.0, -150.0])
    check(case, True, route.backend)


@both_ops
def test_strided_inputs_and_int32_indices(route, mixture):
    case = reachable(draw(6, 5, 20, 70, device=route.device), mixture)
    views = {name: torch.stack([x, x], -1)[..., 0] for name, x in case.items()}
    views["weight"] = case["weight"].T.contiguous().T
    views["history"] = views["history"].int().T.contiguous().T
    loss(views, mixture, route.backend, reduction="none").sum().backward()
    truth = in_float64(case)
    oracle.losses(truth, mixture).sum().backward()
    assert_same_gradients(case, truth)


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias", "repeat_scores", "gate"])
def test_one_trainable_input(route, trained):
    case = draw(4, 3, 8, 40, device=route.device)
    check(
        {name: x if name == trained else x.detach() for name, x in case.items()},
        True,
        route.backend,
    )


def test_no_grad_backward_twice_and_checkpointing(route):
    case = draw(4, 3, 8, 40, device=route.device)
    before, truth = {name: x.clone() for name, x in case.items()}, in_float64(case)
    expected = oracle.losses(truth, True).mean()
    with torch.no_grad():
        assert_close(loss(case, True, route.backend), expected)
    result = loss(case, True, route.backend)
    (2 * result).backward(retain_graph=True)
    result.backward()
    checkpoint(loss, case, True, route.backend, use_reentrant=False).backward()
    (4 * expected).backward()
    assert_same_gradients(case, truth)
    assert all(torch.equal(case[name], x) for name, x in before.items())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_loss_scale(route, dtype):
    route.skip_unless_it_runs(dtype)
    case = draw(16, 3, 32, 100, device=route.device)
    case["hidden"] = case["hidden"].detach().to(dtype).requires_grad_()
    truth = in_float64(case)
    with torch.autocast(route.device, dtype):
        result = loss(case, True, route.backend)
    assert result.dtype == torch.float32
    (result * 65536).backward()
    (oracle.losses(truth, True).mean() * 65536).backward()
    assert_same_gradients(case, truth, dtype)


def test_second_derivatives_are_refused_not_dropped():
    case = draw(4, 3, 8, 40)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss(case, True, "cpu"), case["hidden"], create_graph=True)


def test_the_layer_owns_its_table():
    case, layer = draw(4, 0, 8, 40), nn.CatalogSoftmax(8, 40)
    logits = case["hidden"] @ layer.weight.T + layer.bias
    expected = torch.nn.functional.cross_entropy(logits, case["target"])
    assert_close(layer(case["hidden"], case["target"]), expected)
    assert torch.equal(layer.topk(case["hidden"], 3)[1], logits.topk(3).indices)


def test_small_probabilities_reach_the_table_in_float16(route):
    case = draw(4, 0, 16, 300, device=route.device)
    case["target"][:] = 0
    with torch.no_grad():
        case["weight"] *= 0.1
        case["bias"][0] = 17
    truth = in_float64(case)
    with torch.autocast(route.device, torch.float16):
        result = loss(case, False, route.backend)
    result.backward()
    oracle.losses(truth, False).mean().backward()
    assert_close(case["weight"].grad[1:], truth["weight"].grad[1:], torch.bfloat16, floor=0)


@both_ops
def test_unchecked_bad_indices_give_nan_in_their_row_only(route, mixture, monkeypatch):
    """As on CUDA and under torch.compile, where looking at the indices would stall."""
    case = reachable(draw(6, 3, 8, 40, device=route.device), mixture)
    expected = oracle.losses(in_float64(case), mixture)
    case["target"][:4] = torch.tensor([40, -1, 2**32 + 1, 5])
    case["history"][3, 0] = 2**40
    expected[:4] = torch.nan
    monkeypatch.setattr(catalog, "check_range", lambda *_: None)
    assert_close(loss(case, mixture, route.backend, reduction="none"), expected)
    result = loss(case, mixture, route.backend)
    assert result.isnan()
    result.backward()
    assert not case["hidden"].grad[:4].any()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("hidden", lambda x: x[0, 0], ValueError),
        ("hidden", lambda x: x.tolist(), TypeError),
        ("weight", lambda x: x[:, :3], ValueError),
        ("weight", lambda x: x.half(), TypeError),
        ("weight", lambda x: x[:0], ValueError),
        ("bias", lambda x: x[1:], ValueError),
        ("target", lambda x: x.float(), TypeError),
        ("target", lambda x: x.to("meta"), ValueError),
        ("target", lambda x: x * 0 + 40, IndexError),
        ("target", lambda x: x * 0 - 1, IndexError),
        ("history", lambda x: x * 0 - 2, IndexError),
        ("history", lambda x: None, TypeError),
        ("repeat_scores", lambda x: x[:, 1:], ValueError),
        ("gate", lambda x: x[:, :1], ValueError),
        ("reduction", lambda x: "average", ValueError),
        ("backend", lambda x: "cuda", ValueError),
    ],
)
def test_errors_name_the_argument(name, change, error):
    case = draw(4, 3, 8, 40)
    case[name] = change(case.get(name))
    with pytest.raises(error, match=f"^{name} "):
        ops.repeat_explore_loss(**case)


@both_ops
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_compiles_whole_with_changing_batch_size(mixture, backend):
    pytest.importorskip("triton")
    torch.compiler.reset()
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (8, 5):
        case = reachable(draw(rows, 3, 16, 40, device=device), mixture)
        case["target"][::4] = -100
        truth = in_float64(case)
        result, expected = (
            compiled(case, mixture, backend, reduction="sum"),
            oracle.losses(truth, mixture).sum(),
        )
        assert_close(result, expected)
        result.backward()
        expected.backward()
        assert_same_gradients(case, truth)
