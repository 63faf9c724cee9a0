"""The commands that serve a saved model."""

import contextlib
import csv
import json
import sys
import warnings
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import fastrec
from fastrec.cli.overwriting import check_output_path
from fastrec.cli.shared import (
    OUT,
    Columns,
    Device,
    ExcludeSeen,
    Json,
    K,
    Plot,
    RepeatBias,
    Saved,
    check_plot,
)
from fastrec.text import shown

if TYPE_CHECKING:
    from fastrec import Recommendations, Recommender, Sessions

PIECE_RESULTS = 1 << 18  # listed items that `recommend` holds at a time


def _ids(items: str) -> list[str]:
    return [x.strip() for row in csv.reader(items.splitlines()) for x in row]


def _served(
    rec: "Recommender", pieces: Iterable["Sessions"], count: int, show: bool, **options: Any
) -> Generator["Recommendations", None, None]:
    """The lists of each piece, with a progress bar and a count of what was unknown."""
    from fastrec.progress import progress_bar

    unknown = popular = 0
    with progress_bar(show, "sessions") as bar:
        task = bar.add_task("recommending", total=count)
        for piece in pieces:
            out = rec.recommend(piece, **options)
            unknown, popular = unknown + sum(out.unknown), popular + sum(out.popular)
            yield out
            bar.advance(task, len(piece))
    if unknown:
        warnings.warn(
            f"skipped {unknown:,} events with unknown items; "
            f"{popular:,} sessions had no known item and got the most popular ones",
            stacklevel=1,
        )


def recommend(
    model: Saved,
    columns: Columns,
    log: Annotated[Path | None, Argument(help="A file of the sessions to continue.")] = None,
    items: Annotated[
        str | None, Option(help="Instead of a file, one session's item ids: a,b,c")
    ] = None,
    k: K = 20,
    out: Annotated[
        Path | None, Option(*OUT, help="A .csv, .jsonl or .parquet file, instead of stdout.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines, not CSV.")] = False,
    exclude_seen: ExcludeSeen = False,
    repeat_bias: RepeatBias = 0.0,
    at: Annotated[str | None, Option(help="For PrepRec, the time of asking.")] = None,
    available: Annotated[
        Path | None,
        Option(help="A table of the items to list, with or without in_stock."),
    ] = None,
    device: Device = None,
) -> None:
    """List the likeliest next items of each session."""
    if (log is None) == (items is None):
        raise ValueError("give either a log file or --items")
    from fastrec import output
    from fastrec.data import stream_sessions
    from fastrec.data.items import read_available_ids

    if out is not None:
        check_output_path(out, "recommendations", model, log, available)
        if output.format_of(out, output.LIST_FORMATS) != "jsonl" and as_json:
            raise ValueError(f"--json does not fit the name {out}: end it in .jsonl")
    rec = fastrec.load(model, device=device)
    options: dict[str, Any] = {"k": k, "exclude_seen": exclude_seen, "repeat_bias": repeat_bias}
    options["at"] = at
    if available is not None:
        options["available"] = rec.vocabulary.mask(read_available_ids(available, columns.item))
        if not options["available"].any():
            raise ValueError(f"{available} has no item in stock that the model knows")
    with contextlib.ExitStack() as stack:
        pieces: Iterable[Sessions]
        if items is None:
            count, pieces = stack.enter_context(
                stream_sessions(log, PIECE_RESULTS // k + 1, rec.model.timed, **vars(columns))
            )
        else:
            count, pieces = 1, [fastrec.Sessions.from_lists([_ids(items)])]
        show = items is None and (out is not None or sys.stderr.isatty() > sys.stdout.isatty())
        lists = stack.enter_context(
            contextlib.closing(_served(rec, pieces, count, show, **options))
        )
        if out is None:
            (output.write_json_lines if as_json else output.write_csv)(sys.stdout, lists)
        else:
            output.write_lists(out, lists, rec.vocabulary.ids)


def explain(
    model: Saved,
    items: Annotated[str, Option(help="The session's item ids: a,b,c")],
    k: K = 10,
    exclude_seen: ExcludeSeen = False,
    as_json: Json = False,
    plot: Plot = None,
    device: Device = None,
) -> None:
    """Show the intents behind ISRec's list for a session."""
    check_plot(plot)
    result = fastrec.load(model, device=device).explain(_ids(items), k, exclude_seen=exclude_seen)
    print(json.dumps(result.to_dict()) if as_json else result)
    if plot:
        result.plot(plot)


def export(
    model: Saved,
    out: Annotated[Path, Option(*OUT, help="A .parquet or .npz file.")],
) -> None:
    """Write each item's id and vector, for an index of your own."""
    from fastrec import output

    check_output_path(out, "item vectors", model)
    output.format_of(out, output.VECTOR_FORMATS)
    output.write_vectors(out, *fastrec.load(model, device="cpu").item_vectors())
    print(f"saved {shown(out)}")
