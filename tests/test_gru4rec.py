"""GRU4Rec, and the faults that Hidasi and Czapp (RecSys 2023) found in its reimplementations."""

import copy

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastrec
from fastrec import Sessions, ops, training
from fastrec.data import Batches, Lanes, Vocabulary, simulate_shop
from fastrec.models import GRU4Rec, Recipe
from fastrec.ops.sampled import LOSSES
from tests.oracle import assert_close
from tests.test_sampled import defined

SESSIONS = [[0, 1, 2, 1, 3], [4, 4], [5], [6, 2, 7], [3, 0], [1, 5, 6, 0]]
LOG = Sessions.from_lists(SESSIONS)
QUICK = {"progress": False, "device": "cpu", "width": 6}
STILL = {"dropout": 0, "embedding_dropout": 0}
SHAPES = [
    {"embedding": "shared"},
    {"embedding": "separate", "embedding_width": 5, "layers": 2},
    {"embedding": "one-hot", "layers": 2},
]


def by_the_paper(weights, item, states):
    """Each layer's next state, from float64 weights by name."""
    x, result = weights.get("embedding", weights["output.weight"])[item], []
    for i, h in enumerate(states):
        w = {name.rpartition(".")[2]: y for name, y in weights.items() if f"cells.{i}." in name}
        inward = ((w["weight_ih"] @ x if "weight_ih" in w else x) + w["bias_ih"]).chunk(3)
        carried = (w["weight_hh"] @ h + w["bias_hh"]).chunk(3)
        r, z = (inward[0] + carried[0]).sigmoid(), (inward[1] + carried[1]).sigmoid()
        result.append(x := z * h + (1 - z) * (inward[2] + r * carried[2]).tanh())
    return result


def in_float64(model):
    return {name: x.detach().double().requires_grad_() for name, x in model.named_parameters()}


def spy_on_steps(monkeypatch):
    """The weights before the first step, and each step's batch and learning rate."""
    start, steps, real = {}, [], training.train_step

    def recording(model, optimizer, batch, *rest):
        if not steps:
            start.update(in_float64(model))
        steps.append((batch, optimizer.param_groups[0]["lr"]))
        return real(model, optimizer, batch, *rest)

    monkeypatch.setattr(training, "train_step", recording)
    return start, steps


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        *(("cross-entropy", shape | {"log_q": 0.8}) for shape in SHAPES),
        ("bpr-max", {"regularization": 0.3, "elu": 0.5}),
        ("bpr-max", {"regularization": 1.9, "elu": 0}),
        ("top1", {"tanh": True, "negatives": 0}),
        ("bpr", {}),
        ("top1-max", {}),
    ],
    ids=str,
)
def test_fit_is_the_published_algorithm(monkeypatch, loss, options):
    """Two epochs, replayed in float64. It fails on a softmax taken before sampling or twice, a
    wrong BPR-max or a fixed lambda, a stale reset mask, an accumulator that does not start at 0,
    decay, clipping, missing momentum, another optimiser, and an embedding that is not shared."""
    weights, steps = spy_on_steps(monkeypatch)
    recipe = {"epochs": 2, "batch_size": 3, "lr": 0.07, "momentum": 0.3, "negatives": 2}
    rec = fastrec.fit("gru4rec", LOG, loss=loss, alpha=0.4, **QUICK | STILL | recipe | options)
    squares, moves = ({name: torch.zeros_like(x) for name, x in weights.items()} for _ in range(2))
    layers, logs, states = options.get("layers", 1), torch.from_numpy(rec.counts).log(), {}
    for step, _ in steps:
        total, columns = 0, torch.cat([step.target, step.negatives])
        shift = torch.cat([logs[step.target], 0.4 * logs[step.negatives]]) * options.get("log_q", 0)
        for i, (item, lane) in enumerate(zip(step.items, step.lane.tolist(), strict=True)):
            before = torch.zeros(layers, 6).double() if step.reset[i] else states[lane]
            after = by_the_paper(weights, item, before)
            states[lane] = [x.detach() for x in after]
            r = (weights["output.weight"] @ after[-1] + weights["output.bias"])[columns] - shift
            r = r.where(r > 0, options["elu"] * r.expm1()) if options.get("elu") else r
            r = r.tanh() if options.get("tanh") else r
            others, strength = torch.cat([r[:i], r[i + 1 :]]), options.get("regularization", 0)
            total += defined(loss, r[i], others, strength) / 3 if len(others) else 0 * r[i]
        touched = {"output.bias": columns, "embedding": step.items}
        touched["output.weight"] = torch.cat(
            [columns, step.items[: 3 * ("embedding" not in weights)]]
        )
        grads = torch.autograd.grad(total, list(weights.values()))
        for (name, x), g in zip(weights.items(), grads, strict=True):
            rows = touched[name].unique() if name in touched else ...
            squares[name] += g**2
            moves[name][rows] = (0.3 * moves[name] - 0.07 * g / (squares[name] + 1e-6).sqrt())[rows]
            x.data[rows] += moves[name][rows]
    for name, x in rec.model.named_parameters():
        assert_close(x, weights[name], floor=2)


