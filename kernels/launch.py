"""Launching kernels, and the device properties that size their grids and scratch memory."""

import functools
from typing import Any, NamedTuple

import torch

# Temporary buffers of one call use at most this fraction of the device's memory. A larger call is
# processed in chunks.
SCRATCH_FRACTION = 1 / 32


class DeviceInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int


@functools.cache
def get_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        return DeviceInfo("interpreter", (9, 0), sm_count=1, memory_bytes=8 << 30)
    properties = torch.cuda.get_device_properties(device)
    capability = properties.major, properties.minor
    sm_count = properties.multi_processor_count
    return DeviceInfo(properties.name, capability, sm_count, properties.total_memory)


def get_scratch_bytes(device: torch.device) -> int:
    return int(get_device_info(device).memory_bytes * SCRATCH_FRACTION)


# On the host, Triton's versions of these two functions cost microseconds a call.
def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def contiguous(*tensors: Any) -> list[Any]:
    return [None if x is None else x.contiguous() for x in tensors]


def launch(kernel: Any, program_count: int, /, *arguments: Any, **keywords: Any) -> None:
    """Run `kernel` on the device of `arguments[0]`, on the only grid axis that holds any size.

    Without a stated `maxnreg`, ptxas spills a few registers to reach the next occupancy step.
    """
    if program_count:
        keywords.setdefault("maxnreg", 255)
        with torch.cuda.device_of(arguments[0]):
            kernel.run(
                *arguments, grid=(program_count,), warmup=False, enable_fp_fusion=True, **keywords
            )
