"""Training SASRec with the full softmax, against RecBole, RecTools and RePlay."""

import argparse
import tempfile

import numpy as np
import torch

import fastrec
from benchmarks.harness import alone, data_file, in_peer, in_process, record
from fastrec import Sessions

PEERS = ("recbole", "rectools", "replay")
# The file, width and window, and how many sessions fastrec trains on.
CASES = {"diginetica": ("train", 100, 20, 20_000), "movielens_1m": ("events", 64, 200, 3000)}


def own(dataset: str) -> float:
    """Through `fit`, with the whole catalog."""
    part, width, window, count = CASES[dataset]
    log = fastrec.read_sessions(data_file(dataset, part))
    log = Sessions(log.items[: log.offsets[count]], log.offsets[: count + 1], log.vocabulary)
    batch_size = 1024 if window < 100 else 4096
    options = {"width": width, "window": window, "batch_size": batch_size, "dropout": 0}
    rec = fastrec.fit("sasrec", log, epochs=1, device="cpu", progress=False, **options)
    return log.targets / rec.history[0]["seconds"]


def peer_input(dataset: str) -> tuple[list[list[int]], int, int, int]:
    """Shuffled sessions, the size of the catalog, the width and the window."""
    part, width, window, _ = CASES[dataset]
    log = fastrec.read_sessions(data_file(dataset, part))
    sessions = np.split(log.items, log.offsets[1:-1])
    shuffled = [sessions[i].tolist() for i in np.random.default_rng(0).permutation(len(log))]
    return shuffled, len(log.vocabulary), width, window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own", help=argparse.SUPPRESS)
    if dataset := parser.parse_args().own:
        print(own(dataset))
        return
    results = {}
    with alone(), tempfile.NamedTemporaryFile() as file:
        for dataset in CASES:
            torch.save(peer_input(dataset), file.name)
            ours = in_process("sasrec", "--own", dataset)
            theirs = {peer: round(in_peer(peer, "peer_sasrec", peer, file.name)) for peer in PEERS}
            results[dataset] = {
                "fastrec": round(ours),
                **theirs,
                "speedup": round(ours / max(theirs.values()), 2),
            }
            print(dataset, results[dataset], flush=True)
    record("sasrec", results)


if __name__ == "__main__":
    main()
