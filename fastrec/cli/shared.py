"""The options that several commands take."""

import dataclasses
import functools
import inspect
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastrec
from fastrec.files import check_writable
from fastrec.text import shown

if TYPE_CHECKING:
    from fastrec import Sessions

Log = Annotated[
    Path, Argument(help="A CSV, TSV, Parquet or JSON Lines file of events, or a quoted pattern.")
]
Saved = Annotated[Path, Argument(help="A file written by `fastrec train`.")]
Column = Annotated[str | None, Option(help="The column's name, if it is unusual.")]
Device = Annotated[str | None, Option(help="By default a GPU if there is one.")]
K = Annotated[int, Option("-k", "--k", min=1, help="The length of each list.")]
ExcludeSeen = Annotated[
    bool, Option("--exclude-seen", help="Never list an item of the session itself.")
]
RepeatBias = Annotated[float, Option(help="Below 0 explores more, above 0 repeats more.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Plot = Annotated[Path | None, Option(help="Also draw it, to a .png, .svg or .pdf file.")]
Items = Annotated[Path | None, Option(help="For ISRec, a table of each item's tags or text.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any option of the model.")
]
OUT = "-o", "--out", "--output"


@dataclasses.dataclass
class Columns:
    session: Column = None
    item: Column = None
    time: Column = None
    time_format: Annotated[str | None, Option(help="For ambiguous dates: '%d/%m/%Y %H:%M'.")] = None
    layout: Annotated[str | None, Option(help="Without a header: session,item,time")] = None


@dataclasses.dataclass
class Cuts:
    gap: Annotated[str | None, Option(help="Cut sessions at idle times over this: 30min")] = None
    merge_repeats: Annotated[bool, Option("--merge-repeats", help="Of one item in a row.")] = False


@dataclasses.dataclass
class Rare:
    min_item_count: Annotated[int, Option(help="Do not train on items with fewer events.")] = 1
    min_length: Annotated[int, Option(help="Do not train on shorter sessions.")] = 1


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer an option for each field of the command's dataclass arguments."""
    own = inspect.signature(command).parameters.values()
    groups = {x.name: x.annotation for x in own if x.annotation in (Columns, Cuts, Rare)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [x for x in own if x.name not in groups] + [
        y for x in fields.values() for y in x.values()
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        made = {x: groups[x](**{y: values.pop(y) for y in fields[x]}) for x in groups}
        command(**values, **made)

    run.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {x.name: x.annotation for x in flat}
    return run


def say(text: str, file: Any = None) -> None:
    """Of several processes, only the first speaks."""
    from fastrec.distributed import is_first

    if is_first():
        print(text, file=file, flush=True)


def prepared(
    path: Path,
    columns: Columns,
    cuts: Cuts | None = None,
    rare: Rare | None = None,
    split: str | None = None,
) -> tuple["Sessions", "Sessions | None"]:
    """Reads and prepares a log, and says on stderr what that did."""
    log, cuts = fastrec.read_sessions(path, **vars(columns)), cuts or Cuts()
    parts = fastrec.prepare(
        log, split, gap=cuts.gap, merge=cuts.merge_repeats, **vars(rare or Rare())
    )
    say("\n  ".join(map(shown, [f"read {log}", *parts[0].report])), sys.stderr)
    return parts


def options_of(settings: list[str] | None) -> dict[str, Any]:
    options = {}
    for setting in settings or []:
        key, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}")
        model, dot, name = key.rpartition(".")
        try:
            value = json.loads(re.sub(r"^\.", "0.", text.lower().replace("none", "null")))
        except json.JSONDecodeError:
            value = text
        options[model + dot + name.replace("-", "_")] = value
    return options


def check_plot(plot: Path | None) -> None:
    if plot is not None:
        from fastrec import plots

        plots.check_name(check_writable(plot))
