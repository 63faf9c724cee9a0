"""Leading dimensions, scale and label smoothing, and layers on padded input."""

import pytest
import torch
import torch.nn.functional as F

from fastrec import nn, ops
from fastrec.ops import _quick
from tests import oracle

MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]]).bool()


def padded(*trailing):
    torch.manual_seed(0)
    return torch.randn(*MASK.shape, *trailing).masked_fill(~MASK[..., None], torch.nan)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [(), (4, 5)])
def test_scale_and_smoothing_equal_torchs(route, reduction, shape):
    floats = {
        "hidden": padded(6),
        "weight": torch.randn(33, 6),
        "bias": torch.randn(33),
        "scale": torch.rand(shape) + 1,
    }
    target = torch.randint(33, MASK.shape).masked_fill(~MASK, -100)
    case = {name: x.to(route.device).requires_grad_() for name, x in floats.items()}
    true, options = oracle.in_float64(case), {"label_smoothing": 0.2, "reduction": reduction}
    loss = ops.linear_cross_entropy(
        **case, target=target.to(route.device), backend=route.backend, **options
    )
    logits = (
        true["scale"][..., None] * true["hidden"].nan_to_num() @ true["weight"].T + true["bias"]
    )
    expected = F.cross_entropy(logits.mT, target, **options)
    oracle.assert_close(loss, expected)
    for result in (loss, expected):
        result.square().sum().backward()
    for name in case:
        oracle.assert_close(case[name].grad, true[name].grad)


@pytest.mark.parametrize("low", [0, -1e9, -torch.inf])
def test_smoothing_leaves_out_excluded_items(low):
    hidden, weight = torch.randn(1, 3), torch.randn(6, 3)
    exclude, target = torch.tensor([[4, -1, 5, 4]]), torch.tensor([1])
    bias = torch.tensor([0, 0, 0, 0, 1.0, low])
    loss = ops.linear_cross_entropy(
        hidden, weight, target, bias=bias, exclude=exclude, label_smoothing=0.3
    )
    oracle.assert_close(loss, F.cross_entropy(hidden @ weight[:4].T, target, label_smoothing=0.3))


def test_smoothing_applies_to_the_explore_decoder(route):
    case = oracle.draw(9, 4, 5, 20, device=route.device)
    true = oracle.in_float64(case)
    expected, scores = oracle.losses(true, True).clone(), oracle.scores(true)
    for row, (history, target) in enumerate(zip(true["history"], true["target"], strict=True)):
        if target not in history:
            expected[row] += 0.3 * (
                scores[row, target] - scores[row][scores[row].isfinite()].mean()
            )
    loss = ops.repeat_explore_loss(**case, label_smoothing=0.3, backend=route.backend)
    oracle.assert_close(loss, expected.mean())
    torch.autograd.backward([loss, expected.mean()])
    oracle.assert_same_gradients(case, true)


def test_every_catalog_op_takes_leading_dimensions():
    case = oracle.draw(6, 4, 5, 20)
    target = case.pop("target")
    shaped = {
        name: x if name in ("weight", "bias") else x.unflatten(0, (2, 3))
        for name, x in case.items()
    }
    for call in (
        lambda x, t: ops.repeat_explore_loss(**x, target=t, reduction="none"),
        lambda x, t: ops.repeat_explore_topk(**x, k=3, exclude=t[..., None])[1],
        lambda x, t: ops.repeat_explore_log_probs(**x),
        lambda x, t: ops.linear_topk(x["hidden"], x["weight"], 3)[0],
    ):
        torch.testing.assert_close(
            call(shaped, target.view(2, 3)), call(case, target).unflatten(0, (2, 3))
        )
    with pytest.raises(ValueError, match=r"target must have shape \[2, 3\]"):
        ops.repeat_explore_loss(**shaped, target=target.view(3, 2))


@pytest.mark.parametrize("plain", [True, False])
def test_the_short_cut_of_tiny_losses_agrees(monkeypatch, plain):
    case = oracle.draw(9, 4, 5, 20)
    case = oracle.pick(case, "hidden", "weight", "bias", "target") if plain else case
    op, leaves = (
        ops.linear_cross_entropy if plain else ops.repeat_explore_loss,
        [x for x in case.values() if x.requires_grad],
    )
    results, real = [], _quick.loss
    monkeypatch.setattr(_quick, "loss", lambda *x: results.append(real(*x)) or results[-1])
    quick, usual = op(**case), op(**case, backend="reference")
    assert results[0] is quick
    torch.testing.assert_close(*((x, torch.autograd.grad(x, leaves)) for x in (quick, usual)))


@pytest.mark.parametrize("k", [5, 40, 500])
def test_long_histories(k):
    case = oracle.draw(5, 700, 4, 900)
    target, leaves = case.pop("target"), [x for x in case.values() if x.requires_grad]
    found = []
    for backend in (None, "cpu", "reference"):
        loss = ops.repeat_explore_loss(**case, target=target, backend=backend)
        best = ops.repeat_explore_topk(
            **case, k=k, exclude=case["history"][:, :300], backend=backend
        )
        found.append((loss, torch.autograd.grad(loss, leaves), best[0]))
    torch.testing.assert_close(found[:2], found[2:] * 2)


