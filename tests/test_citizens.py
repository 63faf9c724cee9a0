"""What PyTorch's users expect of every op and layer."""

import copy
import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fastrec import ops
from tests.citizens import CASES, TRAINABLE, Case, inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
every = pytest.mark.parametrize("name", CASES)
trainable = pytest.mark.parametrize("name", TRAINABLE)


def setting(name, *sizes):
    return Case(name).to(DEVICE), inputs(*sizes, device=DEVICE)


def outcome(model, batch, call=None, **options):
    """The result, and the gradients of the states and of each weight that wants one."""
    result = (model if call is None else call)(*batch)
    if not result.requires_grad:
        return result, ()
    leaves = [x for x in (batch[0], *model.parameters()) if x.requires_grad]
    return result, torch.autograd.grad(result.float().sin().sum(), leaves, **options)


@every
def test_it_compiles_whole_for_changing_shapes(name):
    torch._dynamo.reset()
    model = setting(name)[0]
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate([(6, 5), (7, 9), (11, 6)]):
        batch = inputs(*sizes, device=DEVICE)
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            assert_close(outcome(model, batch, compiled), outcome(model, batch))


@pytest.mark.parametrize("name", ["repeat_explore_loss", "graph_transition"])
def test_the_default_compiler(name):
    torch._dynamo.reset()
    model, batch = setting(name)
    assert_close(outcome(model, batch, torch.compile(model, fullgraph=True)), outcome(model, batch))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "fastrec":
            self.calls[op] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
        return op(*arguments, **(options or {}))


@every
def test_its_custom_ops_pass_opcheck(name, monkeypatch):
    model, batch = setting(name)
    with monkeypatch.context() as patch, Recorder() as recorder:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        outcome(model, batch)
    assert recorder.calls or not name.islower() or name == "dropout" or DEVICE == "cuda"
    for op, arguments in recorder.calls.items():
        torch.library.opcheck(op, arguments)


@every
def test_it_exports_for_any_batch_size(name):
    model, batch = setting(name)
    size = {0: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(model.eval(), batch, dynamic_shapes=(size,) * 3)
        torch.export.save(program, file := io.BytesIO())
        batch = inputs(7, device=DEVICE)
        assert_close(torch.export.load(file).module()(*batch), model(*batch))


@every
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_graph_computes_new_inputs(name, pre_dispatch):
    model, example = setting(name)
    with torch.no_grad():
        graph = make_fx(model.eval(), pre_dispatch=pre_dispatch)(*example)
        batch = [x.flip(0) for x in example]
        assert_close(graph(*batch), model(*batch))


def test_func_grad_supports_the_reference_backend():
    hidden, weight, target = torch.randn(4, 8), torch.randn(30, 8), torch.arange(4)
    actual = torch.func.grad(ops.linear_cross_entropy)(hidden, weight, target, backend="reference")
    probs = (hidden.double() @ weight.double().T).softmax(1)
    assert_close(actual, ((probs @ weight.double() - weight[target]) / 4).float())


@trainable
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_loss_scaling(name, dtype):
    model, batch = setting(name)
    before, expected = copy.deepcopy(model), outcome(model, batch)[1][1:]
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler(DEVICE, 128)
    with torch.autocast(DEVICE, dtype):
        loss = model(*batch).float().sin().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    steps = [x - y for x, y in zip(before.parameters(), model.parameters(), strict=True)]
    found, expected = (torch.cat([y.flatten() for y in x]) for x in (steps, expected))
    assert (found - expected).norm() < 0.15 * expected.norm()


@trainable
def test_gradient_modes(name):
    model, batch = setting(name)
    result, grads = expected = outcome(model, batch)
    assert_close(
        outcome(model, batch, lambda *x: checkpoint(model, *x, use_reentrant=False)), expected
    )
    kept = model(*batch)
    for _ in range(2):
        assert_close(outcome(model, batch, lambda *_: kept, retain_graph=True), expected)
    assert_close(outcome(model, (batch[0].detach(), *batch[1:]))[1], grads[1:])
    assert_close(outcome(model.requires_grad_(False), batch)[1], grads[:1])
    with torch.inference_mode():
        assert_close(model(*inputs(device=DEVICE)), result)


@every
def test_copies_and_the_meta_device(name):
    model, batch = setting(name)
    with torch.device("meta"):
        empty = Case(name)
    assert empty(*inputs(device="meta")).shape == model(*batch).shape
    for x in empty.to_empty(device=DEVICE).state_dict().values():
        x.fill_(torch.nan if x.is_floating_point() else -1)
    empty.apply(lambda layer: getattr(layer, "reset_parameters", int)())
    assert empty(*batch).isfinite().all()
    empty.load_state_dict(model.state_dict())
    for twin in (empty, copy.deepcopy(model)):
        assert_close(twin(*batch), model(*batch), rtol=0, atol=0)


@every
def test_bits_repeat_and_the_profiler_names_it(name):
    model, batch = setting(name, 300, 12)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.profiler.profile() as profile:
            assert_close(outcome(model, batch), outcome(model, batch), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
    assert not name.islower() or f"fastrec::{name}" in {x.name for x in profile.events()}


@trainable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_weight_gets_a_gradient_from_a_batch_of_padding(name, dtype):
    model, (states, items, target) = setting(name)
    grads = outcome(model.to(dtype), (states.to(dtype), items.fill_(-1), target.fill_(-100)))[1]
    assert all(x.isfinite().all() for x in grads)


def run_case(name):
    return outcome(Case(name), inputs(300, 12))[0].detach()


def test_dataloader_workers_forked_after_a_call():
    expected = list(map(run_case, CASES))
    loader = DataLoader(list(CASES), None, num_workers=1, collate_fn=run_case, timeout=60)
    assert_close(list(loader), expected)


def test_the_route_and_its_reason():
    hidden, weight = torch.ones(300, 4), torch.ones(500, 4)
    assert ops.which_route(hidden, weight) == "native"
    assert "float64" in ops.which_route(hidden.double(), weight.double(), 5).reason
    assert "'reference' asks" in repr(ops.which_route(hidden, weight, backend="reference"))
