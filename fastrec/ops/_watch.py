"""Noticing that tensors have changed, so that what was derived from them can be made again."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

SAMPLES = 8  # entries of each tensor
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimisers raise no version counter, and none raises that of a parameter's `.data`."""
    if torch.compiler.is_compiling() or not _watches:
        return
    stepped = {
        p.untyped_storage().data_ptr()
        for group in optimizer.param_groups
        for p in group["params"]
        if type(p) in (Tensor, torch.nn.Parameter)
    }
    for watch in list(_watches):
        watch.stale |= not stepped.isdisjoint(watch.storages)


@functools.cache
def _follow_optimizers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


def weights_of(module: torch.nn.Module) -> list[Tensor]:
    """Its parameters and buffers, in a tenth of the time that `parameters()` takes."""
    found: list[Tensor | None] = []
    modules: list[torch.nn.Module | None] = [module]
    for inner in modules:
        if inner is not None:
            found += *inner._parameters.values(), *inner._buffers.values()
            modules += inner._modules.values()
    return [x for x in found if x is not None]


def _stamps(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in tensors]


class Watch:
    """Sees in-place operations, optimiser steps and replaced tensors.

    torch keeps no record of writes through `.data` or NumPy. With `sample`, a few entries are
    compared too, which shows those that change a whole tensor and waits for the device.
    """

    def __init__(self, tensors: list[Tensor], sample: bool) -> None:
        _follow_optimizers()
        self.stale, self._stamps = False, _stamps(tensors)
        self._held = [x.detach() for x in tensors]  # so that no other tensor gets their addresses
        self.storages = {x.untyped_storage().data_ptr() for x in tensors}
        flat = (x.view(-1, 1) for x in self._held if sample and x.is_contiguous())
        samples = [x[:: len(x) // SAMPLES + 1].view(torch.uint8) for x in flat]
        self._on_cpu = [x.numpy() for x in samples if x.is_cpu]
        self._elsewhere = [x for x in samples if not x.is_cpu]
        self._values = self._look()
        _watches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ([], False)  # a copy has seen none of the copied tensors

    def _look(self) -> list[bytes]:
        fetched = []
        if self._elsewhere:
            fetched = [torch.cat([x.flatten() for x in self._elsewhere]).numpy(force=True)]
        return [x.tobytes() for x in self._on_cpu + fetched]

    def changed(self, tensors: Iterable[Tensor]) -> bool:
        return self.stale or _stamps(tensors) != self._stamps or self._look() != self._values