def test_a_tied_head_shares_the_table_and_learns_its_scale():
    embedding = torch.nn.Embedding(30, 6)
    before = embedding.weight.clone()
    head = nn.CatalogSoftmax(
        6, 30, False, weight=embedding.weight, scale=2.0, learn_scale=True, ignore_index=0
    )
    hidden, target = torch.randn(2, 4, 6), torch.randint(3, (2, 4))
    loss = head(hidden, target)
    oracle.assert_close(loss, F.cross_entropy(2 * (hidden @ before.T).mT, target, ignore_index=0))
    loss.backward()
    assert [x.grad.abs().sum() > 0 for x in (embedding.weight, head.log_scale)] == [True, True]
    oracle.assert_close(head.topk(hidden, 2)[0], (2 * hidden @ before.T).topk(2).values)


@pytest.mark.parametrize("kind", [nn.RaggedGRU, nn.CausalEncoder, nn.PopularityEncoder])
def test_encoders_skip_padding(kind):
    layer, inputs = kind(6, 6 if kind is not nn.CausalEncoder else 1).eval(), padded(6)
    states = layer(inputs, mask=MASK)
    assert (states[~MASK] == 0).all()
    for row in (0, 1, 3):
        torch.testing.assert_close(states[row, MASK[row]], layer(inputs[row, MASK[row]][None])[0])


def test_padded_attention():
    layer, states = nn.AdditiveAttention(6, 2, 1), padded(6)
    clean = states.nan_to_num().double()
    query, key = (clean @ x.weight.double().T for x in (layer.query, layer.key))
    scores = ((query[:, :, None] + key[:, None]).unflatten(3, (2, 6)).tanh() * layer.vector).sum(4)
    gaps = MASK.cumsum(1)[:, :, None] - MASK.cumsum(1)[:, None]
    allowed = (MASK[:, :, None] & MASK[:, None] & (gaps < 3)).tril()
    scores = scores.mT.masked_fill(~allowed[:, :, None], -torch.inf)
    context = scores[:, :, :1].softmax(3).nan_to_num() @ clean[:, None]
    for found, expected in zip(
        layer(states, states, window=3, mask=MASK), (scores, context), strict=True
    ):
        oracle.assert_close(found, expected)
    oracle.assert_close(
        layer(states[:2, -1], states[:2], window=3, mask=MASK[:2])[0], scores[:2, -1]
    )


def test_the_sampled_head_packs_its_rows():
    head, hidden, target = nn.SampledLoss(6, 30), padded(6), torch.randint(30, MASK.shape)
    negatives, log_q = torch.arange(7), torch.rand(27)
    packed = torch.cat([log_q[:20][MASK.flatten()], log_q[20:]])
    loss = head(hidden, target.masked_fill(~MASK, -100), negatives, log_q)
    torch.testing.assert_close(loss, head(hidden[MASK], target[MASK], negatives, packed))


def test_the_repeat_head_is_causal_and_ignores_padding():
    states, head = padded(6), nn.RepeatExplore(6, 9, True, window=3, padding=0)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    history, target = torch.randint(1, 4, MASK.shape) * MASK, torch.randint(1, 5, MASK.shape)
    losses = []
    for row, place in MASK.nonzero().tolist():
        real = MASK[row, : place + 1].nonzero()[:, 0]
        log_probs = head.log_probs(states[row, real][None], history[row, real][None])[0]
        oracle.assert_close(log_probs.exp().sum(), torch.ones(()))
        losses.append(-log_probs[target[row, place]])
    oracle.assert_close(head(states, history, target), torch.stack(losses).mean())
    log_probs = head.log_probs(states, history)
    oracle.assert_close(head(states, history, target[:, 0]), F.nll_loss(log_probs, target[:, 0]))
    assert torch.equal(head.topk(states, history, 2)[1], log_probs.topk(2).indices)


def test_cues_count_what_they_say():
    cues, history = nn.RepeatCues(2), torch.tensor([[7, 3, 7, 7, 5, -1]])
    with torch.no_grad():
        cues.events.copy_(torch.arange(88) / 10)
        cues.sessions.copy_(torch.arange(132) / 10)
    zeros = torch.zeros(1, 6)
    scores, gate = cues(history, zeros, zeros[:, :2], zeros[:, :2], zeros)
    facts = (4, 2, 0), (3, 0, 1), (2, 2, 0), (1, 2, 1), (0, 0, 1)  # age, others like it, latest
    assert scores[0, :5].tolist() == pytest.approx([8 * a + 2 * b + c for a, b, c in facts])
    assert gate[0].tolist() == pytest.approx(
        [(4 * 4 + 3) * 3 + scores[0, :5].logsumexp(0).item() / 2, 0]
    )
