"""ISRec against SASRec: by default, under the paper's protocol, and what its intents carry."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import fastrec
from benchmarks.harness import alone, data_file, record
from fastrec import Recommender, Sessions, ops
from fastrec.data import Batches

# The same for every model of the paper's table.
PAPER: dict[str, dict[str, Any]] = {
    "amazon_beauty": {"dropout": 0.5, "epochs": 12},
    "movielens_1m": {"dropout": 0.1, "epochs": 8, "window": 200, "batch_size": 4096},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "paper": {},
    "no graph": {"graph_layers": 0},
    "no intents": {"intents": False},
}


def scored(rec: Recommender, test: Sessions) -> dict[str, Any]:
    full = rec.evaluate(test, 10, exclude_seen=True)
    sampled = {"negatives": 100, "sampling": "popularity"}
    ten, every = (rec.evaluate(test, k, **sampled) for k in (10, 101))
    return {
        "full": [round(full[x], 4) for x in ("recall@10", "ndcg@10", "ndcg@10_ci")],
        "sampled": [round(x, 4) for x in (ten["recall@10"], ten["ndcg@10"], every["mrr@101"])],
    }


@torch.no_grad()
def informative(rec: Recommender, test: Sessions) -> dict[str, float]:
    """Means over the test cases: whether the target carries any intent, the share of its concepts
    that are intents, and the share of the top 10 that changes when one intent is removed."""
    model, random, columns = rec.model, torch.Generator().manual_seed(0), {}
    weights = np.repeat(rec.counts, model.carried.shape[1])
    counts = np.bincount(model.carried.flatten() + 1, weights)[1:]
    common = torch.from_numpy(np.argsort(-counts)[: model.extractor.active].copy())
    known = test.select((rec.vocabulary.find(test.vocabulary.ids) >= 0)[test.items])
    for batch in Batches(known.extending(rec.vocabulary), window=model.window, split=False):
        queries, (states, active, predicted) = model.explain(batch)
        wanted, concepts, rows = model.carried[batch.target], predicted.concepts, len(queries)
        found = {"new": (concepts[:, :, None] != active.concepts[:, None]).all(2).float().mean(1)}
        for name, intents in (("predicted", concepts), ("commonest", common.expand(rows, -1))):
            hits = ((wanted[:, :, None] == intents[:, None]).any(2) & (wanted >= 0)).sum(1)
            found |= {
                f"{name}_any": hits > 0,
                f"{name}_share": hits / (wanted >= 0).sum(1).clamp(min=1),
            }
        removed = {
            "top_intent": concepts[:, :1],
            "other_intent": concepts.gather(
                1, torch.randint(1, len(common), (rows, 1), generator=random)
            ),
            "random_concept": torch.randint(len(counts), (rows, 1), generator=random),
        }
        best = ops.linear_topk(queries, table := model.item_vectors(), 10)[1]
        for name, gone in removed.items():
            left = predicted._replace(concepts=concepts.masked_fill(concepts == gone, -1))
            after = ops.linear_topk(model.decode(states, left), table, 10)[1]
            found[f"without_{name}"] = (best[:, :, None] != after[:, None]).all(2).float().mean(1)
        for name, values in found.items():
            columns.setdefault(name, []).append(values.float())
    return {name: round(torch.cat(parts).mean().item(), 4) for name, parts in columns.items()}


def runs(data: str) -> Iterator[dict[str, Any]]:
    past, test = fastrec.read_sessions(data_file(data, "events")).leave_last_out()
    train, items = past.leave_last_out()[0], {"items": data_file(data, "items")}
    for seed in range(2):
        for model, own in (("isrec", items), ("sasrec", {})):
            rec = fastrec.fit(model, train, seed=seed, progress=False, **own)
            row = {"model": model, "seed": seed} | scored(rec, test)
            yield row | (informative(rec, test) if own else {})
    shared = PAPER[data] | {"lr_decay": 1.0, "valid": False, "progress": False}
    for name, own in VARIANTS.items():
        rec = fastrec.fit("isrec", train, preset="paper", **items, **own, **shared)
        yield {"variant": name} | scored(rec, test)
    yield {"variant": "sasrec"} | scored(fastrec.fit("sasrec", train, **shared), test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=PAPER)
    data, rows = parser.parse_args().dataset, []
    with alone():
        for row in runs(data):
            print(row, flush=True)
            rows.append(row)
    record(f"isrec-{data}", rows)


if __name__ == "__main__":
    main()
