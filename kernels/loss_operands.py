"""Preparing the item table for the fused loss: its tensor-core operand, and its column sums."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.configs import MAX_BLOCK_SIZE
from fastrec.kernels.launch import ceil_div, get_device_info, launch, next_power_of_2, round_up
from fastrec.kernels.tiles import (
    INF,
    LOG2E,
    get_finite_magnitude,
    get_power_of_2,
    get_split_exponent,
    load_block,
    split_values,
    store_tile,
)

MAX_REDUCTION_PROGRAMS = tl.constexpr(1024)
# A bias below this masks its item. It is summed separately, because it would not cancel exactly.
MASKING_BIAS = tl.constexpr(-1e3)
# Offsets, after the D column sums, of: the sum of ordinary biases, that of masking biases divided
# by V (so that it stays finite), and the number of masking biases.
BIAS_SUM, MASKING_BIAS_SUM, MASKING_BIAS_COUNT = (tl.constexpr(i) for i in range(3))


class OperandFormat(NamedTuple):
    """How tensor cores read `hidden` and `weight`.

    Attributes:
        dtype: of each part.
        part_count: 2 for split float32, else 1.
        is_scaled: whether float32 values are scaled into the range of float16.
    """

    dtype: torch.dtype
    part_count: int
    is_scaled: bool


class PreparedTable(NamedTuple):
    high: Tensor  # [V, padded width]
    low: Tensor | None
    bias: Tensor | None  # in base-2 units, padded with -inf to a multiple of MAX_BLOCK_SIZE
    sums: Tensor | None  # the D column sums, then the three bias sums


def get_operand_format(compute_dtype: torch.dtype) -> OperandFormat:
    """Where torch allows TF32, one float16 part has the same 11 bits at twice the rate."""
    if compute_dtype != torch.float32:
        return OperandFormat(compute_dtype, 1, False)
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return OperandFormat(torch.float16, 1 if allows_tf32 else 2, True)


def get_padded_width(width: int) -> int:
    """Operand rows are aligned to 16 bytes, the size of a vector load."""
    return round_up(width, 8)


@triton.jit(do_not_specialize=["V"])
def _reduce_table_kernel(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    V: int,
    D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write each program's largest finite magnitude and its column and bias sums."""
    maxima = tl.zeros((BLOCK_V, BLOCK_D), tl.float32)
    column_sums = tl.zeros((BLOCK_V, BLOCK_D), tl.float32)
    bias_sums = tl.zeros((BLOCK_V,), tl.float32)
    masking_sums = tl.zeros((BLOCK_V,), tl.float32)
    masking_counts = tl.zeros((BLOCK_V,), tl.float32)
    for tile_index in range(tl.program_id(0), tl.cdiv(V, BLOCK_V), tl.num_programs(0)):
        first_item = tile_index * BLOCK_V
        values = load_block(weight_ptr, first_item, V, 0, D, BLOCK_V, BLOCK_D).to(tl.float32)
        maxima = tl.maximum(maxima, get_finite_magnitude(values))
        column_sums += values
        if bias_ptr is not None:
            items = first_item + tl.arange(0, BLOCK_V)
            bias = tl.load(bias_ptr + items, items < V, 0.0).to(tl.float32)
            bias_sums += tl.where(bias < MASKING_BIAS, 0.0, bias)
            masking_sums += tl.where(bias < MASKING_BIAS, bias / V, 0.0)
            masking_counts += (bias < MASKING_BIAS).to(tl.float32)
    if maxima_ptr is not None:
        tl.store(maxima_ptr + tl.program_id(0), tl.max(maxima))
    if sums_ptr is not None:
        sums_ptr += tl.program_id(0) * (D + 3)
        columns = tl.arange(0, BLOCK_D)
        tl.store(sums_ptr + columns, tl.sum(column_sums, 0), columns < D)
        tl.store(sums_ptr + D + BIAS_SUM, tl.sum(bias_sums, 0))
        tl.store(sums_ptr + D + MASKING_BIAS_SUM, tl.sum(masking_sums, 0))
        tl.store(sums_ptr + D + MASKING_BIAS_COUNT, tl.sum(masking_counts, 0))


