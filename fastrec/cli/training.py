"""The commands that make a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fastrec
from fastrec.cli.overwriting import check_output_path
from fastrec.cli.shared import (
    OUT,
    Columns,
    Cuts,
    Device,
    Items,
    Log,
    Rare,
    Saved,
    Settings,
    options_of,
    prepared,
    say,
)
from fastrec.text import shown

Out = Annotated[Path, Option(*OUT, help="Where to save the model.")]


def _valid(text: str | None, columns: Columns, cuts: Cuts) -> Any:
    if text in (None, "last"):
        return text
    assert text is not None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    named = (
        Path(text).exists() or not text.lstrip(".")[:1].isdigit() or Path(text).suffix[1:].isalpha()
    )
    return prepared(Path(text), columns, cuts)[0] if named else text


def train(
    log: Log,
    out: Out,
    columns: Columns,
    cuts: Cuts,
    rare: Rare,
    model: Annotated[str | None, Option(help="By default repeatnet.")] = None,
    preset: Annotated[str | None, Option(help="'paper' is the published recipe.")] = None,
    start: Annotated[Path | None, Option("--from", help="A model to go on from.")] = None,
    epochs: int | None = None,
    valid: Annotated[
        str | None, Option(help="To stop early by: a log, a period (7d), a share, true or false.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="To resume from. By default OUT.checkpoint, removed at the end.")
    ] = None,
    items: Items = None,
    graph: Annotated[Path | None, Option(help="For ISRec, the edges between concepts.")] = None,
    settings: Settings = None,
    seed: int = 0,
    precision: Annotated[str | None, Option(help="fp32, bf16 or auto.")] = None,
    device: Device = None,
) -> None:
    """Train a model on a log and save it. Run it again to resume."""
    from fastrec.distributed import is_first

    check_output_path(out, "model", log, Path(valid or log), items, graph)
    if start and model:
        raise ValueError("--from names the model already: leave out --model")
    given = {"preset": preset, "epochs": epochs, "items": items, "graph": graph}
    options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
    options |= {"seed": seed, "precision": precision, "device": device}
    options["checkpoint"] = checkpoint or out.with_name(f"{out.name}.checkpoint")
    options["restart_on_mismatch"] = checkpoint is None
    options["valid"] = _valid(valid, columns, cuts)
    options |= {"item_column": columns.item} if items else {}
    options |= options_of(settings)
    first = fastrec.load(start, device="cpu") if start else model or "repeatnet"
    rec = fastrec.fit(first, prepared(log, columns, cuts, rare)[0], **options)
    if is_first():
        rec.save(out)
        if checkpoint is None and rec.history:
            out.with_name(f"{out.name}.checkpoint").unlink(missing_ok=True)
    say(f"saved {shown(out)}")


def transfer(model: Saved, log: Log, out: Out, columns: Columns) -> None:
    """Point a PrepRec model at another log's catalog, with no training."""
    check_output_path(out, "model", model, log)
    fastrec.load(model, device="cpu").transfer(prepared(log, columns)[0]).save(out)
    print(f"saved {shown(out)}")
