"""Trains GRU4Rec on published splits, and scores the last epoch on all their test cases."""

import time

import fastrec
from benchmarks.harness import alone, data_file, record
from fastrec.ops.sampled import LOSSES

RUNS = {
    "diginetica": [{}, {"preset": "diginetica", "width": 100, "epochs": 1}],
    "yoochoose_1_64": [{"loss": loss} for loss in LOSSES],
}


def main() -> None:
    results = []
    with alone():
        for dataset, runs in RUNS.items():
            train, test = (fastrec.read_sessions(data_file(dataset, x)) for x in ("train", "test"))
            for options in runs:
                rec = fastrec.fit("gru4rec", train, seed=0, progress=False, **options)
                began, metrics = time.perf_counter(), rec.evaluate(test)
                results.append(
                    {"dataset": dataset, "options": options}
                    | {name: round(metrics[name], 4) for name in ("recall@20", "mrr@20")}
                    | {"cases_per_s": round(test.targets / (time.perf_counter() - began))}
                    | {"training_seconds": round(sum(x["seconds"] for x in rec.history), 1)}
                )
                print(results[-1], flush=True)
    record("gru4rec-accuracy", results)


if __name__ == "__main__":
    main()