@triton.jit(do_not_specialize=["V", "maxima_count"])
def _convert_table_kernel(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    prepared_bias_ptr: tl.tensor,
    high_ptr: tl.tensor,
    low_ptr: tl.tensor,
    table_scale_ptr: tl.tensor,
    V: int,
    maxima_count: int,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    first_item = tl.program_id(0) * BLOCK_V
    if bias_ptr is not None:
        items = first_item + tl.arange(0, BLOCK_V)
        bias = tl.load(bias_ptr + items, items < V, -INF).to(tl.float32)
        tl.store(prepared_bias_ptr + items, bias * LOG2E)
    values = load_block(weight_ptr, first_item, V, 0, D, BLOCK_V, BLOCK_D)
    if maxima_ptr is not None:
        offsets = tl.arange(0, MAX_REDUCTION_PROGRAMS)
        maxima = tl.load(maxima_ptr + offsets, offsets < maxima_count, 0.0)
        exponent = get_split_exponent(tl.max(maxima, 0))
        values *= get_power_of_2(-exponent)
        tl.store(table_scale_ptr, get_power_of_2(exponent), first_item == 0)
    if high_ptr is not None:
        high, low = split_values(values, high_ptr.dtype.element_ty)
        store_tile(high_ptr, first_item, V, (high.to(tl.float32),), 1.0, PADDED_D)
    if low_ptr is not None:
        store_tile(low_ptr, first_item, V, (low.to(tl.float32),), 1.0, PADDED_D)


def prepare_table(
    weight: Tensor,
    bias: Tensor | None,
    operand_format: OperandFormat,
    table_scale: Tensor,
    needs_sums: bool,
) -> PreparedTable:
    """Convert `weight` to `operand_format`, with a copy only where that is needed.

    For a scaled format, `weight` is the sum of the parts times what is written to `table_scale[0]`.
    """
    V, D = weight.shape
    block_d = next_power_of_2(max(D, 16))
    block_v = 4096 // block_d
    tile_count = ceil_div(V, block_v)
    program_count = min(
        tile_count, 4 * get_device_info(weight.device).sm_count, MAX_REDUCTION_PROGRAMS.value
    )
    maxima = table_scale.new_empty(program_count) if operand_format.is_scaled else None
    sums = table_scale.new_empty(program_count, D + 3) if needs_sums else None
    shape = {"V": V, "D": D, "BLOCK_V": block_v, "BLOCK_D": block_d, "num_warps": 8}
    if maxima is not None or sums is not None:
        launch(
            _reduce_table_kernel,
            program_count,
            weight,
            bias_ptr=bias if needs_sums else None,
            maxima_ptr=maxima,
            sums_ptr=sums,
            **shape,
        )
    sums = None if sums is None else sums.sum(0)
    padded_width = get_padded_width(D)
    high = low = None
    if weight.dtype != operand_format.dtype or padded_width != D or weight.data_ptr() % 16:
        high = weight.new_empty(V, padded_width, dtype=operand_format.dtype)
        low = torch.empty_like(high) if operand_format.part_count == 2 else None
    padded_count = round_up(V, MAX_BLOCK_SIZE)
    prepared_bias = None if bias is None else table_scale.new_empty(padded_count)
    if high is not None or bias is not None:
        launch(
            _convert_table_kernel,
            padded_count // block_v,
            weight,
            bias_ptr=bias,
            maxima_ptr=maxima,
            prepared_bias_ptr=prepared_bias,
            high_ptr=high,
            low_ptr=low,
            table_scale_ptr=table_scale,
            maxima_count=program_count,
            PADDED_D=padded_width,
            **shape,
        )
    return PreparedTable(weight if high is None else high, low, prepared_bias, sums)
