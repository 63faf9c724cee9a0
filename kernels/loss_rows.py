"""The per-row kernels around the scans of the fused loss.

An *active* row needs the catalog: it is not ignored, invalid or a repeat. Active rows are packed
into the first slots of buffers whose size, `capacity`, is a multiple of every block size.
"""

import triton
import triton.language as tl

from fastrec.kernels.loss_kinds import (
    EXCLUDED,
    EXPLORE,
    IGNORED,
    add_repeat_loss,
    classify_row,
    classify_targets,
    finalize_loss,
)
from fastrec.kernels.loss_operands import (
    BIAS_SUM,
    MASKING_BIAS,
    MASKING_BIAS_COUNT,
    MASKING_BIAS_SUM,
)
from fastrec.kernels.mixture import (
    BLOCK_L,
)
from fastrec.kernels.tiles import (
    FP16_PROB_SCALE,
    FP16_PROB_SCALE_LOG2,
    INF,
    INITIAL_MAX,
    LN2,
    get_finite_magnitude,
    get_power_of_2,
    get_split_exponent,
    merge_partial_lse,
    split_values,
)

# Rows of `row_values` [4, capacity]. LSE is in base 2, less FP16_PROB_SCALE_LOG2. UNIFORM_PROB is
# each allowed item's smoothed target probability, times FP16_PROB_SCALE.
LSE, HIDDEN_SCALE, TARGET_SCORE, UNIFORM_PROB = (tl.constexpr(i) for i in range(4))
# Entries of `scalars`.
TABLE_SCALE, REDUCTION_SCALE = (tl.constexpr(i) for i in range(2))


