"""Training and evaluating the paper's RepeatNet on DIGINETICA, against RecBole's."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

import fastrec
from benchmarks.harness import ROOT, alone, data_file, in_process, memory_gib, record
from fastrec.data import Batches, Sessions
from fastrec.timing import seconds

TRAINING_SESSIONS = 20_000  # about 75 steps


def own() -> dict[str, float]:
    """Through `fit` and `evaluate`, with the whole catalog, reading and batching included."""
    train, test = (fastrec.read_sessions(data_file("diginetica", x)) for x in ("train", "test"))
    offsets = train.offsets[: TRAINING_SESSIONS + 1]
    part = Sessions(train.items[: offsets[-1]], offsets, train.vocabulary)
    rec = fastrec.fit("repeatnet", part, preset="paper", epochs=1, device="cpu", progress=False)
    speed, peak = part.targets / rec.history[0]["seconds"], memory_gib()
    began = time.perf_counter()
    cases = rec.evaluate(test)["cases"] / (time.perf_counter() - began)
    building = seconds(lambda: sum(1 for _ in Batches(train, seed=0)))
    return {
        "targets_per_s": speed,
        "peak_gib": peak,
        "cases_per_s": cases,
        "builder_targets_per_s": train.targets / building,
        "builder_share_of_step": speed * building / train.targets,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recbole", default=str(ROOT / ".peers/recbole/bin/python"))
    parser.add_argument("--own", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.own:
        print(json.dumps(own()))
        return
    if not Path(args.recbole).exists():
        parser.error("run `make .peers/recbole/installed` first")
    train = fastrec.read_sessions(data_file("diginetica", "train"))
    batch = Batches(train, 1100, window=20, seed=0)[0]
    with alone(), tempfile.NamedTemporaryFile() as file:
        torch.save((len(train.vocabulary), batch.history[:1024], batch.target[:1024]), file.name)
        ours = in_process("repeatnet", "--own")
        plain, tuned = (
            in_process(
                "recbole_repeatnet", "batches", file.name, python=args.recbole, tuned_malloc=tune
            )
            for tune in (False, True)
        )
    ratios = {
        name: ours[name] / best(plain[name], tuned[name])
        for name, best in (("targets_per_s", max), ("cases_per_s", max), ("peak_gib", min))
    }
    results = {"fastrec": ours, "recbole": plain, "recbole_tuned_malloc": tuned, "ratios": ratios}
    print(json.dumps(results, indent=1))
    record("repeatnet", results)


if __name__ == "__main__":
    main()
