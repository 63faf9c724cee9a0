"""PrepRec in its own domain and zero-shot, SASRec, their blend, and both on fewer users."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import fastrec
from benchmarks.harness import alone, data_file, record
from fastrec import Recommender, Sessions

AMAZON = {"epochs": 10, "dropout": 0.5, "valid": False}
SASREC = {
    "amazon_office": AMAZON,
    "amazon_beauty": AMAZON,
    "amazon_toys": AMAZON,
    "movielens_1m": {
        "window": 200,
        "dropout": 0.1,
        "batch_size": 4096,
        "epochs": 12,
        "valid": False,
    },
}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "sampled": {"negatives": 100},
    "full": {"exclude_seen": True},
}


def scored(rec: Recommender, test: Sessions, protocols: Any = PROTOCOLS) -> dict[str, Any]:
    """Recall@10 and NDCG@10."""
    results = {name: rec.evaluate(test, 10, **PROTOCOLS[name]) for name in protocols}
    return {name: [round(x["recall@10"], 4), round(x["ndcg@10"], 4)] for name, x in results.items()}


def some_users(log: Sessions, share: float) -> Sessions:
    chosen = np.random.default_rng(0).permutation(len(log)) < share * len(log)
    return log.select(chosen.repeat(log.lengths))


def runs() -> Iterator[dict[str, Any]]:
    logs = {name: fastrec.read_sessions(data_file(name, "events")) for name in SASREC}
    splits = {name: log.leave_last_out() for name, log in logs.items()}
    for name, (past, test) in splits.items():
        train, valid = past.leave_last_out()
        preprec = fastrec.fit("preprec", train, progress=False)
        for target, (their_past, their_test) in splits.items():
            yield {"trained_on": name, "data": target} | scored(
                preprec.transfer(their_past), their_test
            )
        sasrec = fastrec.fit("sasrec", train, progress=False, **SASREC[name])
        yield {"model": "sasrec", "data": name} | scored(sasrec, test)
        for protocol, options in PROTOCOLS.items():
            both = fastrec.blend([preprec, sasrec], valid=valid, **options)
            row = {"model": "blend", "data": name, "preprec_weight": both.options["weights"][0]}
            yield row | scored(both, test, [protocol])
    past, test = splits["amazon_beauty"]
    for share in (0.1, 0.25, 0.5):
        train = some_users(past.leave_last_out()[0], share)
        for model, options in (("preprec", {}), ("sasrec", AMAZON)):
            rec = fastrec.fit(model, train, progress=False, **options)
            yield {"model": model, "share_of_users": share} | scored(rec, test)
            if rec.model.itemless:
                row = {"model": f"{model}, all users' counts", "share_of_users": share}
                yield row | scored(rec.transfer(past), test)


def mean_gains(rows: list[dict[str, Any]], protocol: str) -> list[float]:
    blend, sasrec = (
        np.array(
            [x[protocol] for x in rows if x.get("model") == name and {"data", protocol} <= x.keys()]
        )
        for name in ("blend", "sasrec")
    )
    return (blend / sasrec - 1).mean(0).round(3).tolist()


def main() -> None:
    rows = []
    with alone():
        for row in runs():
            print(row, flush=True)
            rows.append(row)
    gains = {protocol: mean_gains(rows, protocol) for protocol in PROTOCOLS}
    print(gains)
    record("preprec", {"runs": rows, "mean_gain_of_blend": gains})


if __name__ == "__main__":
    main()