@triton.jit(do_not_specialize=["L", "V", "ignore_index"])
def classify_kernel(
    kinds_ptr: tl.tensor,
    history_ptr: tl.tensor,
    target_ptr: tl.tensor,
    L: int,
    V: int,
    ignore_index: tl.int64,
    IS_MIXTURE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    kind = classify_row(history_ptr + row * L, L, V, target, ignore_index, IS_MIXTURE)
    tl.store(kinds_ptr + row, kind)


@triton.jit
def _load_kinds(
    kinds_ptr: tl.tensor,
    target_ptr: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    V: int,
    ignore_index: tl.tensor,
) -> tl.tensor:
    """Without histories `kinds_ptr` is None, because the targets alone determine the kinds."""
    if kinds_ptr is None:
        kinds = classify_targets(tl.load(target_ptr + rows, row_mask, 0), V, ignore_index)
    else:
        kinds = tl.load(kinds_ptr + rows, row_mask, 0)
    return tl.where(row_mask, kinds, IGNORED)


@triton.jit
def _load_operand(
    high_ptr: tl.tensor, low_ptr: tl.tensor, offsets: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    values = tl.load(high_ptr + offsets, in_bounds, 0.0).to(tl.float32)
    if low_ptr is not None:
        values += tl.load(low_ptr + offsets, in_bounds, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["B", "V", "ignore_index", "is_mean"])
def pack_kernel(
    hidden_ptr: tl.tensor,
    target_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    table_high_ptr: tl.tensor,
    table_low_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    active_count_ptr: tl.tensor,
    packed_high_ptr: tl.tensor,
    packed_low_ptr: tl.tensor,
    packed_target_ptr: tl.tensor,
    row_values_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    B: int,
    V: int,
    capacity: int,
    ignore_index: tl.int64,
    is_mean: int,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    IS_SCALED: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Pack the active rows in order, score their targets, and zero the remaining slots."""
    rows_per_program = tl.cdiv(capacity // BLOCK_B, tl.num_programs(0)) * BLOCK_B
    begin = tl.minimum(tl.program_id(0) * rows_per_program, capacity)
    # The grid has a bounded size, so counting the earlier rows in each program is linear in B.
    active_counts = tl.zeros((1024,), tl.int32)
    target_counts = tl.zeros((1024,), tl.int32)
    for first in range(0, begin, 1024):
        earlier = first + tl.arange(0, 1024)
        is_earlier = earlier < tl.minimum(begin, B)
        earlier_kinds = _load_kinds(kinds_ptr, target_ptr, earlier, is_earlier, V, ignore_index)
        active_counts += (earlier_kinds >= EXPLORE).to(tl.int32)
        target_counts += (earlier_kinds != IGNORED).to(tl.int32)
    active_count = tl.sum(active_counts, 0)
    target_count = tl.sum(target_counts, 0)

    columns = tl.arange(0, BLOCK_D)[None, :]
    for first in range(begin, tl.minimum(begin + rows_per_program, capacity), BLOCK_B):
        rows = first + tl.arange(0, BLOCK_B)
        kinds = _load_kinds(kinds_ptr, target_ptr, rows, rows < B, V, ignore_index)
        is_active = kinds >= EXPLORE
        cumulative = active_count + tl.cumsum(is_active.to(tl.int32), 0)
        slots = tl.where(is_active, cumulative - 1, capacity - 1 - (rows - cumulative))
        active_count = tl.max(cumulative, 0)
        target_count += tl.sum((kinds != IGNORED).to(tl.int32), 0)
        tl.store(slots_ptr + rows, tl.where(is_active, slots, -1), rows < B)

        offsets = rows.to(tl.int64)[:, None] * D + columns
        values = tl.load(hidden_ptr + offsets, is_active[:, None] & (columns < D), 0.0)
        hidden_scale = tl.full((BLOCK_B,), 1.0, tl.float32)
        if IS_SCALED:
            exponents = get_split_exponent(tl.max(get_finite_magnitude(values), 1))
            values *= get_power_of_2(-exponents)[:, None]
            hidden_scale = get_power_of_2(exponents)
        high, low = split_values(values, packed_high_ptr.dtype.element_ty)
        offsets = slots.to(tl.int64)[:, None] * PADDED_D + columns
        tl.store(packed_high_ptr + offsets, high, columns < PADDED_D)
        queries = high.to(tl.float32)
        if packed_low_ptr is not None:
            tl.store(packed_low_ptr + offsets, low, columns < PADDED_D)
            queries += low.to(tl.float32)

        has_target = kinds == EXPLORE
        targets = tl.load(target_ptr + rows, has_target, -1).to(tl.int64)
        offsets = targets[:, None] * PADDED_D + columns
        in_bounds = has_target[:, None] & (columns < PADDED_D)
        vectors = _load_operand(table_high_ptr, table_low_ptr, offsets, in_bounds)
        target_scores = tl.sum(queries * vectors, 1)
        if IS_SCALED:
            target_scores *= hidden_scale * tl.load(scalars_ptr + TABLE_SCALE)
        if bias_ptr is not None:
            target_scores += tl.load(bias_ptr + targets, has_target, 0.0).to(tl.float32)
        target_scores = tl.where(kinds == EXCLUDED, -INF, target_scores)
        tl.store(packed_target_ptr + slots, targets)
        tl.store(row_values_ptr + LSE * capacity + slots, INF)
        tl.store(row_values_ptr + HIDDEN_SCALE * capacity + slots, hidden_scale)
        tl.store(row_values_ptr + TARGET_SCORE * capacity + slots, target_scores)
        tl.store(row_values_ptr + UNIFORM_PROB * capacity + slots, 0.0)

    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(active_count_ptr, active_count)
        divisor = tl.where(is_mean != 0, tl.maximum(target_count, 1), 1).to(tl.float32)
        tl.store(scalars_ptr + REDUCTION_SCALE, tl.div_rn(1.0, divisor))
        if not IS_SCALED:
            tl.store(scalars_ptr + TABLE_SCALE, 1.0)


@triton.jit
def _average_allowed_items(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    table_sums_ptr: tl.tensor,
    history_ptr: tl.tensor,
    L: int,
    V: int,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Return the mean vector, mean bias and number of the items outside a valid history."""
    columns = tl.arange(0, BLOCK_D)
    vector_sum = tl.load(table_sums_ptr + columns, columns < D, 0.0)
    bias_sum = tl.load(table_sums_ptr + D + BIAS_SUM)
    masking_total = tl.load(table_sums_ptr + D + MASKING_BIAS_COUNT)
    masking_count = masking_total
    item_count = V
    for begin in range(0, L, 16):
        positions = begin + tl.arange(0, 16)
        items = tl.load(history_ptr + positions, positions < L, -1).to(tl.int64)
        is_first = items >= 0
        for other_begin in range(0, begin + 16, BLOCK_L):
            others = other_begin + tl.arange(0, BLOCK_L)[None, :]
            is_same = items[:, None] == tl.load(history_ptr + others, others < L, -1)
            is_first &= tl.max((is_same & (others < positions[:, None])).to(tl.int32), 1) == 0
        item_count -= tl.sum(is_first.to(tl.int32), 0)
        in_bounds = is_first[:, None] & (columns < D)[None, :]
        vectors = tl.load(weight_ptr + items[:, None] * D + columns[None, :], in_bounds, 0.0)
        vector_sum -= tl.sum(vectors.to(tl.float32), 0)
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + items, is_first, 0.0).to(tl.float32)
            bias_sum -= tl.sum(tl.where(bias < MASKING_BIAS, 0.0, bias), 0)
            masking_count -= tl.sum((bias < MASKING_BIAS).to(tl.float32), 0)
    item_count = tl.maximum(item_count, 1)
    masking_mean = tl.load(table_sums_ptr + D + MASKING_BIAS_SUM) * (V / item_count)
    masking_mean = tl.where(masking_count > 0, masking_mean * (masking_count / masking_total), 0.0)
    return vector_sum / item_count, bias_sum / item_count + masking_mean, item_count


@triton.jit(do_not_specialize=["L", "V", "ignore_index", "range_count", "program_count", "block_b"])
def combine_kernel(
    losses_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    history_ptr: tl.tensor,
    target_ptr: tl.tensor,
    repeat_scores_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    active_count_ptr: tl.tensor,
    packed_high_ptr: tl.tensor,
    packed_low_ptr: tl.tensor,
    packed_target_ptr: tl.tensor,
    table_high_ptr: tl.tensor,
    table_low_ptr: tl.tensor,
    table_sums_ptr: tl.tensor,
    row_values_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    partial_sum_ptr: tl.tensor,
    unit_hidden_ptr: tl.tensor,
    unit_scores_ptr: tl.tensor,
    unit_gate_ptr: tl.tensor,
    label_smoothing: float,
    L: int,
    V: int,
    capacity: int,
    ignore_index: tl.int64,
    range_count: int,
    program_count: int,
    block_b: int,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write one row's loss times the reduction's scale, and the `unit_*` gradients of that.

    The partial results come from `range_count` launches of `loss_forward_kernel`, each with
    `program_count` programs and blocks of `block_b` rows.
    """
    row = tl.program_id(0).to(tl.int64)
    kind = _load_kinds(kinds_ptr, target_ptr, row, row >= 0, V, ignore_index)
    slot = tl.load(slots_ptr + row)
    target = tl.load(target_ptr + row).to(tl.int64)
    reduction_scale = tl.load(scalars_ptr + REDUCTION_SCALE)
    table_scale = tl.load(scalars_ptr + TABLE_SCALE)
    history_ptr += row * L
    columns = tl.arange(0, BLOCK_D)

    loss = 0.0
    grad_hidden = tl.zeros((BLOCK_D,), tl.float32)
    if slot >= 0:
        block_count = tl.cdiv(tl.load(active_count_ptr), block_b)
        split_count = program_count // block_count
        row_max = INITIAL_MAX
        sum_exp = 0.0
        for first in range(0, range_count * split_count, 16):
            splits = first + tl.arange(0, 16)
            split_mask = splits < range_count * split_count
            programs = splits // split_count * program_count + splits % split_count * block_count
            partials = programs.to(tl.int64) * block_b + slot
            shifts = tl.load(partial_lse_ptr + 2 * partials, split_mask, INITIAL_MAX)
            sums = tl.load(partial_lse_ptr + 2 * partials + 1, split_mask, 0.0)
            new_max, sum_exp = merge_partial_lse(row_max, sum_exp, shifts, sums)
            if partial_sum_ptr is not None:
                pointers = partial_sum_ptr + partials[:, None] * PADDED_D + columns[None, :]
                vectors = tl.load(pointers, split_mask[:, None] & (columns < D)[None, :], 0.0)
                grad_hidden *= tl.exp2(row_max - new_max)
                grad_hidden += tl.sum(vectors * tl.exp2(shifts - new_max)[:, None], 0)
            row_max = new_max

        if sum_exp == 0:  # every item is masked
            loss = INF
            grad_hidden = tl.zeros((BLOCK_D,), tl.float32)
            tl.store(packed_target_ptr + slot, -1)
        else:
            log_sum = tl.log2(sum_exp * (1 / FP16_PROB_SCALE))
            tl.store(row_values_ptr + LSE * capacity + slot, row_max + log_sum)
            target_score = tl.load(row_values_ptr + TARGET_SCORE * capacity + slot)
            loss = (row_max + (log_sum + FP16_PROB_SCALE_LOG2)) * LN2 - target_score
            loss = tl.where(loss < 0, 0.0, loss)
            in_bounds = columns < tl.where(kind == EXPLORE, D, 0)
            offsets = target * PADDED_D + columns
            target_vector = _load_operand(table_high_ptr, table_low_ptr, offsets, in_bounds)
            grad_hidden = (grad_hidden / sum_exp - target_vector) * table_scale
            if table_sums_ptr is not None:
                mean_vector, mean_bias, item_count = _average_allowed_items(
                    weight_ptr, bias_ptr, table_sums_ptr, history_ptr, L, V, D, BLOCK_D
                )
                offsets = slot.to(tl.int64) * PADDED_D + columns
                query = _load_operand(packed_high_ptr, packed_low_ptr, offsets, columns < D)
                query *= tl.load(row_values_ptr + HIDDEN_SCALE * capacity + slot)
                mean_score = tl.sum(query * mean_vector, 0) + mean_bias
                loss += tl.where(loss == INF, 0.0, label_smoothing * (target_score - mean_score))
                grad_hidden += label_smoothing * (target_vector * table_scale - mean_vector)
                uniform_prob = label_smoothing * FP16_PROB_SCALE / item_count
                tl.store(row_values_ptr + UNIFORM_PROB * capacity + slot, uniform_prob)
    if partial_sum_ptr is not None:
        tl.store(unit_hidden_ptr + row * D + columns, grad_hidden * reduction_scale, columns < D)

    if gate_ptr is not None:
        loss = add_repeat_loss(
            loss,
            kind,
            target,
            history_ptr,
            repeat_scores_ptr + row * L,
            gate_ptr + 2 * row,
            unit_scores_ptr + row * L,
            unit_gate_ptr + 2 * row,
            reduction_scale,
            L,
            V,
        )
    tl.store(losses_ptr + row, finalize_loss(loss, kind) * reduction_scale)


@triton.jit
def _scale_row(
    unit_ptr: tl.tensor, grad_ptr: tl.tensor, row: tl.tensor, width: int, factor: tl.tensor
) -> None:
    if grad_ptr is not None:
        for begin in range(0, width, 128):
            columns = begin + tl.arange(0, 128)
            values = tl.load(unit_ptr + row * width + columns, columns < width)
            values = tl.where(values == 0, 0.0, values * factor)
            tl.store(grad_ptr + row * width + columns, values, columns < width)


@triton.jit(do_not_specialize=["grad_output_stride", "L"])
def scale_gradients_kernel(
    grad_output_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    unit_hidden_ptr: tl.tensor,
    unit_scores_ptr: tl.tensor,
    unit_gate_ptr: tl.tensor,
    grad_hidden_ptr: tl.tensor,
    grad_scores_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    row_grads_ptr: tl.tensor,
    grad_output_stride: int,
    L: int,
    D: tl.constexpr,
) -> None:
    """Multiply one row's unit gradients by its output gradient, and copy that to its slot."""
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(grad_output_ptr + row * grad_output_stride)
    _scale_row(unit_hidden_ptr, grad_hidden_ptr, row, D, factor)
    _scale_row(unit_scores_ptr, grad_scores_ptr, row, L, factor)
    _scale_row(unit_gate_ptr, grad_gate_ptr, row, 2, factor)
    if row_grads_ptr is not None:
        slot = tl.load(slots_ptr + row)
        tl.store(row_grads_ptr + slot, factor, slot >= 0)
