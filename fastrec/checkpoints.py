"""A run's state after an epoch: a model file, with what the trainer needs to go on."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrec import storage
from fastrec.files import check_writable
from fastrec.recommender import Recommender


def _generators(rec: Recommender) -> dict[str, torch.Generator]:
    device, found = next(rec.model.parameters()).device, {"cpu": torch.default_generator}
    if device.type == "cuda":
        found["cuda"] = torch.cuda.default_generators[device.index]
    return found


class Checkpoint:
    """`run` holds whatever decides the weights. Only a run that agrees on all of it may resume."""

    def __init__(
        self, path: str | os.PathLike[str], run: dict[str, Any], restart_on_mismatch: bool
    ) -> None:
        self.path, self.run = check_writable(path), run
        self.restart_on_mismatch = restart_on_mismatch

    def save(
        self, rec: Recommender, optimizer: torch.optim.Optimizer, best: dict[str, Tensor]
    ) -> None:
        tensors, record = rec.stored()
        tensors |= {f"best.{name}": x for name, x in best.items()}
        tensors |= {f"random.{name}": x.get_state() for name, x in _generators(rec).items()}
        numbers: dict[str, Any] = {}
        for index, state in optimizer.state_dict()["state"].items():
            for name, x in state.items():
                (tensors if isinstance(x, Tensor) else numbers)[f"optimizer.{index}.{name}"] = x
        storage.write(self.path, tensors, record | {"run": self.run, "numbers": numbers})

    def restore(
        self,
        rec: Recommender,
        optimizer: torch.optim.Optimizer,
        best: dict[str, Tensor],
        epochs: int,
    ) -> bool:
        """Fills its arguments, if there is a file."""
        if not Path(self.path).exists():
            return False
        tensors, record = storage.read(self.path)
        if "run" not in record:
            raise ValueError(f"{self.path} is a model, not a checkpoint: name another file")
        changed = [name for name, x in self.run.items() if record["run"].get(name) != x]
        if changed := changed + ["epochs"] * (len(record["history"]) > epochs):
            names = ", ".join(changed)
            mismatch = f"the checkpoint {self.path} is of a run that differs in {names}"
            if not self.restart_on_mismatch:
                raise ValueError(f"{mismatch}: delete it, or name another file")
            warnings.warn(f"{mismatch}: training from the start", stacklevel=1)
            return False
        rec.model.load_state_dict(storage.section(tensors, "model"))
        rec.history += record["history"]
        best |= storage.section(tensors, "best")
        state: dict[int, dict[str, Any]] = {}
        for key, x in storage.section(tensors | record["numbers"], "optimizer").items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = x
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        for name, generator in _generators(rec).items():
            generator.set_state(tensors.get(f"random.{name}", generator.get_state()))
        return True
