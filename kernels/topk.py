"""Exact top-k, plain or of RepeatNet's mixture: the plan of a call and its launches.

The scan keeps only the maximum of each group of items. The k best items lie in the k best groups,
so only those are scored again: four launches. With an int8 table, the scan gives bounds on the
maxima instead. If too many groups remain for a row, a flag on the device enables the exact scan
and a second selection, which otherwise exit at once: six launches.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fastrec.kernels import topk_stages
from fastrec.kernels.catalog_scan import (
    GROUP_STRIDE,
    MIN_GROUP_SIZE,
    Prefilter,
    get_max_chunk_rows,
    scan_catalog,
)
from fastrec.kernels.launch import (
    ceil_div,
    contiguous,
    get_device_info,
    launch,
    next_power_of_2,
    round_up,
)
from fastrec.kernels.quantize import STAT_COUNT, QuantizedTable
from fastrec.kernels.selection import get_buffer_size

GROUP_SIZES = (1, *(MIN_GROUP_SIZE << i for i in range(6)))
# Below this many bytes of table, times the batch's blocks of 128 rows, the prefilter's two further
# launches cost more than it saves.
MIN_PREFILTER_BYTES = 1 << 27
# Under the prefilter's bound, about this many groups remain for each result on Gaussian data.
EXPECTED_GROUPS_PER_RESULT = 6
MAX_SMALL_SELECTION = 1 << 14  # keys that a program of 4 warps selects from


class TopKPlan(NamedTuple):
    group_size: int
    group_count: int
    group_capacity: int  # the most groups that are rescored for a row
    uses_prefilter: bool


@functools.lru_cache(maxsize=1024)
def plan_topk(
    B: int, V: int, row_bytes: int, k: int, E: int, may_prefilter: bool, is_float32: bool
) -> TopKPlan:
    """Choose the group size that moves the fewest bytes for a row, and whether to prefilter."""
    # A program selects for one row, so in a small batch a maximum costs more than its traffic.
    bytes_per_group = 8 * max(128 // B, 1) ** 0.5

    def plan_groups(groups_per_result: int) -> tuple[int, int, int]:
        def estimate_bytes(size: int) -> float:
            item_count = groups_per_result * (k + E * (size > 1)) * size
            return bytes_per_group * V / size + item_count * (row_bytes + 2 * E)

        size = min(GROUP_SIZES[groups_per_result > 1 :], key=estimate_bytes)
        count = ceil_div(V, size * GROUP_STRIDE.value) * GROUP_STRIDE.value if size > 1 else V
        return size, count, k + E * (size > 1) + topk_stages.EXTRA_GROUPS.value

    if may_prefilter and V * row_bytes * ceil_div(B, 128) >= MIN_PREFILTER_BYTES:
        size, count, depth = plan_groups(EXPECTED_GROUPS_PER_RESULT)
        # Beyond this many groups for each row, rescoring takes longer than the exact scan.
        break_even_count = count // min(B, 64 if is_float32 else 256)
        if break_even_count >= (EXPECTED_GROUPS_PER_RESULT + 2) * depth:
            return TopKPlan(size, count, min(break_even_count, 16 * depth + 512), True)
    size, count, depth = plan_groups(1)
    return TopKPlan(size, count, min(depth, count), False)


def _get_selection_options(key_count: int) -> dict[str, int]:
    if key_count <= MAX_SMALL_SELECTION:
        return {"BLOCK": 1024, "num_warps": 4, "maxnreg": 168}
    return {"BLOCK": 4096, "num_warps": 16, "maxnreg": 128}


def _rank_rows(
    hidden: Tensor,
    history: Tensor,
    repeat_scores: Tensor | None,
    gate: Tensor | None,
    exclude: Tensor,
    candidates: Tensor | None,
    out_scores: Tensor,
    out_items: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None,
    available: Tensor | None,
    quantized: QuantizedTable | None,
    plan: TopKPlan,
) -> None:
    V, D = weight.shape
    B, k = out_scores.shape
    L, E = history.shape[1], exclude.shape[1]
    buffer_size = get_buffer_size(max(plan.group_capacity, k), 4096) + L
    buffer = out_items.new_empty(B, buffer_size)
    masked_history = None if gate is None else history
    selected_counts = partial_lse = None

    if candidates is not None:
        candidates = candidates.sort(dim=1).values
        key_capacity = candidates.shape[1]
        if gate is not None:
            partial_lse = scan_catalog(hidden, weight, bias, None, 1, history=history)
    else:
        key_capacity = plan.group_capacity * plan.group_size
        maxima = out_scores.new_empty(B, round_up(plan.group_count, 16))
        selected_counts = out_items.new_empty(B, dtype=torch.int32)
        needs_exact_scan = None if quantized is None else torch.empty_like(selected_counts)
        prefilters: list[Prefilter | None] = [None]
        if quantized is not None:
            query_codes = quantized.codes.new_empty(B, quantized.codes.shape[1])
            query_stats = out_scores.new_empty(B, STAT_COUNT.value)
            prefilters.insert(0, Prefilter(quantized, query_codes, query_stats))
        for prefilter in prefilters:
            partial_lse = scan_catalog(
                hidden,
                weight,
                bias,
                maxima,
                plan.group_size,
                history=masked_history,
                available=available,
                prefilter=prefilter,
                enabled_rows=None if prefilter else needs_exact_scan,
            )
            launch(
                topk_stages.select_groups_kernel,
                B,
                maxima,
                exclude_ptr=exclude,
                query_stats_ptr=prefilter and prefilter.query_stats,
                block_stats_ptr=prefilter and prefilter.table.block_stats,
                needs_exact_scan_ptr=needs_exact_scan,
                buffer_ptr=buffer,
                selected_counts_ptr=selected_counts,
                E=E,
                V=V,
                k=k,
                group_size=plan.group_size,
                group_count=plan.group_count,
                maxima_stride=maxima.shape[1],
                group_capacity=plan.group_capacity,
                buffer_size=buffer_size,
                **_get_selection_options(plan.group_count),
            )

    item_keys = out_items.new_empty(B, key_capacity)
    shared_arguments = {
        "history_ptr": history,
        "exclude_ptr": exclude,
        "available_ptr": available,
        "candidates_ptr": candidates,
        "buffer_ptr": buffer,
        "selected_counts_ptr": selected_counts,
        "L": L,
        "E": E,
        "V": V,
        "group_bits": plan.group_size.bit_length() - 1,
        "buffer_size": buffer_size,
        "key_capacity": key_capacity,
    }
    block_d = min(next_power_of_2(max(D, 32)), 128)
    block_v = 4096 // block_d
    program_count = 32 * get_device_info(hidden.device).sm_count
    launch(
        topk_stages.rescore_kernel,
        B * min(ceil_div(program_count, B), ceil_div(key_capacity, block_v)),
        hidden,
        weight_ptr=weight,
        bias_ptr=bias,
        item_keys_ptr=item_keys,
        B=B,
        D=D,
        BLOCK_V=block_v,
        BLOCK_D=block_d,
        **shared_arguments,
    )
    launch(
        topk_stages.rank_items_kernel,
        B,
        item_keys,
        repeat_scores_ptr=repeat_scores,
        gate_ptr=gate,
        partial_lse_ptr=partial_lse,
        out_scores_ptr=out_scores,
        out_items_ptr=out_items,
        k=k,
        splits=0 if partial_lse is None else partial_lse.shape[1],
        **shared_arguments,
        **_get_selection_options(key_capacity),
    )


def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mixture: tuple[Tensor, Tensor, Tensor] | None,
    filters: tuple[Tensor | None, Tensor | None, Tensor | None],
    codes: list[Tensor],
    scores: Tensor,
    items: Tensor,
) -> None:
    """Fill `scores` and `items` [B, k]. See `ops._ranking.topk` for the arguments."""
    V, D = weight.shape
    B, k = scores.shape
    if B == 0:
        return
    exclude, available, candidates = filters
    no_items = items.new_empty(B, 0)
    exclude = no_items if exclude is None else exclude
    history, repeat_scores, gate = mixture or (no_items, None, None)
    weight, bias, available = contiguous(weight, bias, available)
    row_tensors = contiguous(hidden, history, repeat_scores, gate, exclude, candidates)
    row_tensors += scores, items

    if candidates is None:
        may_prefilter = bool(codes) and mixture is None
        is_float32 = weight.dtype == torch.float32
        plan = plan_topk(B, V, D * weight.itemsize, k, exclude.shape[1], may_prefilter, is_float32)
    else:
        plan = TopKPlan(candidates.shape[1], 0, 1, False)
    bytes_per_row = 4 * plan.group_count + 8 * plan.group_capacity * plan.group_size
    bytes_per_row += 8 * get_buffer_size(max(plan.group_capacity, k), 4096)
    chunk_size = get_max_chunk_rows(bytes_per_row + (V // 8 if mixture else 0), hidden.device)
    quantized = QuantizedTable(*codes) if plan.uses_prefilter else None
    for first in range(0, B, chunk_size):
        chunk = row_tensors
        if chunk_size < B:
            chunk = [x if x is None else x[first : first + chunk_size] for x in row_tensors]
        _rank_rows(
            *chunk, weight=weight, bias=bias, available=available, quantized=quantized, plan=plan
        )
