"""`fastrec profile`: the ops against plain PyTorch, and where a model's time goes."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from fastrec.files import replacing
from fastrec.profiling.jobs import jobs_of
from fastrec.profiling.rivals import PAIRS, Size, checked_pair
from fastrec.recommender import Recommender
from fastrec.timing import seconds

MOST_SCORES = 1 << 27  # that a plain call is given, since it holds several copies of them
PARTS = 8  # of a job that are listed


def against_plain(size: Size, names: Iterable[str] = PAIRS, budget: float = 0.3) -> dict[str, Any]:
    """Milliseconds of each op and layer, on as many rows as its plain form has memory for."""
    size, results = size._replace(rows=max(min(size.rows, MOST_SCORES // size.items), 1)), {}
    for name in names:
        ours, theirs = (1000 * seconds(call, budget) for call in checked_pair(name, size)[:2])
        results[name] = {"rows": size.rows, "ms": ours, "plain_ms": theirs}
    return results


def _parts(events: Any, on_gpu: bool) -> dict[str, float]:
    """The largest shares of the time that ops spend outside the ops that they call."""
    times = {x.key: x.self_device_time_total if on_gpu else x.self_cpu_time_total for x in events}
    largest = sorted(times, key=lambda name: -times[name])[:PARTS]
    return {name: times[name] / max(sum(times.values()), 1) for name in largest}


def breakdown(
    rec: Recommender, size: Size, trace: str | os.PathLike[str] | None = None, budget: float = 1.0
) -> dict[str, Any]:
    """Each job's milliseconds and parts. `trace` gets a Chrome trace of the first."""
    results: dict[str, Any] = {}
    for name, (call, count) in jobs_of(rec, size).items():
        call()
        taken = seconds(call, budget)
        with (
            torch.profiler.profile() as profile,
            torch.profiler.record_function("Python and the rest"),
        ):
            call()
        parts = _parts(profile.key_averages(), size.device != "cpu")
        if trace is not None and not results:
            with replacing(trace) as scratch:
                profile.export_chrome_trace(str(scratch))
        results[name] = {"ms": 1000 * taken, "per_second": count / taken, "parts": parts}
    return results
