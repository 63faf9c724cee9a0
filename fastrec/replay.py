"""Replaying a training step as a CUDA graph, for steps whose launches outlast their work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UP = 3  # steps, which compile the kernels and make the optimiser's state


class Replay:
    """Calls `step` on named tuples of CUDA tensors. Those shaped like the first go through a graph.

    The graph holds the Python values of the step that it captured, such as the learning rate. The
    result of a replay is overwritten by the next.
    """

    def __init__(self, step: Callable[[Any], Tensor]) -> None:
        self._step, self._calls = step, 0
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: Any
        self._result: Tensor

    def __call__(self, batch: Any) -> Tensor:
        if self._calls == 0:
            self._inputs = type(batch)(*(x.clone() for x in batch))
            self._stream = torch.cuda.Stream(batch[0].device)
        if any(x.shape != y.shape for x, y in zip(batch, self._inputs, strict=True)):
            return self._step(batch)
        torch._foreach_copy_(list(self._inputs), list(batch))
        self._calls += 1
        if self._calls <= WARM_UP:
            outer = torch.cuda.current_stream(batch[0].device)
            self._stream.wait_stream(outer)
            with torch.cuda.stream(self._stream):
                self._result = self._step(self._inputs)
            outer.wait_stream(self._stream)
            return self._result
        with torch.cuda.device_of(batch[0]):
            if self._calls == WARM_UP + 1:
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._result = self._step(self._inputs)
            self._graph.replay()
        return self._result
