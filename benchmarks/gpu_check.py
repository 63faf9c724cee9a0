"""Tests, the tile search and benchmarks on a GPU, in under ten minutes.

Each stage writes its rows to benchmarks/results/gpu-STAGE.json as they come.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

import fastrec
from benchmarks import gpu_catalog, gru4rec, tile_search
from benchmarks.harness import ROOT, alone, record
from fastrec.data import simulate_shop
from fastrec.profiling import Size, against_plain

# Each stage is a process with a timeout in seconds, so that one failure does not lose the rest.
TIMEOUTS = {"compile": 70, "tests": 170, "tiles": 130, "loss": 70, "topk": 50, "models": 60}
TEST_ARGUMENTS = ["-q", "--tb=line", "--show-capture=no", "-n", "auto", "--maxprocesses", "16"]
TEST_ARGUMENTS += ["--dist", "worksteal", "-k", "triton or tiled or cuda or autotune or citizens"]


def benchmark_models() -> Iterator[dict[str, Any]]:
    """RepeatNet's second epoch and GRU4Rec, on simulated logs of the public ones' sizes."""
    log = simulate_shop(180_000, 43_000)
    for precision in ("fp32", "bf16"):
        rec = fastrec.fit("repeatnet", log, epochs=2, precision=precision, progress=False)
        speed = round(log.targets / rec.history[1]["seconds"])
        yield {"model": "repeatnet", "precision": precision, "targets_per_s": speed}
    log = simulate_shop(126_000, 37_000)
    for name, measure in (("fastrec", gru4rec.own_speed), ("eager", gru4rec.plain_speed)):
        speed = round(measure(log, "cuda", preset="retailrocket"))
        yield {"model": "gru4rec", "implementation": name, "events_per_s": speed}
    for name, times in against_plain(Size(8192, device="cuda"), budget=0.1).items():
        yield {"op": name} | times


STAGE_FUNCTIONS = {
    "compile": gpu_catalog.compile_cases,
    "tiles": tile_search.search_tiles,
    "loss": gpu_catalog.benchmark_loss,
    "topk": gpu_catalog.benchmark_topk,
    "models": benchmark_models,
}


def run_stage(stage: str) -> dict[str, Any]:
    """Run `stage` in a process of its own, and return what was recorded."""
    module = ["pytest", *TEST_ARGUMENTS] if stage == "tests" else [__spec__.name, "--worker", stage]
    command = [
        "timeout",
        "--kill-after=3",
        str(TIMEOUTS[stage]),
        sys.executable,
        "-u",
        "-m",
        *module,
    ]
    start_time = time.perf_counter()
    results: dict[str, Any] = {"rows": []}
    messages = []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if line.startswith('{"'):
                results["rows"].append(json.loads(line))
                record(f"gpu-{stage}", results, verbose=False)
            else:
                messages.append(line.rstrip().replace(f"{ROOT}/", ""))
    results |= {"exit_code": process.returncode, "seconds": round(time.perf_counter() - start_time)}
    if process.returncode or stage == "tests":
        results["output"] = messages[-40 if process.returncode else -1 :]
    if stage != "compile":
        record(f"gpu-{stage}", results)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", choices=list(TIMEOUTS), help="default: all")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:  # CUDA is not initialized yet, so that the stage can fork
        for row in STAGE_FUNCTIONS[args.stages[0]]():
            print(json.dumps(row))
        return
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a CUDA device, but torch.cuda.is_available() is False")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the stages' own workers fill the cores
    with alone():
        results = {stage: run_stage(stage) for stage in args.stages or TIMEOUTS}
    if "tiles" in results:
        print(f"Recommended table for {torch.cuda.get_device_name()} in kernels/configs.py:")
        print(tile_search.recommend_table(results["tiles"]["rows"]))
    for stage, result in results.items():
        print(f"{stage}: exit code {result['exit_code']} after {result['seconds']} s")
    sys.exit(any(result["exit_code"] for result in results.values()))


if __name__ == "__main__":
    main()
