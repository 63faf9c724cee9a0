"""A peer's SASRec with or without fastrec's loss. Runs in that peer's own environment."""

import json
import statistics
import sys
import time

import torch

from benchmarks.peer_sasrec import recbole_batch, recbole_model, rectools_dataset, rectools_model
from fastrec import ops

STEPS, ROWS = 30, 1024


def recbole(sessions: list[list[int]], items: int, width: int, window: int, swap: bool) -> list:
    model, steps = recbole_model(items, width, window), []
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        batch, began = recbole_batch(sessions[step * ROWS :][:ROWS], window), time.perf_counter()
        optimizer.zero_grad()
        if swap:
            states = model(batch["item_list"], batch["length"])
            loss = ops.linear_cross_entropy(states, model.item_embedding.weight, batch["item"])
        else:
            loss = model.calculate_loss(batch)
        loss.backward()
        optimizer.step()
        steps.append((loss.item(), time.perf_counter() - began))
    return steps


def rectools(sessions: list[list[int]], items: int, width: int, window: int, swap: bool) -> list:
    from rectools.models.nn.transformers.lightning import TransformerLightningModule

    class Swapped(TransformerLightningModule):
        def training_step(self, batch, batch_idx):
            table = self.torch_model.item_model.get_all_embeddings()
            states = self.torch_model.encode_sessions(batch, table)
            return ops.linear_cross_entropy(states, table, batch["y"], ignore_index=0)

    steps, module = [], Swapped if swap else TransformerLightningModule
    rectools_model(width, window, STEPS, steps, lightning_module_type=module).fit(
        rectools_dataset(sessions)
    )
    return [step[:2] for step in steps]


if __name__ == "__main__":
    torch.manual_seed(0)
    peer = {"recbole": recbole, "rectools": rectools}[sys.argv[1]]
    losses, times = zip(*peer(*torch.load(sys.argv[2]), sys.argv[3] == "swapped"), strict=True)
    print(json.dumps({"losses": losses, "ms": 1000 * statistics.median(times)}))
