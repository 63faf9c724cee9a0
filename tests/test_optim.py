"""The row-sparse optimisers."""

import copy

import pytest
import torch

from fastrec import _C, CatalogIndex, optim
from fastrec.ops import _native
from tests.oracle import assert_close

routes = pytest.mark.parametrize("route", ["reference", "cpu", "triton"], indirect=True)
KINDS = {
    "adagrad": (optim.Adagrad, {"lr": 0.1}),
    "momentum": (optim.Adagrad, {"lr": 0.1, "momentum": 0.4}),
    "adam": (optim.LazyAdam, {"lr": 0.1, "betas": (0.8, 0.99)}),
}


def sparse(rows, values, shape):
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def check(kind, shape, named, backend, device="cpu", dtype=torch.float32, weight_decay=0):
    """Three steps. Each names `named` rows, half of them the same one; None is dense."""
    torch.manual_seed(0)
    build, options = KINDS[kind]
    weight = torch.randn(shape).to(device, dtype).requires_grad_()
    groups = [{"params": [weight], "weight_decay": weight_decay}]
    optimizer, truth = build(groups, **options, backend=backend), weight.detach().cpu().double()
    a, u = torch.zeros_like(truth), torch.zeros_like(truth)
    for t in (1, 2, 3):
        rows = torch.arange(shape[0]) if named is None else torch.randint(shape[0], (named,))
        if named:
            rows[::2] = 1
        values = (torch.randn(len(rows), *shape[1:]) * 0.1**t).to(dtype)
        weight.grad = (values if named is None else sparse(rows, values, shape)).to(device)
        before = weight.detach().cpu().clone()
        optimizer.step()
        for row in set(rows.tolist()):
            g = values[rows == row].double().sum(0) + weight_decay * truth[row]
            if kind == "adam":
                u[row], a[row] = 0.8 * u[row] + 0.2 * g, 0.99 * a[row] + 0.01 * g * g
                truth[row] -= 0.1 * u[row] / (1 - 0.8**t) / ((a[row] / (1 - 0.99**t)).sqrt() + 1e-8)
            else:
                a[row] += g * g
                u[row] = options.get("momentum", 0) * u[row] - 0.1 * g / (a[row] + 1e-6).sqrt()
                truth[row] += u[row]
        assert_close(weight, truth, dtype)
        rest = ~torch.isin(torch.arange(shape[0]), rows)
        assert torch.equal(weight.detach().cpu()[rest], before[rest])


@routes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "named"), [((12, 5), 18), ((9,), 4), ((4, 3, 100), 3), ((3, 2), 0), ((3, 401), None)]
)
def test_steps(route, kind, shape, named):
    check(kind, shape, named, route.backend, route.device)


@pytest.mark.parametrize("kernels", _C.supported_kernels(), ids=lambda pair: pair[0])
@pytest.mark.parametrize("kind", ["momentum", "adam"])
def test_every_instruction_set_on_several_threads(monkeypatch, kernels, kind):
    monkeypatch.setattr(_native, "kernels", lambda: kernels[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for named in (500, None):
        check(kind, (300, 203), named, "cpu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_dtypes(dtype):
    check("adam", (12, 5), 18, None, dtype=dtype)


def test_lazy_adam_is_adam_on_dense_gradients_of_any_layout():
    torch.manual_seed(0)
    ours = [torch.randn(5, 4), torch.randn(5, 4).T, torch.randn(()), torch.empty(0, 3)]
    theirs = copy.deepcopy(ours)
    optimizers = optim.LazyAdam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    for _ in range(3):
        for x, y in zip(ours, theirs, strict=True):
            x.grad = y.grad = torch.randn_like(x)
        assert [optimizer.step(lambda: 7) for optimizer in optimizers] == [7, 7]
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_state_resumes_to_the_same_bits(kind, dtype):
    (build, options), weight = KINDS[kind], torch.zeros(6, 3, dtype=dtype)
    weight.grad = sparse(torch.tensor([4, 1, 4]), torch.randn(3, 3).to(dtype) / 1e4, (6, 3))
    optimizer = build([weight], **options)
    optimizer.step()
    twin = weight.clone()
    twin.grad, resumed = weight.grad, build([twin])
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step()
    resumed.step()
    assert torch.equal(twin, weight)


def test_autograd_and_an_index_see_the_step():
    weight = torch.randn(50_000, 8).requires_grad_()
    index, saved = CatalogIndex(weight.data), (weight * weight).sum()
    weight.grad = sparse(torch.tensor([49_990]), -torch.ones(1, 8), weight.shape)
    optim.Adagrad([weight], lr=10).step()
    assert index.topk(torch.ones(1, 8), 1)[1].item() == 49_990
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        saved.backward()


def test_errors_name_the_cause():
    weight = torch.zeros(3, 2)
    for options in ({"lr": -1}, {"momentum": 1}, {"eps": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            optim.Adagrad([weight], **options)
    grads = {"whole rows": torch.ones(3, 2).to_sparse()}
    grads["outside"] = sparse(torch.tensor([3]), torch.ones(1, 2), (3, 2))
    for cause, weight.grad in grads.items():
        with pytest.raises(ValueError, match=cause):
            optim.Adagrad([weight]).step()
    assert not weight.any()


@pytest.mark.parametrize(("kind", "rows"), [(torch.optim.Adam, 5), (optim.LazyAdam, 1)])
def test_a_foreign_state_is_refused(kind, rows):
    other = kind([weight := torch.ones(rows, 3, requires_grad=True)])
    weight.sum().backward()
    other.step()
    with pytest.raises(ValueError, match="not what LazyAdam keeps"):
        optim.LazyAdam([torch.ones(5, 3, requires_grad=True)]).load_state_dict(other.state_dict())


@routes
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "named"), [((12, 5), 18), ((9,), 4), ((3, 40), None)])
def test_weight_decay_of_a_group_applies_to_the_stepped_rows(route, kind, shape, named):
    check(kind, shape, named, route.backend, route.device, weight_decay=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"amsgrad": True}, "amsgrad"), ({"momentum": 0.5}, "momentum"), ({"lr": -1}, "lr must")],
)
def test_unsupported_group_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        optim.LazyAdam([{"params": [torch.ones(2, requires_grad=True)], **options}])


def test_state_without_weight_decay_loads():
    weight = torch.ones(2, requires_grad=True)
    optimizer = optim.Adagrad([{"params": [weight], "name": "table"}])
    state = optimizer.state_dict()
    del state["param_groups"][0]["weight_decay"]
    optimizer.load_state_dict(state)
    weight.grad = torch.zeros(2)
    optimizer.step()
    assert weight.tolist() == [1, 1]
