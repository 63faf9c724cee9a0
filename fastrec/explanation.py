"""What `explain` returns, and its terminal view."""

import dataclasses
import os
from itertools import pairwise
from typing import Any

from fastrec.data import Id
from fastrec.text import shown


@dataclasses.dataclass(frozen=True)
class Step:
    item: Id
    intents: list[str]  # active after it, strongest first


@dataclasses.dataclass(frozen=True)
class Intent:
    name: str
    strength: float  # the norm of its features
    path: list[str]  # along the graph, from an intent of the last step; only itself if it is one


@dataclasses.dataclass(frozen=True)
class Reason:
    item: Id
    score: float
    intents: list[str]  # those of the predicted ones that it carries


@dataclasses.dataclass(frozen=True)
class Explanation:
    """`print` it, `plot` it, or take it as plain data with `to_dict`."""

    steps: list[Step]  # the newest `window` known events. With none, the list is of popular items
    predicted: list[Intent]  # strongest first
    recommended: list[Reason]  # best first
    unknown: list[Id]  # skipped, because the model does not know them

    @property
    def items(self) -> list[Id]:
        return [x.item for x in self.recommended]

    @property
    def scores(self) -> list[float]:
        return [x.score for x in self.recommended]

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Those of the paths, each once."""
        return list(dict.fromkeys(edge for x in self.predicted for edge in pairwise(x.path)))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"edges": list(map(list, self.edges))}

    def __str__(self) -> str:
        parts: dict[str, list[tuple[Id, str]]] = {
            "Active after each item": [(x.item, ", ".join(x.intents)) for x in self.steps],
            "Predicted next": [
                (x.name, f"{x.strength:.2f}  {' -> '.join(x.path) if x.path[1:] else 'stays'}")
                for x in self.predicted
            ],
            "Recommended" if self.steps else "No known item, so the most popular": [
                (x.item, f"{x.score:6.2f}  {', '.join(x.intents) or '-'}") for x in self.recommended
            ],
            "Unknown, and skipped": [(x, "") for x in self.unknown],
        }
        lines = []
        for title, rows in parts.items():
            width = max((len(shown(name)) for name, _ in rows), default=0)
            lines += [title] * bool(rows)
            lines += (f"  {shown(name):{width}}  {shown(text)}".rstrip() for name, text in rows)
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure, saved to `path` if that is given."""
        from fastrec import plots

        return plots.saved(plots.explanation(self), path)
