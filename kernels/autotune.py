"""Choosing among candidate implementations by timing them on the user's GPU, once.

Triton's own autotuner cannot time a cuBLAS backend beside a kernel, and would synchronize during
graph capture. This one stores its choices in Triton's disk cache.
"""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager

from fastrec.kernels.launch import get_device_info

# Tuning costs seconds of compilation, which only calls of about a millisecond or more repay.
MIN_TUNED_FLOPS = 2e11
# A candidate replaces the fixed choice only if it takes at most this fraction of its time.
MAX_TIME_RATIO = 0.97
CACHE_FILE_NAME = "fastrec-choice.json"

_selected_indices: dict[tuple[object, ...], int] = {}


def bucket_size(size: int) -> int:
    """Round `size` up to a power of 4."""
    return 4 ** (((size - 1).bit_length() + 1) // 2)


def measure_milliseconds(run: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        return float(triton.testing.do_bench(run, warmup=5, rep=25, return_mode="median"))


@functools.cache
def _hash_sources() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _is_tuning_allowed(device: torch.device) -> bool:
    return not (
        os.environ.get("FASTREC_AUTOTUNE") == "0"
        or torch.are_deterministic_algorithms_enabled()
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    )


def _find_fastest[T](
    candidates: Sequence[T], run: Callable[[T], object], device: torch.device
) -> int:
    times = []
    for candidate in candidates:
        try:
            times.append(measure_milliseconds(functools.partial(run, candidate), device))
        except (triton.TritonError, RuntimeError):  # it does not compile or fit on this device
            times.append(math.inf)
    return times.index(min(times)) if min(times) < MAX_TIME_RATIO * times[0] else 0


def select_candidate[T](
    key: tuple[object, ...],
    candidates: Sequence[T],
    run: Callable[[T], object],
    flop_count: float,
    device: torch.device,
) -> T:
    """Return the fastest of `candidates`, or the first where tuning is not allowed or worthwhile.

    Args:
        key: identifies the calls that share a choice, with their sizes passed to `bucket_size`.
        run: executes one candidate. It is called repeatedly, and must not modify its inputs.
        flop_count: the tensor-core work of the call.
    """
    if flop_count < MIN_TUNED_FLOPS or len(candidates) == 1 or not _is_tuning_allowed(device):
        return candidates[0]
    key = get_device_info(device).name, *key
    if key not in _selected_indices:
        description = repr((key, candidates, torch.__version__, triton.__version__))
        cache = get_cache_manager(
            hashlib.sha256((description + _hash_sources()).encode()).hexdigest()
        )
        try:
            index = json.loads(Path(cache.get_file(CACHE_FILE_NAME)).read_text())["index"]
        except (TypeError, ValueError, KeyError):  # the file is absent or damaged
            index = _find_fastest(candidates, run, device)
            entry = json.dumps({"index": index, "call": description})
            cache.put(entry, CACHE_FILE_NAME, binary=False)
        _selected_indices[key] = index
    return candidates[_selected_indices[key]]
