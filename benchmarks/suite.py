"""Every op, layer and model at every size, under pytest-benchmark. `make benchmark` runs it.

Both sides of a pair get tuned malloc. Choose cases with pytest's -k.
"""

import ctypes
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from benchmarks.harness import alone, bandwidth, ceiling, memory_gib
from fastrec.models import MODELS
from fastrec.profiling.jobs import jobs_of, untrained
from fastrec.profiling.rivals import PAIRS, Size, checked_pair
from fastrec.timing import seconds

SIZES = {
    "tiny": Size(1, 1000, 64, 10),
    "small": Size(256, 100, 50, 2),
    "usual": Size(1024, 43_097, 100, 10),
    "wide": Size(256, 20_000, 512, 50),
    "long": Size(2000, 5000, 50, 2000),
    "huge": Size(16, 10_000_000, 50, 10),
}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
BUDGET = 0.25  # seconds for each timing
LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="session", autouse=True)
def _quiet_machine() -> Iterator[None]:
    LIBC.mallopt(M_MMAP_MAX, 0)
    LIBC.mallopt(M_TRIM_THRESHOLD, -1)
    with alone():
        yield


@functools.cache
def limits(device: str) -> tuple[float, float]:
    return ceiling("float32", device), bandwidth(device)


def peak_mib(call: Callable[[], Any], device: str) -> float:
    """Beyond what is held before. The call also warms up the allocator."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    LIBC.malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forgets the peak so far
    before = memory_gib("VmRSS")
    call()
    return 1024 * (memory_gib() - before)


def run(benchmark: Any, call: Callable[[], Any], device: str, **facts: Any) -> None:
    def waited() -> None:
        call()
        if device == "cuda":
            torch.cuda.synchronize()

    benchmark.extra_info |= facts | {"device": device, "mib": peak_mib(call, device)}
    rounds = min(int(BUDGET / seconds(call, 0.01)), 2000)
    benchmark.pedantic(waited, rounds=max(rounds, 1 if "job" in facts else 3))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", PAIRS)
def test_op(benchmark: Any, name: str, size: str, device: str) -> None:
    gc.collect()
    torch.manual_seed(0)
    (flops, rate), pair = limits(device), checked_pair(name, SIZES[size]._replace(device=device))
    plain = {"plain_mib": peak_mib(pair.plain, device)}
    # Its best of three, since its large temporaries take a few calls to stop page-faulting.
    plain["plain_ms"] = 1000 * min(seconds(pair.plain, BUDGET / 3) for _ in range(3))
    floor = 1000 * max(pair.flops / flops, pair.bytes / rate)
    run(benchmark, pair.fastrec, device, feature=name, size=size, floor_ms=floor, **plain)


@functools.lru_cache(1)
def model_jobs(name: str, size: Size) -> dict[str, tuple[Callable[[], Any], int]]:
    return jobs_of(untrained(name, size), size)


@pytest.mark.parametrize("job", ["training step", "evaluation", "one request"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", ["small", "usual", "long", "large"])
def test_model(benchmark: Any, name: str, job: str, size: str, device: str) -> None:
    sizes = SIZES | {"large": Size(64, 1_000_000, 50, 10)}
    if not (found := model_jobs(name, sizes[size]._replace(device=device)).get(job)):
        pytest.skip("it only counts")
    found[0]()
    run(benchmark, found[0], device, feature=name, size=size, job=job, count=found[1])
