"""CatalogIndex returns what linear_topk returns, bit for bit."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import _C, CatalogIndex, ops
from fastrec.ops import _native
from tests import oracle

ITEMS = 40_001  # enough for the CPU to screen most of them


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_rows(table, *values):
    for place, value in enumerate(values, 1):
        table[-7 * place, place % table.shape[1]] = value
    return table


TABLES = {
    "gaussian": lambda x: x,
    "uneven norms": lambda x: x * (2 * x[:, :1]).exp(),
    "an outlying dimension": lambda x: torch.cat([x[:, :1] * 300, x[:, 1:]], 1),
    "off centre": lambda x: x + 30,
    "many ties": lambda x: x.sign()[torch.arange(len(x)) % (len(x) // 9)],
    "all alike": lambda x: x[:1] + 1e-7 * x,
    "rising": lambda x: x + torch.linspace(0, 50, len(x))[:, None] * x[:1].sign(),
    "zeros": lambda x: x * 0,
    "tiny": lambda x: x * 1e-30,
    "huge": lambda x: x * 1e36,
    "special rows": lambda x: with_rows(x, torch.nan, torch.inf, -torch.inf, 3e38, 1e13),
}


def assert_same(index, weight, hidden, k, backend=None, bias=None, **filters):
    actual = index.topk(hidden, k, **filters)
    expected = ops.linear_topk(hidden, weight, k, bias=bias, backend=backend, **filters)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("kind", TABLES)
def test_any_table(kind, rows):
    weight = TABLES[kind](randn(ITEMS, 50))
    hidden = randn(rows, 50, seed=1) + weight[:1].sign().nan_to_num()
    assert_same(CatalogIndex(weight), weight, hidden, 5)


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize("width", [3, 128, 300])
def test_every_instruction_set(monkeypatch, kernels, width):
    """The queries are rows of the table, whose products fill the 16-bit sums."""
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    weight = randn(ITEMS, width)
    weight[::2] = weight[::2].sign()
    index = CatalogIndex(weight)
    for hidden in (weight[-1:], weight[-3:], torch.cat([weight[-10:], -weight[-9:]])):
        assert_same(index, weight, hidden, 2)
        oracle.assert_ranks(index.topk(hidden, 2), hidden.double() @ weight.double().T)


@pytest.mark.parametrize("rows", [1, 8])
def test_the_bound_holds_where_every_rounding_error_points_one_way(rows):
    """Each of the last rows rounds to less than the decoys, and scores more."""
    weight = torch.zeros(ITEMS, 64)
    weight[:, 0] = randn(ITEMS)
    weight[:5], weight[-5:] = 2.3, 2.49
    weight[:5, 0] = weight[-5:, 0] = 127
    hidden = torch.full((rows, 64), 1.0)
    assert CatalogIndex(weight).topk(hidden, 5)[1][0].tolist() == list(range(ITEMS - 5, ITEMS))


@pytest.mark.parametrize("rows", [1, 20])
def test_it_reads_few_rows_of_the_table(rows):
    """Behind the index's back, a row that its codes rule out becomes the best."""
    weight, hidden = randn(ITEMS, 64), randn(rows, 64, seed=1)
    weight[-2] = 0
    index = CatalogIndex(weight)
    weight.numpy()[-2] = 10 * hidden[0].numpy()
    assert index.topk(hidden, 1)[1][0] != ITEMS - 2
    index.refresh()
    assert index.topk(hidden, 1)[1][0] == ITEMS - 2


@given(
    st.integers(0, 30),
    st.integers(1, 140),
    st.integers(1, ITEMS),
    st.integers(1, 12),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sets(st.sampled_from(["exclude", "available", "candidates"])),
    st.booleans(),
)
def test_drawn_shapes(B, D, V, k, dtype, names, biased):
    case = oracle.draw(B, 0, D, ITEMS + 1 - V, dtype, seed=V)
    weight, hidden, bias = case["weight"], case["hidden"], case["bias"] if biased else None
    case["history"] = ops.linear_topk(hidden, weight, 2, bias=bias)[1]
    filters = oracle.pick(oracle.draw_filters(case, 9), *names)
    assert_same(CatalogIndex(weight, bias), weight, hidden, k, bias=bias, **filters)


