"""Data parallelism. Every rank makes the batches of a single process and takes some of the rows."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from fastrec.ops._collectives import Exchange, pause_at_exit


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The caller's random state is untouched."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[x] for x in gpus),
        ):
            generator.manual_seed(seed)
        yield


def launched() -> bool:
    """Whether this is one of several processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return "MASTER_ADDR" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_first() -> bool:
    return (
        not launched()
        or (dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])) == 0
    )


class Ranks:
    def __init__(self, rank: int = 0, size: int = 1, device: torch.device | None = None) -> None:
        self.rank, self.size, self.device = rank, size, device

    @staticmethod
    def join(device: torch.device, wanted: bool = True) -> "Ranks":
        """The default process group, which is started if torchrun's variables describe one."""
        if not (wanted and launched()):
            return ALONE
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://"))
            # torchrun's store outlives a restart, with the addresses of the dead processes.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        pause_at_exit()
        return Ranks(dist.get_rank(), dist.get_world_size(), device)

    def agree(self, facts: dict[str, Any]) -> None:
        """Raises on every rank unless all hold the same."""
        if self.size > 1:
            theirs: list[Any] = [None] * self.size
            dist.all_gather_object(theirs, facts)
            if differ := [x for x in facts if any(y.get(x) != facts[x] for y in theirs)]:
                raise ValueError(
                    f"the ranks differ in {', '.join(differ)}: give all the same, "
                    "or pass distributed=False for runs of their own"
                )

    def start_together(self, model: nn.Module, epoch: int) -> None:
        self.agree({"the checkpoint that they see": epoch})
        for parameter in model.parameters() if self.size > 1 else ():
            dist.broadcast(parameter.detach(), 0)

    def own_loss(self, loss: Callable[..., Tensor], batch: Any, progress: float) -> Tensor:
        """This rank's term of a batch's mean loss."""
        if self.size == 1:
            return loss(batch, progress)
        # A rank with no rows goes through one all the same, so that all have like gradients.
        part, own = batch.share(self.rank, self.size)
        weight = own * (part.target >= 0).sum() / (batch.target >= 0).sum().clamp(min=1)
        # Dropout has a stream for each rank, and that of the batches stays as in one process.
        step = int(torch.randint(2**62, (), generator=torch.default_generator.clone_state()))
        seed = hash((step, self.rank, progress)) % 2**63
        with seeded(seed, batch.target.device):
            return loss(part, progress) * weight

    def sum_gradients(self, model: nn.Module, loss: Tensor) -> Tensor:
        """Returns the sum of the losses, which travels with the dense gradients."""
        if self.size == 1:
            return loss
        dense = [loss.clone()]
        for parameter in model.parameters():
            if (grad := parameter.grad) is not None and grad.is_sparse:
                grad = grad.coalesce()
                rows, values = map(
                    Exchange(grad.values(), []).gather, (grad.indices()[0], grad.values())
                )
                parameter.grad = torch.sparse_coo_tensor(
                    rows[None], values, grad.shape, check_invariants=False
                )
            elif grad is not None:
                dense.append(grad)
        large = [x for x in dense if x.numel() > 1 << 18 and x.is_contiguous()]
        small = [x for x in dense if not any(x is y for y in large)]
        flat = torch.cat([x.flatten() for x in small])
        for work in [dist.all_reduce(x, async_op=True) for x in (*large, flat)]:
            work.wait()
        for x, total in zip(small, flat.split([x.numel() for x in small]), strict=True):
            x.copy_(total.view_as(x))
        return dense[0]

    def highest(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.size == 1:
            return values
        dist.all_reduce(tensor := torch.from_numpy(values).to(self.device), dist.ReduceOp.MAX)
        return tensor.numpy(force=True)


ALONE = Ranks()
