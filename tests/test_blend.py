"""Blends, and the sampled protocol."""

import copy

import numpy as np
import pytest
import torch

import fastrec
from fastrec.data import simulate_shop
from fastrec.data.rivals import draw_rivals
from fastrec.evaluation import Cases
from fastrec.models import blend
from fastrec.request import checked_request
from tests.test_serving import assert_same

QUICK = {"width": 8, "epochs": 1, "lr": 0.01, "progress": False, "device": "cpu"}
TRAIN, TEST = simulate_shop(500, 80).leave_last_out()
IDS = TRAIN.vocabulary.ids
SESSIONS = [IDS[:2], IDS[10:30], [IDS[3], "?", IDS[3]]]
OPTIONS = {
    "repeatnet": {"window": 3},
    "gru4rec": {"negatives": 9},
    "sasrec": {"window": 6},
    "preprec": {"window": 4},
}


@pytest.fixture(scope="module")
def members():
    return [fastrec.fit(name, TRAIN, **QUICK, **options) for name, options in OPTIONS.items()]


def dense(rec):
    out = rec.recommend(SESSIONS, len(IDS))
    rows = [dict(zip(*x, strict=True)) for x in zip(out.items, out.scores, strict=True)]
    return np.array([[row[id_] for id_ in IDS] for row in rows])


def test_a_blend_is_the_weighted_sum_of_standard_scores(members, tmp_path):
    rec, scores = (
        fastrec.blend(members, weights=[1, 2, 3, 4]),
        np.stack([dense(x) for x in members], 2),
    )
    expected = (
        (scores - scores.mean(1, keepdims=True))
        / scores.std(1, keepdims=True)
        @ [0.1, 0.2, 0.3, 0.4]
    )
    np.testing.assert_allclose(dense(rec), expected, atol=1e-4)
    out = rec.recommend(
        SESSIONS, candidates=[IDS[40:46] * 2] * 3, exclude=[IDS[40:41]] * 3, available=IDS[:45]
    )
    np.testing.assert_allclose(out.scores, -np.sort(-expected[:, 41:45]), atol=1e-4)
    fastrec.blend([rec, members[0]], weights=[1, 0]).save(tmp_path / "model")
    nested, live = fastrec.load(tmp_path / "model", device="cpu"), rec.live()
    assert nested.recommend(SESSIONS, 5).items == rec.recommend(SESSIONS, 5).items
    live.add("a", SESSIONS[1])
    assert_same(
        live.recommend(["a"], exclude_seen=True), rec.recommend(SESSIONS[1:2], exclude_seen=True)
    )


def test_shortlists_pass_the_filters_first(members, monkeypatch):
    monkeypatch.setattr(blend, "SHORTLIST", 1)
    out = fastrec.blend(members[:2], weights=[1, 1]).recommend(SESSIONS, 2, available=IDS[-2:])
    assert [set(x) for x in out.items] == [set(IDS[-2:])] * 3


@pytest.mark.parametrize("protocol", [{}, {"negatives": 20}, {"exclude_seen": True}], ids=str)
def test_the_chosen_weights_are_the_best_on_the_validation_log(members, protocol):
    pair = members[::3]
    chosen = fastrec.blend(pair, valid=TEST, **protocol).evaluate(TEST, 10, **protocol)["ndcg@10"]
    tried = [
        fastrec.blend(pair, weights=[w, 4 - w]).evaluate(TEST, 10, **protocol) for w in range(5)
    ]
    assert chosen >= max(x["ndcg@10"] for x in tried) - 1e-9


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: fastrec.blend(x[:1], valid=TEST), "2 to 8"),
        (lambda x: fastrec.blend(x[0], valid=TEST), "list of recommenders"),
        (lambda x: fastrec.blend(x), "either valid"),
        (lambda x: fastrec.blend(x, weights=[1, -1, 1, 1]), "weights must be 4"),
        (
            lambda x: fastrec.blend([x[0], x[3].transfer(simulate_shop(9, 9))], valid=TEST),
            "catalogs",
        ),
        (lambda x: fastrec.blend(x, weights=[1] * 4).item_vectors(), "no vectors"),
        (lambda x: x[0].evaluate(TEST, negatives=0), "negatives"),
        (lambda x: x[0].evaluate(TEST, negatives=5, sampling="popular"), "'popularity'"),
    ],
)
def test_errors_name_the_cause(members, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(members)


@pytest.mark.parametrize("member", range(4), ids=list(OPTIONS))
@pytest.mark.parametrize("sampling", ["uniform", "popularity"])
def test_sampled_evaluation_ranks_the_target_among_strangers(members, member, sampling):
    rec, sessions, ranks = members[member], list(TEST.to_dict().values()), []
    cases = Cases(TEST, rec.vocabulary, rec.counts, 9, sampling, 3)
    request = checked_request(rec.vocabulary, [], 3, {"batch_size": 999})
    [(events, _, filters)] = cases.batches(members[0].model, request, torch.device("cpu"))
    rows, lists = (
        TEST.offsets.searchsorted(events) - 1,
        rec.vocabulary.take(filters.candidates.numpy()).tolist(),
    )
    times = [TEST.times[TEST.offsets[s] : e] for s, e in zip(rows, events, strict=True)]
    out = rec.recommend(
        [sessions[s][:-1] for s in rows], candidates=lists, times=times, at=TEST.times[events]
    )
    for s, (target, *others), best, scores in zip(rows, lists, out.items, out.scores, strict=True):
        assert target == sessions[s][-1]
        assert len(set(others) - set(sessions[s])) == 9
        gaps = np.array(scores) - scores[best.index(target)]
        ranks.append([(gaps > -1e-5).sum(), 1 + (gaps > 1e-5).sum()])  # the worst and best of a tie
    result = rec.evaluate(TEST, 3, negatives=9, sampling=sampling, seed=3, batch_size=17)
    low, high = np.where(np.array(ranks) <= 3, 1 / np.array(ranks), 0).sum(0) / TEST.targets
    assert high - 0.1 < low - 1e-9 < result["mrr@3"] < high + 1e-9


def test_constant_scores_do_no_better_than_chance(members):
    rec = copy.deepcopy(members[2])
    rec.model.embedding.weight.detach().zero_()
    assert rec.evaluate(TEST, 2, negatives=9)["recall@2"] == pytest.approx(0.2, abs=0.06)


def test_negatives_follow_their_weights_until_none_is_left():
    weights, rows = np.array([1e9, 1, 3, 0, 4.0]), 4000
    own = np.array([0], np.int32), np.zeros(rows, int), np.ones(rows, int)
    drawn = draw_rivals(
        *own, np.random.default_rng(0).integers(2**63, size=rows), weights, weights.cumsum(), 4
    )
    assert (np.sort(drawn) == [-1, 1, 2, 4]).all()
    np.testing.assert_allclose(
        np.bincount(drawn[:, 0]) / rows, [0, 1 / 8, 3 / 8, 0, 1 / 2], atol=0.03
    )


def test_blend_supports_models_without_parameters():
    log = fastrec.Sessions.from_lists([list("abab"), list("ac")])
    members = [fastrec.fit(name, log, progress=False) for name in ("pop", "item-knn")]
    blend = fastrec.blend(members, weights=[1, 0])
    assert blend.recommend([["c"]], k=3).items == [["a", "b", "c"]]
