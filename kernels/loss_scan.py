"""The two catalog scans of the fused loss. Each does two matmuls for a tile of scores.

Scores are in base-2 units, so a probability costs one multiply-add and one `exp2`. The operands
come from `loss_operands` and `loss_rows`. The loops check no bounds: the packed rows are padded,
and the last tile of the table is peeled.
"""

# Triton does not accept annotated assignments, which the growing tuples would need.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from fastrec.kernels.bitmask import apply_mask, load_mask_words
from fastrec.kernels.loss_rows import (
    HIDDEN_SCALE,
    LSE,
    REDUCTION_SCALE,
    TABLE_SCALE,
    TARGET_SCORE,
    UNIFORM_PROB,
)
from fastrec.kernels.tiles import (
    FP16_PROB_SCALE,
    FP16_PROB_SCALE_LOG2,
    INF,
    INITIAL_MAX,
    LOG2E,
    accumulate_matmul,
    compute_inner_products,
    create_accumulator,
    load_parts,
    load_tile,
    split_values,
    store_tile,
)

# A sum of exponentials above this means that the fixed shift was too low.
MAX_SUM_EXP = tl.constexpr(2.0**80)


@triton.jit
def _score_items(
    operands: tl.tuple,
    first_item: tl.tensor,
    V: tl.tensor,
    table_high: tl.tensor,
    table_low: tl.tensor,
    bias_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tuple:
    """Return scores, a factor [BLOCK_B] that makes them base-2 logits, and the table's tile.

    `V` is None for a tile that ends within the table. `bias_ptr` is `PreparedTable.bias`.
    """
    queries, score_scale, rows, capacity = operands
    table = load_parts(table_high, table_low, first_item, V, D, BLOCK_V, queries[0][0].shape[1])
    items = first_item + tl.arange(0, BLOCK_V)
    scores = compute_inner_products(queries, table)
    if bias_ptr is not None or V is not None:
        bias = tl.where(items < V, 0.0, -INF) if bias_ptr is None else tl.load(bias_ptr + items)
        scores = scores * score_scale[:, None] + bias[None, :]
        score_scale = tl.full(score_scale.shape, 1.0, tl.float32)
    if bitmask_ptr is not None:
        mask_words = load_mask_words(bitmask_ptr, capacity, rows, first_item, BLOCK_V)
        scores = apply_mask(scores, mask_words, -INF)
    return scores, score_scale, table


@triton.jit
def _accumulate_softmax(state: tl.tuple, tile: tl.tuple, FIXED_SHIFT: tl.constexpr) -> tl.tuple:
    shift, sum_exp, weighted_sum = state
    scores, score_scale, table = tile
    rescale_factor = tl.full(shift.shape, 1.0, tl.float32)
    if not FIXED_SHIFT:
        tile_max = tl.max(scores, 1) * score_scale
        # At the magnitude of a masking bias, the offset could round up and overflow float16.
        offset = tl.where(tl.abs(tile_max) < 2.0**22, FP16_PROB_SCALE_LOG2, 0.0)
        new_shift = tl.maximum(shift, tile_max - offset)
        rescale_factor = tl.exp2(shift - new_shift)
        shift = new_shift
    probs = tl.exp2(scores * score_scale[:, None] - shift[:, None])
    if len(weighted_sum) > 0:
        weighted_sum = accumulate_matmul(weighted_sum, rescale_factor[:, None], probs, table)
    return shift, sum_exp * rescale_factor + tl.sum(probs, 1), weighted_sum


@triton.jit(do_not_specialize=["V"])
def loss_forward_kernel(
    partial_lse_ptr: tl.tensor,
    partial_sum_ptr: tl.tensor,
    packed_high_ptr: tl.tensor,
    packed_low_ptr: tl.tensor,
    table_high: tl.tensor,
    table_low: tl.tensor,
    bias_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    row_values_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    active_count_ptr: tl.tensor,
    capacity: int,
    V: int,
    D: tl.constexpr,
    IS_SCALED: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write the softmax of one block of rows over one split of the items, unnormalized.

    `partial_lse_ptr` [programs, BLOCK_B, 2] gets a shift and the sum of p = 2^(logit - shift), and
    `partial_sum_ptr` [programs, BLOCK_B, D], unless it is None, the sum of p * table.
    """
    # The number of active rows is known only on the device, so the programs are assigned here.
    # Neighboring programs read the same items, which the L2 cache then serves.
    block_count = tl.maximum(tl.cdiv(tl.load(active_count_ptr), BLOCK_B), 1)
    split_count = tl.num_programs(0) // block_count
    split_index = tl.program_id(0) // block_count
    if split_index >= split_count:
        return
    tile_count = tl.cdiv(V, BLOCK_V).to(tl.int64)
    begin = (tile_count * split_index // split_count).to(tl.int32) * BLOCK_V
    end = (tile_count * (split_index + 1) // split_count).to(tl.int32) * BLOCK_V
    full_end = tl.minimum(end, V // BLOCK_V * BLOCK_V)

    first_row = tl.program_id(0) % block_count * BLOCK_B
    rows = first_row + tl.arange(0, BLOCK_B)
    queries = load_parts(packed_high_ptr, packed_low_ptr, first_row, None, D, BLOCK_B, BLOCK_D)
    score_scale = tl.full((BLOCK_B,), LOG2E, tl.float32)
    if IS_SCALED:
        score_scale *= tl.load(scalars_ptr + TABLE_SCALE)
        score_scale *= tl.load(row_values_ptr + HIDDEN_SCALE * capacity + rows)
        score_scale = tl.maximum(score_scale, 2.0**-126)  # a masked score needs -inf * scale
    operands = queries, score_scale, rows, capacity

    # bfloat16 has the range of float32, so any shift near the maximum serves, and the loop needs
    # no running maximum. The shift comes from one tile and from the target, whose probability is
    # then exactly 1 where it dominates. After an overflow, a second attempt keeps the maximum.
    IS_BFLOAT16: tl.constexpr = queries[0][0].dtype == tl.bfloat16
    initial_shift = tl.full((BLOCK_B,), INITIAL_MAX, tl.float32)
    if IS_BFLOAT16:
        target_scores = tl.load(row_values_ptr + TARGET_SCORE * capacity + rows)
        scores, scale, _ = _score_items(
            operands, begin, V, table_high, table_low, bias_ptr, bitmask_ptr, D, BLOCK_V
        )
        initial_shift = tl.maximum(initial_shift, tl.max(scores, 1) * scale)
        initial_shift = tl.maximum(initial_shift, target_scores * LOG2E)
    is_pending = True
    for attempt in tl.static_range(2 if IS_BFLOAT16 else 1):
        if is_pending:
            weighted_sum = () if partial_sum_ptr is None else create_accumulator(queries[0])
            state = initial_shift, tl.zeros((BLOCK_B,), tl.float32), weighted_sum
            for item in range(begin, full_end, BLOCK_V):
                tile = _score_items(
                    operands, item, None, table_high, table_low, bias_ptr, bitmask_ptr, D, BLOCK_V
                )
                state = _accumulate_softmax(state, tile, IS_BFLOAT16 and attempt == 0)
            if full_end < end:
                last_tile = _score_items(
                    operands, full_end, V, table_high, table_low, bias_ptr, bitmask_ptr, D, BLOCK_V
                )
                state = _accumulate_softmax(state, last_tile, IS_BFLOAT16 and attempt == 0)

            first_partial = tl.program_id(0) * BLOCK_B
            partials = first_partial + tl.arange(0, BLOCK_B)
            tl.store(partial_lse_ptr + 2 * partials, state[0])
            tl.store(partial_lse_ptr + 2 * partials + 1, state[1])
            if partial_sum_ptr is not None:
                store_tile(partial_sum_ptr, first_partial, None, state[2], 1.0, D)
            is_pending = tl.max(state[1], 0) > MAX_SUM_EXP


@triton.jit
def _load_row_factors(
    row_values_ptr: tl.tensor,
    row_grads_ptr: tl.tensor,
    capacity: int,
    rows: tl.tensor,
    IS_SCALED: tl.constexpr,
) -> tl.tuple:
    """Return each row's output gradient (1 if it is uniform) and the scale of its packed values."""
    row_grads = tl.full(rows.shape, 1.0, tl.float32)
    hidden_scale = row_grads
    if row_grads_ptr is not None:
        row_grads = tl.load(row_grads_ptr + rows)
    if IS_SCALED:
        hidden_scale = tl.load(row_values_ptr + HIDDEN_SCALE * capacity + rows)
    return row_grads, hidden_scale


@triton.jit(do_not_specialize=["V", "first_item"])
def weight_gradient_kernel(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    packed_high: tl.tensor,
    packed_low: tl.tensor,
    packed_target_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    row_values_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    active_count_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    row_grads_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    target_prob: float,
    capacity: int,
    bitmask_stride: int,
    V: int,
    first_item: int,
    D: tl.constexpr,
    PACKED_D: tl.constexpr,
    DTYPE: tl.constexpr,
    IS_SCALED: tl.constexpr,
    HAS_SMOOTHING: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write the gradients of one tile of items, summed over one split of the rows.

    The table's V rows are items `first_item` onwards. The gradients have a leading dimension for
    the splits. `row_grads_ptr` holds the output gradient of each slot, or is None if the scalar at
    `grad_output_ptr` applies to all.
    """
    tile_count = tl.cdiv(V, BLOCK_V)
    split_index = tl.program_id(0) // tile_count
    block_count = tl.cdiv(tl.load(active_count_ptr), BLOCK_B)
    split_size = tl.cdiv(block_count, tl.num_programs(0) // tile_count)
    begin = split_index * split_size
    end = tl.minimum(begin + split_size, block_count)
    tile_start = tl.program_id(0) % tile_count * BLOCK_V
    items = tile_start + tl.arange(0, BLOCK_V)

    table_scale = tl.load(scalars_ptr + TABLE_SCALE) if IS_SCALED else 1.0
    blocks = load_tile(weight_ptr, tile_start, V, D, BLOCK_V, BLOCK_D)
    high, low = (), ()
    for i in tl.static_range(len(blocks)):
        parts = split_values(blocks[i] / table_scale if IS_SCALED else blocks[i], DTYPE)
        high += (parts[0],)
        low += (parts[1],)
    table = (high,) if packed_low is None else (high, low)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + items, items < V, 0.0).to(tl.float32) * LOG2E

    # Few rows have their target in this tile. Only the blocks from the first such row to the last
    # compare targets. Row factors are taken relative to their maximum, to fit float16.
    first_slots = tl.full((1024,), 2**31 - 1, tl.int32)
    last_slots = tl.full((1024,), -1, tl.int32)
    max_factors = tl.zeros((1024,), tl.float32)
    for first_slot in tl.range(begin * BLOCK_B, end * BLOCK_B, 1024, loop_unroll_factor=4):
        slots = tl.minimum(first_slot + tl.arange(0, 1024), end * BLOCK_B - 1)
        offsets = tl.load(packed_target_ptr + slots) - (first_item + tile_start)
        is_in_tile = (offsets >= 0) & (offsets < BLOCK_V)
        first_slots = tl.where(is_in_tile, tl.minimum(first_slots, slots), first_slots)
        last_slots = tl.where(is_in_tile, slots, last_slots)
        factors = _load_row_factors(row_values_ptr, row_grads_ptr, capacity, slots, IS_SCALED)
        max_factors = tl.maximum(max_factors, tl.abs(factors[0] * factors[1]))
    target_begin = tl.minimum(tl.min(first_slots, 0) // BLOCK_B, end)
    target_end = tl.maximum(tl.cdiv(tl.max(last_slots, 0) + 1, BLOCK_B), target_begin)
    target_block_count = target_end - target_begin
    HAS_FACTORS: tl.constexpr = IS_SCALED or row_grads_ptr is not None
    max_factor = 1.0
    if HAS_FACTORS and tl.float16 == DTYPE:
        max_factor = tl.maximum(tl.max(max_factors, 0), 2.0**-126)
    inverse_max_factor = 1 / max_factor

    grad_weight = create_accumulator(blocks)
    grad_bias = tl.zeros((BLOCK_V,), tl.float32)
    for HAS_TARGETS in tl.static_range(2):
        for index in range(
            target_begin if HAS_TARGETS else begin,
            target_end if HAS_TARGETS else end - target_block_count,
        ):
            first_row = index * BLOCK_B
            if not HAS_TARGETS:
                first_row += tl.where(index < target_begin, 0, target_block_count * BLOCK_B)
            rows = first_row + tl.arange(0, BLOCK_B)
            queries = load_parts(
                packed_high, packed_low, first_row, None, PACKED_D, BLOCK_B, BLOCK_D
            )
            logits = compute_inner_products(table, queries)
            row_grads, hidden_scale = _load_row_factors(
                row_values_ptr, row_grads_ptr, capacity, rows, IS_SCALED
            )
            logits *= (hidden_scale * (table_scale * LOG2E))[None, :]
            if bias_ptr is not None:
                logits += bias[:, None]
            shift = tl.load(row_values_ptr + LSE * capacity + rows)
            grad_scores = tl.exp2(logits - shift[None, :])  # scaled by FP16_PROB_SCALE
            if HAS_SMOOTHING:
                grad_scores -= tl.load(row_values_ptr + UNIFORM_PROB * capacity + rows)[None, :]
            if bitmask_ptr is not None:
                mask_words = load_mask_words(bitmask_ptr, bitmask_stride, items, first_row, BLOCK_B)
                grad_scores = apply_mask(grad_scores, mask_words, 0.0)
            if HAS_TARGETS:
                is_target = (first_item + items)[:, None] == tl.load(packed_target_ptr + rows)[
                    None, :
                ]
                target_grads = grad_scores - target_prob * FP16_PROB_SCALE
                grad_scores = tl.where(is_target, target_grads, grad_scores)
            if grad_bias_ptr is not None:
                grad_bias += tl.sum(grad_scores * row_grads[None, :], 1)
            if grad_weight_ptr is not None:
                grad_scores *= (row_grads * hidden_scale * inverse_max_factor)[None, :]
                grad_weight = accumulate_matmul(grad_weight, 1.0, grad_scores, queries)

    factor = 1 / FP16_PROB_SCALE
    if row_grads_ptr is None:
        factor *= tl.load(grad_output_ptr) * tl.load(scalars_ptr + REDUCTION_SCALE)
    split_offset = split_index.to(tl.int64) * V
    if grad_weight_ptr is not None:
        grad_weight_ptr += split_offset * D
        store_tile(grad_weight_ptr, tile_start, V, grad_weight, factor * max_factor, D)
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + split_offset + items, grad_bias * factor, items < V)
