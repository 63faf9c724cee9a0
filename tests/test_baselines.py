"""The baselines against their definitions, and what every model must do."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

import fastrec
from fastrec import Sessions
from fastrec.data import Batches, simulate_shop
from fastrec.models import MODELS, NARM

TRAIN, TEST = simulate_shop(600, 60).split_by_time("7d")
LISTS = list(TRAIN.to_dict().values())
COUNTS = Counter(item for session in LISTS for item in session)


def knn(session, item):
    last = session[-1]
    if shared := (item != last) * sum(item in x and last in x for x in LISTS):
        return shared / math.sqrt((COUNTS[item] + 20) * (COUNTS[last] + 20))
    return -2 if item == last else -1 / (COUNTS[item] + 1)


DEFINITIONS = {
    "pop": lambda session, item: COUNTS[item],
    "session-pop": lambda session, item: session.count(item) + COUNTS[item] / (COUNTS[item] + 1),
    "item-knn": knn,
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("k", [3, 100])
def test_counting_models(name, k):
    rec, sessions = fastrec.fit(name, TRAIN), LISTS[:8]
    stock = TRAIN.vocabulary.ids[::2]
    for options in ({}, {"exclude_seen": True, "available": stock}, {"candidates": [stock] * 8}):
        out = rec.recommend(sessions, k, **options)
        for session, items, scores in zip(sessions, out.items, out.scores, strict=True):
            allowed = set(stock if options else COUNTS) - set(session * ("available" in options))
            best = sorted((DEFINITIONS[name](session, x) for x in allowed), reverse=True)[:k]
            assert scores == pytest.approx(best)
            assert scores == pytest.approx([DEFINITIONS[name](session, x) for x in items])


def test_recent_pop_counts_only_earlier_periods():
    rec, day = fastrec.fit("recent-pop", TRAIN, period="1d", discount=0.5), 86_400 * 10**9
    days = TRAIN.times // day
    for today, at in ((days.max() + 1, None), (days.max() - 9, int(days.max() - 9) * 86_400 + 5)):
        weights = (days < today) * 0.5 ** (today - 1.0 - days).clip(0)
        expected = np.log(np.sort(np.bincount(TRAIN.items, weights))[::-1][:5])
        assert rec.recommend(LISTS[:1], 5, at=at).scores[0] == pytest.approx(expected, abs=1e-5)


def test_narm_is_the_papers():
    torch.manual_seed(0)
    model, batch = (
        NARM(60, width=5, state_width=7, window=4).eval(),
        Batches(TRAIN, 20, window=4)[0],
    )
    found, model = model(batch), model.double()
    gru = torch.nn.GRU(5, 7).double()
    gru.load_state_dict(model.gru.state_dict())
    layer, table = model.attention, model.embedding.weight
    for row, stop in enumerate(batch.stop.tolist()):
        first = max(x for x in batch.offsets.tolist() if x < stop)
        states = gru(table[batch.items[first:stop]])[0][-4:]
        weights = (2 * (layer.query(states[-1]) + layer.key(states))).sigmoid() @ layer.vector[0]
        expected = table @ model.output(torch.cat([weights @ states, states[-1]]))
        torch.testing.assert_close(found[row].double(), expected, rtol=1e-4, atol=1e-5)


def options_of(name, log):
    options = {"epochs": 2, "batch_size": 128, "progress": False, "device": "cpu"}
    if name == "isrec":
        pytest.importorskip("duckdb")
        table = {"item": log.vocabulary.ids, "tags": [x[:-4] for x in log.vocabulary.ids]}
        options["items"] = pytest.importorskip("pandas").DataFrame(table)
    return options


@pytest.mark.parametrize("name", MODELS)
def test_every_model_serves_live_saves_and_goes_on(name, tmp_path):
    rec = fastrec.fit(name, TRAIN, **options_of(name, TRAIN))
    assert rec.evaluate(TEST, 5)["recall@5"] > 5 / 60
    rec.save(tmp_path / "m")
    rec, out, live = (
        fastrec.load(tmp_path / "m", device="cpu"),
        rec.recommend(LISTS[:3], 5),
        rec.live(),
    )
    assert rec.recommend(LISTS[:3], 5) == out
    live.add("s", LISTS[0])
    assert live.recommend(["s"], 5).scores[0] == pytest.approx(out.scores[0], abs=1e-4)

    newer = Sessions.from_lists([[LISTS[0][0], "fresh-000", "fresh-001"]] * 300)
    newer.times = TRAIN.times.max() + 3600 * 10**9 * (1 + np.arange(900) // 30)
    if name == "item-knn":
        with pytest.raises(ValueError, match="whole log"):
            fastrec.fit(rec, newer)
        return
    later = fastrec.fit(rec, newer, epochs=8, batch_size=32, progress=False, device="cpu")
    assert later.vocabulary.ids == [*rec.vocabulary.ids, "fresh-000", "fresh-001"]
    assert later.counts.sum() == TRAIN.events + 900
    assert "fresh-001" in later.recommend([[LISTS[0][0], "fresh-000"]], 6).items[0]
    assert rec.recommend(LISTS[:3], 5) == out


def test_a_constant_model_is_no_better_than_chance_and_nan_is_an_error():
    random = np.random.default_rng(0)
    log = Sessions.from_lists([*(random.geometric(0.3, (500, 4)).tolist()), range(400)])
    rec = fastrec.fit("sasrec", log, epochs=1, width=4, progress=False)
    with torch.no_grad():
        rec.model.embedding.weight.zero_()
    assert rec.evaluate(log)["recall@20"] == pytest.approx(20 / 400, abs=0.02)
    assert rec.evaluate(log, 400)["mrr@400"] < 0.03
    with torch.no_grad():
        rec.model.embedding.weight.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        rec.evaluate(log)


def test_intervals_repeats_and_coverage():
    rec = fastrec.fit("pop", Sessions.from_lists([list("aaabbcd")]))
    result = rec.evaluate(Sessions.from_lists([list("aaa"), list("bb"), list("cab")]), 1)
    errors = np.array([2, 0, 1]) - 0.6 * np.array([2, 1, 2])
    assert result["recall@1_ci"] == pytest.approx(1.96 * math.sqrt(1.5 * errors @ errors) / 5)
    assert [result[x] for x in ("repeat_ratio", "recommended_repeats", "coverage")] == [
        0.6,
        0.6,
        0.25,
    ]


def test_compare(tmp_path):
    log = Sessions.from_lists(LISTS)
    result = fastrec.compare(log, k=5, epochs=2, progress=False, **{"sasrec.width": 8})
    assert set(result.skipped) == {"preprec", "recent-pop", "isrec"}
    assert set(result.results) == set(MODELS) - set(result.skipped)
    train, test = fastrec.prepare(log)
    assert fastrec.fit("pop", train).evaluate(test, 5).items() <= result.results["pop"].items()
    assert result.best.name == max(result.results, key=lambda x: result.results[x]["ndcg@5"])
    assert str(result).splitlines()[1].startswith(result.best.name)
    with pytest.raises(ValueError, match="did you mean 'epochs'"):
        fastrec.compare(log, epoch=1)
    pytest.importorskip("matplotlib")
    result.plot(tmp_path / "models.svg")
    assert "item-knn" in (tmp_path / "models.svg").read_text()
