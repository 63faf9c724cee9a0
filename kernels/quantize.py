"""The int8 copy of a table, and the error bound under which it prefilters a top-k.

With item = center + w + r and query h = q + e, where w and q are the scaled int8 codes,
    |h @ item - h @ center - q @ w| <= |e| |w| + |h| |r|
by Cauchy-Schwarz. The items of a block share one scale, so that the scan compares their products
as integers, and the block's largest |w| and |r| stand in for each item's own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.launch import ceil_div, launch, round_up
from fastrec.kernels.tiles import INF

SCALE_BLOCK = tl.constexpr(128)  # items that share a scale
# Columns of `block_stats` are the scale, max |w| and max |r|. Those of `query_stats` are the scale,
# the factors of those two norms in the bound, and the bound's constant term.
STAT_COUNT = tl.constexpr(4)


class QuantizedTable(NamedTuple):
    codes: Tensor  # [capacity, width rounded up to 32] int8
    block_stats: Tensor  # [blocks, STAT_COUNT]
    center: Tensor  # [D]


def allocate_quantized_table(capacity: int, center: Tensor) -> QuantizedTable:
    codes = center.new_empty(capacity, round_up(center.shape[0], 32), dtype=torch.int8)
    block_stats = center.new_zeros(ceil_div(capacity, SCALE_BLOCK.value), STAT_COUNT.value)
    return QuantizedTable(codes, block_stats, center)


@triton.jit
def _quantize_rows(
    source_ptr: tl.tensor,
    center_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    IS_TABLE: tl.constexpr,
) -> tl.tuple:
    """Store the codes of `rows`: of a table less its center with one scale, or else of queries.

    Returns:
        For each row, the scale, the norms of its scaled codes and of their error, and the sum of
        |value * center|. The norms are infinite for a row that is not finite or whose products
        could overflow. Within those limits, no product that matters underflows.
    """
    CODE_D: tl.constexpr = (D + 31) // 32 * 32
    source_ptr += rows.to(tl.int64)[:, None] * D
    codes_ptr += rows.to(tl.int64)[:, None] * CODE_D
    magnitudes = tl.zeros(rows.shape, tl.float32)
    squared_norms = tl.zeros(rows.shape, tl.float32)
    center_products = tl.zeros(rows.shape, tl.float32)
    for begin in range(0, D, BLOCK_D):
        columns = begin + tl.arange(0, BLOCK_D)[None, :]
        in_bounds = row_mask[:, None] & (columns < D)
        values = tl.load(source_ptr + columns, in_bounds, 0.0).to(tl.float32)
        center = tl.load(center_ptr + columns, columns < D, 0.0)
        if IS_TABLE:
            values = tl.where(in_bounds, values - center, 0.0)
        magnitudes = tl.maximum(magnitudes, tl.max(tl.abs(values), 1))
        squared_norms += tl.sum(values * values, 1)
        center_products += tl.sum(tl.abs(values * center), 1)
    is_norm_in_range = squared_norms < 2.0**80
    scales = tl.maximum(tl.where(is_norm_in_range, magnitudes, 0.0) / 127, 2.0**-40)
    if IS_TABLE:
        scales = tl.full(rows.shape, 1.0, tl.float32) * tl.max(scales, 0)

    code_norms = tl.zeros(rows.shape, tl.float32)
    error_norms = tl.zeros(rows.shape, tl.float32)
    for begin in range(0, D, BLOCK_D):
        columns = begin + tl.arange(0, BLOCK_D)[None, :]
        in_bounds = (row_mask & is_norm_in_range)[:, None] & (columns < D)
        values = tl.load(source_ptr + columns, in_bounds, 0.0).to(tl.float32)
        if IS_TABLE:
            values = tl.where(in_bounds, values - tl.load(center_ptr + columns, columns < D), 0.0)
        values *= (1 / scales)[:, None]
        codes = tl.floor(values + 0.5)
        tl.store(codes_ptr + columns, codes.to(tl.int8), row_mask[:, None] & (columns < CODE_D))
        code_norms += tl.sum(codes * codes, 1)
        error_norms += tl.sum((values - codes) * (values - codes), 1)
    code_norms = tl.where(is_norm_in_range, tl.sqrt(code_norms) * scales, INF)
    error_norms = (tl.sqrt(error_norms) + 2.0**-50) * scales  # the squares may underflow
    return scales, code_norms, tl.where(is_norm_in_range, error_norms, INF), center_products


@triton.jit(do_not_specialize=["first_block", "V"])
def _quantize_table_kernel(
    weight_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    block_stats_ptr: tl.tensor,
    center_ptr: tl.tensor,
    first_block: int,
    V: int,
    D: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    block = first_block + index if blocks_ptr is None else tl.load(blocks_ptr + index)
    items = block * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)
    scales, code_norms, error_norms, _ = _quantize_rows(
        weight_ptr, center_ptr, codes_ptr, items, items < V, D, 64, True
    )
    block_stats_ptr += block * STAT_COUNT
    tl.store(block_stats_ptr, tl.max(scales, 0))
    tl.store(block_stats_ptr + 1, tl.max(code_norms, 0))
    tl.store(block_stats_ptr + 2, tl.max(error_norms, 0))


def quantize_table(
    weight: Tensor, items: Tensor | None, quantized: QuantizedTable, first_item: int
) -> None:
    """Encode the blocks that hold `items`, or without them the rows from `first_item` on."""
    V, D = weight.shape
    first_block = first_item // SCALE_BLOCK.value
    blocks = None if items is None else (items // SCALE_BLOCK.value).unique()
    launch(
        _quantize_table_kernel,
        ceil_div(V, SCALE_BLOCK.value) - first_block if blocks is None else len(blocks),
        weight,
        blocks_ptr=blocks,
        codes_ptr=quantized.codes,
        block_stats_ptr=quantized.block_stats,
        center_ptr=quantized.center,
        first_block=first_block,
        V=V,
        D=D,
        num_warps=8,
    )


@triton.jit
def quantize_queries(
    hidden_ptr: tl.tensor,
    center_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    query_stats_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    D: tl.constexpr,
) -> None:
    # Covers the float32 rounding of the exact score, of the scaling and of the norms.
    ROUNDING: tl.constexpr = (D + 16) * 2.0**-22
    scales, code_norms, error_norms, center_products = _quantize_rows(
        hidden_ptr, center_ptr, codes_ptr, rows, row_mask, D, 128, False
    )
    norms = code_norms + error_norms
    query_stats_ptr += rows * STAT_COUNT
    tl.store(query_stats_ptr, scales, row_mask)
    tl.store(query_stats_ptr + 1, (error_norms + ROUNDING * norms) * (1 + ROUNDING), row_mask)
    tl.store(query_stats_ptr + 2, norms * (1 + 2 * ROUNDING), row_mask)
    tl.store(query_stats_ptr + 3, 2 * ROUNDING * center_products + 2.0**-100, row_mask)


@triton.jit
def load_query_stats(query_stats_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tl.tuple:
    query_stats_ptr += rows * STAT_COUNT
    return (
        tl.load(query_stats_ptr, row_mask, 0.0),
        tl.load(query_stats_ptr + 1, row_mask, 0.0),
        tl.load(query_stats_ptr + 2, row_mask, 0.0),
        tl.load(query_stats_ptr + 3, row_mask, 0.0),
    )


@triton.jit
def load_error_bound(
    query_stats: tl.tuple, block_stats_ptr: tl.tensor, items: tl.tensor
) -> tl.tuple:
    """Return the scale of the integer products with `items`, and the bound on their error."""
    block_stats_ptr += items // SCALE_BLOCK * STAT_COUNT
    bound = query_stats[1] * tl.load(block_stats_ptr + 1) + query_stats[3]
    bound += query_stats[2] * tl.load(block_stats_ptr + 2)
    return query_stats[0] * tl.load(block_stats_ptr), bound
