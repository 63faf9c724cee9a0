"""The three kernels that follow a top-k scan: select groups, rescore their items, rank those."""

import triton
import triton.language as tl

from fastrec.kernels.catalog_scan import GROUP_STRIDE, load_lse
from fastrec.kernels.mixture import (
    BLOCK_L,
    item_lse,
    mode_log_probs,
    normalize_scores,
    repeat_lse,
    scan_history,
)
from fastrec.kernels.quantize import SCALE_BLOCK, load_error_bound, load_query_stats
from fastrec.kernels.selection import (
    EMPTY_KEY,
    append_keys,
    compact_keys,
    decode_item,
    decode_score,
    encode_key,
    find_threshold,
    load_keys,
    push_keys,
    shrink_buffer,
)
from fastrec.kernels.tiles import INF

# Groups selected beyond those that k items need. The groups of a span interleave, so the lowest of
# tied items may be in any of them; and the scan and the rescoring round differently.
EXTRA_GROUPS = tl.constexpr(8)
# A row of a wider tensor is contiguous, and may start at any address.
_ROW_POINTERS = ["history_ptr", "repeat_scores_ptr", "gate_ptr", "exclude_ptr", "candidates_ptr"]


@triton.jit
def _find_lower_threshold(
    buffer_ptr: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    query_stats: tl.tuple,
    block_stats_ptr: tl.tensor,
    V: int,
    group_size: int,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """From keys of upper bounds, return a key below each group that may be among the best `depth`.

    The keys of the lower bounds are written after those in the buffer.
    """
    lower_count = 0
    for begin in range(0, count, BLOCK):
        keys = load_keys(buffer_ptr, begin, count, BLOCK)
        groups = tl.where(keys > EMPTY_KEY, decode_item(keys), 0)
        max_bound = tl.zeros((BLOCK,), tl.float32)
        for offset in range(0, group_size * GROUP_STRIDE, SCALE_BLOCK):
            items = tl.minimum(groups // GROUP_STRIDE * (group_size * GROUP_STRIDE) + offset, V - 1)
            max_bound = tl.maximum(
                max_bound, load_error_bound(query_stats, block_stats_ptr, items)[1]
            )
        upper = decode_score(keys)
        lower = upper - 2 * max_bound - tl.abs(upper) * 2.0**-20  # adding the bias rounds
        lower = tl.where((keys > EMPTY_KEY) & (lower == lower), lower, -INF)
        lower_count = append_keys(
            buffer_ptr + count, lower_count, EMPTY_KEY, encode_key(lower, groups)
        )
    threshold = find_threshold(buffer_ptr + count, lower_count, depth, depth, BLOCK)
    return tl.maximum((threshold >> 32 << 32) - 1, EMPTY_KEY)


@triton.jit(
    do_not_specialize=["E", "V", "k", "group_size", "group_capacity", "buffer_size", "group_count"],
    do_not_specialize_on_alignment=_ROW_POINTERS,
)
def select_groups_kernel(
    maxima_ptr: tl.tensor,
    exclude_ptr: tl.tensor,
    query_stats_ptr: tl.tensor,
    block_stats_ptr: tl.tensor,
    needs_exact_scan_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    selected_counts_ptr: tl.tensor,
    E: int,
    V: int,
    k: int,
    group_size: int,
    group_count: int,
    maxima_stride: int,
    group_capacity: int,
    buffer_size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write the keys of the groups that may hold a row's best k items to the start of its buffer.

    With `query_stats_ptr`, the maxima are the prefilter's upper bounds, and `needs_exact_scan_ptr`
    gets whether too many groups remain for `group_capacity`. Without it, only such rows run.
    """
    row = tl.program_id(0).to(tl.int64)
    if needs_exact_scan_ptr is not None and query_stats_ptr is None:  # noqa: SIM102
        if tl.load(needs_exact_scan_ptr + row) == 0:
            return
    maxima_ptr += row * maxima_stride
    buffer_ptr += row * buffer_size
    # An excluded item can be the maximum of one group. In dense scores it is removed instead.
    depth = k
    for begin in range(0, E, BLOCK):
        offsets = begin + tl.arange(0, BLOCK)
        excluded = tl.load(exclude_ptr + row * E + offsets, offsets < E, -1)
        is_item = (excluded >= 0) & (excluded < V)
        if group_size == 1:
            tl.store(maxima_ptr + excluded, -INF, is_item)
        else:
            depth += tl.sum(is_item.to(tl.int32), 0)
    tl.debug_barrier()

    keep_count = depth + EXTRA_GROUPS if query_stats_ptr is None else group_capacity * 3 // 4
    count = 0
    threshold = tl.full((), EMPTY_KEY, tl.int64)
    groups = tl.arange(0, BLOCK)
    maxima = tl.load(maxima_ptr + groups, groups < maxima_stride)
    for _ in range(0, group_count, BLOCK):
        keys = encode_key(tl.where(groups < group_count, maxima, -INF), groups)
        groups += BLOCK
        maxima = tl.load(maxima_ptr + groups, groups < maxima_stride)  # overlaps with the push
        count, threshold = push_keys(buffer_ptr, count, threshold, keys, keep_count)

    if query_stats_ptr is None:
        count, _ = shrink_buffer(buffer_ptr, count, threshold, keep_count, keep_count, BLOCK)
    else:
        count, threshold = shrink_buffer(
            buffer_ptr, count, threshold, keep_count, group_capacity, BLOCK
        )
        query_stats = load_query_stats(query_stats_ptr, row, row >= 0)
        lower_threshold = _find_lower_threshold(
            buffer_ptr, count, depth, query_stats, block_stats_ptr, V, group_size, BLOCK // 4
        )
        tl.store(needs_exact_scan_ptr + row, (lower_threshold < threshold).to(tl.int32))
        count = compact_keys(buffer_ptr, count, lower_threshold, BLOCK)
    tl.store(selected_counts_ptr + row, count)


@triton.jit
def _is_listed(items: tl.tensor, list_ptr: tl.tensor, length: int) -> tl.tensor:
    is_listed = items < -1
    for begin in range(0, length, BLOCK_L):
        offsets = begin + tl.arange(0, BLOCK_L)[:, None]
        listed = tl.load(list_ptr + offsets, offsets < length, -1).to(tl.int32)
        is_listed |= tl.max((items[None, :] == listed).to(tl.int32), 0) > 0
    return is_listed


@triton.jit
def _passes_filters(
    items: tl.tensor, V: int, exclude_ptr: tl.tensor, E: int, available_ptr: tl.tensor
) -> tl.tensor:
    is_allowed = (items >= 0) & (items < V)
    if available_ptr is not None:
        is_allowed &= tl.load(available_ptr + items, is_allowed, 0) != 0
    return is_allowed & ~_is_listed(items, exclude_ptr, E)


@triton.jit(
    do_not_specialize=["B", "L", "E", "V", "group_bits", "buffer_size", "key_capacity"],
    do_not_specialize_on_alignment=_ROW_POINTERS,
)
def rescore_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    history_ptr: tl.tensor,
    exclude_ptr: tl.tensor,
    available_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    selected_counts_ptr: tl.tensor,
    item_keys_ptr: tl.tensor,
    B: int,
    L: int,
    E: int,
    V: int,
    group_bits: int,
    buffer_size: int,
    key_capacity: int,
    D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write the key of each item of the selected groups, or of each of the sorted candidates.

    Scores are float32 sums in one fixed order, so they do not depend on how an item was found.
    """
    group_size = 1 << group_bits
    split_count = tl.num_programs(0) // B
    row = (tl.program_id(0) // split_count).to(tl.int64)
    item_count = key_capacity
    if candidates_ptr is None:
        item_count = tl.load(selected_counts_ptr + row) << group_bits
    for begin in range(tl.program_id(0) % split_count * BLOCK_V, item_count, split_count * BLOCK_V):
        offsets = begin + tl.arange(0, BLOCK_V)
        in_bounds = offsets < item_count
        if candidates_ptr is None:
            keys = tl.load(buffer_ptr + row * buffer_size + (offsets >> group_bits), in_bounds, 0)
            groups = decode_item(keys)
            span_rows = groups // GROUP_STRIDE * group_size + (offsets & (group_size - 1))
            items = tl.where(in_bounds, span_rows * GROUP_STRIDE + groups % GROUP_STRIDE, -1)
        else:
            pointers = candidates_ptr + row * key_capacity + offsets
            items = tl.load(pointers, in_bounds, -1)
            is_duplicate = items == tl.load(pointers - 1, in_bounds & (offsets > 0), -1)
            items = tl.where(is_duplicate | (items >= V) | (items < 0), -1, items).to(tl.int32)
        is_item = (items >= 0) & (items < V)
        products = tl.zeros((BLOCK_V, BLOCK_D), tl.float32)
        for column in range(0, D, BLOCK_D):
            columns = column + tl.arange(0, BLOCK_D)[None, :]
            vector_ptr = weight_ptr + items.to(tl.int64)[:, None] * D + columns
            vectors = tl.load(vector_ptr, is_item[:, None] & (columns < D), 0.0)
            query = tl.load(hidden_ptr + row * D + columns, columns < D, 0.0)
            products += vectors.to(tl.float32) * query.to(tl.float32)
        scores = tl.sum(products, 1)
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + items, is_item, 0.0).to(tl.float32)
        is_allowed = _passes_filters(items, V, exclude_ptr + row * E, E, available_ptr)
        is_allowed &= ~_is_listed(items, history_ptr + row * L, L)
        keys = tl.where(is_allowed, encode_key(scores, items), EMPTY_KEY)
        tl.store(item_keys_ptr + row * key_capacity + offsets, keys, in_bounds)


@triton.jit(
    do_not_specialize=["L", "E", "V", "k", "group_bits", "buffer_size", "key_capacity", "splits"],
    do_not_specialize_on_alignment=[*_ROW_POINTERS, "out_scores_ptr", "out_items_ptr"],
)
def rank_items_kernel(
    item_keys_ptr: tl.tensor,
    history_ptr: tl.tensor,
    repeat_scores_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    exclude_ptr: tl.tensor,
    available_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    buffer_ptr: tl.tensor,
    selected_counts_ptr: tl.tensor,
    out_scores_ptr: tl.tensor,
    out_items_ptr: tl.tensor,
    L: int,
    E: int,
    V: int,
    k: int,
    group_bits: int,
    buffer_size: int,
    key_capacity: int,
    splits: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row's best k in order, from its rescored items and, in a mixture, its history."""
    row = tl.program_id(0).to(tl.int64)
    history_ptr += row * L
    exclude_ptr += row * E
    buffer_ptr += row * buffer_size
    _, has_items, has_invalid = scan_history(history_ptr, L, V, -1)
    has_invalid |= scan_history(exclude_ptr, E, V, -1)[2]
    item_count = key_capacity
    if candidates_ptr is None:
        item_count = tl.load(selected_counts_ptr + row) << group_bits
    else:
        candidates_ptr += row * key_capacity
        has_invalid |= scan_history(candidates_ptr, key_capacity, V, -1)[2]
    count = 0
    threshold = tl.full((), EMPTY_KEY, tl.int64)

    if gate_ptr is not None:
        repeat_scores_ptr += row * L
        log_repeat, log_explore = mode_log_probs(
            gate_ptr + 2 * row, history_ptr, repeat_scores_ptr, L, V, has_items
        )
        total_lse = repeat_lse(history_ptr, repeat_scores_ptr, L, V, -1)
        explore_lse = load_lse(partial_lse_ptr, row, splits)
        for begin in range(0, L, BLOCK_L):
            seen, seen_lse, is_first = item_lse(history_ptr, repeat_scores_ptr, begin, L, V)
            is_first &= _passes_filters(seen, V, exclude_ptr, E, available_ptr)
            if candidates_ptr is not None:
                is_first &= _is_listed(seen, candidates_ptr, key_capacity)
            seen_keys = encode_key(normalize_scores(seen_lse, total_lse) + log_repeat, seen)
            count = append_keys(
                buffer_ptr, count, threshold, tl.where(is_first, seen_keys, EMPTY_KEY)
            )
    for begin in range(0, item_count, BLOCK):
        keys = load_keys(item_keys_ptr + row * key_capacity, begin, item_count, BLOCK)
        if gate_ptr is not None:
            log_probs = normalize_scores(decode_score(keys), explore_lse) + log_explore
            keys = tl.where(keys > EMPTY_KEY, encode_key(log_probs, decode_item(keys)), EMPTY_KEY)
        count, threshold = push_keys(buffer_ptr, count, threshold, keys, k)
    count, _ = shrink_buffer(buffer_ptr, count, threshold, k, k + 64, BLOCK)

    # A key's rank is the number of greater keys. Empty slots take the ranks that follow.
    RANK_BLOCK: tl.constexpr = BLOCK // 16
    for begin in range(0, tl.maximum(count, k), RANK_BLOCK):
        ranked_keys = load_keys(buffer_ptr, begin, count, RANK_BLOCK)
        greater_counts = tl.zeros((16, RANK_BLOCK), tl.int32)
        for other in tl.range(0, count, 16, loop_unroll_factor=2):
            other_keys = load_keys(buffer_ptr, other, count, 16)
            greater_counts += (other_keys[:, None] > ranked_keys[None, :]).to(tl.int32)
        is_item = ranked_keys > EMPTY_KEY
        ranks = tl.where(is_item, tl.sum(greater_counts, 0), begin + tl.arange(0, RANK_BLOCK))
        scores = tl.where(is_item, decode_score(ranked_keys), -INF)
        items = tl.where(is_item & ~has_invalid, decode_item(ranked_keys), -1)
        scores = tl.where(has_invalid, float("nan"), scores)
        tl.store(out_scores_ptr + row * k + ranks, scores, ranks < k)
        tl.store(out_items_ptr + row * k + ranks, items, ranks < k)
