"""RecBole's RepeatNet, for benchmarks.repeatnet and .live. Runs in RecBole's own environment.

It gets ready-made batches of histories cut to 20 events, so its data loader costs it nothing.
"""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
from recbole.model.sequential_recommender import RepeatNet

from benchmarks.harness import latencies, memory_gib
from fastrec.timing import seconds

LENGTH = 20


def build(items: int) -> RepeatNet:
    fields = {"ITEM_ID_FIELD": "item", "LIST_SUFFIX": "_list", "ITEM_LIST_LENGTH_FIELD": "length"}
    sizes = {"embedding_size": 100, "hidden_size": 100, "MAX_ITEM_LIST_LENGTH": LENGTH}
    rest = {"NEG_PREFIX": "neg_", "device": "cpu", "dropout_prob": 0.5, "loss_type": "CE"}
    config = defaultdict(lambda: None, fields | sizes | rest)
    return RepeatNet(config, SimpleNamespace(num=lambda _: items + 1))


def batches(path: str) -> dict[str, float]:
    items, history, target = torch.load(path)
    history, target = history + 1, target + 1  # RecBole pads with item 0
    batch = {"item_list": history, "length": (history > 0).sum(1), "item": target}
    model = build(items)
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model.calculate_loss(batch).backward()
        optimizer.step()

    step()
    result = {"targets_per_s": len(target) / seconds(step, 8), "peak_gib": memory_gib()}
    model.eval()
    with torch.no_grad():
        result["cases_per_s"] = len(target) / seconds(
            lambda: model.full_sort_predict(batch).topk(20), 3
        )
    return result


@torch.inference_mode()
def clicks(path: str) -> dict[str, float]:
    """Each history is padded to LENGTH, as RecBole's models expect."""
    ids, requests = torch.load(path)
    model, names = build(len(ids)).eval(), [None, *ids]
    index = {name: i for i, name in enumerate(names)}

    def click(_: int, history: list[str]) -> list[str]:
        items = [index[name] for name in history[-LENGTH:]]
        padded = torch.tensor([items + [0] * (LENGTH - len(items))])
        scores = model.full_sort_predict(
            {"item_list": padded, "length": torch.tensor([len(items)])}
        )
        return [names[item] for item in scores[0].topk(20).indices.tolist()]

    latencies(click, requests[:50])
    return latencies(click, requests)


if __name__ == "__main__":
    print(json.dumps({"batches": batches, "clicks": clicks}[sys.argv[1]](sys.argv[2])))
