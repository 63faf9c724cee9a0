"""The causal encoder, SASRec and PrepRec."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec import _C, Sessions, nn
from fastrec.data import Batches, PopularityDynamics, Vocabulary, simulate_shop
from fastrec.models import PrepRec
from fastrec.ops import _causal, _linear, _native
from tests.oracle import assert_close
from tests.test_serving import assert_same

QUICK = {"width": 8, "window": 4, "epochs": 1, "progress": False, "device": "cpu"}
LOG = simulate_shop(300, 60)
IDS = LOG.vocabulary.ids
both = pytest.mark.parametrize("rec", ["sasrec", "preprec"], indirect=True)


@pytest.fixture(scope="module")
def rec(request):
    return fastrec.fit(getattr(request, "param", "preprec"), LOG, **QUICK)


def by_the_paper(encoder, x):
    """The states of one sequence."""
    for block in encoder.blocks:
        q = block.norms[0](x)
        heads = (
            y.chunk(encoder.heads, 1) for y in (block.query(q), *block.key_value(x).chunk(2, 1))
        )
        future = torch.full((len(x), len(x)), -torch.inf).triu(1)
        mixed = [
            (a @ b.T / a.shape[1] ** 0.5 + future).softmax(1) @ c
            for a, b, c in zip(*heads, strict=True)
        ]
        y = block.norms[1](q + torch.cat(mixed, 1))
        x = y + block.feed[3](block.feed[0](y).relu())
    return encoder.norm(x)


ROUTES = {"groups": 0, "one group": 1 << 20} | dict(_C.supported_kernels())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("width", "heads"), [(12, 3), (70, 1), (64, 2)])
@pytest.mark.parametrize("lengths", [[1], [3, 0, 40, 7, 1, 8, 33], [210, 64, 65]], ids=str)
def test_the_encoder_and_its_gradients(monkeypatch, lengths, width, heads, route):
    if isinstance(ROUTES[route], int):
        monkeypatch.setattr(_causal, "is_native", lambda *_: False)
        monkeypatch.setattr(_causal, "GROUP_COST", ROUTES[route])
    else:
        monkeypatch.setattr(_native, "kernels", lambda: ROUTES[route])
        monkeypatch.setattr(_linear, "FEW_PRODUCTS", 0)
        monkeypatch.setattr(_C, "AMD", True)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    encoder, x = nn.CausalEncoder(width, heads=heads).eval(), torch.randn(sum(lengths), width)
    truth, upstream = copy.deepcopy(encoder).double(), torch.randn(x.shape)
    states = encoder(x, torch.tensor([0, *lengths]).cumsum(0))
    expected = torch.cat([by_the_paper(truth, part) for part in x.double().split(lengths)])
    assert_close(states, expected)
    torch.autograd.backward([states, expected], [upstream, upstream.double()])
    for actual, true in zip(encoder.parameters(), truth.parameters(), strict=True):
        assert_close(actual.grad, true.grad, floor=1)
    with pytest.raises(ValueError, match="offsets"):
        encoder(x, torch.tensor([0, 99]))


@given(st.lists(st.integers(0, 14), max_size=6), st.integers(1, 5), st.none() | st.integers(0, 9))
def test_pieces_keep_each_target_and_its_time(lengths, size, seed):
    events, vocabulary = np.arange(sum(lengths)), Vocabulary(range(99))
    first = [1 + 3 * (n % 2) for n in lengths]
    log = Sessions(
        events, np.cumsum([0, *lengths]), vocabulary, times=7 * events, first_target=first
    )
    pieces, targets = log.pieces(size, seed), []
    assert pieces.lengths.max(initial=0) <= size + 1
    for batch in Batches(pieces, 3, window=size, timed=True):
        assert torch.equal(batch.target, batch.items[batch.stop - 1] + 1)
        assert torch.equal(batch.times, 7 * batch.items)
        assert torch.equal(batch.at, 7 * batch.target)
        targets += batch.target.tolist()
    assert targets == events[log.is_target()].tolist()


def scores_by_the_paper(rec, items, times, at):
    model, items, times = copy.deepcopy(rec.model).double(), items[-4:], times[-4:]
    if rec.name == "sasrec":
        table = model.embedding.weight
        inputs = table[items] * 8**0.5 + model.positions.weight[: len(items)]
    else:

        def vectors(*asked):
            return model.item_encoder(torch.from_numpy(model.dynamics.encode(*asked)).double())

        def sinusoid(p):
            return [
                (np.cos if i % 2 else np.sin)(p / 10_000 ** ((i - i % 2) / 8)) for i in range(8)
            ]

        gaps = np.diff(times)
        ranks = [0, *(1 + (gaps[:i] < gap).sum() for i, gap in enumerate(gaps))]
        places = [np.add(sinusoid(i), sinusoid(rank)) for i, rank in enumerate(ranks)]
        inputs = vectors(items, times) + torch.from_numpy(np.array(places))
        table = vectors(np.arange(len(IDS)), np.full(len(IDS), at))
    return table @ by_the_paper(model.encoder, inputs)[-1]


def prefixes(log, sessions):
    return [
        (log.offsets[s], t)
        for s in range(sessions)
        for t in range(log.offsets[s] + 1, log.offsets[s + 1])
    ]


@both
@pytest.mark.filterwarnings("ignore:PrepRec has no period")
def test_every_route_gives_the_papers_scores(rec):
    cases = prefixes(LOG, 12)
    items, times = ([x[a:b] for a, b in cases] for x in (LOG.items, LOG.times))
    at, live = [LOG.times[b] for _, b in cases], rec.live()
    expected = torch.stack(
        [scores_by_the_paper(rec, *x) for x in zip(items, times, at, strict=True)]
    )
    asked = [rec.vocabulary.take(x).tolist() for x in items]
    out = rec.recommend(asked, 5, times=times, at=at, batch_size=7)
    assert_close(torch.tensor(out.scores), expected.topk(5).values)
    for name, (clicks, when) in enumerate(zip(asked, times, strict=True)):
        live.add(name, clicks, when)
    assert_same(live.recommend(range(len(cases)), 5, at=at), out)
    few = rec.recommend(
        asked, times=times, at=at, candidates=[[*IDS[:4], IDS[1]]] * len(at), available=IDS[1:]
    )
    assert_close(torch.tensor(few.scores), expected[:, 1:4].sort(descending=True).values)
    end = LOG.offsets[12]
    part = Sessions(LOG.items[:end], LOG.offsets[:13], LOG.vocabulary, times=LOG.times[:end])
    hits = [
        (x.index(IDS[LOG.items[b]]) + 1)
        for x, (_, b) in zip(out.items, cases, strict=True)
        if IDS[LOG.items[b]] in x
    ]
    assert rec.evaluate(part, 5)["mrr@5"] == pytest.approx(sum(1 / x for x in hits) / len(cases))


@pytest.mark.parametrize("rec", ["sasrec"], indirect=True)
def test_sasrec_trains_on_the_softmax_of_its_scores(rec):
    batch = Batches(LOG, 50, window=4)[0]
    scores = copy.deepcopy(rec.model).double()(batch)
    assert_close(rec.model.loss(batch), F.cross_entropy(scores, batch.target))


@pytest.mark.parametrize("loss", ["cross-entropy", "binary"])
def test_preprec_scores_its_negatives_at_the_targets_time(monkeypatch, loss):
    rec, batch = (
        fastrec.fit("preprec", LOG, loss=loss, samples=1, **QUICK),
        Batches(LOG, 30, window=4, timed=True)[0],
    )
    drawn, total = torch.arange(len(batch.target)), 0
    monkeypatch.setattr(torch, "randint", lambda *_, **__: drawn[:, None])
    for row, (a, b) in enumerate(prefixes(LOG, len(batch.offsets) - 1)):
        scores = scores_by_the_paper(rec, LOG.items[a:b], LOG.times[a:b], LOG.times[b])
        own, other = scores[LOG.items[b]], scores[row]
        if loss == "binary":
            total -= F.logsigmoid(own) + (row not in LOG.items[a : b + 1][-5:]) * F.logsigmoid(
                -other
            )
        else:
            total -= (row != LOG.items[b]) * F.logsigmoid(own - other)
    assert_close(rec.model.loss(batch), total / len(drawn))


def test_the_papers_preprec_has_its_size():
    assert (
        sum(x.numel() for x in PrepRec(10**6, coarse_history=12, fine_history=1).parameters())
        == 44_950
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sasrec", {}),
        ("sasrec", {"negatives": 32}),
        ("preprec", {}),
        ("preprec", {"preset": "paper", "epochs": 3}),
    ],
    ids=str,
)
def test_it_learns_more_than_chance(name, options):
    train, test = simulate_shop(800, 300).split_by_time("7d")
    rec = fastrec.fit(
        name, train, **{"width": 16, "epochs": 2, "batch_size": 64, "progress": False} | options
    )
    assert rec.evaluate(test)["recall@20"] > 2 * 20 / 300


def test_without_times_it_is_the_logs_end(rec):
    end = LOG.times.max()
    assert rec.recommend([IDS[:3]]) == rec.recommend([IDS[:3]], times=[[end] * 3], at=end)
    assert rec.recommend([IDS[:3]]) != rec.recommend([IDS[:3]], at=LOG.times[len(LOG.times) // 2])


def test_times_by_session_id(rec):
    sessions, (early, late) = {1: IDS[:2], 2: IDS[2:5]}, np.sort(LOG.times)[[500, 900]]
    expected = rec.recommend(sessions, times=[[None] * 2, [early] * 3], at=[early, late])
    assert rec.recommend(sessions, times={2: early}, at={2: late, 1: early}) == expected
    with pytest.warns(UserWarning, match="all items score alike"):
        rec.recommend(sessions, at=np.array(0))


@pytest.mark.parametrize("split", [LOG.leave_last_out(), LOG.split_by_time("7d")])
def test_updating_a_copy_with_the_rest_of_a_split(rec, split):
    first = rec.transfer(split[0])
    twin = copy.copy(first)
    twin.update(split[1])
    for x, events in ((first, split[0].events), (twin, LOG.events)):
        assert (
            x.counts.sum() == sum(y[1].sum() for y in x.model.dynamics._counts.values()) == events
        )


def test_transfer_and_update_equal_a_model_built_on_the_whole_log():
    rec, other = fastrec.fit("preprec", LOG, period="6h", **QUICK), simulate_shop(150, 200, seed=1)
    early = other.times < np.median(other.times)
    grown, whole = rec.transfer(other.select(early)), rec.transfer(other)
    assert len(rec.vocabulary) == rec.model.dynamics.items == len(IDS)
    assert len(grown.vocabulary) < len(whole.vocabulary)
    asked, live = [grown.vocabulary.ids[:3]], grown.live()
    live.add("a", asked[0])
    live.recommend(["a"])
    grown.update(other.select(~early))
    expected = PopularityDynamics(other, period="6h").packed()
    np.testing.assert_array_equal(whole.model.dynamics.packed(), expected)
    for sessions, out in ((asked, live.recommend(["a"], 999)), ([[]], grown.recommend([[]], 999))):
        ours, theirs = (
            dict(zip(x.items[0], x.scores[0], strict=True))
            for x in (out, whole.recommend(sessions, 999))
        )
        assert ours == pytest.approx(theirs, abs=1e-4)


@both
def test_a_file_and_a_pickle_keep_it(rec, tmp_path):
    rec.save(tmp_path / "model")
    for other in (fastrec.load(tmp_path / "model", device="cpu"), pickle.loads(pickle.dumps(rec))):
        assert other.recommend(LOG) == rec.recommend(LOG)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda rec: rec.transfer(Sessions.from_lists([[1, 2]])), "timestamps"),
        (lambda rec: rec.update(Sessions.from_lists([[1, 2]])), "timestamps"),
        (lambda rec: fastrec.fit("preprec", Sessions.from_lists([[1, 2]])), "timestamps"),
        (lambda rec: fastrec.fit("sasrec", LOG, **QUICK).transfer(LOG), "'preprec'"),
        (lambda rec: fastrec.fit("sasrec", LOG, heads=3, **QUICK), "multiple of heads"),
        (lambda rec: fastrec.fit("preprec", LOG, period="often"), "period"),
        (lambda rec: rec.recommend([IDS[:2]], times=[[1, 2, 3]]), "3 times where 2"),
        (lambda rec: fastrec.fit("preprec", LOG, negatives=9), "samples"),
        (lambda rec: rec.evaluate(LOG, sampling="popularity"), "needs negatives"),
        (lambda rec: rec.recommend([IDS[:2]], at="soon"), "at holds 'soon'"),
    ],
)
def test_errors_name_the_cause(rec, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(rec)
    assert len(rec.vocabulary) == len(IDS)


def test_one_sequence_does_not_spoil_its_neighbours():
    encoder, x = nn.CausalEncoder(8).eval(), torch.randn(9, 8)
    offsets = torch.tensor([0, 2, 5, 9])
    clean, x[3] = encoder(x, offsets), torch.nan
    others = [0, 1, 5, 6, 7, 8]
    torch.testing.assert_close(encoder(x, offsets)[others], clean[others])


@pytest.mark.parametrize("mask", [None, torch.ones(2, 3, dtype=torch.bool)])
def test_the_encoder_names_a_wrong_shape(mask):
    with pytest.raises(ValueError, match=r"inputs must have shape \[B=2, L=3, D=8\]"):
        nn.CausalEncoder(8)(torch.zeros(2, 3, 7), mask=mask)
    with pytest.raises(TypeError, match="mask has dtype"):
        nn.CausalEncoder(8)(torch.zeros(2, 3, 8), mask=torch.ones(2, 3))


def test_a_second_derivative_needs_torchs_plain_attention(monkeypatch):
    monkeypatch.setattr(_linear, "FEW_PRODUCTS", 0)
    monkeypatch.setattr(_C, "AMD", True)
    encoder, x = nn.CausalEncoder(8).eval(), torch.randn(2, 9, 8)

    def second(encoder, x):
        [slope] = torch.autograd.grad(encoder(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), encoder.blocks[0].query.weight)[0]

    with pytest.raises(RuntimeError, match="sdpa_kernel"):
        second(encoder, x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(second(encoder, x), second(encoder.double(), x.detach().double()), floor=1)


def test_preprec_trains_with_float64_as_default_dtype(request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    log = fastrec.data.simulate_shop(60, 30)
    rec = fastrec.fit("preprec", log, epochs=1, progress=False)
    assert {x.dtype for x in rec.model.parameters()} == {torch.float64}
    assert len(rec.recommend([log.vocabulary.ids[:2]], k=3).items[0]) == 3
