"""The fixed tile configurations, compiled for real GPUs. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

# Register and instruction counts change with the compiler. The limits are fitted to this one.
IS_FITTED_COMPILER = triton.__version__.startswith("3.9.")

# sm_80 is held to the limit of the consumer GPUs that run the same code.
MAX_SHARED_BYTES = {80: 101_376, 90: 232_448}
# A width of each class. fp16, which also serves TF32, shares the tiles of bf16.
WIDTHS = {
    "bf16": (64, 100, 128, 200, 768),
    "fp16": (128,),
    "fp32": (64, 100, 128, 200, 768),
}
# Of the instructions in a main loop. Above width 128, the accumulator fills half of the registers.
MAX_SPILL_FRACTION = 0.07
# Instructions for each score in the main loop on sm_90, by format, width and kernel. Width 100 has
# a history mask, a bias and label smoothing. These kernels spill nothing.
MAX_INSTRUCTIONS = {
    ("bf16", 128, "loss_forward_kernel"): 6,
    ("bf16", 128, "weight_gradient_kernel"): 6,
    ("bf16", 100, "loss_forward_kernel"): 11,
    ("bf16", 100, "weight_gradient_kernel"): 12,
    ("fp32", 128, "loss_forward_kernel"): 20,
    ("fp32", 128, "weight_gradient_kernel"): 18,
    ("bf16", 128, "_catalog_scan_kernel"): 3,  # the int8 prefilter too
}


def compile_kernels(arch, format_name):
    arguments = map(str, (arch, format_name, *WIDTHS[format_name]))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.compile_kernels", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parent.parent,
    )
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("arch", "format_name"), [*((90, name) for name in WIDTHS), (80, "bf16"), (80, "fp32")]
)
def test_kernels_meet_resource_limits(arch, format_name):
    builds = compile_kernels(arch, format_name)
    matmuls = [build for build in builds if build["has_matmul"]]
    assert len(matmuls) >= 4 * len(WIDTHS[format_name])
    assert sum(build["is_quantized"] for build in matmuls) >= 2
    assert not [build for build in matmuls if not build["uses_tensor_cores"]]
    assert not [build for build in builds if build["shared"] > MAX_SHARED_BYTES[arch]]
    assert not [build for build in builds if build["is_recompiled"]]
    if not IS_FITTED_COMPILER:
        return
    assert not [build for build in builds if build["stack"] and not build["has_matmul"]]
    assert not [build for build in matmuls if build["spill_fraction"] > MAX_SPILL_FRACTION]
    assert not [build for build in matmuls if build["is_serialized"]]
    for (name, width, kernel), limit in MAX_INSTRUCTIONS.items():
        if arch == 90 and name == format_name:
            limited = [
                build
                for build in matmuls
                if (build["kernel"], build["width"], build["row_count"]) == (kernel, width, 200)
            ]
            assert max(build["instructions_per_score"] for build in limited) <= limit, limited
            assert not [build for build in limited if build["stack"]]
