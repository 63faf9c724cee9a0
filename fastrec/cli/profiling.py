"""The command that times fastrec on this machine."""

import json
import os
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fastrec
from fastrec.cli.overwriting import check_output_path
from fastrec.cli.shared import Device, Json
from fastrec.limits import check_limit
from fastrec.text import table


def _shown(result: dict[str, Any]) -> str:
    lines = [
        "{model}: {rows:,} rows, {items:,} items, width {width}, sessions of {length:,}".format(
            **result
        )
    ]
    lines.append(f"route: {result['route']}")
    for name, job in result["jobs"].items():
        lines.append(f"\n{name}: {job['ms']:,.2f} ms, {job['per_second']:,.0f} a second")
        lines += (f"{share:7.1%}  {part}" for part, share in job["parts"].items())
    rows = [["op or layer", "rows", "fastrec ms", "plain ms", "ratio"]]
    for name, x in result["ops"].items():
        times = f"{x['ms']:,.3f}", f"{x['plain_ms']:,.3f}", f"{x['plain_ms'] / x['ms']:.1f}x"
        rows.append([name, f"{x['rows']:,}", *times])
    return "\n".join([*lines, "", table(rows)])


def profile(
    model: Annotated[str, Argument(help="A saved model, or the name of one.")] = "repeatnet",
    items: Annotated[int | None, Option(min=2, help="By default the model's, or 50,000.")] = None,
    width: Annotated[int | None, Option(min=1, help="By default the model's, or 100.")] = None,
    rows: Annotated[int, Option("--rows", "--batch-size", min=1, help="Targets a step.")] = 1024,
    length: Annotated[int, Option(min=1, help="Events in a session.")] = 10,
    seconds: Annotated[float, Option(min=0, help="To spend on each timing.")] = 0.3,
    trace: Annotated[Path | None, Option(help="Write a Chrome trace of a step here.")] = None,
    as_json: Json = False,
    device: Device = None,
) -> None:
    """Time the ops against plain PyTorch, and show where a model's time goes."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its lines on starting and stopping
    import torch

    from fastrec import profiling
    from fastrec.models import MODELS
    from fastrec.options import check_device
    from fastrec.profiling.jobs import untrained

    warnings.filterwarnings("ignore", module="torch|fastrec.profiling")
    if trace:
        check_output_path(trace, "trace", Path(model))
    size = profiling.Size(
        rows, check_limit("items", items or 50_000), width or 100, length, str(check_device(device))
    )
    if model in MODELS and not Path(model).exists():
        rec = untrained(model, size)
    elif items or width:
        raise ValueError(
            f"{model} is not one of {', '.join(MODELS)}, which --items and --width are for"
        )
    else:
        rec = fastrec.load(model, device=device)
        size = size._replace(items=max(len(rec.vocabulary), 2), width=rec.options.get("width", 100))
    hidden, weight = (torch.empty(1, device=size.device).expand(n, size.width) for n in size[:2])
    result = {
        "model": rec.name,
        **size._asdict(),
        "route": repr(fastrec.ops.which_route(hidden, weight)),
    }
    result["jobs"] = profiling.breakdown(rec, size, trace, seconds)
    result["ops"] = profiling.against_plain(size, budget=seconds)
    print(json.dumps(result) if as_json else _shown(result))
