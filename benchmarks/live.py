"""One click to 20 raw ids, for RepeatNet on DIGINETICA, against RecBole's."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

import fastrec
from benchmarks.harness import ROOT, alone, data_file, in_process, latencies, record
from fastrec.data import Sessions

SESSIONS, ROUNDS = 300, 3


def own(path: str) -> dict[str, dict[str, float]]:
    """Weights do not change the work, so the models train on only a few sessions."""
    _, clicks = torch.load(path)
    train = fastrec.read_sessions(data_file("diginetica", "train"))
    part = Sessions(train.items[: train.offsets[2000]], train.offsets[:2001], train.vocabulary)
    results = {}
    for preset in ("paper", "default"):
        rec = fastrec.fit("repeatnet", part, preset=preset, epochs=1, device="cpu", progress=False)
        live = rec.live()

        def click(session: int, history: list[str], live: fastrec.Live = live) -> list[float]:
            live.add(session, history[-1])
            return live.recommend([session], 20).scores[0]

        expected = rec.recommend([history for _, history in clicks[:50]], 20).scores
        torch.testing.assert_close(
            [click(-1 - s, x) for s, x in clicks[:50]], expected, rtol=0, atol=1e-4
        )
        results[f"live, {preset}"] = latencies(click, clicks)
        results[f"recommend, {preset}"] = latencies(
            lambda _, history, rec=rec: rec.recommend([history], 20), clicks
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recbole", default=str(ROOT / ".peers/recbole/bin/python"))
    parser.add_argument("--own", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.own:
        print(json.dumps(own(args.own)))
        return
    if not Path(args.recbole).exists():
        parser.error("run `make .peers/recbole/installed` first")
    train, test = (fastrec.read_sessions(data_file("diginetica", x)) for x in ("train", "test"))
    sessions = list(test.to_dict().values())[:SESSIONS]
    clicks = [(s, items[: t + 1]) for s, items in enumerate(sessions) for t in range(len(items))]
    with alone(), tempfile.NamedTemporaryFile() as file:
        torch.save((train.vocabulary.ids, clicks), file.name)
        rival = "recbole_repeatnet", "clicks", file.name
        rounds = [
            in_process("live", "--own", file.name)
            | {"recbole": in_process(*rival, python=args.recbole, tuned_malloc=True)}
            for _ in range(ROUNDS)
        ]
    results = {
        name: {key: round(statistics.median(x[name][key] for x in rounds), 3) for key in figures}
        for name, figures in rounds[0].items()
    }
    for name, figures in results.items():
        figures["speedup"] = round(results["recbole"]["p50_ms"] / figures["p50_ms"], 2)
        print(name, figures)
    record("live", results)


if __name__ == "__main__":
    main()
