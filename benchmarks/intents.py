"""The intent layers against their dense form, and an ISRec step against SASRec's."""

import itertools
import json
import statistics
import sys
import time
import warnings
from typing import Any

import torch

import fastrec
from benchmarks.harness import alone, data_file, in_process, memory_gib, record
from fastrec import nn
from fastrec.models import MODELS
from fastrec.options import complete, resolve
from fastrec.profiling.dense_intents import dense_intents
from fastrec.timing import seconds
from fastrec.training import train_step

CONCEPTS, EDGES, WIDTH = 600, 2800, 64  # the paper's Beauty graph has 592 and 2,791
CONTENDERS = "fastrec", "dense", "dense, sparse graph"


def step_of(contender: str, rows: int) -> Any:
    torch.manual_seed(0)
    transition = nn.IntentTransition(CONCEPTS, torch.randint(CONCEPTS, (EDGES, 2)))
    layers = torch.nn.Sequential(
        nn.IntentExtractor(WIDTH, CONCEPTS), transition, nn.IntentDecoder(WIDTH, CONCEPTS)
    )
    matrix, states = transition.graph.dense(), torch.randn(rows, WIDTH, requires_grad=True)
    matrix = matrix.to_sparse_csr() if "sparse" in contender else matrix
    few = states[:16].detach()
    torch.testing.assert_close(layers.eval()(few), dense_intents(layers, few, matrix))
    layers.train()

    def step() -> None:
        layers.zero_grad()
        out = layers(states) if contender == "fastrec" else dense_intents(layers, states, matrix)
        out.square().sum().backward()

    return step


def measured(contender: str, rows: int) -> dict[str, float]:
    step, before = step_of(contender, rows), memory_gib("VmRSS")
    step()
    return {"mib": 1024 * (memory_gib() - before), "ms": 1000 * seconds(step, 2)}


def model_steps() -> dict[str, float]:
    """Milliseconds on the same 100 batches of Beauty, taken in turns."""
    log, runs = fastrec.read_sessions(data_file("amazon_beauty", "events")), {}
    for name, given in (("sasrec", {}), ("isrec", {"items": data_file("amazon_beauty", "items")})):
        options, inputs, recipe = resolve(name, "default", given)
        model, recipe = MODELS[name].start(log, options, **inputs)[0], complete(recipe, log.targets)
        runs[name] = model, model.optimizer(recipe), []
    for batch in itertools.islice(model.batches(log, recipe, 0), 100):
        for model, optimizer, times in runs.values():
            began = time.perf_counter()
            train_step(model, optimizer, batch, recipe.clip)
            times.append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(times) for name, (*_, times) in runs.items()}


def main() -> None:
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        return print(json.dumps(measured(sys.argv[1], int(sys.argv[2]))))
    results = []
    with alone():
        for rows, contender in itertools.product((1024, 8192), CONTENDERS):
            row = {"positions": rows, "contender": contender} | in_process(
                "intents", contender, rows
            )
            if contender != "fastrec":
                tuned = in_process("intents", contender, rows, tuned_malloc=True)
                row["ms"] = min(row["ms"], tuned["ms"])
            print(row, flush=True)
            results.append(row)
        print(steps := model_steps())
    record("intents", {"layers": results, "step_ms": steps})


if __name__ == "__main__":
    main()
