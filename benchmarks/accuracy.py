"""Trains a model on a published split and scores the last epoch on all its test cases."""

import argparse
import statistics
import time

import fastrec
from benchmarks.harness import ROOT, alone, data_file, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="repeatnet")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--dataset", default="diginetica")
    parser.add_argument("--negatives", type=int)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, default=1)
    args, runs = parser.parse_args(), []
    train, test = (fastrec.read_sessions(data_file(args.dataset, x)) for x in ("train", "test"))
    options = {"preset": args.preset, "negatives": args.negatives, "epochs": args.epochs}
    with alone():
        for seed in range(args.seeds):
            began = time.perf_counter()
            rec = fastrec.fit(args.model, train, seed=seed, progress=False, **options)
            runs.append({"training_seconds": time.perf_counter() - began} | rec.evaluate(test))
            print(
                {x: round(runs[-1][x], 4) for x in ("training_seconds", "recall@20", "mrr@20")},
                flush=True,
            )
    name = f"{args.dataset}-{args.preset if args.model == 'repeatnet' else args.model}"
    name += "-sampled" * bool(args.negatives)
    (ROOT / "build").mkdir(exist_ok=True)
    rec.save(ROOT / "build" / f"{name}.fastrec")
    means = {key: statistics.fmean(x[key] for x in runs) for key in runs[0]}
    record(
        f"accuracy-{name}",
        {"options": options, "mean": means, "runs": runs[: len(runs) * (args.seeds > 1)]},
    )


if __name__ == "__main__":
    main()
