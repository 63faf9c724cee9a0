"""The fused catalog loss, plain or with RepeatNet's mixture: the launches of its two passes.

Forward: the active rows are packed, a scan finds their log-sum-exp and the softmax's mean item
vector, and a combining kernel gives each row's loss and its gradients for a `grad_output` of 1.
Backward: one kernel scales those, and a second scan writes each row of the table's gradient once.
No float is added atomically, so results repeat bit for bit.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastrec.kernels import loss_rows, loss_scan
from fastrec.kernels.autotune import bucket_size, select_candidate
from fastrec.kernels.bitmask import build_bitmask, split_item_ranges
from fastrec.kernels.configs import MAX_BLOCK_SIZE, TileConfig, get_config_key, list_configs
from fastrec.kernels.launch import (
    ceil_div,
    contiguous,
    get_device_info,
    launch,
    next_power_of_2,
    round_up,
)
from fastrec.kernels.loss_operands import get_operand_format, get_padded_width, prepare_table

MAX_PACK_PROGRAMS = 512
# The forward scan launches up to this many rounds of resident programs, which evens out their
# load, as long as each program gets MIN_TILES_PER_PROGRAM to repay writing its partial result.
MAX_WAVE_COUNT = 8
MIN_TILES_PER_PROGRAM = 128
MIN_ROWS_PER_SPLIT = 1024  # of the weight gradient


class LossOutputs(NamedTuple):
    """The buffers of the forward pass. `loss_rows` describes their contents."""

    losses: Tensor  # [B], times the reduction's scale
    slots: Tensor  # [B], or -1 for a row that is not active
    active_count: Tensor  # [1]
    packed_high: Tensor  # [capacity, padded width]
    packed_low: Tensor  # the same, or with no rows
    packed_target: Tensor  # [capacity]
    row_values: Tensor  # [4, capacity]
    scalars: Tensor  # [2]
    unit_hidden: Tensor  # [B, D], or with no rows
    unit_scores: Tensor  # [B, L], or with no rows
    unit_gate: Tensor  # [B, 2], or with no rows


def allocate_outputs(
    hidden: Tensor, history: Tensor, is_mixture: bool, dtype: torch.dtype, needs_grad_hidden: bool
) -> LossOutputs:
    B, D = hidden.shape
    operand_format = get_operand_format(dtype)
    capacity = (B // MAX_BLOCK_SIZE + 1) * MAX_BLOCK_SIZE
    low_row_count = capacity * (operand_format.part_count - 1)
    mixture_row_count = B if is_mixture else 0
    losses = hidden.new_empty(B, dtype=torch.float32)
    slots = hidden.new_empty(B, dtype=torch.int32)
    packed_high = hidden.new_empty(capacity, get_padded_width(D), dtype=operand_format.dtype)
    return LossOutputs(
        losses=losses,
        slots=slots,
        active_count=slots.new_empty(1),
        packed_high=packed_high,
        packed_low=packed_high.new_empty(low_row_count, get_padded_width(D)),
        packed_target=slots.new_empty(capacity),
        row_values=losses.new_empty(4, capacity),
        scalars=losses.new_empty(2),
        unit_hidden=losses.new_empty(B if needs_grad_hidden else 0, D),
        unit_scores=losses.new_empty(mixture_row_count, history.shape[1]),
        unit_gate=losses.new_empty(mixture_row_count, 2),
    )


def _list_configs(kernel: str, outputs: LossOutputs) -> list[TileConfig]:
    operands = "split" if outputs.packed_low.shape[0] else "half"
    key = get_config_key(kernel, operands, outputs.packed_high.shape[1])
    return list_configs(key, outputs.losses.device)


def _slice_items(tensor: Tensor | None, items: range) -> Tensor | None:
    if tensor is None or len(items) == tensor.shape[0]:
        return tensor
    return tensor[items.start : items.stop]


def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    target: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype,
    needs_grad_hidden: bool,
    is_mean: bool,
    label_smoothing: float,
) -> LossOutputs:
    """`dtype` is that of the matmuls. With `is_mean`, the losses sum to their mean."""
    hidden, weight, bias, history, target, repeat_scores, gate = contiguous(
        hidden, weight, bias, history, target, repeat_scores, gate
    )
    B, L = history.shape
    V, D = weight.shape
    outputs = allocate_outputs(hidden, history, gate is not None, dtype, needs_grad_hidden)
    capacity, padded_width = outputs.packed_high.shape
    operand_format = get_operand_format(dtype)
    packed_low = outputs.packed_low if operand_format.part_count == 2 else None
    table = prepare_table(
        weight, bias, operand_format, outputs.scalars, needs_sums=label_smoothing > 0
    )

    kinds = torch.empty_like(outputs.slots) if L else None
    if kinds is not None:
        launch(
            loss_rows.classify_kernel,
            B,
            kinds,
            history_ptr=history,
            target_ptr=target,
            L=L,
            V=V,
            ignore_index=ignore_index,
            IS_MIXTURE=gate is not None,
            num_warps=1,
        )
    buffers = {
        "packed_high_ptr": outputs.packed_high,
        "packed_low_ptr": packed_low,
        "row_values_ptr": outputs.row_values,
        "scalars_ptr": outputs.scalars,
        "active_count_ptr": outputs.active_count,
        "capacity": capacity,
    }
    row_arguments = buffers | {
        "bias_ptr": bias,
        "target_ptr": target,
        "kinds_ptr": kinds,
        "table_high_ptr": table.high,
        "table_low_ptr": table.low,
        "slots_ptr": outputs.slots,
        "packed_target_ptr": outputs.packed_target,
        "V": V,
        "ignore_index": ignore_index,
        "D": D,
        "PADDED_D": padded_width,
        "BLOCK_D": next_power_of_2(padded_width),
    }
    launch(
        loss_rows.pack_kernel,
        min(capacity // 32, MAX_PACK_PROGRAMS),
        hidden,
        B=B,
        is_mean=int(is_mean),
        IS_SCALED=operand_format.is_scaled,
        BLOCK_B=32,
        num_warps=8,
        **row_arguments,
    )
    item_ranges = split_item_ranges(history, V)

    def scan_catalog(config: TileConfig) -> tuple[Tensor, Tensor | None]:
        block_count = max(ceil_div(B, config.block_b), 1)
        tile_count = block_count * ceil_div(len(item_ranges[0]), config.block_v)
        wave_size = get_device_info(hidden.device).sm_count * config.programs_per_sm
        wave_count = min(ceil_div(tile_count, wave_size * MIN_TILES_PER_PROGRAM), MAX_WAVE_COUNT)
        program_count = max(min(wave_count * wave_size, tile_count), block_count)
        shape = len(item_ranges), program_count, config.block_b
        partial_lse = outputs.losses.new_empty(*shape, 2)
        partial_sums = partial_lse.new_empty(*shape, padded_width) if needs_grad_hidden else None
        for index, items in enumerate(item_ranges):
            launch(
                loss_scan.loss_forward_kernel,
                program_count,
                partial_lse[index],
                partial_sum_ptr=None if partial_sums is None else partial_sums[index],
                table_high=config.describe_operand(_slice_items(table.high, items), config.block_v),
                table_low=config.describe_operand(_slice_items(table.low, items), config.block_v),
                bitmask_ptr=build_bitmask(history, outputs.slots, items, capacity, True),
                V=len(items),
                D=padded_width,
                IS_SCALED=operand_format.is_scaled,
                bias_ptr=_slice_items(table.bias, items),
                **buffers,
                **config.get_launch_options(padded_width),
            )
        return partial_lse, partial_sums

    features = operand_format, D, bias is not None, L > 0, needs_grad_hidden
    config = select_candidate(
        ("loss_forward", *features, bucket_size(B), bucket_size(V)),
        _list_configs("loss_forward", outputs),
        scan_catalog,
        4 * B * V * D * (2 * operand_format.part_count - 1),
        hidden.device,
    )
    partial_lse, partial_sums = scan_catalog(config)
    launch(
        loss_rows.combine_kernel,
        B,
        outputs.losses,
        weight_ptr=weight,
        history_ptr=history,
        repeat_scores_ptr=repeat_scores,
        gate_ptr=gate,
        table_sums_ptr=table.sums,
        partial_lse_ptr=partial_lse,
        partial_sum_ptr=partial_sums,
        unit_hidden_ptr=outputs.unit_hidden,
        unit_scores_ptr=outputs.unit_scores,
        unit_gate_ptr=outputs.unit_gate,
        label_smoothing=label_smoothing,
        L=L,
        range_count=len(item_ranges),
        program_count=partial_lse.shape[1],
        block_b=config.block_b,
        num_warps=2,
        **row_arguments,
    )
    return outputs


def backward(
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    outputs: LossOutputs,
    dtype: torch.dtype,
    label_smoothing: float,
    grads: list[Tensor | None],
) -> None:
    """Fill those `grads` of hidden, weight, bias, repeat_scores and gate that are not None.

    `grad_output` is that of each of `outputs.losses`, or a scalar for their sum.
    """
    grad_hidden, grad_weight, grad_bias, grad_scores, grad_gate = grads
    weight, bias, history = contiguous(weight, bias, history)
    B, L = history.shape
    V, D = weight.shape
    capacity, padded_width = outputs.packed_high.shape
    packed_low = outputs.packed_low if outputs.packed_low.shape[0] else None
    row_grads = grad_output.new_zeros(capacity) if grad_output.ndim else None
    launch(
        loss_rows.scale_gradients_kernel,
        B,
        grad_output,
        slots_ptr=outputs.slots,
        unit_hidden_ptr=outputs.unit_hidden,
        unit_scores_ptr=outputs.unit_scores,
        unit_gate_ptr=outputs.unit_gate,
        grad_hidden_ptr=grad_hidden,
        grad_scores_ptr=grad_scores,
        grad_gate_ptr=grad_gate,
        row_grads_ptr=row_grads,
        grad_output_stride=grad_output.stride(0) if grad_output.ndim else 0,
        L=L,
        D=D,
        num_warps=1,
    )
    if grad_weight is None and grad_bias is None:
        return

    def scan_items(config: TileConfig, items: range) -> None:
        # A small catalog has too few tiles to fill the device, so the rows are split as well.
        tile_count = ceil_div(len(items), config.block_v)
        wave_size = get_device_info(weight.device).sm_count * config.programs_per_sm
        split_count = max(min(2 * wave_size // tile_count, B // MIN_ROWS_PER_SPLIT), 1)
        totals = [_slice_items(grad_weight, items), _slice_items(grad_bias, items)]
        partials = totals
        if split_count > 1:
            partials = [
                x if x is None else x.new_empty(split_count, *x.shape, dtype=torch.float32)
                for x in totals
            ]
        launch(
            loss_scan.weight_gradient_kernel,
            tile_count * split_count,
            _slice_items(weight, items),
            bias_ptr=_slice_items(bias, items),
            packed_high=config.describe_operand(outputs.packed_high, config.block_b),
            packed_low=config.describe_operand(packed_low, config.block_b),
            packed_target_ptr=outputs.packed_target,
            bitmask_ptr=build_bitmask(history, outputs.slots, items, capacity, False),
            row_values_ptr=outputs.row_values,
            scalars_ptr=outputs.scalars,
            active_count_ptr=outputs.active_count,
            grad_output_ptr=grad_output,
            row_grads_ptr=row_grads,
            grad_weight_ptr=partials[0],
            grad_bias_ptr=partials[1],
            target_prob=1 - label_smoothing,
            capacity=capacity,
            bitmask_stride=round_up(len(items), MAX_BLOCK_SIZE),
            V=len(items),
            first_item=items.start,
            D=D,
            PACKED_D=padded_width,
            DTYPE=tl.bfloat16 if dtype == torch.bfloat16 else tl.float16,
            IS_SCALED=dtype == torch.float32,
            HAS_SMOOTHING=label_smoothing > 0,
            **config.get_launch_options(padded_width),
        )
        for total, partial in zip(totals, partials, strict=True):
            if split_count > 1 and total is not None and partial is not None:
                total.copy_(partial.sum(0))

    item_ranges = split_item_ranges(history, V)
    is_split = packed_low is not None
    features = dtype, is_split, D, bias is not None, L > 0, label_smoothing > 0, grad_output.ndim
    config = select_candidate(
        ("weight_gradient", *features, bucket_size(B), bucket_size(V)),
        _list_configs("weight_gradient", outputs),
        lambda candidate: scan_items(candidate, item_ranges[0]),
        4 * B * V * D * (3 if is_split else 1),
        weight.device,
    )
    for items in item_ranges:
        scan_items(config, items)
