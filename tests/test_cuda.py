"""What only a card can show. The other tests' Triton cases also run on it when there is one."""

import pytest
import torch

import fastrec
from fastrec import ops
from fastrec.data import Batches, simulate_shop
from fastrec.models import GRU4Rec, Recipe
from fastrec.training import train_step
from tests.oracle import assert_close, draw, draw_filters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_table_past_two_billion_entries():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB on the GPU")
    items = 17_000_000
    weight = torch.zeros(items, 128, dtype=torch.bfloat16, device="cuda")
    weight[-1] = 0.125
    hidden = torch.ones_like(weight[:2])
    target = torch.full((2,), items - 1, dtype=torch.int32, device="cuda")
    assert ops.linear_topk(hidden, weight, 2)[1].tolist() == [[items - 1, 0]] * 2
    index = fastrec.CatalogIndex(weight)
    assert index.topk(hidden, 1)[1].tolist() == [[items - 1]] * 2
    assert index.topk(hidden, 1, candidates=target[:, None])[0].tolist() == [[16]] * 2
    del index
    loss = ops.linear_cross_entropy(hidden, weight.requires_grad_(), target)
    loss.backward()
    top = torch.tensor(16.0).double().exp()
    share = top / (top + items - 1)
    assert_close(loss, -share.log(), torch.float16)
    assert_close(weight.grad[-1], (share - 1).expand(128), torch.bfloat16)


def test_more_rows_than_a_second_grid_axis_holds():
    case = draw(70_000, 4, 100, 300, device="cuda")
    halves = [
        {name: x if name in ("weight", "bias") else x[rows] for name, x in case.items()}
        for rows in (slice(35_000), slice(35_000, None))
    ]
    whole = ops.repeat_explore_loss(**case, reduction="none")
    parts = torch.cat([ops.repeat_explore_loss(**half, reduction="none") for half in halves])
    assert_close(whole, parts)
    grads = [torch.autograd.grad(losses.mean(), case["weight"])[0] for losses in (whole, parts)]
    assert_close(*grads, torch.float16, floor=0)


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("op", ["linear", "candidates", "mixture", "index"])
def test_topk_replays_in_a_graph(op, rows):
    case = draw(rows, 5, 128, 10, torch.bfloat16, "cuda")
    case["weight"] = torch.randn(4_000_000, 128, dtype=torch.bfloat16, device="cuda")
    del case["target"], case["bias"]
    hidden, weight, filters = case["hidden"], case["weight"], draw_filters(case, 9)
    candidates, index = filters.pop("candidates"), fastrec.CatalogIndex(weight)
    calls = {
        "linear": lambda: ops.linear_topk(hidden, weight, 20, **filters),
        "candidates": lambda: ops.linear_topk(hidden, weight, 20, candidates=candidates),
        "mixture": lambda: ops.repeat_explore_topk(**case, k=20, **filters),
        "index": lambda: index.topk(hidden, 20, **filters),
    }
    calls[op]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = calls[op]()
    hidden.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, calls["linear" if op == "index" else op](), rtol=0, atol=0)


def test_a_training_step_never_waits_for_the_device():
    log = simulate_shop(200, 100)
    model = fastrec.models.RepeatNet(len(log.vocabulary)).cuda()
    optimizer, batch = model.optimizer(Recipe()), Batches(log)[0].to("cuda")
    first = train_step(model, optimizer, batch, 5.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [train_step(model, optimizer, batch, 5.0) for _ in range(20)]
        model.topk(batch, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert later[-1] < first


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_trained_on_a_gpu_and_served_on_a_cpu(tmp_path, precision):
    log = simulate_shop(1000, 100)
    rec = fastrec.fit("repeatnet", log, device="cuda", precision=precision, progress=False)
    rec.save(tmp_path / "model")
    recall = fastrec.load(tmp_path / "model", device="cpu").evaluate(log)["recall@20"]
    assert recall == pytest.approx(rec.evaluate(log)["recall@20"], abs=0.005)
    assert recall > 0.7
    clicks, live = rec.vocabulary.ids[:60], rec.live()
    for part in (clicks[:3], clicks[3:]):
        live.add("a", part)
        scores = live.recommend(["a"], exclude_seen=True).scores[0]
    assert scores == pytest.approx(rec.recommend([clicks], exclude_seen=True).scores[0], abs=0.01)


def test_transformers_and_their_blend_rank_alike_on_both_devices(tmp_path):
    train, test = simulate_shop(500, 100).leave_last_out()
    members = [fastrec.fit(x, train, device="cuda", progress=False) for x in ("preprec", "sasrec")]
    for rec in (*members, fastrec.blend(members, valid=test)):
        rec.save(tmp_path / "model")
        on_cpu = fastrec.load(tmp_path / "model", device="cpu")
        for negatives in (None, 30):
            ours, theirs = (x.evaluate(test, 10, negatives=negatives) for x in (rec, on_cpu))
            assert ours["ndcg@10"] == pytest.approx(theirs["ndcg@10"], abs=0.01)


@pytest.mark.parametrize("embedding", ["shared", "separate", "one-hot"])
def test_a_replayed_gru4rec_step_is_the_eager_one(monkeypatch, embedding):
    log, replays, replay = simulate_shop(300, 100), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    options = {"embedding": embedding, "dropout": 0, "embedding_dropout": 0, "momentum": 0.3}
    options |= {"epochs": 2, "lr_step": 1, "batch_size": 16, "device": "cuda", "progress": False}
    replayed = fastrec.fit("gru4rec", log, **options)
    assert len(replays) > log.targets // 16
    monkeypatch.setattr(GRU4Rec, "replayable", False)
    eager = fastrec.fit("gru4rec", log, **options)
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict())
