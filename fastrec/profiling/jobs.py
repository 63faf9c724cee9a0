"""A model's jobs on a random log: a training step, evaluation and one request."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastrec.data import Sessions, Vocabulary
from fastrec.models import MODELS, Recipe
from fastrec.options import complete, keywords, resolve
from fastrec.profiling.rivals import CONCEPTS, Size
from fastrec.recommender import Recommender
from fastrec.training import precision_for, train_step

BATCHES = 4  # in the log


def random_log(size: Size, vocabulary: Vocabulary) -> Sessions:
    random, length = np.random.default_rng(0), max(size.length, 2)
    sessions = -(-BATCHES * size.rows // (length - 1))
    items = (random.random(sessions * length) ** 3 * len(vocabulary)).astype(np.int32)
    times = (1_700_000_000 + 60 * np.arange(len(items))) * 10**9
    return Sessions(items, np.arange(sessions + 1) * length, vocabulary, times=times)


def untrained(name: str, size: Size) -> Recommender:
    """With the defaults, but for the width."""
    log = random_log(size, Vocabulary(range(size.items)))
    given: dict[str, Any] = (
        {"width": size.width} if name in MODELS and "width" in keywords(name) else {}
    )
    options, inputs, recipe = resolve(name, "default", given)
    if "items" in MODELS[name].needs:
        tags = np.random.default_rng(0).integers(CONCEPTS, size=(size.items, 3))
        inputs["items"] = dict(enumerate(tags.tolist()))
    model, options = MODELS[name].start(log, options, **inputs)
    rec = Recommender(
        name, options, model.to(size.device).eval(), log.vocabulary, log.item_counts()
    )
    rec.recipe = vars(recipe)
    return rec


def jobs_of(rec: Recommender, size: Size) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each job with the targets or requests in a call. Training leaves `rec` as it is."""
    log = random_log(size, rec.vocabulary)
    session = [rec.vocabulary.take(log.items[: log.offsets[1]]).tolist()]
    jobs: dict[str, tuple[Callable[[], Any], int]] = {
        "evaluation": (lambda: rec.evaluate(log), log.targets),
        "one request": (lambda: rec.recommend(session), 1),
    }
    if rec.name not in MODELS or rec.model.only_counts:
        return jobs
    model, earlier = copy.deepcopy(rec.model).train(), rec.options | rec.recipe
    recipe: Recipe = complete(resolve(rec.name, "default", {}, earlier)[2], log.targets)
    recipe = recipe.replace(batch_size=size.rows)
    optimizer, recipe = (
        model.optimizer(recipe.of_epoch(0, size.items)),
        recipe.of_epoch(-1, size.items),
    )
    first = [
        x.to(size.device) for x in itertools.islice(model.batches(log, recipe, 0), BATCHES - 1)
    ]
    batches, precision = itertools.cycle(first), precision_for(recipe, model, size.items)
    rows = round(np.mean([len(x.target) for x in first]))
    return {
        "training step": (
            lambda: train_step(model, optimizer, next(batches), recipe.clip, 1, precision),
            rows,
        )
    } | jobs