@pytest.mark.parametrize("lanes", [1, 2, 100])
def test_epochs_are_whole_at_any_batch_size_and_the_rate_does_not_decay(monkeypatch, lanes):
    steps = spy_on_steps(monkeypatch)[1]
    fastrec.fit("gru4rec", LOG, preset="diginetica", epochs=3, batch_size=lanes, lr=0.02, **QUICK)
    assert sum(len(step.target) for step, _ in steps) == 3 * (LOG.events - len(LOG))
    assert max(len(step.target) for step, _ in steps) == min(lanes, 5)
    assert {(len(step.negatives), lr) for step, lr in steps} == {(2048, 0.02)}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_session_is_served_from_a_zero_state_by_inner_product(shape):
    rec = fastrec.fit("gru4rec", LOG, epochs=2, **QUICK, **shape)
    weights, live, asked = in_float64(rec.model), rec.live(), [*SESSIONS, SESSIONS[0] * 20]
    rows = []
    for name, session in enumerate(asked):
        states = torch.zeros(shape.get("layers", 1), 6).double()
        for item in session:
            states = by_the_paper(weights, rec.vocabulary.ids.index(item), states)
            live.add(name, item)
            live.recommend([name])
        rows.append(weights["output.weight"] @ states[-1] + weights["output.bias"])
    best, ids = torch.stack(rows).topk(4), np.array(rec.vocabulary.ids)
    for out in (rec.recommend(asked, 4), live.recommend(range(len(asked)), 4)):
        assert out.items == ids[best.indices].tolist()
        assert_close(torch.tensor(out.scores), best.values)
    products = rec.session_vectors(asked) @ rec.item_vectors()[1].T
    assert_close(torch.from_numpy(products), torch.stack(rows))


def test_evaluation_resets_states_and_skips_unknown_items():
    rec = fastrec.fit("gru4rec", LOG, epochs=2, **QUICK)
    sessions = [[0, "?", 2, "?"], *(x for x in SESSIONS if len(x) > 1)]
    cases = [(s[:t], s[t]) for s in sessions for t in range(1, len(s))]
    lists = rec.recommend([[x for x in prefix if x != "?"] for prefix, _ in cases], 3).items
    ranks = [1 / (x.index(t) + 1) for x, (_, t) in zip(lists, cases, strict=True) if t in x]
    result = rec.evaluate(Sessions.from_lists(sessions), 3)
    assert result["mrr@3"] == pytest.approx(sum(ranks) / len(cases))
    assert result["unknown_targets"] == 2


@pytest.mark.parametrize(("on_input", "on_state"), [(0.2, 0), (0, 0.2), (0.7, 0.1)])
def test_each_dropout_drops_its_own_share(monkeypatch, on_input, on_state):
    """The dropped state is the one that is scored and carried, and the output rows stay whole."""
    seen, cell, loss = {}, ops.gru_cell, ops.sampled_loss
    monkeypatch.setattr(ops, "gru_cell", lambda *x: cell(*seen.setdefault("cell", x)))
    monkeypatch.setattr(ops, "sampled_loss", lambda *x, **y: loss(*seen.setdefault("loss", x), **y))
    torch.manual_seed(0)
    model = GRU4Rec(8, width=999, embedding_dropout=on_input, dropout=on_state)
    step = next(iter(Lanes(LOG, 5)))
    model.loss(step)
    inputs, (state, table) = seen["cell"][0], seen["loss"][:2]
    assert (inputs == 0).float().mean() == pytest.approx(on_input, abs=0.03)
    assert (state == 0).float().mean() == pytest.approx(on_state, abs=0.03)
    assert_close(inputs, table[step.items] * (inputs != 0) / (1 - on_input))
    assert torch.equal(model.carried[0], state)
    assert table.data_ptr() == model.output.weight.data_ptr()
    assert torch.equal(model.eval().loss(step), model.loss(step))


@pytest.mark.parametrize("embedding", ["separate", "one-hot"])
def test_weights_start_uniform_for_each_gate_and_biases_at_zero(embedding):
    torch.manual_seed(0)
    for name, x in GRU4Rec(500, width=100, embedding=embedding).named_parameters():
        limit = 0 if "bias" in name else (6 / (200 if "cells" in name else 600)) ** 0.5
        assert x.abs().max().item() == pytest.approx(limit, rel=0.01)
        assert x.std().item() == pytest.approx(limit / 3**0.5, rel=0.02)


