"""Checking what users pass to `fit`, and sorting it into a model's options and its recipe."""

import dataclasses
import difflib
import inspect
import math
import os
from collections.abc import Collection
from typing import Any, get_args

import numpy as np
import torch

from fastrec.data import Sessions
from fastrec.data.sessions import check_sessions
from fastrec.models import MODELS, Recipe
from fastrec.ops._checks import check_amount

# A small log gets smaller batches and more epochs than the usual 1,024 and 4, to take enough steps.
STEPS_AN_EPOCH, FEWEST_STEPS, MOST_EPOCHS = 100, 400, 100
_OF_FIT = "preset", "valid", "checkpoint", "seed", "device", "distributed", "progress"


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        close = difflib.get_close_matches(str(name).lower(), choices, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
        raise ValueError(f"unknown {what} {name!r}: {hint}")


def check_log(name: str, log: Sessions) -> None:
    check_sessions(name, log)
    if log.targets == 0:
        cause = "is empty" if log.events == 0 else "has no session of two or more events"
        raise ValueError(f"{name} {cause}, so there is nothing to predict")


def check_device(device: str | torch.device | None) -> torch.device:
    """By default a GPU if there is one: under torchrun, this process's own."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"device {device!r} cannot be used: {str(error).splitlines()[0]}"
        ) from error


def _typed(name: str, value: Any, annotation: Any) -> Any:
    if annotation is Any:
        return value
    value = value.item() if isinstance(value, np.generic) else value
    allowed = get_args(annotation) or (annotation,)
    if type(value) not in allowed and not (type(value) is int and float in allowed):
        raise TypeError(f"{name} must be of type {allowed[0].__name__}, not {value!r}")
    return value


def complete(recipe: Recipe, targets: int) -> Recipe:
    """Checked, and with what depends on the size of the log filled in."""
    check_choice("precision", recipe.precision, ("fp32", "bf16", "auto"))
    for name, value in dataclasses.asdict(recipe).items():
        if name in ("momentum", "sampled_warmup", "negatives", "alpha", "weight_decay"):
            check_amount(name, value, 1 if name in ("momentum", "sampled_warmup") else math.inf)
        elif type(value) in (int, float) and not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}")
    if recipe.weight_decay and recipe.negatives:
        raise ValueError("weight_decay touches every row, so it needs negatives=0")
    batch_size = recipe.batch_size or min(max(targets // STEPS_AN_EPOCH, 32), 1024)
    needed = math.ceil(FEWEST_STEPS / math.ceil(targets / batch_size))
    epochs = recipe.epochs or min(max(needed, 4), MOST_EPOCHS)
    lr_step = recipe.lr_step or math.ceil(0.75 * epochs)
    return recipe.replace(batch_size=batch_size, epochs=epochs, lr_step=lr_step)


def _keywords(function: Any) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def keywords(model: str) -> dict[str, inspect.Parameter]:
    """All of a model's options in `fit`."""
    kind = MODELS[model]
    return _keywords(kind) | _keywords(kind.start) | dict(inspect.signature(Recipe).parameters)


def resolve(
    model: str, preset: str, given: dict[str, Any], earlier: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any], Recipe]:
    """Every option of the model, so that a saved one outlives its defaults; the arguments of its
    `start`; and the recipe. `earlier` values stand between the preset's and the `given`."""
    check_choice("model", model, MODELS)
    check_choice("preset", preset, MODELS[model].presets)
    own, inputs = _keywords(MODELS[model]), _keywords(MODELS[model].start)
    known = keywords(model)
    values = {name: p.default for name, p in known.items()} | MODELS[model].presets[preset]
    values |= {name: x for name, x in (earlier or {}).items() if name in known}
    for name, value in given.items():
        if name not in known:
            check_choice("option", name, [*known, *_OF_FIT])
        if value is not None or name == "clip":  # elsewhere None asks for the preset's value
            values[name] = _typed(name, value, known[name].annotation)
    options, arguments = ({name: values.pop(name) for name in x} for x in (own, inputs))
    return options, arguments, Recipe(**values)
