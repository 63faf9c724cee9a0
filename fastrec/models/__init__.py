"""The models, by name."""

from typing import Any

from fastrec.models.base import Model, Recipe
from fastrec.models.blend import Blend
from fastrec.models.counting import ItemKNN, Pop, SessionPop
from fastrec.models.gru4rec import GRU4Rec
from fastrec.models.isrec import ISRec
from fastrec.models.narm import NARM
from fastrec.models.preprec import PrepRec
from fastrec.models.recent import RecentPop
from fastrec.models.repeatnet import RepeatNet
from fastrec.models.sasrec import SASRec

MODELS: dict[str, type[Model]] = {
    "repeatnet": RepeatNet,
    "gru4rec": GRU4Rec,
    "preprec": PrepRec,
    "isrec": ISRec,
    "sasrec": SASRec,
    "narm": NARM,
    "pop": Pop,
    "recent-pop": RecentPop,
    "session-pop": SessionPop,
    "item-knn": ItemKNN,
}

__all__ = [
    "MODELS",
    "NARM",
    "Blend",
    "GRU4Rec",
    "ISRec",
    "ItemKNN",
    "Model",
    "Pop",
    "PrepRec",
    "RecentPop",
    "Recipe",
    "RepeatNet",
    "SASRec",
    "SessionPop",
    "build",
]


def build(name: str, items: int, options: dict[str, Any]) -> Model:
    """A recommender's model, from its name and options, with fresh weights."""
    if name == "blend":
        members = [build(x, items, own) for x, own in options["members"]]
        return Blend(items, members, options["weights"])
    if name not in MODELS:
        raise ValueError(f"the {name!r} model is from a newer fastrec: upgrade to read it")
    return MODELS[name](items, **options)
