"""The paths of the Triton loss and top-k that only large or extreme inputs reach."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from fastrec import ops
from fastrec.kernels import launch, topk
from fastrec.ops import _fused
from tests import oracle, test_filters, test_loss

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def multiply_bfloat16_in_interpreter(monkeypatch):
    """The interpreter holds bfloat16 as integers. Give it their matmul, and rounding to nearest."""
    if DEVICE == "cuda":
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    create_dot, cast = builder.create_dot, builder.cast_impl

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype("u4") << 16).view("f4"), tl.float32)

    def cast_to_nearest(self, source, dtype):
        if source.dtype.scalar == tl.bfloat16:
            return cast(self, widen(source), dtype)
        if dtype.scalar != tl.bfloat16:
            return cast(self, source, dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(rounded, tl.bfloat16)

    monkeypatch.setattr(builder, "cast_impl", cast_to_nearest)
    monkeypatch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: create_dot(self, widen(a), widen(b), *rest)
    )


def get_relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def compute_plain_losses(case, **options):
    """Run the loss and its float64 statement, forward and backward. Return the float64 inputs."""
    case = {name: x for name, x in case.items() if name in ("hidden", "weight", "bias", "target")}
    expected = oracle.in_float64(case)
    loss = ops.linear_cross_entropy(**case, backend="triton", **options)
    logits = expected["hidden"] @ expected["weight"].T + expected.get("bias", 0)
    expected_loss = F.cross_entropy(logits, expected["target"], **options)
    torch.autograd.backward([loss.sum(), expected_loss.sum()])
    return loss, expected_loss, expected


@pytest.mark.parametrize("magnitude", [1, 1e-20, 1e20])
def test_float32_loss_has_float32_accuracy_at_any_magnitude(magnitude):
    case = oracle.draw(8, 0, 100, 1_000_000 if DEVICE == "cuda" else 1000, device=DEVICE)
    case["hidden"].data *= magnitude
    case["weight"].data /= magnitude
    loss, expected_loss, expected = compute_plain_losses(case)
    assert get_relative_error(loss, expected_loss) < 3e-7
    for name in ("hidden", "weight", "bias"):
        assert get_relative_error(case[name].grad, expected[name].grad) < 3e-6


def test_float32_rows_are_independent_of_an_outlier():
    case = oracle.draw(4, 0, 16, 200, device=DEVICE)
    case["hidden"].data[0] *= 1e30
    case["hidden"].data[1] = 0
    losses, expected_losses, expected = compute_plain_losses(case, reduction="none")
    oracle.assert_close(losses[1:], expected_losses[1:])
    oracle.assert_close(case["hidden"].grad[1:], expected["hidden"].grad[1:])


def test_tf32_setting_selects_one_float16_part(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    case = oracle.draw(8, 0, 100, 500, device=DEVICE)
    expected = compute_plain_losses(case)[2]
    assert 1e-5 < get_relative_error(case["weight"].grad, expected["weight"].grad) < 2e-3


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("bias_step", [200, 1e8, 1e9, 1e30])
def test_loss_survives_a_jump_in_the_logits(dtype, bias_step):
    """In bfloat16, the shift from the first tile and the target overflows."""
    case = oracle.draw(3, 0, 16, 40_000 if DEVICE == "cuda" else 700, dtype, DEVICE)
    case["bias"] = torch.zeros(len(case["weight"]), device=DEVICE, requires_grad=True)
    case["bias"].data[:400] = -bias_step
    case["target"][:] = torch.tensor([5, 450, 699])
    losses, expected_losses, expected = compute_plain_losses(case, reduction="none")
    torch.testing.assert_close(losses.cpu().double(), expected_losses, rtol=1e-5, atol=0)
    for name in ("hidden", "weight", "bias"):
        oracle.assert_close(case[name].grad, expected[name].grad, dtype)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_small_gradients_of_confident_rows_keep_their_relative_accuracy(dtype):
    case = oracle.draw(4, 0, 64, 600, dtype, DEVICE)
    del case["bias"]
    vectors = case["weight"].data[case["target"]].float()
    case["hidden"].data = (16 * vectors / vectors.square().sum(1, keepdim=True)).to(dtype)
    loss, _, expected = compute_plain_losses(case, reduction="sum")
    assert loss < 0.01
    for name in ("hidden", "weight"):
        assert get_relative_error(case[name].grad, expected[name].grad) < 0.02


@pytest.mark.parametrize("width", [12, 300])
@pytest.mark.parametrize("masking_bias", [-1e9, -torch.inf])
def test_smoothing_leaves_out_excluded_masking_bias(width, masking_bias):
    case = oracle.draw(1, 0, width, 6, device=DEVICE)
    hidden, weight, target = case["hidden"], case["weight"], case["target"].fill_(1)
    options = {
        "bias": torch.tensor([0, 0, 0, 0, 1.0, masking_bias], device=DEVICE),
        "exclude": torch.tensor([[4, -1, 5, 4]], device=DEVICE),
        "label_smoothing": 0.3,
    }
    loss = ops.linear_cross_entropy(hidden, weight, target, backend="triton", **options)
    logits = hidden.double() @ weight[:4].double().T
    oracle.assert_close(loss, F.cross_entropy(logits, target, label_smoothing=0.3))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_weight_gradient_splits_rows_of_a_small_catalog(monkeypatch, reduction):
    monkeypatch.setattr("fastrec.kernels.loss.MIN_ROWS_PER_SPLIT", 64)
    case = oracle.draw(300, 0, 8, 130, device=DEVICE)
    case["target"] %= 128
    case["target"][::3] = -100
    case["target"][100] = 129  # the second tile has a target in one block of rows only
    expected = compute_plain_losses(case, reduction=reduction)[2]
    for name in ("hidden", "weight", "bias"):
        oracle.assert_close(case[name].grad, expected[name].grad, floor=0)


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_chunked_loss_matches_oracle(monkeypatch, dtype, reduction, is_mixture):
    monkeypatch.setattr(_fused, "MAX_FUSED_WIDTH", 0)
    monkeypatch.setattr(launch, "SCRATCH_FRACTION", 1e-8)
    case = oracle.draw(7, 5, 24, 301, dtype, DEVICE)
    case["target"][4] = -100
    test_loss.check(case, is_mixture, "triton", reduction, dtype)


def test_chunked_loss_never_reads_ignored_rows():
    case = oracle.draw(3, 0, 300, 50, device=DEVICE)
    case["target"][1] = -100
    expected = oracle.in_float64(case)
    case["hidden"].data[1] = torch.nan
    test_loss.loss(case, False, "triton").backward()
    (oracle.losses(expected, False).sum() / 2).backward()
    oracle.assert_same_gradients(case, expected)


def force_group_size(monkeypatch, group_size):
    def plan_topk(B, V, row_bytes, k, E, may_prefilter, is_float32):
        group_count = -(-V // (8 * group_size)) * 8 if group_size > 1 else V
        return topk.TopKPlan(group_size, group_count, 2 * (k + E + 8), may_prefilter)

    monkeypatch.setattr(topk, "plan_topk", plan_topk)


@pytest.mark.parametrize("group_size", [1, 16, 64])
@pytest.mark.parametrize("is_mixture", [False, True])
def test_filtered_topk_matches_oracle_at_each_group_size(monkeypatch, group_size, is_mixture):
    force_group_size(monkeypatch, group_size)
    case = oracle.draw(2, 6, 24, 5001, device=DEVICE)
    filters = oracle.pick(oracle.draw_filters(case, 9), "available")
    filters["exclude"] = test_filters.topk(case, is_mixture, 20, "reference", **filters)[1]
    test_filters.check(case, is_mixture, 3, "triton", **filters)


@pytest.mark.parametrize("group_size", [1, 16])
@pytest.mark.parametrize("order", ["rising", "tied", "special"])
def test_topk_order_matches_reference(monkeypatch, group_size, order):
    force_group_size(monkeypatch, group_size)
    weight = torch.arange(6000.0, device=DEVICE)[:, None] * (order == "rising")
    if order == "special":
        weight[[5000, 17, 3000, 9]] = weight.new_tensor([torch.nan, torch.inf, 1, -torch.inf])[
            :, None
        ]
    hidden = weight.new_ones(1, 1)
    actual, expected = (
        ops.linear_topk(hidden, weight, 21, backend=x) for x in ("triton", "reference")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_topk_supports_2048_results():
    case = oracle.draw(1, 0, 16, 3_000_000 if DEVICE == "cuda" else 6000, device=DEVICE)
    assert ops.which_route(case["hidden"], case["weight"], 2048, backend="triton") == "triton"
    test_filters.check(case, False, 2048, "triton")


def test_mixture_topk_survives_a_masking_bias_on_whole_tiles():
    case = oracle.draw(2, 3, 16, 600, device=DEVICE)
    case["bias"].data[:400] = -1e30
    test_filters.check(case, True, 5, "triton")


@pytest.mark.parametrize("row_count", [1, 17])
def test_prefilter_bound_holds_where_every_rounding_error_has_one_sign(monkeypatch, row_count):
    """The last rows round down by 0.49 in each column, and the decoys round up by as much."""
    force_group_size(monkeypatch, 16)
    weight = torch.zeros(2048, 64, device=DEVICE)
    weight[:, 0] = 127
    weight[3, 1:] = 2.51
    weight[3, 1:3] = 1.51
    weight[-1, 1:] = 2.49
    weight[::256, 0] = weight[128::256, 0] = 0  # 127 from the center, which sets a scale of 1
    hidden = torch.ones(row_count, 64, device=DEVICE)
    items = ops.CatalogIndex(weight, backend="triton").topk(hidden, 1)[1]
    assert items.flatten().tolist() == [2047] * row_count


def test_index_search_takes_six_launches(monkeypatch):
    force_group_size(monkeypatch, 16)
    case = oracle.draw(1, 3, 16, 1000, device=DEVICE)
    index = ops.CatalogIndex(case["weight"], case["bias"], backend="triton")
    kernels = []
    for module in ("topk", "catalog_scan", "bitmask"):
        monkeypatch.setattr(
            f"fastrec.kernels.{module}.launch", lambda x, *_, **__: kernels.append(x)
        )
    with torch.profiler.profile() as profile:
        index.topk(case["hidden"], 5, exclude=case["history"])
    assert len(kernels) == 6
    assert not {"aten::fill_", "aten::copy_", "aten::sort"} & {x.name for x in profile.events()}
