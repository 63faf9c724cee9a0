"""Device functions that select the best of a stream of distinct int64 keys, for any count.

A program appends the keys above its threshold to a buffer in global memory. When that fills, a
bisection raises the threshold and the buffer is compacted. Every step is parallel over the block.
"""

import triton
import triton.language as tl

# Keys at or below this stand for no item. It is above every key whose score is -inf.
EMPTY_KEY = tl.constexpr(-0x7F800000 << 32)


def get_buffer_size(keep_count: int, block_size: int) -> int:
    """Return the keys that `push_keys` may hold at once."""
    return 2 * keep_count + 2 * block_size


@triton.jit
def encode_key(scores: tl.tensor, items: tl.tensor) -> tl.tensor:
    """Return an integer that is larger for the better pair: NaN, then score, then lower item."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    ordered = tl.where(scores != scores, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - items).to(tl.int64)


@triton.jit
def decode_item(keys: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (keys & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def decode_score(keys: tl.tensor) -> tl.tensor:
    ordered = (keys >> 32).to(tl.int32)
    return tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)


@triton.jit
def load_keys(buffer_ptr: tl.tensor, begin: int, count: int, BLOCK: tl.constexpr) -> tl.tensor:
    offsets = begin + tl.arange(0, BLOCK)
    return tl.load(buffer_ptr + offsets, offsets < count, EMPTY_KEY)


@triton.jit
def append_keys(
    buffer_ptr: tl.tensor, count: tl.tensor, threshold: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Append the `keys` above `threshold`, and return the buffer's new count."""
    is_kept = keys > threshold
    kept_count = tl.sum(is_kept.to(tl.int32), 0)
    if kept_count > 0:
        tl.store(buffer_ptr + count + tl.cumsum(is_kept.to(tl.int32), 0) - 1, keys, is_kept)
    return count + kept_count


@triton.jit
def find_threshold(
    buffer_ptr: tl.tensor,
    count: tl.tensor,
    min_count: tl.tensor,
    max_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return a threshold that `min_count` to `max_count` of the keys exceed, if there are more."""
    tl.debug_barrier()
    threshold = tl.full((), EMPTY_KEY, tl.int64)
    if count > max_count:
        first_keys = load_keys(buffer_ptr, 0, count, BLOCK)
        maxima = first_keys
        minima = tl.where(first_keys == EMPTY_KEY, 2**63 - 1, first_keys)
        for begin in range(BLOCK, count, BLOCK):
            keys = load_keys(buffer_ptr, begin, count, BLOCK)
            maxima = tl.maximum(maxima, keys)
            minima = tl.minimum(minima, tl.where(keys == EMPTY_KEY, 2**63 - 1, keys))
        threshold = tl.min(minima, 0) - 1
        upper = tl.max(maxima, 0)
        kept_count = count
        while (kept_count > max_count) & (threshold + 1 < upper):
            middle = (threshold >> 1) + (upper >> 1) + (threshold & upper & 1)
            counts = (first_keys > middle).to(tl.int32)
            for begin in range(BLOCK, count, BLOCK):
                counts += (load_keys(buffer_ptr, begin, count, BLOCK) > middle).to(tl.int32)
            middle_count = tl.sum(counts, 0)
            if middle_count >= min_count:
                threshold = middle
                kept_count = middle_count
            else:
                upper = middle
    return threshold


@triton.jit
def compact_keys(
    buffer_ptr: tl.tensor, count: tl.tensor, threshold: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Keep only the keys above `threshold`, and return their count."""
    kept_count = 0
    tl.debug_barrier()
    for begin in range(0, count, BLOCK):
        keys = load_keys(buffer_ptr, begin, count, BLOCK)
        tl.debug_barrier()
        kept_count = append_keys(buffer_ptr, kept_count, threshold, keys)
    tl.debug_barrier()
    return kept_count


@triton.jit
def shrink_buffer(
    buffer_ptr: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    min_count: tl.tensor,
    max_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Keep the best `min_count` to `max_count` keys. Return the new count and threshold."""
    threshold = tl.maximum(
        threshold, find_threshold(buffer_ptr, count, min_count, max_count, BLOCK)
    )
    return compact_keys(buffer_ptr, count, threshold, BLOCK), threshold


@triton.jit
def push_keys(
    buffer_ptr: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    keys: tl.tensor,
    keep_count: tl.tensor,
) -> tl.tuple:
    """Offer a block of `keys` to a buffer that retains at least the best `keep_count`.

    Returns the buffer's new count, and the threshold at or below which keys have been dropped.
    """
    BLOCK: tl.constexpr = keys.shape[0]
    count = append_keys(buffer_ptr, count, threshold, keys)
    if count > 2 * keep_count + BLOCK // 2:
        count, threshold = shrink_buffer(
            buffer_ptr, count, threshold, keep_count, keep_count + keep_count // 2 + 32, BLOCK
        )
    return count, threshold
