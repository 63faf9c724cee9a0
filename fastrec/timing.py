"""Timing a call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def seconds(call: Callable[[], Any], budget: float = 1.5) -> float:
    """The median time of as many calls as fit in `budget` seconds. The caller warms up."""
    times: list[float] = []
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    end = time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        wait()
        began = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
