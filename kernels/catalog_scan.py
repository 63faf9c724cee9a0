"""The catalog scan of top-k and log-probabilities: group maxima or dense scores, and a log-sum-exp.

Items are taken in spans of GROUP_STRIDE * group_size. Group j of a span holds its items j,
j + GROUP_STRIDE, and so on. These are columns that one thread holds after a matmul, so a group's
maximum needs no communication, and the maxima of a span fill one 32-byte sector of their row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.autotune import bucket_size, select_candidate
from fastrec.kernels.bitmask import apply_mask, build_bitmask, load_mask_words
from fastrec.kernels.configs import MAX_BLOCK_SIZE, TileConfig, get_config_key, list_configs
from fastrec.kernels.launch import ceil_div, get_device_info, get_scratch_bytes, launch, round_up
from fastrec.kernels.quantize import (
    QuantizedTable,
    load_error_bound,
    load_query_stats,
    quantize_queries,
)
from fastrec.kernels.tiles import (
    INF,
    INITIAL_MAX,
    IS_INTERPRETED,
    LN2,
    LOG2E,
    load_block,
    load_tile,
    merge_partial_lse,
)

GROUP_STRIDE = tl.constexpr(8)
MIN_GROUP_SIZE = 16  # a span is at least one tile of 128 items
MAX_SMALL_BATCH = 16
# Query rows up to this size stay on chip. Wider ones are read again for each tile, in a K-loop.
MAX_RESIDENT_ROW_BYTES = 512


@triton.jit
def _maximum_with_nan(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _reduce_groups(scores: tl.tensor) -> tl.tensor:
    """Return the maxima [BLOCK_B, GROUP_STRIDE] of a tile's groups; NaN if a member is NaN."""
    scores = tl.reshape(scores, (scores.shape[0], scores.shape[1] // GROUP_STRIDE, GROUP_STRIDE))
    if scores.dtype == tl.int32:
        return tl.max(scores, 1)
    elif IS_INTERPRETED:  # which would run a custom reduction one element at a time
        has_nan = tl.max((scores != scores).to(tl.int32), 1) > 0
        return tl.where(has_nan, float("nan"), tl.max(scores, 1))
    else:
        return tl.reduce(scores, 1, _maximum_with_nan)


@triton.jit
def _add_products(total: tl.tensor, queries: tl.tensor, table: tl.tensor) -> tl.tensor:
    PRECISION: tl.constexpr = "tf32x3" if table.dtype == tl.float32 else "tf32"
    return tl.dot(queries, tl.trans(table), total, PRECISION, out_dtype=total.dtype)


@triton.jit(do_not_specialize=["B", "V", "span_tile_count"])
def _catalog_scan_kernel(
    hidden_ptr: tl.tensor,
    table: tl.tensor,
    bias_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    available_ptr: tl.tensor,
    enabled_rows_ptr: tl.tensor,
    center_ptr: tl.tensor,
    block_stats_ptr: tl.tensor,
    query_codes_ptr: tl.tensor,
    query_stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    B: int,
    V: int,
    out_stride: int,
    capacity: int,
    span_tile_count: int,
    D: tl.constexpr,
    TABLE_D: tl.constexpr,
    IS_DENSE: tl.constexpr,
    IS_RESIDENT: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    IS_QUANTIZED: tl.constexpr = center_ptr is not None
    # Neighboring programs read the same items, which the L2 cache then serves.
    block_count = tl.cdiv(B, BLOCK_B)
    split_index = tl.program_id(0) // block_count
    split_count = tl.num_programs(0) // block_count
    first_row = tl.program_id(0) % block_count * BLOCK_B
    rows = first_row + tl.arange(0, BLOCK_B)
    row_mask = rows < B
    if enabled_rows_ptr is not None:  # noqa: SIM102 (only this condition is known at compile time)
        if tl.max(tl.load(enabled_rows_ptr + rows, row_mask, 0), 0) == 0:
            return

    queries_ptr = hidden_ptr
    if IS_QUANTIZED:
        # Every split of a block writes the same values, which saves a launch.
        for first in range(first_row, tl.minimum(first_row + BLOCK_B, B), min(BLOCK_B, 32)):
            part = first + tl.arange(0, min(BLOCK_B, 32))
            quantize_queries(
                hidden_ptr, center_ptr, query_codes_ptr, query_stats_ptr, part, part < B, D
            )
        tl.debug_barrier()
        queries_ptr = query_codes_ptr
        query_stats = load_query_stats(query_stats_ptr, rows, row_mask)
    if IS_RESIDENT:
        queries = load_tile(queries_ptr, first_row, B, TABLE_D, BLOCK_B, BLOCK_D)

    tile_count = tl.cdiv(V, BLOCK_V)
    span_count = tl.cdiv(tile_count, span_tile_count).to(tl.int64)
    begin = (span_count * split_index // split_count).to(tl.int32) * span_tile_count
    end = (span_count * (split_index + 1) // split_count).to(tl.int32) * span_tile_count
    end = tl.minimum(end, tile_count)
    full_end = tl.minimum(end, V // BLOCK_V)
    row_max = tl.full((BLOCK_B,), INITIAL_MAX, tl.float32)
    sum_exp = tl.zeros((BLOCK_B,), tl.float32)
    maxima = tl.full((BLOCK_B, GROUP_STRIDE), -INF, tl.float32)
    span_index = begin // span_tile_count
    if out_ptr is not None:
        out_ptr += rows.to(tl.int64)[:, None] * out_stride

    # The second pass is the table's last tile, if that is partial: only it checks bounds.
    for IS_LAST in tl.static_range(2):
        for tile_index in tl.range(
            tl.maximum(begin, full_end) if IS_LAST else begin,
            end if IS_LAST else full_end,
            num_stages=1 if IS_LAST else None,
        ):
            first_item = tile_index * BLOCK_V
            items = first_item + tl.arange(0, BLOCK_V)
            item_mask = items < V if IS_LAST else tl.full((BLOCK_V,), True, tl.int1)
            if bias_ptr is not None:
                bias = tl.load(bias_ptr + items, item_mask, 0.0).to(tl.float32)
            if bitmask_ptr is not None:
                mask_words = load_mask_words(bitmask_ptr, capacity, rows, first_item, BLOCK_V)
            if available_ptr is not None:
                is_available = tl.load(available_ptr + items, item_mask, 0)
            if IS_QUANTIZED:
                scale, error_bound = load_error_bound(query_stats, block_stats_ptr, first_item)

            scores = tl.zeros((BLOCK_B, BLOCK_V), tl.int32 if IS_QUANTIZED else tl.float32)
            if IS_RESIDENT:
                tile = load_tile(
                    table, first_item, V if IS_LAST else None, TABLE_D, BLOCK_V, BLOCK_D
                )
                for i in tl.static_range(len(tile)):
                    scores = _add_products(scores, queries[i], tile[i])
            else:
                for column in range(0, TABLE_D, BLOCK_D):
                    left = load_block(queries_ptr, first_row, B, column, TABLE_D, BLOCK_B, BLOCK_D)
                    right = load_block(
                        table, first_item, V if IS_LAST else None, column, TABLE_D, BLOCK_V, BLOCK_D
                    )
                    scores = _add_products(scores, left, right)

            if IS_QUANTIZED and (IS_LAST or bias_ptr is not None or available_ptr is not None):
                scores = scores.to(tl.float32) * scale[:, None]
            if bias_ptr is not None:
                scores += bias[None, :]
            if bitmask_ptr is not None:
                scores = apply_mask(scores, mask_words, -INF)
            if IS_LAST:
                scores = tl.where(item_mask[None, :], scores, -INF)
            if partial_lse_ptr is not None:
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                sum_exp *= tl.exp2((row_max - new_max) * LOG2E)
                sum_exp += tl.sum(tl.exp2((scores - new_max[:, None]) * LOG2E), 1)
                row_max = new_max
            if available_ptr is not None:
                scores = tl.where(is_available[None, :] != 0, scores, -INF)

            if IS_DENSE:
                tl.store(out_ptr + items[None, :], scores, row_mask[:, None] & item_mask[None, :])
            elif out_ptr is not None:
                tile_maxima = _reduce_groups(scores)
                if tile_maxima.dtype == tl.int32:
                    tile_maxima = tile_maxima.to(tl.float32) * scale[:, None]
                if IS_QUANTIZED:
                    tile_maxima += error_bound[:, None]
                maxima = _maximum_with_nan(maxima, tile_maxima)
                if ((tile_index + 1) & (span_tile_count - 1) == 0) | (tile_index + 1 == end):
                    groups = span_index * GROUP_STRIDE + tl.arange(0, GROUP_STRIDE)
                    tl.store(out_ptr + groups[None, :], maxima, row_mask[:, None])
                    maxima = tl.full((BLOCK_B, GROUP_STRIDE), -INF, tl.float32)
                    span_index += 1

    if partial_lse_ptr is not None:
        partial_lse_ptr += 2 * (rows.to(tl.int64) * split_count + split_index)
        tl.store(partial_lse_ptr, tl.maximum(row_max * LOG2E, INITIAL_MAX), row_mask)
        tl.store(partial_lse_ptr + 1, sum_exp, row_mask)


@triton.jit
def load_lse(partial_lse_ptr: tl.tensor, row: tl.tensor, split_count: int) -> tl.tensor:
    """Return the natural log-sum-exp of `row` from the partial results of `scan_catalog`."""
    row_max = INITIAL_MAX
    sum_exp = 0.0
    for first in range(0, split_count, 256):
        splits = first + tl.arange(0, 256)
        pointers = partial_lse_ptr + 2 * (row * split_count + splits)
        maxima = tl.load(pointers, splits < split_count, INITIAL_MAX)
        sums = tl.load(pointers + 1, splits < split_count, 0.0)
        row_max, sum_exp = merge_partial_lse(row_max, sum_exp, maxima, sums)
    return (row_max + tl.log2(sum_exp)) * LN2


class Prefilter(NamedTuple):
    """Makes a scan write upper bounds of the group maxima, less `hidden @ table.center`."""

    table: QuantizedTable
    query_codes: Tensor  # written by the scan, like `query_stats`
    query_stats: Tensor


def get_max_chunk_rows(bytes_per_row: int, device: torch.device) -> int:
    """Return the rows to process at once, in a number that keeps each chunk aligned."""
    row_count = get_scratch_bytes(device) // max(bytes_per_row, 1)
    return max(row_count // 16 * 16 if row_count < 128 else row_count // 128 * 128, 16)


def scan_catalog(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    group_size: int,
    *,
    history: Tensor | None = None,
    available: Tensor | None = None,
    prefilter: Prefilter | None = None,
    enabled_rows: Tensor | None = None,
) -> Tensor | None:
    """Write to `out` [B, groups] the maximum score of each group, or every score for size 1.

    Args:
        group_size: 1, or a power of two from MIN_GROUP_SIZE.
        history: [B, L], items whose score is -inf. If given, the log-sum-exp is computed too.
        available: [V], False for items that count in the log-sum-exp but are -inf in `out`.
        enabled_rows: [B]. Blocks of rows in which it is all zero are skipped.

    Returns:
        With a `history`, the partial results [B, splits, 2] for `load_lse`.
    """
    B = hidden.shape[0]
    V, D = weight.shape
    table = weight if prefilter is None else prefilter.table.codes
    table_width = table.shape[1]
    capacity = round_up(B, MAX_BLOCK_SIZE)
    bitmask = None if history is None else build_bitmask(history, None, range(V), capacity, True)

    def run_scan(config: TileConfig) -> Tensor | None:
        block_count = ceil_div(B, config.block_b)
        span_tile_count = max(GROUP_STRIDE.value * group_size // config.block_v, 1)
        span_count = ceil_div(V, span_tile_count * config.block_v)
        wave_size = get_device_info(hidden.device).sm_count * config.programs_per_sm
        wave_count = 1 if block_count * 8 <= wave_size else 4
        split_count = max(min(wave_count * wave_size // block_count, span_count), 1)
        partial_lse = None
        if history is not None:
            partial_lse = hidden.new_empty(B, split_count, 2, dtype=torch.float32)
        # Split float32 operands take twice their size.
        row_bytes = table_width * (8 if table.dtype == torch.float32 else max(table.itemsize, 2))
        launch(
            _catalog_scan_kernel,
            block_count * split_count,
            hidden,
            table=config.describe_operand(table, config.block_v),
            bias_ptr=bias,
            bitmask_ptr=bitmask,
            available_ptr=available,
            enabled_rows_ptr=enabled_rows,
            center_ptr=prefilter and prefilter.table.center,
            block_stats_ptr=prefilter and prefilter.table.block_stats,
            query_codes_ptr=prefilter and prefilter.query_codes,
            query_stats_ptr=prefilter and prefilter.query_stats,
            out_ptr=out,
            partial_lse_ptr=partial_lse,
            B=B,
            V=V,
            out_stride=0 if out is None else out.stride(0),
            capacity=capacity,
            span_tile_count=span_tile_count,
            D=D,
            TABLE_D=table_width,
            IS_DENSE=out is not None and group_size == 1,
            IS_RESIDENT=row_bytes <= MAX_RESIDENT_ROW_BYTES,
            **config.get_launch_options(table_width),
        )
        return partial_lse

    operands = {1: "int8", 2: "half", 4: "float32"}[table.itemsize]
    key = get_config_key("scan_small" if B <= MAX_SMALL_BATCH else "scan", operands, table_width)
    features = D, bias is not None, history is not None, available is not None, group_size == 1
    # Below about 256 rows, reading the table takes longer than the arithmetic.
    flop_count = max(B, 256) * V * D * (12 if operands == "float32" else table.itemsize)
    config = select_candidate(
        (*key, *features, bucket_size(B), bucket_size(V)),
        list_configs(key, hidden.device, history is not None or group_size == 1),
        run_scan,
        flop_count if enabled_rows is None else 0,  # a skipped scan cannot be timed
        hidden.device,
    )
    return run_scan(config)
