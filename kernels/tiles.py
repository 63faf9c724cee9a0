"""Device functions on matrix tiles, held as tuples of column blocks of width BLOCK_D.

A float32 operand of the loss is *split*: scaled by a power of two and written as the sum of two
float16 parts, which hold 22 bits of it. Three tensor-core matmuls then replace one in float32.
A tuple of parts is ordered high, low; a half-precision operand has one part.
"""

# Triton does not accept annotated assignments, which the growing tuples would need.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The start of a running maximum. It is finite, so a fully masked tile gives exp(-inf) = 0, not NaN.
INITIAL_MAX = tl.constexpr(-3.0e38)
INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))
# Probabilities are scaled by this before they are rounded, to use the whole range of float16.
FP16_PROB_SCALE = tl.constexpr(16384.0)
FP16_PROB_SCALE_LOG2 = tl.constexpr(14.0)


@triton.jit
def _get_block_pointers(
    matrix_ptr: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    first_column: tl.tensor,
    D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    columns = first_column + tl.arange(0, BLOCK_D)[None, :]
    in_bounds = tl.full((BLOCK_ROWS, BLOCK_D), True, tl.int1)
    if D // BLOCK_D * BLOCK_D != D:
        in_bounds &= columns < D
    if row_count is not None:
        in_bounds &= rows < row_count - first_row
    return matrix_ptr + tl.cast(first_row, tl.int64) * D + (rows * D + columns), in_bounds


@triton.jit
def load_block(
    matrix: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    first_column: tl.tensor,
    D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_ROWS, BLOCK_D] through a pointer or a TMA descriptor, with zeros out of bounds.

    `row_count` is the height of `matrix`, or None if the block is known to end within it.
    """
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([tl.cast(first_row, tl.int32), first_column])
    else:
        pointers, in_bounds = _get_block_pointers(
            matrix, first_row, row_count, first_column, D, BLOCK_ROWS, BLOCK_D
        )
        return tl.load(pointers, in_bounds, 0)


@triton.jit
def load_tile(
    matrix: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Load every column block of BLOCK_ROWS rows. The arguments are those of `load_block`."""
    blocks = ()
    for column in tl.static_range(0, D, BLOCK_D):
        blocks += (load_block(matrix, first_row, row_count, column, D, BLOCK_ROWS, BLOCK_D),)
    return blocks


@triton.jit
def load_parts(
    high: tl.tensor,
    low: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """Load a tile of the matrix `high`, and of `low` unless that is None."""
    parts = (load_tile(high, first_row, row_count, D, BLOCK_ROWS, BLOCK_D),)
    if low is not None:
        parts += (load_tile(low, first_row, row_count, D, BLOCK_ROWS, BLOCK_D),)
    return parts


@triton.jit
def store_tile(
    matrix_ptr: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    blocks: tl.tuple,
    factor: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Store `factor * blocks`."""
    BLOCK_ROWS: tl.constexpr = blocks[0].shape[0]
    BLOCK_D: tl.constexpr = blocks[0].shape[1]
    for i in tl.static_range(len(blocks)):
        pointers, in_bounds = _get_block_pointers(
            matrix_ptr, first_row, row_count, i * BLOCK_D, D, BLOCK_ROWS, BLOCK_D
        )
        tl.store(pointers, blocks[i] * factor, in_bounds)


@triton.jit
def create_accumulator(blocks: tl.tuple) -> tl.tuple:
    zeros = ()
    for i in tl.static_range(len(blocks)):
        zeros += (tl.zeros(blocks[i].shape, tl.float32),)
    return zeros


@triton.jit
def get_split_exponent(max_magnitude: tl.tensor) -> tl.tensor:
    """Return e such that 2^-e scales `max_magnitude` into [2^14, 2^15), as far as float32 can."""
    return tl.maximum((max_magnitude.to(tl.int32, bitcast=True) >> 23) - 141, -126)


@triton.jit
def get_power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def get_finite_magnitude(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < INF, tl.abs(values), 0.0)


@triton.jit
def split_values(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Return `values` rounded to DTYPE, and the rounding error in DTYPE."""
    high = values.to(DTYPE)
    return high, (values.to(tl.float32) - high.to(tl.float32)).to(DTYPE)


@triton.jit
def _add_inner_products(total: tl.tensor, left: tl.tuple, right: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(left)):
        total = tl.dot(left[i], tl.trans(right[i]), total)
    return total


@triton.jit
def compute_inner_products(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Return left @ right.T for two tuples of parts."""
    total = tl.zeros((left[0][0].shape[0], right[0][0].shape[0]), tl.float32)
    if len(left) == 2:  # small terms first, because tensor cores truncate each partial sum
        total = _add_inner_products(total, left[1], right[0])
        total = _add_inner_products(total, left[0], right[1])
    return _add_inner_products(total, left[0], right[0])


@triton.jit
def accumulate_matmul(
    total: tl.tuple, rescale_factor: tl.tensor, left: tl.tensor, right: tl.tuple
) -> tl.tuple:
    """Return rescale_factor * total + left @ right, for a float32 `left` and parts `right`."""
    high, low = split_values(left, right[0][0].dtype)
    result = ()
    for i in tl.static_range(len(total)):
        if len(right) == 2:
            # Tensor cores truncate, which would bias a long sum: tiles are added outside them.
            term = tl.dot(high, right[1][i], tl.dot(low, right[0][i]))
            result += (total[i] * rescale_factor + tl.dot(high, right[0][i], term),)
        else:
            result += (tl.dot(high, right[0][i], total[i] * rescale_factor),)
    return result


@triton.jit
def merge_partial_lse(
    row_max: tl.tensor, sum_exp: tl.tensor, other_max: tl.tensor, other_sum: tl.tensor
) -> tl.tuple:
    """Merge vectors `other_*` into a scalar pair that stands for sum_exp * 2^row_max."""
    new_max = tl.maximum(row_max, tl.max(other_max, 0))
    other_total = tl.sum(other_sum * tl.exp2(other_max - new_max), 0)
    return new_max, sum_exp * tl.exp2(row_max - new_max) + other_total
