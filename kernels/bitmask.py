"""Histories as one bit for each (row, item), so that a scan's inner loop has no branch.

A scan keeps one operand resident and streams the other. Bit `_get_bit(s)` of word
[s // 32, r] belongs to index s of the streamed operand and index r of the resident one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.configs import MAX_BLOCK_SIZE
from fastrec.kernels.launch import ceil_div, get_scratch_bytes, launch, round_up
from fastrec.kernels.tiles import IS_INTERPRETED


@triton.jit
def _get_bit(index: tl.tensor) -> tl.tuple:
    """Return the byte of a word and the bit of that byte.

    A thread holds columns 8 i + 2 j and 8 i + 2 j + 1 of a matmul's result, for one j in 0..3. Its
    bits share a byte, so one instruction moves them to predicate registers.
    """
    return (index >> 1) & 3, ((index >> 2) & 6) | (index & 1)


@triton.jit(do_not_specialize=["entry_count", "L", "first_item", "item_count"])
def _build_bitmask_kernel(
    bitmask_ptr: tl.tensor,
    history_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    entry_count: tl.int64,
    L: int,
    stride: int,
    first_item: int,
    item_count: int,
    STREAM_ITEMS: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    items = tl.load(history_ptr + offsets, offsets < entry_count, -1).to(tl.int64) - first_item
    rows = offsets // L
    if slots_ptr is not None:
        rows = tl.load(slots_ptr + rows, offsets < entry_count, -1).to(tl.int64)
    streamed = items if STREAM_ITEMS else rows
    resident = rows if STREAM_ITEMS else items
    byte, bit = _get_bit(streamed.to(tl.int32))
    in_bounds = (items >= 0) & (items < item_count) & (rows >= 0)
    word_ptr = bitmask_ptr + (streamed >> 5) * stride + resident
    tl.atomic_or(word_ptr, 1 << (8 * byte + bit), in_bounds, sem="relaxed")


def build_bitmask(
    history: Tensor, slots: Tensor | None, items: range, capacity: int, stream_items: bool
) -> Tensor | None:
    """Return the bitmask of `history` [B, L] over `items`, or None if `history` is empty.

    Row b takes index `slots[b]` if `slots` is given, and is left out if that is negative. The
    rows are padded to `capacity`, and the items to a multiple of MAX_BLOCK_SIZE.
    """
    if history.numel() == 0:
        return None
    item_capacity = round_up(len(items), MAX_BLOCK_SIZE)
    streamed, resident = (item_capacity, capacity) if stream_items else (capacity, item_capacity)
    bitmask = history.new_zeros(streamed // 32, resident, dtype=torch.int32)
    launch(
        _build_bitmask_kernel,
        ceil_div(history.numel(), 256),
        bitmask,
        history_ptr=history,
        slots_ptr=slots,
        entry_count=history.numel(),
        L=history.shape[1],
        stride=resident,
        first_item=items.start,
        item_count=len(items),
        STREAM_ITEMS=stream_items,
    )
    return bitmask


def split_item_ranges(history: Tensor, item_count: int) -> list[range]:
    """Return consecutive ranges of items whose bitmasks each fit in the scratch memory."""
    if history.numel() == 0:
        return [range(item_count)]
    bit_count = 8 * get_scratch_bytes(history.device)
    size = round_up(bit_count // round_up(history.shape[0], MAX_BLOCK_SIZE) + 1, MAX_BLOCK_SIZE)
    return [range(first, min(first + size, item_count)) for first in range(0, item_count, size)]


@triton.jit
def load_mask_words(
    bitmask_ptr: tl.tensor,
    stride: int,
    resident_indices: tl.tensor,
    first_streamed: tl.tensor,
    BLOCK_STREAMED: tl.constexpr,
) -> tl.tensor:
    """Return the words [resident, BLOCK_STREAMED / 32] of a tile, for `apply_mask`."""
    word_rows = tl.arange(0, BLOCK_STREAMED // 32)[None, :].to(tl.int64) + (first_streamed >> 5)
    return tl.load(bitmask_ptr + word_rows * stride + resident_indices[:, None])


@triton.jit
def apply_mask(tile: tl.tensor, words: tl.tensor, fill_value: tl.tensor) -> tl.tensor:
    byte, bit = _get_bit(tl.arange(0, 32)[None, None, :])
    bits = tl.reshape((words[:, :, None] >> (8 * byte)) & (1 << bit), tile.shape)
    if IS_INTERPRETED:
        return tl.where(bits != 0, fill_value, tile)
    else:  # LLVM would vectorize a `where`, and pack and unpack its predicates
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $1, 0; selp.f32 $0, $2, $3, p; }",
            "=f,r,f,f",
            [bits, tl.full(tile.shape, fill_value, tl.float32), tile],
            tl.float32,
            is_pure=True,
            pack=1,
        )
