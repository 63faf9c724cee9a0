"""Filters on top-k: they remove items and change no score."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrec import ops
from fastrec.nn import CatalogSoftmax
from fastrec.ops import catalog
from tests import oracle
from tests.oracle import assert_ranks, draw, draw_filters, in_float64

both_ops = pytest.mark.parametrize("mixture", [False, True], ids=["linear", "repeat_explore"])


def topk(case, mixture, k, backend=None, **filters):
    if mixture:
        inputs = {name: x for name, x in case.items() if name != "target"}
        return ops.repeat_explore_topk(**inputs, k=k, backend=backend, **filters)
    plain = oracle.pick(case, "hidden", "weight", "bias")
    return ops.linear_topk(**plain, k=k, backend=backend, **filters)


def check(case, mixture, k, backend, **filters):
    truth = in_float64(case)
    table = truth["hidden"] @ truth["weight"].T + truth["bias"]
    table = oracle.probabilities(truth).log() if mixture else table
    assert_ranks(topk(case, mixture, k, backend, **filters), oracle.filtered(table, **filters))


@both_ops
@pytest.mark.parametrize(
    "names", ["exclude", "available", "candidates", "exclude available candidates"]
)
def test_each_filter(route, mixture, names):
    case = draw(2, 6, 24, 150, device=route.device)
    check(case, mixture, 4, route.backend, **oracle.pick(draw_filters(case, 70), *names.split()))


@given(
    st.integers(0, 50),
    st.integers(0, 8),
    st.integers(1, 70),
    st.integers(1, 900),
    st.integers(1, 300),
    st.integers(0, 200),
    st.sets(st.sampled_from(["exclude", "available", "candidates"]), min_size=1),
    st.booleans(),
)
def test_drawn_shapes(B, L, D, V, k, length, names, mixture):
    case = draw(B, L, D, V, seed=V)
    check(case, mixture, k, "cpu", **oracle.pick(draw_filters(case, length), *names))


@both_ops
@pytest.mark.parametrize("items", [1500, 16_400])
def test_many_rows_on_several_threads(mixture, items, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    case = draw(260, 4, 16, items)
    filters = draw_filters(case, 300)
    check(case, mixture, 20, "cpu", **filters)
    check(case, mixture, 20, "cpu", **oracle.pick(filters, "exclude", "available"))


@both_ops
def test_too_few_left_gives_a_shorter_list(route, mixture):
    case = draw(2, 3, 8, 10, device=route.device)
    exclude = torch.tensor([range(8), range(2, 10)], dtype=torch.int32, device=route.device)
    items = topk(case, mixture, 5, route.backend, exclude=exclude)[1]
    assert items.sort().values.tolist() == [[-1, -1, -1, 8, 9], [-1, -1, -1, 0, 1]]
    for nothing in (
        {"available": torch.zeros(10, dtype=torch.bool, device=route.device)},
        {"candidates": exclude[:, :0]},
    ):
        scores, items = topk(case, mixture, 2, route.backend, **nothing)
        assert (scores.unique().tolist(), items.unique().tolist()) == ([-torch.inf], [-1])


@pytest.mark.parametrize("rows", [1, 9])
def test_a_filtered_nan_is_not_listed(route, rows):
    weight = torch.tensor([torch.nan, 1, torch.inf, 1, torch.nan], device=route.device)
    weight = weight[:, None].expand(5, 16)
    filters = {
        "available": torch.tensor([False, True, False, True, True], device=route.device),
        "exclude": torch.full((rows, 1), 4, device=route.device),
    }
    items = ops.linear_topk(weight.new_ones(rows, 16), weight, 2, backend=route.backend, **filters)
    assert items[1].tolist() == [[1, 3]] * rows


@pytest.mark.parametrize("name", ["exclude", "history"])
@pytest.mark.parametrize("bad", [-2, 40, 2**63 - 1, -(2**63)])
def test_whole_rows_name_a_bad_index(name, bad):
    case = draw(40, 3, 8, 40) | {"exclude": torch.zeros(40, 1, dtype=torch.int64)}
    case[name][35, 0] = bad
    with pytest.raises(IndexError, match=f"{name} holds {bad}"):
        topk(case, True, 2)


@pytest.mark.parametrize("name", ["exclude", "candidates"])
def test_an_unchecked_bad_index_gives_nan_in_its_row_only(route, monkeypatch, name):
    lists = torch.tensor([[1, 2**32 + 3], [1, 2]], device=route.device)
    monkeypatch.setattr(catalog, "check_range", lambda *_: None)
    case = draw(2, 3, 8, 40, device=route.device)
    scores, items = topk(case, True, 2, route.backend, **{name: lists})
    assert scores.isnan().tolist() == [[True, True], [False, False]]
    assert items[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"available": torch.ones(5)}, "available has dtype"),
        ({"available": torch.ones(4, dtype=torch.bool)}, r"available must have shape \[V=5\]"),
        ({"candidates": torch.tensor([[5]])}, "candidates holds 5"),
        ({"candidates": torch.tensor([1])}, "candidates must have shape"),
        ({"exclude": [[1]]}, "exclude must be a tensor"),
    ],
)
def test_bad_filters_are_named(filters, cause):
    with pytest.raises((TypeError, ValueError, IndexError), match=cause):
        topk(draw(1, 2, 4, 5), True, 2, **filters)


def test_the_layer_filters_and_compiles_whole():
    case, layer = draw(3, 2, 16, 40), CatalogSoftmax(16, 40)
    filters = draw_filters(case, 20)
    compiled = torch.compile(layer.topk, fullgraph=True, backend="aot_eager")
    table = case["hidden"].double() @ layer.weight.double().T + layer.bias
    assert_ranks(compiled(case["hidden"], 5, **filters), oracle.filtered(table, **filters))
