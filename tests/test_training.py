"""Validation, early stopping and checkpoints."""

import pytest
import torch

import fastrec
from fastrec import training, validation
from fastrec.data import Batches, simulate_shop

TRAIN, VALID = simulate_shop(300, 80).split_by_time("14d")
QUICK = {"width": 16, "batch_size": 128, "progress": False, "device": "cpu"}
OVERFIT = QUICK | {"epochs": 40, "lr": 0.03, "dropout": 0.0, "patience": 2}


def same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def interrupt(monkeypatch, steps):
    left, real = iter(range(steps, -1, -1)), training.train_step

    def step(*arguments):
        if not next(left, 1):
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(training, "train_step", step)


def test_it_stops_early_and_keeps_the_best_weights(monkeypatch, tmp_path):
    rec = fastrec.fit("sasrec", TRAIN, valid=VALID, **OVERFIT)
    scores = [x["ndcg@20"] for x in rec.history]
    assert len(scores) < 40
    assert rec.evaluate(VALID)["ndcg@20"] == scores[-3] == max(scores)
    steps = len(rec.model.batches(TRAIN, fastrec.models.Recipe(batch_size=128), 0))
    interrupt(monkeypatch, steps * (len(scores) - 1) + 2)
    with pytest.raises(KeyboardInterrupt):
        fastrec.fit("sasrec", TRAIN, valid=VALID, checkpoint=tmp_path / "c", **OVERFIT)
    same_weights(
        fastrec.fit("sasrec", TRAIN, valid=VALID, checkpoint=tmp_path / "c", **OVERFIT), rec
    )


@pytest.mark.parametrize("model", ["sasrec", "repeatnet"])
def test_going_on_keeps_the_start_if_that_validates_best(monkeypatch, tmp_path, model):
    rec = fastrec.fit(model, TRAIN, epochs=8, lr=0.01, **QUICK)
    harmful = {"lr": 3.0, "epochs": 2, "valid": VALID, "progress": False, "batch_size": 128}
    interrupt(monkeypatch, len(Batches(TRAIN, 128)) + 3)
    with pytest.raises(KeyboardInterrupt):
        fastrec.fit(rec, TRAIN, checkpoint=tmp_path / "c", **harmful)
    for checkpoint in (None, tmp_path / "c"):
        later = fastrec.fit(rec, TRAIN, checkpoint=checkpoint, **harmful)
        assert len(later.history) == 2
        same_weights(later, rec)


@pytest.mark.parametrize("valid", [True, 0.1, "7d"])
def test_a_part_of_train_validates_and_is_learnt_last(monkeypatch, valid):
    targets, real = [], training.train_step
    monkeypatch.setattr(
        training, "train_step", lambda *x: targets.append(len(x[2].target)) or real(*x)
    )
    rec = fastrec.fit("narm", TRAIN, valid=valid, epochs=2, **QUICK)
    held = rec.history[0]["cases"]
    assert held > 0
    assert sum(targets) == 2 * (TRAIN.targets - held) + held
    assert rec.vocabulary.ids == TRAIN.vocabulary.ids


def test_only_long_runs_validate_by_default(monkeypatch):
    monkeypatch.setattr(validation, "LARGE_LOG", 100)
    runs = {"epochs": 10}, {"epochs": 9}, {"epochs": 10, "preset": "paper"}
    assert ["cases" in fastrec.fit("narm", TRAIN, **QUICK, **x).history[0] for x in runs] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("repeatnet", {}),
        ("repeatnet", {"negatives": 16}),
        ("gru4rec", {"momentum": 0.2}),
        ("preprec", {"valid": True}),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(monkeypatch, tmp_path, model, options):
    options = QUICK | options | {"epochs": 3, "batch_size": 64}
    whole, steps, real = fastrec.fit(model, TRAIN, **options), [], training.train_step
    interrupt(monkeypatch, int(1.7 * TRAIN.targets / 64) + 20 * (model == "gru4rec"))
    with pytest.raises(KeyboardInterrupt):
        fastrec.fit(model, TRAIN, checkpoint=tmp_path / "c", **options)
    assert 1 <= len(fastrec.load(tmp_path / "c").history) <= 2
    monkeypatch.setattr(training, "train_step", lambda *x: steps.append(x[4]) or real(*x))
    same_weights(fastrec.fit(model, TRAIN, checkpoint=tmp_path / "c", **options), whole)
    assert steps[0] > 0.3


def test_a_checkpoint_serves_only_its_own_run(tmp_path):
    options = QUICK | {"checkpoint": tmp_path / "c", "epochs": 2}
    rec = fastrec.fit("sasrec", TRAIN, **options)
    longer = fastrec.fit("sasrec", TRAIN, **options | {"epochs": 4})
    same_weights(longer, fastrec.fit("sasrec", TRAIN, epochs=4, **QUICK))
    for log, change, cause in (
        (VALID, {}, "the log"),
        (TRAIN, {"lr": 0.1}, "lr"),
        (TRAIN, {}, "epochs"),
    ):
        with pytest.raises(ValueError, match=f"differs in.* {cause}"):
            fastrec.fit("sasrec", log, **options | change)
    rec.save(tmp_path / "c")
    with pytest.raises(ValueError, match="not a checkpoint"):
        fastrec.fit("sasrec", TRAIN, **options)


def test_going_on_keeps_what_was_learnt():
    rec = fastrec.fit("repeatnet", TRAIN, **QUICK)
    later = fastrec.fit(rec, VALID, progress=False)
    assert later.evaluate(TRAIN)["mrr@20"] > 0.9 * rec.evaluate(TRAIN)["mrr@20"]
    assert later.evaluate(VALID)["mrr@20"] > rec.evaluate(VALID)["mrr@20"]
    with pytest.raises(ValueError, match="keeps its width"):
        fastrec.fit(rec, VALID, width=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpiont": "c"}, "did you mean 'checkpoint'"),
        ({"window": 10**6}, "limited to"),
        ({"valid": 2}, "share"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        fastrec.fit("sasrec", TRAIN, **options)
