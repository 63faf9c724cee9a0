"""What the benchmarks share: the data folder, fair timing and the results files."""

import contextlib
import fcntl
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fastrec.timing import seconds

ROOT = Path(__file__).parent.parent
# With these, the rivals' [B, V] temporaries stop page-faulting.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def data_file(dataset: str, part: str) -> Path:
    if "FASTREC_DATA" not in os.environ:
        sys.exit("set FASTREC_DATA to the folder of data sets; see docs/benchmarks.md")
    return Path(os.environ["FASTREC_DATA"]) / dataset / f"{part}.parquet"


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits until no other benchmark is running."""
    with open(Path(tempfile.gettempdir()) / f"fastrec-benchmark-{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def ceiling(dtype: str, device: str = "cpu") -> float:
    """The best FLOP/s of a large product, on a CPU through either of torch's libraries."""
    size = 2048 if device == "cpu" else 8192
    a = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    products = [lambda: a @ a.T]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], ""))
    return max(2 * size**3 / seconds(product, 0.7) for product in products)


def bandwidth(device: str) -> float:
    """Bytes read a second, from more memory than a cache holds."""
    values = torch.ones(1 << 27, device=device)
    return values.nbytes / seconds(values.sum, 0.3)


def latencies(call: Callable[..., Any], requests: list[tuple]) -> dict[str, float]:
    """Of one call for each request. The caller warms up."""
    times = []
    for request in requests:
        began = time.perf_counter()
        call(*request)
        times.append(1000 * (time.perf_counter() - began))
    percentiles = statistics.quantiles(times, n=100)
    return {"p50_ms": percentiles[49], "p99_ms": percentiles[98]}


def memory_gib(field: str = "VmHWM") -> float:
    """This process's peak resident memory, or with "VmRSS" its present one."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 2**20


def in_process(
    module: str, *arguments: object, tuned_malloc: bool = False, python: str = sys.executable
) -> Any:
    """Runs a benchmark module in a process of its own, and reads its last line as JSON."""
    output = subprocess.check_output(
        [python, "-m", f"benchmarks.{module}", *map(str, arguments)],
        env=os.environ | (TUNED_MALLOC if tuned_malloc else {}),
        cwd=ROOT,
        text=True,
    )
    return json.loads(output.splitlines()[-1])


def in_peer(peer: str, module: str, *arguments: object) -> Any:
    """The same in a peer's own environment, with tuned malloc."""
    if not (ROOT / ".peers" / peer / "installed").exists():
        sys.exit(f"run `make .peers/{peer}/installed` first")
    python = str(ROOT / ".peers" / peer / "bin/python")
    return in_process(module, *arguments, python=python, tuned_malloc=True)


def record(name: str, results: Any, verbose: bool = True) -> None:
    """Writes benchmarks/results/NAME.json, with the hardware and versions."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    machine = {
        "cpu": cpu.get("cpu_name", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if machine["gpu"]:
        machine["triton"] = importlib.metadata.version("triton")
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine, "results": results}, indent=1)
    text = re.sub(r"\{[^{}]*\}", lambda row: " ".join(row[0].split()), text)  # a row to a line
    path.write_text(text + "\n")
    if verbose:
        print(f"wrote {path.relative_to(ROOT)}")
