"""GRU4Rec's training speed against plain PyTorch, and sampled steps as the catalog grows."""

import argparse
import itertools
import json
import statistics
import time
from typing import Any

import numpy as np
import torch

import fastrec
from benchmarks.harness import alone, data_file, in_process, record
from benchmarks.plain_gru4rec import Plain
from fastrec.data import Lanes, Sessions, Vocabulary
from fastrec.models import MODELS, Model, Recipe
from fastrec.options import complete, resolve
from fastrec.timing import seconds
from fastrec.training import train_step

CASES = (("bpr-max", 100), ("bpr-max", 512), ("cross-entropy", 100))
CATALOGS, ROUNDS = (100_000, 10_000_000), 3
SCALED = {
    "gru4rec": {"preset": "diginetica", "width": 100},
    "repeatnet": {"preset": "default", "negatives": 2048, "batch_size": 1024},
}


def build(name: str, log: Sessions, preset: str, **given: Any) -> tuple[Model, Recipe]:
    options, _, recipe = resolve(name, preset, given)
    torch.manual_seed(0)
    return MODELS[name](len(log.vocabulary), **options), complete(recipe, log.targets)


def own_speed(log: Sessions, device: str, **options: Any) -> float:
    """Events a second in a whole epoch of `fit`, batching included."""
    epochs = 1 if device == "cpu" else 2  # on a card, the first compiles
    rec = fastrec.fit("gru4rec", log, epochs=epochs, device=device, progress=False, **options)
    return log.targets / rec.history[-1]["seconds"]


def plain_speed(log: Sessions, device: str, **options: Any) -> float:
    """First checks that both take the same steps. Then the median of runs of 50 steps."""
    model, recipe = build("gru4rec", log, **options, dropout=0, embedding_dropout=0)
    steps = list(itertools.islice(model.to(device).batches(log, recipe, None), 1000))
    plain, optimizer = Plain(model, recipe), model.optimizer(recipe)
    for step in steps[:10]:
        ours = train_step(model, optimizer, step, None)
        torch.testing.assert_close(ours, plain.step(step), rtol=1e-3, atol=0)
    torch.testing.assert_close(model.output.weight.detach(), plain.table, rtol=0, atol=1e-3)
    plain = Plain(build("gru4rec", log, **options)[0].to(device), recipe)
    endless = itertools.cycle(steps)
    run = seconds(lambda: [plain.step(x) for x in itertools.islice(endless, 50)], 5)
    return 50 * len(steps[0].items) / run


def step_ms(name: str, items: int) -> float:
    """On a log of 10M events drawn evenly, so that steps touch rows all over the table."""
    events = np.random.default_rng(0).integers(items, size=10_000_000, dtype=np.int32)
    log = Sessions(events, np.arange(0, len(events) + 1, 5), Vocabulary(range(items)))
    model, recipe = build(name, log, **SCALED[name])
    optimizer, batches = model.optimizer(recipe), iter(model.batches(log, recipe, 0))

    def steps() -> None:
        for batch in itertools.islice(batches, 100):
            train_step(model, optimizer, batch, recipe.clip)

    steps()
    return 10 * seconds(steps, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    if job := parser.parse_args().job:
        if job[0] == "step":
            print(step_ms(job[1], int(job[2])))
            return
        log = fastrec.read_sessions(data_file("diginetica", "train"))
        speed = own_speed if job[0] == "own" else plain_speed
        print(json.dumps(speed(log, "cpu", preset="diginetica", loss=job[1], width=int(job[2]))))
        return
    results: list[dict[str, Any]] = []
    sides = ("own", False), ("plain", False), ("plain", True)
    with alone():
        for loss, width in CASES:
            rounds = [
                [in_process("gru4rec", "--job", x, loss, width, tuned_malloc=y) for x, y in sides]
                for _ in range(ROUNDS)
            ]
            own, plain, tuned = (round(statistics.median(x)) for x in zip(*rounds, strict=True))
            speeds = {"fastrec": own, "plain": plain, "plain_tuned_malloc": tuned}
            ratio = round(own / max(plain, tuned), 2)
            results.append({"loss": loss, "width": width, "events_per_s": speeds, "speedup": ratio})
            print(results[-1], flush=True)
        for name in SCALED:
            times = {n: round(in_process("gru4rec", "--job", "step", name, n), 3) for n in CATALOGS}
            ratio = round(times[CATALOGS[1]] / times[CATALOGS[0]], 2)
            results.append({"model": name, "step_ms": times, "ratio": ratio})
            print(results[-1], flush=True)
        lanes = Lanes(fastrec.read_sessions(data_file("diginetica", "train")), negatives=2048)
        began = time.perf_counter()
        pairs = sum(len(step.items) for step in lanes)
        results.append({"lanes_events_per_s": round(pairs / (time.perf_counter() - began))})
    record("gru4rec", results)


if __name__ == "__main__":
    main()
