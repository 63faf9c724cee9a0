"""The maths in float64, row by row and in probabilities. It shares no code with the package."""

import torch

# The largest error, as a share of the largest true value.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def assert_close(actual, expected, dtype=torch.float32, floor=1e-2):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected[expected.isfinite()].abs()
    scale = max(finite.max().item() if finite.numel() else 0, floor)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=TOLERANCE[dtype] * scale, equal_nan=True
    )


def draw(B, L, D, V, dtype=torch.float32, device="cpu", seed=0):
    """Arguments with padding anywhere, duplicates, an empty history and both kinds of target."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "hidden": (B, D),
        "weight": (V, D),
        "bias": (V,),
        "repeat_scores": (B, L),
        "gate": (B, 2),
    }
    case = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    case["weight"] *= 2 * D**-0.5
    case = {name: x.to(device, dtype).requires_grad_() for name, x in case.items()}
    history = torch.randint(V, (B, L), generator=generator)
    history[:, 1::3] = history[:, :1]
    history[torch.rand(B, L, generator=generator) < 0.25] = -1
    history[2::7] = -1
    target = torch.randint(V, (B,), generator=generator)
    if L:
        target[::3] = history[::3].amax(1).clamp(min=0)
    return case | {"history": history.to(device), "target": target.to(device)}


def pick(case, *names):
    return {name: case[name] for name in names}


def in_float64(case):
    return {
        name: x.detach().cpu().double().requires_grad_() if x.is_floating_point() else x.cpu()
        for name, x in case.items()
    }


def scores(case):
    """Logits, with the history at -inf."""
    logits = case["hidden"] @ case["weight"].T + case.get("bias", 0)
    seen = torch.zeros(logits.shape, dtype=torch.bool)
    for row, items in enumerate(case["history"].tolist()):
        seen[row, [item for item in items if item >= 0]] = True
    return logits.masked_fill(seen, -torch.inf)


def probabilities(case):
    logits = scores(case)
    rows = [logits[:0].exp()]
    for row, items in enumerate(case["history"]):
        real = items >= 0
        weights = case["repeat_scores"][row, real].softmax(0)
        repeat = torch.zeros_like(logits[row]).index_add(0, items[real].long(), weights)
        if not real.any():
            mixed = logits[row].softmax(0)
        elif len(set(items[real].tolist())) == logits.shape[1]:
            mixed = repeat
        else:
            gate = case["gate"][row].softmax(0)
            mixed = gate[0] * repeat + gate[1] * logits[row].softmax(0)
        rows.append(mixed[None])
    return torch.cat(rows)


def losses(case, mixture, ignore_index=-100):
    kept = case["target"] != ignore_index
    table = probabilities(case)[kept] if mixture else scores(case)[kept].softmax(1)
    picked = table.gather(1, case["target"][kept, None].long())[:, 0]
    return torch.zeros(len(kept), dtype=torch.float64).masked_scatter(kept, -picked.log())


def assert_same_gradients(case, truth, dtype=torch.float32, floor=1e-2):
    for name, x in case.items():
        if x.requires_grad:
            actual, expected = (
                torch.zeros_like(y) if y.grad is None else y.grad for y in (x, truth[name])
            )
            assert actual.dtype == x.dtype
            assert_close(actual, expected, dtype, floor)


def draw_filters(case, length):
    """Lists with padding and duplicates, which hold part of the history."""
    (B, L), V = case["history"].shape, len(case["weight"])
    generator, history = torch.Generator().manual_seed(length), case["history"].cpu()
    exclude, candidates = torch.randint(-1, V, (2, B, length), generator=generator)
    filters = {
        "exclude": torch.cat([exclude[:, ::3], history[:, L // 2 : L // 2 + 1]], 1),
        "available": torch.rand(V, generator=generator) < 0.6,
        "candidates": torch.cat([history[:, ::2], candidates, history[:, :1]], 1),
    }
    return {name: x.to(case["weight"].device) for name, x in filters.items()}


def filtered(table, exclude=None, available=None, candidates=None):
    table = table.detach().cpu().clone()
    for row, scores in enumerate(table):
        allowed = set(range(len(scores)) if candidates is None else candidates[row].tolist())
        allowed -= set(() if exclude is None else exclude[row].tolist())
        scores[[item for item in range(len(scores)) if item not in allowed]] = -torch.inf
    return table if available is None else table.masked_fill(~available.cpu(), -torch.inf)


def assert_ranks(result, table):
    """`result` is the top-k of `table` [B, V], up to the order of nearly equal scores."""
    scores, items = (x.cpu() for x in result)
    table = torch.nn.functional.pad(table.detach(), (0, items.shape[1]), value=-torch.inf)
    assert_close(scores, table.topk(items.shape[1]).values, floor=1)
    assert_close(table.gather(1, items % table.shape[1]), scores, floor=1)
    assert torch.equal(items < 0, scores == -torch.inf)
    for row in items:
        assert len(row[row >= 0].unique()) == (row >= 0).sum()
