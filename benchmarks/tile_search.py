"""Times tile configurations of the catalog kernels on a GPU, and recommends the fixed table."""

import contextlib
import itertools
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from fastrec import ops
from fastrec.kernels import catalog_scan, loss, topk
from fastrec.kernels.configs import (
    HOPPER_CONFIGS,
    PORTABLE_CONFIGS,
    ConfigKey,
    TileConfig,
    get_config_key,
)

RECOMMENDED_COUNT = 3
# Searched besides each key's candidates, by kernel and operands: (resident rows, streamed rows,
# block_d, warps, stages, programs per SM). The weight gradient keeps items resident.
EXTRA_TILES = {
    ("loss", "half"): [(128, 64, 256, 4, 3, 2), (64, 64, 256, 4, 2, 2), (64, 64, 256, 4, 3, 3)],
    ("loss", "split"): [(128, 64, 64, 8, 3, 1), (64, 32, 128, 4, 3, 2)],
    ("scan", "half"): [(128, 64, 128, 4, 3, 3)],
    ("scan", "int8"): [(64, 128, 128, 4, 3, 4)],
    ("scan", "float32"): [(64, 64, 32, 4, 3, 3)],
    ("scan_small", "half"): [(64, 64, 128, 4, 3, 3), (64, 128, 64, 4, 4, 2)],
    ("scan_small", "int8"): [(64, 128, 128, 4, 3, 4)],
    ("scan_small", "float32"): [(16, 64, 32, 4, 4, 4)],
}


class Workload(NamedTuple):
    kernel: str
    operands: str
    width: int
    is_mixture: bool = False

    def get_key(self) -> ConfigKey:
        return get_config_key(self.kernel, self.operands, self.width)


LOSS_SHAPES = ((64, False), (128, False), (100, True), (200, True))
WORKLOADS = [
    *(
        Workload(kernel, operands, *shape)
        for kernel in ("loss_forward", "weight_gradient")
        for operands in ("half", "split")
        for shape in LOSS_SHAPES
    ),
    *(
        Workload(*key, width)
        for key in EXTRA_TILES
        if key[0] != "loss"
        for width in (64, 128, 256, 768)
    ),
]


def list_search_space(key: ConfigKey) -> list[TileConfig]:
    """Return the tables' tiles and EXTRA_TILES; at width 128, with and without TMA."""
    tables = [*HOPPER_CONFIGS.get(key, []), PORTABLE_CONFIGS[key]]
    configs = [TileConfig(*values) for values in tables]
    family = key.kernel if key.kernel.startswith("scan") else "loss"
    for resident, streamed, *rest in EXTRA_TILES[family, key.operands]:
        blocks = (streamed, resident) if key.kernel == "weight_gradient" else (resident, streamed)
        configs.append(TileConfig(*blocks, *rest, use_tma=True))
    if key.width_class == 128:
        configs += [config._replace(use_tma=not config.use_tma) for config in configs]
    return list(dict.fromkeys(configs))


class WorkloadFinished(Exception):
    """Skips the launches that follow the kernel under test."""


def visit_kernel(workload: Workload, entry_count: int, visit: Callable[[Any], None]) -> None:
    """Run an op on a table of `entry_count` entries, and pass `visit` the kernel's launcher."""
    is_scan = workload.kernel.startswith("scan")
    B = {"scan": 1024, "scan_small": 16}.get(workload.kernel, 4096)
    V = entry_count // workload.width * {"scan": 8, "scan_small": 32}.get(workload.kernel, 1)
    dtype = torch.float32 if workload.operands in ("split", "float32") else torch.bfloat16
    hidden, weight = (torch.randn(n, workload.width, dtype=dtype, device="cuda") for n in (B, V))
    weight.mul_(workload.width**-0.5).requires_grad_(not is_scan)
    hidden.requires_grad_(not is_scan)

    def intercept(key: tuple[Any, ...], candidates: Any, run: Any, *_: Any) -> TileConfig:
        if key[0] != workload.kernel:
            return candidates[0]
        visit(run)
        raise WorkloadFinished

    plan = topk.TopKPlan(64, -(-V // 512) * 8, 256, workload.operands == "int8")
    with (
        mock.patch.object(catalog_scan if is_scan else loss, "select_candidate", intercept),
        mock.patch.object(topk, "plan_topk", return_value=plan),
        mock.patch.dict(os.environ, FASTREC_AUTOTUNE="0"),
        contextlib.suppress(WorkloadFinished),
    ):
        target = torch.randint(V, (B,), device="cuda")
        if is_scan:
            ops.CatalogIndex(weight).topk(hidden, 20)
        elif workload.is_mixture:
            history = torch.randint(V, (B, 10), device="cuda")
            repeat = history, history.float(), torch.zeros(B, 2, device="cuda")
            options = {"bias": torch.randn(V, device="cuda"), "label_smoothing": 0.1}
            ops.repeat_explore_loss(hidden, weight, *repeat, target, **options).backward()
        else:
            ops.linear_cross_entropy(hidden, weight, target).backward()


def compile_config(job: tuple[Workload, TileConfig]) -> bool:
    """Fill Triton's disk cache. Return whether the configuration fits the device."""
    workload, config = job
    try:
        visit_kernel(workload, 1 << 18, lambda run: run(config))
    except triton.OutOfResources:
        return False
    return True


def time_configs(workload: Workload, configs: list[TileConfig]) -> dict[str, float]:
    """Return the milliseconds of each of `configs`, fastest first."""
    times = {}

    def time_each(run: Callable[[TileConfig], Any]) -> None:
        for config in configs:
            milliseconds = triton.testing.do_bench(
                partial(run, config), 3, 15, return_mode="median"
            )
            times[str(tuple(config))] = round(milliseconds, 3)

    visit_kernel(workload, 1 << 25, time_each)
    return dict(sorted(times.items(), key=lambda entry: entry[1]))


def search_tiles(workloads: list[Workload] = WORKLOADS) -> Iterator[dict[str, Any]]:
    """Yield the time of each configuration for each workload. CUDA must not be initialized."""
    jobs = [(x, config) for x in workloads for config in list_search_space(x.get_key())]
    with multiprocessing.get_context("fork").Pool(min(os.cpu_count() or 1, 16)) as pool:
        jobs = list(itertools.compress(jobs, pool.map(compile_config, jobs, chunksize=1)))
    for workload in workloads:
        configs = [config for other, config in jobs if other == workload]
        yield workload._asdict() | {"ms": time_configs(workload, configs)}


def recommend_table(results: list[dict[str, Any]]) -> str:
    """Return entries for `kernels/configs.py`: each key's best by time relative to the fastest."""
    relative_times: dict[ConfigKey, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in results:
        key = get_config_key(row["kernel"], row["operands"], row["width"])
        for config, milliseconds in row["ms"].items():
            relative_times[key][config].append(milliseconds / min(row["ms"].values()))
    lines = []
    for key, times in relative_times.items():
        ranked = sorted(times, key=lambda config: (-len(times[config]), sum(times[config])))
        lines.append(f"    {tuple(key)}: [{', '.join(ranked[:RECOMMENDED_COUNT])}],")
    return "\n".join(lines)