class LargestResult(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not function.is_view:
                self.entries = max(self.entries, (x._values() if x.is_sparse else x).numel())
        return result


@pytest.mark.parametrize(
    ("name", "options"),
    [("gru4rec", {}), ("gru4rec", SHAPES[2]), ("repeatnet", {}), ("repeatnet", {"tied": False})],
    ids=str,
)
def test_a_sampled_step_makes_nothing_as_large_as_the_catalog(name, options):
    log = Sessions(LOG.items, LOG.offsets, Vocabulary(range(20_000)))
    model = fastrec.models.MODELS[name](20_000, width=4, **options)
    recipe = Recipe(batch_size=4, negatives=30)
    optimizer, batches = model.optimizer(recipe), list(model.batches(log, recipe, 0))
    training.train_step(model, optimizer, batches[0], 0.01)
    with LargestResult() as largest:
        training.train_step(model, optimizer, batches[1], 0.01)
    assert 0 < largest.entries < 1000


def test_a_step_never_looks_at_a_value():
    """As a CUDA graph needs. Tensors on the meta device have no values to look at."""
    model, step = GRU4Rec(8, width=4, layers=2).to("meta"), next(iter(Lanes(LOG, negatives=3)))
    loss = model.loss(step.to("meta"))
    assert torch.autograd.grad(loss, model.cells[0].weight_ih)[0].shape == (12, 4)


@pytest.fixture(scope="module")
def logs():
    return simulate_shop(1500, 200).split_by_time("7d")


@pytest.mark.parametrize(
    "options",
    [
        *({"loss": loss} for loss in LOSSES),
        *({"preset": preset, "epochs": 4, "lr": 0.1} for preset in GRU4Rec.presets),
        {"precision": "bf16"},
        {"tanh": True},
    ],
    ids=str,
)
def test_it_learns_more_than_popularity(logs, options):
    options = {"width": 24, "negatives": 64, "batch_size": 128} | options
    rec = fastrec.fit("gru4rec", logs[0], **QUICK | options)
    popular = set(rec.recommend([[]], 20).items[0])
    hits = [x in popular for session in logs[1].to_dict().values() for x in session[1:]]
    assert rec.evaluate(logs[1])["recall@20"] > np.mean(hits) + 0.1


def test_defaults_learn_a_tiny_log():
    log = Sessions.from_lists([["a", "b", "c", "d"], ["b", "c", "d", "a"], ["x", "y", "x"]])
    out = fastrec.fit("gru4rec", log, progress=False).recommend([["a", "b"], ["x", "y"]], k=1)
    assert out.items == [["c"], ["x"]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_seed_fixes_the_model_and_a_file_keeps_it(tmp_path, shape):
    rec, same = (fastrec.fit("gru4rec", LOG, epochs=2, **QUICK, **shape) for _ in range(2))
    rec.save(tmp_path / "model")
    for other in (same, copy.deepcopy(rec), fastrec.load(tmp_path / "model", device="cpu")):
        assert other.recommend(SESSIONS) == rec.recommend(SESSIONS)
    batch = Batches(LOG)[0]
    assert_close(rec.model.topk(batch, 3)[0], rec.model(batch).topk(3).values)


def test_filters_and_similar_items():
    rec = fastrec.fit("gru4rec", LOG, epochs=1, **QUICK)
    out = rec.recommend([[0, 1, 2, 3]], exclude_seen=True, available=[0, 4, 5])
    assert sorted(out.items[0]) == [4, 5]
    table = rec.model.output.weight
    cosines = torch.cosine_similarity(table[:1], table[1:]).sort(descending=True).values
    assert_close(torch.tensor(rec.similar_items([0]).scores[0]), cosines)
    with pytest.raises(ValueError, match="repeat_bias"):
        rec.recommend([[0]], repeat_bias=1)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "hinge"},
        {"embedding": "none"},
        {"embedding_width": 4},
        {"layers": 0},
        {"dropout": 1},
        {"momentum": 1},
        {"negatives": -1},
        {"log_q": 2},
    ],
    ids=str,
)
def test_errors_name_the_cause(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fastrec.fit("gru4rec", LOG, **QUICK, **options)


def test_a_step_counts_only_its_real_targets(monkeypatch):
    shares, real = [], training.train_step
    monkeypatch.setattr(training, "train_step", lambda *x: shares.append(x[-2]) or real(*x))
    last = LOG.leave_last_out()[1]
    fastrec.fit("gru4rec", last, epochs=1, batch_size=4, **QUICK)
    assert 4 * sum(shares) == last.targets == 5


def test_the_carried_state_follows_the_model():
    model, step = GRU4Rec(8, width=4).eval(), next(iter(Lanes(LOG)))
    with torch.inference_mode():
        first = model.loss(step)
    model.loss(step).backward()
    assert_close(model.double().loss(step), first)
