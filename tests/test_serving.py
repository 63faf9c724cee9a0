"""The options of recommend, similar items, vectors and live sessions."""

import copy
import math
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastrec
from fastrec import Sessions
from fastrec.data import Batches, lists, simulate_shop
from fastrec.models import Recipe

QUICK = {"width": 16, "window": 4, "epochs": 1, "lr": 0.01, "progress": False, "device": "cpu"}
LOG = simulate_shop(300, 60)
IDS = LOG.vocabulary.ids
SESSIONS = [IDS[:2], [], [IDS[3], "?", IDS[3], IDS[9]], ["?"], IDS[10:30]]


@pytest.fixture(scope="module")
def rec():
    return fastrec.fit("repeatnet", LOG, **QUICK)


def assert_same(actual, expected):
    assert (actual.unknown, actual.popular) == (expected.unknown, expected.popular)
    assert actual.items == expected.items
    for ours, theirs in zip(actual.scores, expected.scores, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("batch_size", [2, 1024])
@pytest.mark.parametrize(
    "options",
    [
        {"exclude_seen": True},
        {"exclude": [IDS[:1], IDS[:50], [], ["?"], IDS[::2]]},
        {"available": {*IDS[::3], "?"}},
        {"candidates": [IDS[:3], IDS[5:9], [], ["?", IDS[1]], IDS[25:35] * 2]},
        {"exclude_seen": True, "available": IDS[1:31], "exclude": [IDS[2:4]] * 5},
    ],
    ids=lambda options: "+".join(options),
)
def test_filters_strike_items_from_the_whole_ranking(rec, options, batch_size):
    whole, out = (
        rec.recommend(SESSIONS, 99),
        rec.recommend(SESSIONS, 5, batch_size=batch_size, **options),
    )
    for row, session in enumerate(SESSIONS):
        allowed = set(options.get("available", IDS)) & set(
            options.get("candidates", [IDS] * 5)[row]
        )
        allowed -= {*options.get("exclude", [[]] * 5)[row], *session * ("exclude_seen" in options)}
        kept = [x for x in zip(whole.items[row], whole.scores[row], strict=True) if x[0] in allowed]
        assert out.items[row] == [item for item, _ in kept[:5]]
        assert out.scores[row] == pytest.approx([score for _, score in kept[:5]], abs=1e-4)


def test_a_mask_stands_for_its_ids(rec):
    mask, expected = rec.vocabulary.mask(IDS[5:9]), rec.recommend(SESSIONS, available=IDS[5:9])
    assert rec.recommend(SESSIONS, available=mask) == expected
    assert rec.recommend(SESSIONS, available=torch.from_numpy(mask)) == expected
    assert rec.recommend(SESSIONS, available=[]).items == [[]] * 5


def test_filters_by_id(rec):
    pandas, log = pytest.importorskip("pandas"), Sessions.from_lists({"a": IDS[:1], "b": IDS[:2]})
    expected = rec.recommend(log, exclude=[[], IDS[:4]], available=IDS[2:9])
    flags = {id_: id_ in IDS[2:9] for id_ in IDS[:20]}
    for kind in (dict, pandas.Series):
        assert rec.recommend(log, exclude=kind({"b": IDS[:4]}), available=kind(flags)) == expected
    with pytest.raises(TypeError, match="one of its columns"):
        rec.recommend(log, available=pandas.DataFrame({"item": IDS}))
    with pytest.warns(UserWarning, match="no item that the model knows"):
        assert rec.recommend(log, available=["?"]).items == [[], []]


def test_the_fallback_lists_an_item_that_never_occurred(rec):
    twin = copy.copy(rec)
    twin.counts = np.where(np.arange(len(IDS)) == 3, 0, rec.counts)
    assert twin.recommend([[]], 99).items[0][-1] == IDS[3]
    assert rec.recommend([[]], 99).items[0][-1] != IDS[3]


def test_repeat_bias_shifts_the_odds_of_repeating(rec):
    def log_odds(bias):
        out = rec.recommend([IDS[:3]], candidates=[IDS[:3]], repeat_bias=bias)
        repeat = sum(map(math.exp, out.scores[0]))
        return math.log(repeat / (1 - repeat))

    assert log_odds(-1.5) - log_odds(0) == pytest.approx(-1.5, abs=1e-4)
    with pytest.raises(ValueError, match="repeat=False"):
        fastrec.fit("repeatnet", LOG, repeat=False, **QUICK).recommend([IDS], repeat_bias=1)


@pytest.mark.parametrize("options", [{"exclude_seen": True}, {"repeat_bias": -3}], ids=str)
def test_evaluate_takes_the_same_options(rec, options, monkeypatch):
    monkeypatch.setattr(lists, "MOST_PADDED", 50)
    monkeypatch.setattr(lists, "MOST_EVENTS", 30)
    sessions = [*[*LOG.to_dict().values()][:20], IDS[:9] * 2]
    cases = [(s[:t], s[t]) for s in sessions for t in range(1, len(s))]
    out = rec.recommend([prefix for prefix, _ in cases], 9, **options)
    hits = [target in best for (_, target), best in zip(cases, out.items, strict=True)]
    result = rec.evaluate(Sessions.from_lists(sessions), 9, **options)
    assert result["recall@9"] == np.mean(hits) > 0
    assert result["exclude_seen"] == (result["repeat_recall@9"] == 0) == ("exclude_seen" in options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": [IDS[0]]}, "each entry of exclude must be a list"),
        ({"candidates": [[], []]}, "each of 1 rows"),
        ({"available": IDS[0]}, "available must be a list"),
        ({"available": np.ones(3, bool)}, "mask"),
        ({"available": [1] * len(IDS)}, "only flags"),
        ({"available": {IDS[0]: 3}}, "True or False"),
        ({"exclude": {"stranger": []}}, "stranger"),
        ({"candidates": {}}, "no list for 0"),
        ({"repeat_bias": math.inf}, "repeat_bias"),
        ({"exclude_seen": "no"}, "exclude_seen"),
        ({"exclude_sen": True}, "exclude_sen"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_options_are_named(rec, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        rec.recommend([IDS[:1]], **options)


def test_results_as_a_table(rec):
    out = rec.recommend(
        Sessions.from_lists({"a": IDS[:1], "b": [], "c": []}), 2, exclude=[[], IDS, []]
    )
    assert out.to_table() == {
        "session": ["a", "a", "c", "c"],
        "rank": [1, 2, 1, 2],
        "item": out.items[0] + out.items[2],
        "score": out.scores[0] + out.scores[2],
        "popular": [False, False, True, True],
    }
    assert out.to_pandas().to_dict("list") == out.to_table()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_similar_items_and_vectors(preset):
    rec = fastrec.fit("repeatnet", LOG, preset=preset, **QUICK)
    ids, vectors = rec.item_vectors()
    units = vectors[:, : -1 if rec.options["trend"] else None].astype(float)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    order = np.argsort(-units @ units[4])
    out = rec.similar_items(["?", ids[4]], 3, exclude=[[], [ids[order[1]]]])
    assert (out.sessions, out.popular, out.unknown) == (["?", ids[4]], [True, False], [1, 0])
    assert out.items[1] == [ids[item] for item in order[2:5]]
    assert out.scores[1] == pytest.approx(units[order[2:5]] @ units[4], abs=1e-5)

    empty, query = rec.session_vectors([[], ids[:2]])
    best = [ids[item] for item in np.argsort(-vectors @ query) if item > 1]
    assert rec.recommend([ids[:2]], 5, exclude_seen=True).items[0] == best[:5]
    assert not empty.any()


@pytest.mark.parametrize("change", ["step", "data", "state_dict", "model", "double", "window"])
def test_serving_follows_the_weights(rec, change):
    rec = copy.deepcopy(rec)
    live, model = rec.live(), rec.model
    live.add("a", IDS[:9])
    before = live.recommend(["a"]), rec.similar_items(IDS[:1])
    other = fastrec.fit("repeatnet", LOG, seed=1, **QUICK).model
    if change == "step":
        model.loss(Batches(LOG, window=4)[0]).backward()
        model.optimizer(Recipe(lr=0.1)).step()
    elif change == "data":
        model.embedding.weight.data.copy_(other.embedding.weight)
    elif change == "state_dict":
        model.load_state_dict(other.state_dict(), assign=True)
    elif change == "model":
        rec.model = other
    elif change == "window":
        model.window = 7
    else:
        model.double()
    fresh = pickle.loads(pickle.dumps(rec))
    after = live.recommend(["a"]), rec.similar_items(IDS[:1])
    assert_same(after[0], fresh.recommend([IDS[:9]]))
    assert_same(after[1], fresh.similar_items(IDS[:1]))
    assert after[0] != before[0]
    assert after[1] != before[1] or change == "window"


@pytest.mark.parametrize(
    ("options", "incremental"),
    [({}, True), ({"preset": "paper"}, True), ({"attention": False}, True), ({}, False)],
    ids=str,
)
def test_live_equals_recommend_however_long_the_history(options, incremental, monkeypatch):
    rec = fastrec.fit("repeatnet", LOG, **QUICK, **options)
    monkeypatch.setattr(type(rec.model), "incremental", incremental)
    monkeypatch.setattr(lists, "MOST_EVENTS", 12)
    live, draw, histories = rec.live(), random.Random(0), {name: [] for name in range(5)}
    for turn in range(60):
        names = draw.choices(range(4), k=draw.choice([1, 1, 2, 20]))
        clicks = draw.choices([*IDS[:25], "?"], k=len(names))
        live.add(names, clicks)
        for name, click in zip(names, clicks, strict=True):
            histories[name].append(click)
        asked, how = draw.choices(range(5), k=3), {"k": 5, "exclude_seen": turn % 2 == 0}
        out = live.recommend(asked, **how)
        assert_same(out, rec.recommend([histories[name] for name in asked], **how))
        assert out.sessions == asked


def test_a_click_costs_one_step_and_a_session_one_window(rec):
    live, steps = rec.live(capacity=2), []
    with rec.model.gru.register_forward_hook(lambda _, __, states: steps.append(len(states))):
        for click in range(200):
            live.add(click // 20, IDS[click % 50])
            live.recommend([click // 20] * 2)
            live.recommend([click // 20])
    assert steps == [1] * 200
    assert len(live._states.values) <= 2 * (2 * QUICK["window"])


@pytest.mark.parametrize("kind", [lambda n: range(n), np.arange, torch.arange])
def test_session_ids_count_by_their_values(rec, kind):
    live = rec.live()
    live.add(kind(2), tuple(IDS[:2]))
    live.add(kind(2)[1], IDS[2])
    assert_same(live.recommend(kind(2)), rec.recommend([IDS[:1], IDS[1:3]]))


def test_the_least_recently_used_session_is_evicted(rec):
    live = rec.live(capacity=2)
    live.add(["a", "b"], IDS[:2])
    live.recommend(["b", "a", "never seen"])
    live.add(("shop", 7), IDS[2])
    assert ("a" in live, "b" in live, len(live), live.evicted) == (True, False, 2, 1)
    live.add("b", IDS[3])
    live.end(("shop", 7))
    live.end("never seen")
    assert_same(live.recommend(["a", "b", ("shop", 7)]), rec.recommend([[], IDS[3:4], []]))
    assert live.recommend([]).items == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda live: live.add(["a", "b"], IDS[0]), "2 sessions for 1 items"),
        (lambda live: live.add("a", [IDS[0], 1.5]), "item id"),
        (lambda live: live.add(["a", []], IDS[:2]), "session id"),
        (lambda live: live.add(("a", "b"), IDS[:2]), "a tuple could be"),
        (lambda live: live.recommend("a"), "list of session ids"),
    ],
)
def test_a_bad_live_call_records_nothing(rec, call, cause):
    live = rec.live()
    with pytest.raises((TypeError, ValueError), match=cause):
        call(live)
    assert len(live) == 0


def test_threads_share_a_model_that_is_in_training_mode(rec):
    rec = copy.deepcopy(rec)
    live, expected = rec.live(), [rec.recommend([IDS[n : n + 15]], 3) for n in range(6)]
    rec.model.train()

    def visit(n):
        for item in IDS[n : n + 15]:
            live.add([n, "shared"], [item, IDS[0]])
            out = live.recommend([n], 3)
            live.recommend(["shared", (n + 1) % 6], 3)
        return out

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(visit, range(6)))
    finally:
        sys.setswitchinterval(interval)
    for pair in zip(results, expected, strict=True):
        assert_same(*pair)
    assert_same(live.recommend(["shared"], 3), rec.recommend([IDS[:1] * 90], 3))
    assert rec.model.training


def test_available_mapping_of_only_false_excludes_those_items():
    rec = fastrec.fit("pop", Sessions.from_lists([list("aaabbc")]), progress=False)
    assert rec.recommend([["a"]], available={"b": False}).items == [["a", "c"]]
    assert rec.recommend([["a"]], available={"b": False, "c": True}).items == [["c"]]
