"""Layers over the fused ops. They take tensors and plain arguments."""

from typing import TYPE_CHECKING, Any

from fastrec.nn.attention import AdditiveAttention
from fastrec.nn.catalog import Catalog, CatalogSoftmax
from fastrec.nn.dropout import Dropout
from fastrec.nn.gru import RaggedGRU
from fastrec.nn.intents import IntentDecoder, IntentExtractor, Intents, IntentTransition
from fastrec.nn.popularity import PopularityEncoder
from fastrec.nn.repeat import RepeatCues, RepeatExplore
from fastrec.nn.sampled import SampledLoss
from fastrec.nn.transformer import CausalEncoder

if TYPE_CHECKING:
    from fastrec.nn.sharded import ShardedCatalog

__all__ = [
    "AdditiveAttention",
    "Catalog",
    "CatalogSoftmax",
    "CausalEncoder",
    "Dropout",
    "IntentDecoder",
    "IntentExtractor",
    "IntentTransition",
    "Intents",
    "PopularityEncoder",
    "RaggedGRU",
    "RepeatCues",
    "RepeatExplore",
    "SampledLoss",
    "ShardedCatalog",
]


def __getattr__(name: str) -> Any:
    if name != "ShardedCatalog":
        raise AttributeError(f"module 'fastrec.nn' has no attribute {name!r}")
    from fastrec.nn.sharded import ShardedCatalog  # loads DTensor, which takes a second

    return ShardedCatalog
