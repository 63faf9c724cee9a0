"""fit, recommend, evaluate, save and load."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import fastrec
from fastrec import Sessions, storage
from fastrec.data import simulate_shop

QUICK = {
    "width": 16,
    "window": 5,
    "epochs": 2,
    "batch_size": 128,
    "lr": 0.01,
    "progress": False,
    "device": "cpu",
}
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def logs():
    return simulate_shop(1200, 200).split_by_time("7d")


@pytest.fixture(scope="module")
def rec(logs):
    return fastrec.fit("repeatnet", logs[0], valid=logs[1], **QUICK)


def test_it_learns(rec, logs):
    assert rec.history[1]["loss"] < rec.history[0]["loss"]
    assert rec.history[1]["recall@20"] == rec.evaluate(logs[1])["recall@20"] > 0.7


@pytest.mark.parametrize(
    "options", [{"preset": "paper"}, {"precision": "bf16"}, {"mode_warmup": 0.55}], ids=str
)
def test_other_recipes_learn(logs, options):
    assert (
        fastrec.fit("repeatnet", logs[0], **QUICK, **options).evaluate(logs[1])["new_recall@20"]
        > 0.2
    )


def test_defaults_learn_a_tiny_log():
    log = Sessions.from_lists([["a", "b", "c", "d"], ["b", "c", "d", "a"], ["x", "y", "x"]])
    out = fastrec.fit("repeatnet", log, progress=False).recommend([["a", "b"], ["x", "y"]], k=1)
    assert out.items == [["c"], ["x"]]


def test_the_seed_fixes_the_weights_and_spares_the_callers_state(rec, logs):
    state = torch.get_rng_state()
    same, other = (fastrec.fit("repeatnet", logs[0], seed=seed, **QUICK) for seed in np.arange(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(same.model.embedding.weight, rec.model.embedding.weight)
    assert not torch.equal(other.model.embedding.weight, rec.model.embedding.weight)


@pytest.mark.parametrize("batch_size", [1, 7, 1024])
def test_evaluate_scores_the_lists_that_recommend_serves(rec, logs, batch_size):
    popular = rec.recommend([[]], 1).items[0][0]
    sessions = [*logs[1].to_dict().values()][:30]
    sessions += [["?", popular, "?", popular, "?"], ["?", "?"], [popular]]
    cases = [(s[:t], s[t]) for s in sessions for t in range(1, len(s))]
    lists = rec.recommend([prefix for prefix, _ in cases], k=5).items
    result = rec.evaluate(Sessions.from_lists(sessions), k=5, batch_size=batch_size)
    for group, wanted in (("", (True, False)), ("repeat_", (True,)), ("new_", (False,))):
        ranks = [
            best.index(target) + 1 if target in best else math.inf
            for (prefix, target), best in zip(cases, lists, strict=True)
            if (target in prefix) in wanted
        ]
        assert result[f"{group}cases"] == len(ranks)
        gains = {
            "recall": math.isfinite,
            "mrr": lambda r: 1 / r,
            "ndcg": lambda r: 1 / math.log2(r + 1),
        }
        for name, gain in gains.items():
            assert result[f"{group}{name}@5"] == pytest.approx(sum(map(gain, ranks)) / len(ranks))
    assert result["unknown_targets"] == sum(target not in rec.vocabulary.ids for _, target in cases)


def test_leave_last_out_scores_only_last_events(rec, logs):
    sessions = [s for s in logs[0].to_dict().values() if len(s) > 1][:50]
    lists = rec.recommend([s[:-1] for s in sessions], k=3).items
    result = rec.evaluate(Sessions.from_lists(sessions).leave_last_out()[1], k=3)
    assert result["cases"] == 50
    assert result["recall@3"] == sum(s[-1] in x for s, x in zip(sessions, lists, strict=True)) / 50


def test_a_list_does_not_depend_on_its_batch(rec):
    ids = rec.vocabulary.ids
    alone, together = rec.recommend([ids[:2]]), rec.recommend([ids[:70], ids[:2], ids[3:4]])
    assert alone.items[0] == together.items[1]
    assert alone.scores[0] == pytest.approx(together.scores[1], abs=1e-5)


def test_unknown_and_empty_sessions(rec):
    ids = rec.vocabulary.ids
    out = rec.recommend([[ids[0], "?"], [], ["?"], [ids[0]]], k=10**9)
    assert (out.unknown, out.popular) == ([1, 0, 1, 0], [False, True, True, False])
    assert out.items[0][:20] == out.items[3][:20]
    assert out.items[1][0] == ids[rec.counts.argmax()]
    for items, scores in zip(out.items, out.scores, strict=True):
        assert sorted(items) == sorted(ids)
        assert sum(map(math.exp, scores)) == pytest.approx(1, abs=1e-5)
    assert rec.recommend([]).items == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": "RepeatNet"}, "did you mean 'repeatnet'"),
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"preset": "best"}, "preset"),
        ({"epochs": 0}, "epochs"),
        ({"seed": None}, "seed"),
        ({"width": 1.5}, "width"),
        ({"dropout": 1}, "dropout"),
        ({"precision": "fp8"}, "precision"),
        ({"device": "abacus"}, "device"),
        ({"train": Sessions.from_lists([])}, "train is empty"),
        ({"train": Sessions.from_lists([[1], [2]])}, "train has no session of two"),
        ({"valid": [[1, 2]]}, "valid must be a Sessions"),
        ({"lr": 1e38, "preset": "paper"}, "the loss is"),
    ],
)
def test_fit_names_the_cause(logs, arguments, cause):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=cause):
        fastrec.fit(**{"model": "repeatnet", "train": logs[0]} | QUICK | arguments)


def test_nan_scores_are_an_error(logs):
    rec = fastrec.fit("repeatnet", logs[1], **QUICK)
    rec.model.output.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        rec.evaluate(logs[1])


def test_save_and_load_keep_ids_and_scores(tmp_path):
    ids = [0, "007", "7", 7, "NA", 2**53 + 1, "é\n"]
    rec = fastrec.fit("repeatnet", Sessions.from_lists([ids]), repeat=False, **QUICK)
    rec.save(tmp_path / "model")
    loaded = fastrec.load(tmp_path / "model", device="cpu")
    assert loaded.vocabulary.ids == ids
    assert loaded.recommend([ids[:3], []]) == rec.recommend([ids[:3], []])
    assert loaded.history == rec.history


def test_a_failed_save_leaves_the_old_file(rec, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(storage, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        rec.save(tmp_path / "model")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-100], "damaged"),
        (lambda data: data[:-1] + b"!", "checksum"),
        (lambda data: data.replace(b'format":"2"', b'format":"9"'), "newer"),
        (lambda data: b"session,item\n", "not a fastrec model"),
    ],
)
def test_bad_files_are_refused_by_name(rec, tmp_path, spoil, cause):
    path = tmp_path / "shop.fastrec"
    rec.save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"shop.fastrec.*{cause}"):
        fastrec.load(path)


def test_every_model_has_a_stored_file():
    assert {f"{x}-2.fastrec" for x in fastrec.models.MODELS} <= {x.name for x in FIXTURES.iterdir()}


@pytest.mark.parametrize("name", sorted(x.stem for x in FIXTURES.glob("*.fastrec")))
def test_files_of_every_format_still_open(name):
    stored = json.loads((FIXTURES / "recommendations.json").read_text())[name]
    out = fastrec.load(FIXTURES / f"{name}.fastrec", device="cpu").recommend([stored["session"]])
    assert out.items[0] == stored["items"]
    assert out.scores[0] == pytest.approx(stored["scores"], abs=1e-4)
