import copy

import numpy as np
import pytest
import torch

import fastrec
from fastrec import Sessions, training
from fastrec.data import Batches, simulate_shop
from fastrec.models import Recipe, RepeatNet, base
from tests.oracle import assert_close

SESSIONS = [[0, 1, 2, 1, 1, 3, 4, 0], [5, 5], [6, 2, 7]]


def build(**options):
    torch.manual_seed(0)
    model = RepeatNet(9, width=6, window=4, **options).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7 if parameter.dim() > 1 else 0.1)
    if model.trend is not None:
        model.trend.counts.uniform_(0, 5)
    return model, Batches(Sessions.from_lists(SESSIONS), window=4)[0]


def by_the_paper(model, prefix, repeat, attention):
    """The paper's equations for one prefix: the next item's distribution, and the gate."""
    width, gru = 6, model.gru
    states = [torch.zeros(width).double()]
    for x in model.embedding.weight[prefix]:
        inward = (gru.weight_ih_l0 @ x + gru.bias_ih_l0).split(width)
        carried = (gru.weight_hh_l0 @ states[-1] + gru.bias_hh_l0).split(width)
        r, z = (inward[0] + carried[0]).sigmoid(), (inward[1] + carried[1]).sigmoid()
        states.append(z * states[-1] + (1 - z) * (inward[2] + r * carried[2]).tanh())
    last, states, prefix = states[-1], torch.stack(states[1:][-4:]), torch.tensor(prefix[-4:])

    def weights(head):
        W, U = (x.weight.split(width)[head] for x in (model.attention.query, model.attention.key))
        return ((W @ last + states @ U.T).tanh() @ model.attention.vector[head]).softmax(0)

    scores = model.output.weight @ torch.cat([last, weights(0) @ states if attention else last])
    if not repeat:
        return scores.softmax(0), None
    gate = (model.gate.weight @ (weights(1) @ states if attention else last)).softmax(0)
    again = torch.zeros(9).double().index_add(0, prefix, weights(-1))
    return gate[0] * again + gate[1] * scores.index_fill(0, prefix, -torch.inf).softmax(0), gate


@pytest.mark.parametrize("attention", [True, False])
@pytest.mark.parametrize("repeat", [True, False])
def test_the_paper_and_its_ablations(repeat, attention):
    model, batch = build(
        tied=False,
        cues=False,
        trend=False,
        repeat=repeat,
        attention=attention,
        mode_loss=0.5 * repeat,
    )
    truth, rows, expected = copy.deepcopy(model).double(), [], 0
    for prefix, target in [(s[:t], s[t]) for s in SESSIONS for t in range(1, len(s))]:
        probabilities, gate = by_the_paper(truth, prefix, repeat, attention)
        rows.append(probabilities)
        expected -= probabilities[target].log()
        expected -= 0.5 * gate[int(target not in prefix[-4:])].log() if repeat else 0
    assert_close(model(batch).exp(), torch.stack(rows))
    assert torch.equal(model.topk(batch, 3)[1], torch.stack(rows).topk(3).indices)
    loss = model.loss(batch)
    assert_close(loss, expected / len(rows))
    loss.backward()
    (expected / len(rows)).backward()
    for actual, true in zip(model.parameters(), truth.parameters(), strict=True):
        assert_close(actual.grad, true.grad, floor=0.1)


@pytest.mark.parametrize("options", [{}, {"repeat": False}, {"attention": False}], ids=str)
def test_the_tied_model_trains_on_the_distribution_that_it_serves(options):
    model, batch = build(**options)
    log_probs = copy.deepcopy(model).double()(batch)
    assert_close(log_probs.exp().sum(1), torch.ones(len(log_probs)))
    assert_close(model.loss(batch), torch.nn.functional.nll_loss(log_probs, batch.target))
    assert_close(model.topk(batch, 3)[0], log_probs.topk(3).values)


def test_warm_up_trains_only_through_the_gate():
    model, batch = build(tied=False, mode_warmup=0.5)
    model.loss(batch, progress=0.25).backward()
    assert model.gate.weight.grad.any()
    assert model.output.weight.grad is None
    model.loss(batch, progress=0.5).backward()
    assert model.output.weight.grad.any()


@pytest.mark.parametrize("options", [{}, {"tied": False}, {"repeat": False}], ids=str)
def test_sampling_every_other_item_once_gives_the_full_loss(options):
    """Which needs the history masked among the negatives."""
    model, batch = build(**options)
    for row, target in enumerate(batch.target.tolist()):
        one, negatives = batch.rows(slice(row, row + 1)), [x for x in range(9) if x != target]
        full = model.loss(one)
        sampled = model.loss(one._replace(negatives=torch.tensor(negatives), log_q=torch.ones(9)))
        assert_close(sampled, full)
        both = (
            torch.autograd.grad(x, list(model.parameters()), materialize_grads=True)
            for x in (sampled, full)
        )
        for actual, true in zip(*both, strict=True):
            assert_close(actual.to_dense(), true, floor=1)


def test_sampled_training_comes_close_to_the_full_softmax():
    train, test = simulate_shop(1200, 200).split_by_time("7d")
    quick = {"width": 24, "epochs": 3, "lr": 0.01, "progress": False, "device": "cpu"}
    full, sampled = (
        fastrec.fit("repeatnet", train, negatives=n, **quick).evaluate(test) for n in (0, 64)
    )
    assert sampled["new_recall@20"] > full["new_recall@20"] - 0.05 > 0.4


def test_the_trend_counts_earlier_batches_and_fades():
    model, log = RepeatNet(3, width=4), Sessions.from_lists([[0, 1, 0], [2, 1, 1]])
    model.trend.half_life.fill_(2)
    seen = [model.trend.counts.tolist() for _ in model.batches(log, Recipe(batch_size=2), None)]
    assert [*seen, model.trend.counts.tolist()] == [[0, 0, 0], [1, 1, 0], [0.5, 1.5, 1]]


@pytest.mark.parametrize(
    ("limits", "options", "drawn"),
    [
        ((10, 1000), {}, [2048, 2048, 2048, 0]),
        ((1000, 2000), {}, [0] * 4),
        ((10, 20), {}, [2048, 2048, 2048, 32_768]),
        ((10, 20), {"negatives": 5}, [5] * 4),
        ((10, 20), {"weight_decay": 0.1}, [0] * 4),
    ],
)
def test_warm_up_epochs_sample_and_take_the_oldest_first(monkeypatch, limits, options, drawn):
    monkeypatch.setattr(base, "SMALL_CATALOG", limits[0])
    monkeypatch.setattr(base, "LARGE_CATALOG", limits[1])
    log, batches, real = Sessions.from_lists(np.arange(30).reshape(-1, 2)), [], training.train_step
    log.times = -np.arange(15).repeat(2)
    monkeypatch.setattr(training, "train_step", lambda *x: batches.append(x[2]) or real(*x))
    fastrec.fit("repeatnet", log, epochs=4, width=4, progress=False, **options)
    assert [0 if x.negatives is None else len(x.negatives) for x in batches] == drawn
    assert batches[-1].target.tolist() == list(range(29, 0, -2))
