"""Fast next-item prediction for sessions. Names load on first use, so importing costs nothing."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# From the root of a checkout, this finds the _C of an installed copy.
__path__ = extend_path(__path__, __name__)

if TYPE_CHECKING:
    from fastrec import data, models, nn, ops, optim
    from fastrec.blending import blend
    from fastrec.comparison import compare
    from fastrec.data import Sessions, prepare, read_sessions, stats
    from fastrec.fitting import fit
    from fastrec.live import Live
    from fastrec.ops import CatalogIndex
    from fastrec.recommendations import Recommendations
    from fastrec.recommender import Recommender, load

__all__ = [
    "CatalogIndex",
    "Live",
    "Recommendations",
    "Recommender",
    "Sessions",
    "blend",
    "compare",
    "data",
    "fit",
    "load",
    "models",
    "nn",
    "ops",
    "optim",
    "prepare",
    "read_sessions",
    "stats",
]

_HOMES = {
    "CatalogIndex": "ops",
    "Live": "live",
    "Recommendations": "recommendations",
    "Recommender": "recommender",
    "Sessions": "data",
    "blend": "blending",
    "fit": "fitting",
    "compare": "comparison",
    "prepare": "data",
    "stats": "data",
    "load": "recommender",
    "read_sessions": "data",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"fastrec.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"fastrec.{name}")
    raise AttributeError(f"module 'fastrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
