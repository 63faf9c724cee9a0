"""`fit`: from what users pass to a trained recommender."""

import dataclasses
import json
import os
from typing import Any

import torch

from fastrec import storage
from fastrec.checkpoints import Checkpoint
from fastrec.data import Sessions
from fastrec.distributed import Ranks, seeded
from fastrec.models import MODELS, Recipe
from fastrec.ops._checks import check_seed
from fastrec.options import check_device, check_log, complete, resolve
from fastrec.recommender import Recommender
from fastrec.training import Trainer
from fastrec.validation import Parts, Valid, parts_of

MORE_EPOCHS = 2  # on newer events


def _resumed(
    before: Recommender, given: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], Recipe]:
    """A trained model's own options, and its recipe at the rate that it ended with."""
    if before.name not in MODELS:
        raise ValueError(f"a {before.name} is not trained: train its members")
    options, inputs, recipe = resolve(before.name, "default", given, before.options | before.recipe)
    if changed := [x for x in options if x in given and options[x] != before.options.get(x)]:
        raise ValueError(f"a trained model keeps its {changed[0]}: fit a new one to change it")
    lr = given.get("lr") or recipe.lr * recipe.lr_decay
    epochs = given.get("epochs") or MORE_EPOCHS
    later: dict[str, Any] = {
        "lr": lr,
        "lr_decay": given.get("lr_decay") or 1.0,
        "lr_step": given.get("lr_step"),
    }
    return before.options, inputs, recipe.replace(epochs=epochs, **later)


def _identity(
    rec: Recommender, before: Recommender | None, parts: Parts, recipe: Recipe, **others: Any
) -> dict[str, Any]:
    """What decides a run's weights, short of when it ends."""
    counted = {x: y for x, y in rec.model.state_dict().items() if not y.is_floating_point()}
    facts = {
        "model": rec.name,
        "the log": parts.train.checksum(),
        "valid": parts.valid and parts.valid.checksum(),
        "items": storage.checksum(counted),
        "the model that it goes on from": before and storage.checksum(before.model.state_dict()),
    }
    facts |= rec.options | dataclasses.asdict(recipe) | others
    return json.loads(
        json.dumps({x: y for x, y in facts.items() if x not in ("epochs", "patience")})
    )


def fit(
    model: str | Recommender,
    train: Sessions,
    *,
    preset: str | None = None,
    valid: Valid = None,
    checkpoint: str | os.PathLike[str] | None = None,
    restart_on_mismatch: bool = False,
    seed: int = 0,
    device: str | torch.device | None = None,
    distributed: bool = True,
    progress: bool = True,
    **options: Any,
) -> Recommender:
    """Trains a model on a log.

    Args:
        model: a name in `fastrec.models.MODELS`, or a recommender to go on from. That is left as
            it is; the result keeps its item indices and adds the log's new items.
        preset: "paper" is the published model and recipe.
        valid: what to score after each epoch, to stop after `patience` epochs without a better
            NDCG@20 and keep the best weights. Another log; or a part of `train`, which the model
            then learns from last: a period such as "7d", a share such as 0.05, or True for the
            last events of some sessions. By default True for 10 or more epochs of the default
            preset on 10,000 or more targets, and else False.
        checkpoint: a file to write after each epoch. If it exists, the run resumes from it.
        restart_on_mismatch: if `checkpoint` is of another log or setting, warn and train from the
            start instead of raising ValueError.
        seed: fixes the start, the dropout and the order. The caller's random state is untouched.
        device: by default a GPU if there is one.
        distributed: under `torchrun`, share the work among the ranks, which all make this call.
        progress: show a bar and a line for each epoch, on stderr.
        options: the model's own, and those of `fastrec.models.Recipe` such as `epochs`.
    """
    check_log("train", train)
    device, seed, before = check_device(device), check_seed(seed), None
    if isinstance(model, Recommender):
        if preset is not None:
            raise ValueError("a trained model keeps its preset: leave out preset=")
        before, train = model, train.extending(model.vocabulary)
        model = before.name
        options, inputs, recipe = _resumed(before, options)
        counts = train.added_to(before.counts)
    else:
        options, inputs, recipe = resolve(model, preset or "default", options)
        counts = train.item_counts()
    kept = before.recipe if before else dataclasses.asdict(recipe)
    step, recipe = recipe.lr_step, complete(recipe, train.targets)
    with seeded(seed, device), torch.enable_grad():
        module, options = MODELS[model].start(
            train, options, before.model if before else None, **inputs
        )
        rec = Recommender(model, options, module.to(device).eval(), train.vocabulary, counts)
        rec.recipe = kept
        if module.only_counts:
            return rec
        assert recipe.epochs
        parts = parts_of(
            train, valid, 0 if preset not in (None, "default") else recipe.epochs, seed
        )
        ranks, file = Ranks.join(device, distributed), None
        if checkpoint is not None or ranks.size > 1:
            run = _identity(rec, before, parts, recipe, seed=seed, lr_step=step)
            ranks.agree(run | dataclasses.asdict(recipe))
            file = None if checkpoint is None else Checkpoint(checkpoint, run, restart_on_mismatch)
        trainer = Trainer(rec, recipe, seed, ranks)
        if before and isinstance(valid, Sessions):  # it may have learnt a part of `train` already
            trainer.count_the_start(valid)
        trainer.run(parts, file, progress)
    rec.refresh()
    return rec