@pytest.mark.parametrize("value", [0, 1e-35, 1e30, torch.inf, torch.nan])
def test_special_queries_and_biases(value):
    weight, hidden, bias = randn(ITEMS, 32), randn(9, 32, seed=1), randn(ITEMS, seed=2)
    bias[-3:] = torch.tensor([value, -value, 1e9])
    assert_same(CatalogIndex(weight, bias), weight, hidden, 4, bias=bias)
    hidden[2] *= value
    assert_same(CatalogIndex(weight), weight, hidden, 4)


@pytest.fixture
def fallback_flags(monkeypatch):
    """Makes Triton prefilter small tables. Collects which rows of each search fell back."""
    topk = pytest.importorskip("fastrec.kernels.topk")
    flags, scan_catalog = [], topk.scan_catalog

    def plan_topk(B, V, row_bytes, k, E, may_prefilter, is_float32):
        group_count = -(-V // 256) * 8
        capacity = max(group_count * 2 // 5, k + E + 8) if may_prefilter else k + E + 8
        return topk.TopKPlan(32, group_count, capacity, may_prefilter)

    def record_flags(*arguments, enabled_rows=None, **options):
        if enabled_rows is not None:
            flags.append(enabled_rows.tolist())
        return scan_catalog(*arguments, enabled_rows=enabled_rows, **options)

    monkeypatch.setattr(topk, "plan_topk", plan_topk)
    monkeypatch.setattr(topk, "scan_catalog", record_flags)
    return flags


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("kind", "dtype", "gives_up"),
    [
        ("gaussian", torch.float16, False),
        ("off centre", torch.float32, False),
        ("special rows", torch.float32, False),
        ("all alike", torch.float32, True),
    ],
    ids=str,
)
def test_triton_prefilters_or_falls_back(fallback_flags, kind, dtype, gives_up):
    weight = TABLES[kind](randn(2500, 40)).to(DEVICE, dtype)
    hidden, bias = randn(1, 40, seed=1).to(weight), None if gives_up else weight[:, 0] / 4
    best = ops.linear_topk(hidden, weight, 2, bias=bias, backend="reference")[1]
    filters = {"exclude": best[:, :1], "available": torch.arange(2500).to(DEVICE) != best[0, 1]}
    index = CatalogIndex(weight, bias, backend="triton")
    assert_same(index, weight, hidden, 2, "triton", bias, **filters)
    assert fallback_flags == [[gives_up]]


def test_rows_are_added_replaced_and_retired(route, fallback_flags):
    items = 1100 if route.name == "triton" else ITEMS
    weight, bias = (randn(items, *rest).to(route.device) for rest in ((16,), ()))
    hidden, kept = randn(1, 16, seed=1).to(route.device), weight.clone()
    index = CatalogIndex(weight, bias, backend=route.backend)
    best = index.topk(hidden, 1)[1].item()
    index.retire([best])
    for step in (1, 2):
        assert index.add(hidden * 9 * step, bias[:1]).tolist() == [items + step - 1]
    assert index.topk(hidden, 1)[1].item() == items + 1
    index.replace([best, items - 3], torch.cat([hidden * 40, hidden * 30]), bias[:2])
    index.retire(torch.tensor([items + 1]))
    available = torch.arange(len(index), device=route.device) != items - 3
    scores, found = index.topk(hidden, 2, available=available)
    assert found.tolist() == [[best, items]]
    oracle.assert_close(scores[0], hidden.square().sum() * hidden.new_tensor([40, 9]) + bias[0])
    assert torch.equal(weight, kept)


def test_growth_keeps_every_row():
    weight, hidden = randn(ITEMS, 20), randn(9, 20, seed=1)
    with torch.inference_mode():
        index = CatalogIndex(weight[:10].clone())
    for rows in weight[10:].split(1777):
        index.add(rows)
    index.add(weight[:0])
    index.retire([])
    assert_same(index, weight, hidden, 5)
    index.refresh()
    assert_same(copy.deepcopy(index), weight, hidden, 5)


@pytest.mark.parametrize("change", ["in place", "data", "new data", "fused step"])
def test_it_follows_the_table_that_it_shares(change):
    weight, hidden = torch.nn.Parameter(randn(ITEMS, 16)), randn(1, 16, seed=1)
    index = CatalogIndex(weight)
    before = index.topk(hidden, 1)[1]
    if change == "in place":
        weight.detach()[-2] = 9 * hidden
    elif change == "data":
        weight.data.neg_()
    elif change == "new data":
        weight.data = -weight.data[1:]
    else:
        (-weight[-2] @ hidden[0]).backward()
        torch.optim.Adam([weight], lr=9, fused=True).step()
    assert index.topk(hidden, 1)[1] != before
    assert_same(index, weight, hidden, 3)


def test_strided_and_float64_tables_and_the_compiler():
    weight, hidden = randn(16, ITEMS).T, randn(2, 16, seed=1)
    truth = hidden.double() @ weight.double().T
    oracle.assert_ranks(CatalogIndex(weight.double()).topk(hidden.double(), 3), truth)
    index = CatalogIndex(weight)
    oracle.assert_ranks(index.topk(hidden, 3), truth)
    compiled = torch.compile(index.topk, fullgraph=True, backend="aot_eager")
    oracle.assert_ranks(compiled(hidden, 3), truth)
    weight.neg_()
    oracle.assert_ranks(compiled(hidden, 3), -truth)
    index.replace([0], weight[:1])
    oracle.assert_ranks(compiled(hidden, 3), -truth)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda index: CatalogIndex(torch.ones(0, 4)), "weight must have 1 to"),
        (lambda index: index.topk(torch.ones(1, 3), 1), "hidden must have shape"),
        (lambda index: index.add(torch.ones(1, 3)), r"weight must have shape \[N=1, D=4\]"),
        (lambda index: index.add(torch.ones(1, 4).half()), "weight has dtype"),
        (lambda index: index.add(torch.ones(1, 4), torch.ones(1)), "made without"),
        (lambda index: index.replace([1, 1], torch.zeros(2, 4)), "twice"),
        (lambda index: index.replace([1], torch.zeros(2, 4)), "N=1"),
        (lambda index: index.retire([0, 5]), "items holds 5"),
        (lambda index: index.retire([-1]), "items holds -1"),
        (lambda index: index.retire([0.5]), "items has dtype"),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(call, cause):
    index = CatalogIndex(torch.ones(5, 4))
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        call(index)
    assert index.topk(torch.ones(1, 4), 6)[1].tolist() == [[0, 1, 2, 3, 4, -1]]


def test_it_follows_an_optimiser_through_a_detached_table():
    table, hidden = torch.nn.Parameter(randn(ITEMS, 16)), randn(2, 16, seed=1)
    index = CatalogIndex(table.data)
    table.grad = torch.zeros_like(table).index_copy_(0, torch.tensor([ITEMS - 7]), -99 * hidden[:1])
    torch.optim.SGD([table], lr=1).step()
    assert index.topk(hidden, 1)[1][0] == ITEMS - 7


def test_a_set_of_items_and_no_rows():
    index = CatalogIndex(torch.arange(4.0)[:, None])
    index.retire({3, 1})
    assert index.add(torch.empty(0, 1)).tolist() == []
    assert index.topk(torch.ones(1, 1), 3)[1].tolist() == [[2, 0, -1]]
