"""The tile configurations of the catalog kernels: the fixed choices and the tuner's candidates."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastrec.kernels.launch import get_device_info, next_power_of_2

# Every `block_b` and `block_v` divides this, so buffers padded to it need no bounds check.
MAX_BLOCK_SIZE = 256
# The widths at which the tables change. The last stands for any greater width.
WIDTH_CLASSES = (64, 128, 256, 512)


class TileConfig(NamedTuple):
    """A tile has `block_b` rows and `block_v` items, in column blocks of up to `block_d`.

    Attributes:
        programs_per_sm: the programs that should be resident at once. It limits the registers.
        use_tma: whether the streamed operand is loaded by the tensor memory accelerator.
    """

    block_b: int
    block_v: int
    block_d: int
    num_warps: int
    num_stages: int
    programs_per_sm: int
    use_tma: bool = False

    def get_block_d(self, width: int) -> int:
        return min(self.block_d, next_power_of_2(max(width, 32)))

    def get_launch_options(self, width: int) -> dict[str, Any]:
        register_count = 65536 // (self.programs_per_sm * self.num_warps * 32)
        return {
            "BLOCK_B": self.block_b,
            "BLOCK_V": self.block_v,
            "BLOCK_D": self.get_block_d(width),
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "maxnreg": min(register_count // 8 * 8, 255),
        }

    def describe_operand(self, matrix: Tensor | None, block_rows: int) -> Any:
        """Return a TMA descriptor of `matrix` if this config uses TMA and the rows are aligned."""
        if matrix is None or not self.use_tma:
            return matrix
        row_count, width = matrix.shape
        if matrix.data_ptr() % 16 or width * matrix.itemsize % 16:
            return matrix
        block_shape = [block_rows, self.get_block_d(width)]
        return TensorDescriptor(matrix, [row_count, width], [width, 1], block_shape)


class ConfigKey(NamedTuple):
    """A row of the tables.

    Attributes:
        kernel: "loss_forward", "weight_gradient", "scan", or "scan_small" for up to 16 rows.
        operands: "half", "split" (two float16 parts), "float32" or "int8".
        width_class: the least of WIDTH_CLASSES that holds the operands' width.
    """

    kernel: str
    operands: str
    width_class: int


def get_config_key(kernel: str, operands: str, width: int) -> ConfigKey:
    width_class = min(max(next_power_of_2(width), WIDTH_CLASSES[0]), WIDTH_CLASSES[-1])
    return ConfigKey(kernel, operands, width_class)


# These fit in the 99 KiB of shared memory that every supported GPU has.
PORTABLE_CONFIGS: dict[tuple[str, str, int], tuple[int, ...]] = {
    ("loss_forward", "half", 64): (128, 64, 64, 8, 3, 1),
    ("loss_forward", "half", 128): (128, 64, 128, 8, 3, 1),
    ("loss_forward", "half", 256): (128, 32, 64, 8, 2, 1),
    ("loss_forward", "split", 64): (128, 32, 64, 8, 3, 1),
    ("loss_forward", "split", 128): (64, 32, 64, 4, 2, 1),
    ("loss_forward", "split", 256): (32, 32, 64, 4, 2, 1),
    ("weight_gradient", "half", 64): (64, 128, 64, 8, 3, 1),
    ("weight_gradient", "half", 128): (64, 128, 128, 8, 3, 1),
    ("weight_gradient", "half", 256): (32, 128, 64, 8, 2, 1),
    ("weight_gradient", "split", 64): (32, 128, 64, 8, 3, 1),
    ("weight_gradient", "split", 128): (32, 64, 64, 4, 2, 1),
    ("weight_gradient", "split", 256): (32, 32, 64, 4, 2, 1),
    ("scan", "half", 64): (128, 64, 64, 8, 3, 1),
    ("scan", "half", 128): (128, 64, 128, 8, 3, 1),
    ("scan", "half", 256): (128, 32, 64, 8, 2, 1),
    ("scan", "half", 512): (128, 64, 64, 8, 3, 1),
    ("scan", "float32", 64): (64, 32, 64, 4, 2, 1),
    ("scan", "float32", 128): (64, 64, 32, 4, 3, 1),
    ("scan", "float32", 256): (64, 64, 32, 4, 3, 1),
    ("scan", "float32", 512): (64, 64, 32, 4, 3, 1),
    ("scan", "int8", 64): (128, 128, 64, 8, 3, 1),
    ("scan", "int8", 128): (128, 128, 128, 8, 3, 1),
    ("scan", "int8", 256): (128, 64, 128, 8, 3, 1),
    ("scan", "int8", 512): (128, 128, 128, 8, 3, 1),
    ("scan_small", "half", 64): (16, 128, 64, 4, 3, 2),
    ("scan_small", "half", 128): (16, 128, 128, 4, 3, 2),
    ("scan_small", "half", 256): (16, 64, 64, 4, 3, 2),
    ("scan_small", "half", 512): (16, 128, 64, 4, 3, 2),
    ("scan_small", "float32", 64): (16, 64, 64, 4, 3, 2),
    ("scan_small", "float32", 128): (16, 128, 32, 4, 3, 2),
    ("scan_small", "float32", 256): (16, 128, 32, 4, 3, 2),
    ("scan_small", "float32", 512): (16, 128, 32, 4, 3, 2),
    ("scan_small", "int8", 64): (16, 128, 64, 4, 4, 3),
    ("scan_small", "int8", 128): (16, 128, 128, 4, 4, 3),
    ("scan_small", "int8", 256): (16, 128, 128, 4, 3, 2),
    ("scan_small", "int8", 512): (16, 128, 128, 4, 4, 2),
}

# For compute capability 9.0, with the fixed choice first. `make gpu-check` prints such a table.
HOPPER_CONFIGS: dict[tuple[str, str, int], list[tuple[int, ...]]] = {
    ("loss_forward", "half", 64): [
        (128, 64, 64, 8, 3, 2, True),
        (128, 128, 64, 8, 3, 1, True),
        (128, 64, 64, 4, 3, 2, True),
    ],
    ("loss_forward", "half", 128): [
        (128, 128, 128, 8, 3, 1, True),
        (128, 64, 128, 8, 3, 1, False),
        (64, 128, 128, 4, 2, 2, True),
    ],
    ("loss_forward", "half", 256): [(128, 64, 256, 8, 3, 1, True), (128, 64, 256, 8, 3, 1, False)],
    ("loss_forward", "split", 64): [(128, 128, 64, 8, 2, 1, True), (128, 64, 64, 8, 3, 1, False)],
    ("loss_forward", "split", 128): [
        (128, 64, 128, 8, 3, 1, True),
        (128, 64, 128, 8, 3, 1, False),
        (64, 64, 128, 4, 2, 2, True),
    ],
    ("loss_forward", "split", 256): [(128, 32, 64, 8, 2, 1, True)],
    ("weight_gradient", "half", 64): [
        (64, 128, 64, 4, 3, 2, True),
        (128, 128, 64, 8, 3, 1, True),
        (64, 128, 64, 8, 3, 2, False),
    ],
    ("weight_gradient", "half", 128): [
        (128, 128, 128, 8, 3, 1, True),
        (64, 128, 128, 8, 3, 1, False),
        (128, 64, 128, 4, 2, 2, True),
    ],
    ("weight_gradient", "half", 256): [
        (64, 128, 256, 8, 3, 1, True),
        (64, 128, 256, 8, 3, 1, False),
    ],
    ("weight_gradient", "split", 64): [
        (128, 128, 64, 8, 2, 1, True),
        (64, 128, 64, 8, 3, 1, False),
    ],
    ("weight_gradient", "split", 128): [
        (64, 128, 128, 8, 3, 1, True),
        (64, 128, 128, 8, 3, 1, False),
        (64, 64, 128, 4, 2, 2, True),
    ],
    ("weight_gradient", "split", 256): [(32, 128, 64, 8, 2, 1, True)],
    ("scan", "half", 64): [(128, 128, 64, 8, 3, 2, True), (128, 128, 64, 4, 3, 2, True)],
    ("scan", "half", 128): [
        (128, 128, 128, 4, 2, 2, True),
        (128, 128, 128, 8, 2, 2, True),
        (256, 128, 128, 8, 3, 1, True),
    ],
    ("scan", "half", 256): [(128, 128, 128, 8, 2, 1, True), (256, 64, 128, 8, 3, 1, True)],
    ("scan", "half", 512): [(128, 128, 64, 4, 3, 2, True), (256, 128, 64, 8, 4, 1, True)],
    ("scan", "float32", 64): [(128, 64, 32, 8, 3, 1, True), (128, 128, 32, 8, 3, 1, True)],
    ("scan", "float32", 128): [(128, 64, 32, 8, 3, 1, True), (128, 128, 32, 8, 3, 1, True)],
    ("scan", "float32", 256): [(128, 64, 32, 8, 3, 1, True), (128, 128, 32, 8, 3, 1, True)],
    ("scan", "float32", 512): [(128, 64, 32, 8, 3, 1, True), (128, 128, 32, 8, 3, 1, True)],
    ("scan", "int8", 64): [(128, 128, 64, 4, 3, 2, True), (128, 128, 64, 8, 3, 2, True)],
    ("scan", "int8", 128): [
        (128, 128, 128, 4, 3, 2, True),
        (128, 128, 128, 8, 3, 2, True),
        (128, 128, 128, 4, 3, 3, True),
    ],
    ("scan", "int8", 256): [(128, 128, 128, 4, 2, 2, True), (256, 128, 128, 8, 3, 1, True)],
    ("scan", "int8", 512): [(128, 128, 64, 4, 3, 2, True), (256, 128, 128, 8, 3, 1, True)],
    ("scan_small", "half", 128): [(64, 64, 128, 4, 3, 3, True), (16, 128, 128, 4, 3, 2, False)],
    ("scan_small", "int8", 128): [(64, 128, 128, 4, 4, 3, True), (16, 128, 128, 4, 4, 3, False)],
}


@functools.cache
def list_configs(
    key: ConfigKey, device: torch.device, is_portable: bool = False
) -> list[TileConfig]:
    """Return the candidates for `device`, with the fixed choice first.

    `is_portable` selects the portable tile on any device: it leaves the most registers free.
    """
    portable = [TileConfig(*PORTABLE_CONFIGS[key])]  # type: ignore[arg-type]
    hopper = [TileConfig(*values) for values in HOPPER_CONFIGS.get(key, [])]  # type: ignore[arg-type]
    capability = get_device_info(device).capability
    if is_portable:
        return portable
    if capability == (9, 0):
        return hopper or portable
    if capability < (9, 0):
        hopper = [config._replace(use_tma=False) for config in hopper]
    return list(dict.fromkeys(portable + hopper))
