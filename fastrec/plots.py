"""The figures of `explain` and `compare`. They need matplotlib, which is an extra."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrec.files import replacing
from fastrec.text import shown

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("a plot needs matplotlib: pip install matplotlib") from error

if TYPE_CHECKING:
    from fastrec.comparison import Comparison
    from fastrec.explanation import Explanation

BLUE, ORANGE = "#2166ac", "#d6604d"
MOST_SHOWN = 20  # steps, and recommended items


def check_name(path: str | os.PathLike[str]) -> str:
    if (kind := Path(path).suffix.lower()) not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot tell the format of {path}: end it in .png, .svg or .pdf")
    return kind[1:]


def saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        kind = check_name(path)
        with replacing(path) as scratch:
            figure.savefig(scratch, format=kind, dpi=150)
    return figure


def _label(axis: Any, names: Iterable[object], **style: Any) -> None:
    labels = [text if len(text) < 32 else text[:30] + "…" for text in map(shown, names)]
    axis.set_ticks(range(len(labels)), labels, parse_math=False, **style)


def explanation(x: "Explanation") -> Figure:
    """Concepts down the side. Left to right: the steps, the move along the graph, and the list."""
    steps, listed = x.steps[-MOST_SHOWN:], x.recommended[:MOST_SHOWN]
    names = [y.name for y in x.predicted] + [name for y in x.predicted for name in y.path]
    names += (name for step in reversed(steps) for name in step.intents)
    rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
    widths = [len(steps) + 1, 6, len(listed) + 1]
    figure = Figure((3 + 0.35 * sum(widths), 2.5 + 0.22 * len(rows)), layout="constrained")
    past, move, ahead = figure.subplots(1, 3, sharey=True, width_ratios=widths)
    panels: Any = (past, steps, BLUE, "Active"), (ahead, listed, ORANGE, "Recommended")
    for axes, columns, colour, title in panels:
        for i, column in enumerate(columns):
            axes.scatter([i] * len(column.intents), [rows[y] for y in column.intents], c=colour)
        _label(axes.xaxis, (column.item for column in columns), rotation=60, ha="right")
        axes.set(title=title, xlim=(-0.5, max(len(columns), 1) - 0.5), axisbelow=True)
        axes.grid(alpha=0.3)
    strongest = max((y.strength for y in x.predicted), default=0) or 1
    for intent in x.predicted:
        path = [rows[name] for name in intent.path] * (1 if intent.path[1:] else 2)
        places = [i / (len(path) - 1) for i in range(len(path))]
        move.plot(places, path, ".-", c=BLUE, lw=1 if intent.path[1:] else 0.4)
        move.scatter(1, path[-1], 20 + 130 * intent.strength / strongest, ORANGE, zorder=3)
    move.set(title="Along the graph", xlim=(-0.15, 1.15), ylim=(max(len(rows), 1) - 0.5, -0.5))
    _label(move.xaxis, ["now", "next"])
    _label(past.yaxis, rows)
    return figure


def comparison(x: "Comparison") -> Figure:
    """A bar for each model: accuracy with its 95% interval, and cost."""
    titles = {f"{name.lower()}@{x.k}": f"{name}@{x.k}" for name in ("Recall", "MRR")}
    titles |= {"training_seconds": "Training, s", "latency_ms": "One request, ms"}
    figure = Figure((11, 1.2 + 0.35 * len(x.results)), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        values, errors = (
            [y.get(name, 0) for y in x.results.values()] for name in (key, f"{key}_ci")
        )
        axes.barh(range(len(values)), values, xerr=errors, color=BLUE if "@" in key else ORANGE)
        axes.set_title(title)
    _label(panels[0].yaxis, x.results)
    panels[0].invert_yaxis()
    return figure
