"""Optimisers for item tables. A sparse gradient's duplicates are summed, and only the rows that it
names change, their state included: a step's cost does not depend on the size of the table. Dense
gradients get the ordinary step, so one optimiser serves a whole model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastrec.ops._checks import check_amount, result_dtype
from fastrec.ops._native import prefer_huge_pages
from fastrec.ops._update import Rule, update

# Keys of a parameter group that name it or belong to torch's schedulers, and do not affect a step.
_BOOKKEEPING_KEYS = {"params", "param_names", "name", "initial_lr", "min_lr", "max_lr", "swa_lr"}
_BOOKKEEPING_KEYS |= {"base_momentum", "max_momentum"}


def _zeros_for(weight: Tensor) -> Tensor:
    """In float32 at least: squared gradients underflow in half precision."""
    return prefer_huge_pages(
        weight.new_empty(weight.shape, dtype=result_dtype(weight.dtype))
    ).zero_()


class _RowOptimizer(torch.optim.Optimizer):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # a saved state may have no weight_decay
            group.setdefault("weight_decay", 0.0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if unsupported := param_group.keys() - self.defaults.keys() - _BOOKKEEPING_KEYS:
            raise ValueError(
                f"{type(self).__name__} does not support {sorted(unsupported)} in a parameter "
                f"group; its options are {sorted(self.defaults)}"
            )
        options = self.defaults | param_group
        check_amount("lr", options["lr"])
        check_amount("weight_decay", options.get("weight_decay", 0))
        check_amount("momentum", options.get("momentum", 0), 1)
        for beta in options.get("betas", ()):
            check_amount("each of betas", beta, 1)
        if not options["eps"] > 0:
            raise ValueError(f"eps must be above 0, not {options['eps']}")
        super().add_param_group(param_group)

    def _rule(self, group: dict[str, Any], state: dict[str, Any]) -> Rule:
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tensors = [
            (weight, name, value)
            for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=False)
            for weight, key in zip(group["params"], saved["params"], strict=False)
            for name, value in state_dict["state"].get(key, {}).items()
            if isinstance(value, Tensor)
        ]
        for weight, name, value in tensors:
            if name not in ("squares", "moment") or value.shape != weight.shape:
                raise ValueError(
                    f"the state {name!r} of shape {list(value.shape)} is not what "
                    f"{type(self).__name__} keeps for a weight of shape {list(weight.shape)}"
                )
        # The base class would round state tensors to their weight's dtype, so it gets only scalars.
        scalars = {
            key: {name: value for name, value in state.items() if not isinstance(value, Tensor)}
            for key, state in state_dict["state"].items()
        }
        super().load_state_dict(state_dict | {"state": scalars})
        for weight, name, value in tensors:
            self.state[weight][name] = _zeros_for(weight).copy_(value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if (grad := weight.grad) is not None:
                        self._step(weight, grad, group)
        return loss

    def _step(self, weight: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        if hasattr(weight, "to_local"):
            raise TypeError("a sharded table has dense gradients: step it with one of torch.optim")
        if grad.layout != torch.strided and not (grad.is_sparse and grad.sparse_dim() == 1):
            raise ValueError("a sparse gradient must name whole rows, as a sparse embedding's does")
        state = self.state[weight]
        rule = self._rule(group, state)
        for name in ("squares", "moment") if rule.momentum else ("squares",):
            if name not in state:
                state[name] = _zeros_for(weight)
        update(weight, state["squares"], state.get("moment"), grad, rule, group["backend"])


class Adagrad(_RowOptimizer):
    """Adagrad with classical momentum, as GRU4Rec has it. From a = u = 0:

    g += weight_decay * weight;  a += g^2;  u = momentum * u - lr * g / sqrt(a + eps);  weight += u
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.05,
        momentum: float = 0.0,
        eps: float = 1e-6,
        *,
        weight_decay: float = 0.0,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "momentum": momentum,
                "eps": eps,
                "weight_decay": weight_decay,
                "backend": backend,
            },
        )

    def _rule(self, group: dict[str, Any], state: dict[str, Any]) -> Rule:
        return Rule(
            False,
            float(group["lr"]),
            float(group["momentum"]),
            1.0,
            float(group["eps"]),
            float(group["weight_decay"]),
        )


class LazyAdam(_RowOptimizer):
    """`torch.optim.Adam`, but a row that a sparse gradient does not name stays as it is."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "backend": backend,
            },
        )

    def _rule(self, group: dict[str, Any], state: dict[str, Any]) -> Rule:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "LazyAdam counts its steps on the host, so a CUDA graph cannot hold it"
            )
        state["step"] = step = state.get("step", 0) + 1
        momentum, decay = map(float, group["betas"])
        root = math.sqrt(1 - decay**step)
        lr = float(group["lr"]) * root / (1 - momentum**step)
        return Rule(True, lr, momentum, decay, group["eps"] * root, float(group["weight_decay"]))
