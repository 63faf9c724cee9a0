"""Session logs: reading, splitting and batching."""

from typing import TYPE_CHECKING, Any

from fastrec.data.batches import Batch, Batches
from fastrec.data.lanes import Lanes, Step
from fastrec.data.preparing import cut_sessions, drop_rare, merge_repeats, prepare
from fastrec.data.reading import read_sessions
from fastrec.data.sessions import Sessions
from fastrec.data.simulation import simulate_shop
from fastrec.data.statistics import stats
from fastrec.data.streaming import stream_sessions
from fastrec.data.vocabulary import Id, Vocabulary

if TYPE_CHECKING:
    from fastrec.data.popularity import PopularityDynamics

__all__ = [
    "Batch",
    "Batches",
    "Id",
    "Lanes",
    "PopularityDynamics",
    "Sessions",
    "Step",
    "Vocabulary",
    "cut_sessions",
    "drop_rare",
    "merge_repeats",
    "prepare",
    "read_sessions",
    "simulate_shop",
    "stats",
    "stream_sessions",
]


def __getattr__(name: str) -> Any:
    if name != "PopularityDynamics":
        raise AttributeError(f"module 'fastrec.data' has no attribute {name!r}")
    from fastrec.data.popularity import PopularityDynamics  # loads numba

    return PopularityDynamics
