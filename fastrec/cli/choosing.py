"""The commands that describe a log and score models on it."""

import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fastrec
from fastrec.cli.shared import (
    Columns,
    Cuts,
    Device,
    ExcludeSeen,
    Items,
    Json,
    K,
    Log,
    Plot,
    Rare,
    RepeatBias,
    Saved,
    Settings,
    check_plot,
    options_of,
    prepared,
    say,
)
from fastrec.text import table


def _metrics_table(result: dict[str, float], k: int) -> str:
    names = [f"{name}@{k}" for name in ("recall", "mrr", "ndcg")]
    rows = [["targets", "cases", *names]]
    for title, prefix in (("all", ""), ("repeat", "repeat_"), ("new", "new_")):
        cases = result[f"{prefix}cases"]
        rows.append(
            [title, f"{cases:,}", *(f"{result[prefix + x]:.4f}" if cases else "-" for x in names)]
        )
    unknown = result["unknown_targets"]
    return table(
        rows
    ) + f"\n{unknown:,} targets are unknown to the model and count as misses" * bool(unknown)


def stats(log: Log, columns: Columns, cuts: Cuts, rare: Rare, as_json: Json = False) -> None:
    """Describe a log: size, lengths, time span, popularity skew and repeats."""
    from fastrec.data.statistics import WORTH_REPEATING

    x = fastrec.stats(prepared(log, columns, cuts, rare)[0])
    if as_json:
        return print(json.dumps(x))
    pays = "can pay" if x["repeat_ratio"] >= WORTH_REPEATING else "has little to gain"
    lines = {
        "events": "{events:,}, of which {targets:,} follow another of their session",
        "sessions": "{sessions:,}, of which {single_event_sessions:,} have one event",
        "items": "{items:,}, of which {items_seen_once:,} occur once",
        "length": "mean {mean_length:.1f}, median {median_length:g}, "
        "99% within {p99_length:,.0f}, longest {max_length:,}",
        "time span": "{days:,.1f} days, {first_time} to {last_time}"
        if x["last_time"]
        else "no times",
        "popularity": "the top 1% of items have {top_1_percent:.1%} of events; Gini {gini:.2f}",
        "repeat ratio": "{repeat_ratio:.1%} ({immediate_repeat_ratio:.1%} immediate): RepeatNet "
        + pays,
    }
    print("\n".join(f"{name:14}{text.format(**x)}" for name, text in lines.items()))


def compare(
    log: Log,
    columns: Columns,
    cuts: Cuts,
    rare: Rare,
    models: Annotated[
        str | None, Option(help="As in pop,sasrec. By default all that suit.")
    ] = None,
    split: Annotated[
        str, Option(help="To test on: the newest share, a period (7d), or each session's 'last'.")
    ] = "0.1",
    test: Annotated[Path | None, Option(help="A log to test on, instead of a split.")] = None,
    k: K = 20,
    exclude_seen: ExcludeSeen = False,
    epochs: int | None = None,
    items: Items = None,
    settings: Settings = None,
    as_json: Json = False,
    plot: Plot = None,
    seed: int = 0,
    device: Device = None,
) -> None:
    """Train the models that suit a log, and score them on one split."""
    check_plot(plot)
    options: dict[str, Any] = {
        "epochs": epochs,
        "items": items,
        "item_column": items and columns.item,
    } | options_of(settings)
    train, held = prepared(log, columns, cuts, rare, None if test else split)
    result = fastrec.compare(
        train,
        prepared(test, columns, cuts)[0] if test else held,
        models=models and [x.strip() for x in models.split(",")],
        k=k,
        exclude_seen=exclude_seen,
        seed=seed,
        device=device,
        **options,
    )
    notes = [f"Best: {result.best.name}. `fastrec train LOG --model {result.best.name}` saves one."]
    if split == "last" and not test:
        notes.append("This split leaks: training holds events later than some test events.")
    say(json.dumps(result.to_dict()) if as_json else "\n".join([str(result), *notes]))
    if plot:
        result.plot(plot)


def evaluate(
    model: Saved,
    log: Log,
    columns: Columns,
    cuts: Cuts,
    k: K = 20,
    exclude_seen: ExcludeSeen = False,
    repeat_bias: RepeatBias = 0.0,
    negatives: Annotated[int | None, Option(help="Rank against this many sampled items.")] = None,
    sampling: Annotated[str, Option(help="Of those: uniform or popularity.")] = "uniform",
    seed: int = 0,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Score a model on every prefix of a log's sessions."""
    protocol: dict[str, Any] = {"negatives": negatives, "sampling": sampling, "seed": seed}
    result = fastrec.load(model, device=device).evaluate(
        prepared(log, columns, cuts)[0],
        k,
        **protocol,
        exclude_seen=exclude_seen,
        repeat_bias=repeat_bias,
        distributed=True,
        progress=sys.stderr.isatty(),
    )
    plain = {name: x if x == x else None for name, x in result.items()}
    say(json.dumps(plain) if as_json else _metrics_table(result, k))


def demo(seed: int = 0, device: Device = None) -> None:
    """Read, train, evaluate, save and recommend, on a simulated shop."""
    from fastrec.data import simulate_shop

    print("This data is simulated: a shop with repeats, drifting popularity and item categories.")
    shop = simulate_shop(seed=seed)
    assert shop.times is not None
    with tempfile.TemporaryDirectory() as folder:
        clicks, saved = Path(folder, "clicks.csv"), Path(folder, "shop.fastrec")
        names = [shop.vocabulary.ids[item] for item in shop.items]
        rows = zip(shop.session_ids.repeat(shop.lengths), names, shop.times // 10**9, strict=True)
        with clicks.open("w", newline="") as file:
            csv.writer(file).writerows([("session_id", "item_id", "timestamp"), *rows])
        log = fastrec.read_sessions(clicks)
        past, last_week = log.split_by_time("7d")
        print(f"\nRead {log}. Training RepeatNet on all but the last week.", flush=True)
        fastrec.fit("repeatnet", past, seed=seed, device=device).save(saved)
        rec = fastrec.load(saved, device=device)
    print("\nSaved and loaded the model. On the last week:")
    print(_metrics_table(rec.evaluate(last_week), 20))
    sessions = [clicks[:3] for clicks in last_week.to_dict().values()][:3]
    print("\nRecommendations:")
    for seen, best in zip(sessions, rec.recommend(sessions, 3).items, strict=True):
        print(f"after {', '.join(map(str, seen))}: {', '.join(map(str, best))}")
