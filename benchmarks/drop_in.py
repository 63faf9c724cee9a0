"""RecBole's and RecTools' SASRec on DIGINETICA, with their own loss and with fastrec's."""

import tempfile

import torch

from benchmarks.harness import alone, in_peer, record
from benchmarks.sasrec import peer_input


def main() -> None:
    results = {}
    with alone(), tempfile.NamedTemporaryFile() as file:
        torch.save(peer_input("diginetica"), file.name)
        for peer in ("recbole", "rectools"):
            own, swapped = (
                in_peer(peer, "peer_drop_in", peer, file.name, x) for x in ("own", "swapped")
            )
            pairs = zip(own["losses"], swapped["losses"], strict=True)
            results[peer] = {
                "own_ms": own["ms"],
                "swapped_ms": swapped["ms"],
                "speedup": own["ms"] / swapped["ms"],
                "first_and_last_loss": own["losses"][:: len(own["losses"]) - 1],
                "largest_loss_gap": max(abs(x - y) for x, y in pairs),
            }
            print(peer, results[peer], flush=True)
    record("drop-in", results)


if __name__ == "__main__":
    main()
