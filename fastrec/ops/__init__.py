"""Fused ops. B rows, L history length, D width, V catalog size, T events, A heads."""

from fastrec.ops.attention import additive_attention
from fastrec.ops.catalog import (
    linear_cross_entropy,
    linear_topk,
    repeat_explore_log_probs,
    repeat_explore_loss,
    repeat_explore_topk,
    which_route,
)
from fastrec.ops.dropout import dropout
from fastrec.ops.gru import gru_cell, ragged_gru
from fastrec.ops.index import CatalogIndex
from fastrec.ops.sampled import sampled_loss
from fastrec.ops.selected import selected_linear, selected_sum
from fastrec.ops.transition import Graph, graph_transition

__all__ = [
    "CatalogIndex",
    "Graph",
    "additive_attention",
    "dropout",
    "graph_transition",
    "gru_cell",
    "linear_cross_entropy",
    "linear_topk",
    "ragged_gru",
    "repeat_explore_log_probs",
    "repeat_explore_loss",
    "repeat_explore_topk",
    "sampled_loss",
    "selected_linear",
    "selected_sum",
    "which_route",
]
