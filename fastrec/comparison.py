"""Several models on one split, in one table."""

import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastrec.data import Sessions, prepare, stats
from fastrec.data.splitting import Split
from fastrec.data.statistics import WORTH_REPEATING
from fastrec.distributed import is_first
from fastrec.fitting import fit
from fastrec.models import MODELS
from fastrec.ops._checks import check_count
from fastrec.options import check_choice, check_log, complete, keywords, resolve
from fastrec.recommender import Recommender
from fastrec.text import table
from fastrec.validation import Valid

REQUESTS = 50  # that are timed
_LACKING = {
    "times": "the log has no times",
    "repeats": "the log has few repeats",
    "items": "no item table",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`print` it, `plot` it, or take it as plain data with `to_dict`."""

    k: int
    # By model, best NDCG first: what `evaluate` gives, "training_seconds" and "latency_ms".
    results: dict[str, dict[str, float]]
    skipped: dict[str, str]  # by model, why
    best: Recommender = dataclasses.field(repr=False)  # trained on the training part

    def to_dict(self) -> dict[str, Any]:
        results = {
            model: {name: x if x == x else None for name, x in row.items()}
            for model, row in self.results.items()
        }
        return {"k": self.k, "best": self.best.name, "results": results, "skipped": self.skipped}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure, saved to `path` if that is given."""
        from fastrec import plots

        return plots.saved(plots.comparison(self), path)

    def __str__(self) -> str:
        def percent(share: float) -> str:
            return f"{100 * share:.1f}" if share == share else "-"

        names = [f"{name}@{self.k}" for name in ("recall", "mrr", "ndcg")]
        shares = f"repeat_{names[0]}", f"new_{names[0]}", "recommended_repeats", "coverage"
        rows = [["model", *names, "repeat", "new", "repeats", "coverage", "train s", "ms"]]
        for model, x in self.results.items():
            cells = [f"{percent(x[name])} ±{percent(x[f'{name}_ci'])}" for name in names]
            cells += (percent(x[name]) for name in shares)
            rows.append([model, *cells, f"{x['training_seconds']:.1f}", f"{x['latency_ms']:.2f}"])
        x = self.results[self.best.name]
        return "\n".join(
            [
                table(rows),
                "",
                f"In %, with 95% intervals, over {x['cases']:,} targets. {x['unknown_targets']:,} "
                "of them are items that training lacks, and count as misses.",
                "repeat, new: recall on targets that do and do not occur earlier in their session.",
                "repeats: lists led by an item of their session. "
                f"Users repeat {percent(x['repeat_ratio'])}% of the time.",
                "coverage: the catalog's items that some list holds. ms: one request.",
                *["Items of a session were excluded from its lists."] * int(x["exclude_seen"]),
                *(f"Skipped {model}: {why}." for model, why in self.skipped.items()),
            ]
        )


def _unsuited(train: Sessions, has_items: bool) -> dict[str, str]:
    repeats = stats(train)["repeat_ratio"] >= WORTH_REPEATING
    has = {"times": train.times is not None, "repeats": repeats, "items": has_items}
    return {name: _LACKING[x] for name, model in MODELS.items() for x in model.needs if not has[x]}


def _own_options(models: Sequence[str], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Checked before any model trains."""
    own: dict[str, dict[str, Any]] = {model: {} for model in models}
    for key, value in sorted(options.items(), key=lambda pair: "." in pair[0]):
        model, _, name = key.rpartition(".")
        if model:
            check_choice("model", model, models)
        takers = [model] if model else models
        check_choice("option", name, {x for taker in takers for x in keywords(taker)})
        for taker in takers:
            own[taker] |= {name: value} if name in keywords(taker) else {}
    for model, given in own.items():
        complete(resolve(model, "default", given)[2], 1)
    return own


def _latency(rec: Recommender, test: Sessions, k: int) -> float:
    times = []
    for session in np.linspace(0, len(test) - 1, REQUESTS).astype(int):
        clicks = test.vocabulary.take(test.items[slice(*test.offsets[session : session + 2])])
        began = time.perf_counter()
        rec.recommend([clicks[:-1].tolist()], k)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def compare(
    log: Sessions,
    test: Sessions | None = None,
    *,
    models: Sequence[str] | None = None,
    split: Split = 0.1,
    k: int = 20,
    exclude_seen: bool = False,
    preset: str | None = None,
    valid: Valid = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Trains models on one part of a log and scores them on the other.

    Args:
        test: by default what `split` holds out of `log`, as in `prepare`.
        models: by default all that suit the log.
        options: of `fit`, for each model that has them, such as `epochs=2` or `items=`; or for one,
            as in `**{"sasrec.width": 32}`.
    """
    check_log("the log", log)
    check_count("k", k)
    if test is None:
        log, test = prepare(log, split)
    if test is None:
        raise ValueError("compare needs a split, or a log to test on")
    check_log("the training part", log)
    check_log("the test part", test)
    options, skipped = {name: x for name, x in options.items() if x is not None}, {}
    if models is None:
        skipped = _unsuited(log, any(x.rpartition(".")[2] == "items" for x in options))
        models = [x for x in MODELS if x not in skipped]
    models = [models] if isinstance(models, str) else list(models)
    for model in models or [""]:
        check_choice("model", model, MODELS)
    results: dict[str, dict[str, float]] = {}
    for number, (model, own) in enumerate(_own_options(models, options).items(), 1):
        if progress and is_first():
            print(f"{model} ({number} of {len(models)})", file=sys.stderr)
        try:
            began = time.perf_counter()
            rec = fit(
                model,
                log,
                preset=preset,
                valid=valid,
                seed=seed,
                device=device,
                progress=progress,
                **own,
            )
            row = {"training_seconds": time.perf_counter() - began}
            row |= rec.evaluate(test, k, exclude_seen=exclude_seen, distributed=True)
        except (ValueError, FloatingPointError, MemoryError) as error:
            if model == models[-1] and not results:
                raise
            skipped[model] = str(error)
            continue
        if all(row[f"ndcg@{k}"] > x[f"ndcg@{k}"] for x in results.values()):
            best = rec
        results[model] = row | {"latency_ms": _latency(rec, test, k)}
    ordered = sorted(results.items(), key=lambda pair: -pair[1][f"ndcg@{k}"])
    return Comparison(k, dict(ordered), skipped, best)
