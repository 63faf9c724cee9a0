"""The one trainer."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fastrec.checkpoints import Checkpoint
from fastrec.data import Sessions
from fastrec.distributed import ALONE, Ranks
from fastrec.models import Model, Recipe
from fastrec.models.base import SMALL_CATALOG
from fastrec.ops._dispatch import choose, has_bfloat16, without_autocast
from fastrec.progress import progress_bar
from fastrec.recommender import Recommender
from fastrec.replay import Replay
from fastrec.validation import Parts

WATCHED = "ndcg@20"


def _clip(model: Model, limit: float) -> None:
    grads = []
    for parameter in model.parameters():
        if (grad := parameter.grad) is not None:
            if grad.is_sparse:  # duplicates count as their sum
                parameter.grad = grad.coalesce()
                grad = parameter.grad.values()
            grads.append(grad)
    norm = torch.nn.utils.get_total_norm(grads)
    if not norm.is_cpu or norm > limit:  # on a CPU, looking is free and saves a pass
        torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp(max=1))


def precision_for(recipe: Recipe, model: Model, items: int) -> str:
    """What "auto" means: bfloat16 for the softmax of a large catalog, if the hardware has it."""
    if recipe.precision != "auto":
        return recipe.precision
    pays = not recipe.negatives and items > SMALL_CATALOG
    return "bf16" if pays and has_bfloat16(next(model.parameters()).device) else "fp32"


def train_step(
    model: Model,
    optimizer: torch.optim.Optimizer,
    batch: Any,
    clip: float | None,
    progress: float = 1.0,
    precision: str = "fp32",
    share: float = 1.0,
    ranks: Ranks = ALONE,
) -> torch.Tensor:
    """One update, down `share` of the gradient. Returns the batch's loss.

    Several `ranks` are all given the same batch, and each takes some of its rows.
    """
    optimizer.zero_grad()
    device, low = batch.target.device, precision == "bf16"
    with torch.autocast(device.type, torch.bfloat16) if low else without_autocast(device):
        loss = ranks.own_loss(model.loss, batch, progress)
    (loss if share == 1 else loss * share).backward()
    loss = ranks.sum_gradients(model, loss.detach())
    if clip is not None:
        _clip(model, clip)
    optimizer.step()
    return loss


class Trainer:
    """Trains `rec.model` in place, and writes `rec.history`."""

    def __init__(self, rec: Recommender, recipe: Recipe, seed: int, ranks: Ranks) -> None:
        assert recipe.epochs and recipe.lr_step  # noqa: PT018
        self.rec, self.recipe, self.ranks, self.items = rec, recipe, ranks, len(rec.vocabulary)
        self.model, self.epochs, self.lr_step = rec.model, recipe.epochs, recipe.lr_step
        self.optimizer = self.model.optimizer(recipe.of_epoch(0, self.items))
        self.best: dict[str, torch.Tensor] = {}  # the weights, if they are not the present ones
        self._start: list[float] = []  # the score before the first epoch, if that counts
        self._orders = np.random.default_rng(seed).integers(2**63, size=self.epochs + 1).tolist()

    def _pass(
        self, log: Sessions, epoch: int, decays: int, advance: Callable[[int], None]
    ) -> float:
        """Returns the mean loss. On a CPU, one that is not finite ends the pass at once."""
        model, recipe, optimizer = (
            self.model,
            self.recipe.of_epoch(epoch, self.items),
            self.optimizer,
        )
        precision = precision_for(recipe, model, self.items)
        device, done, targets = next(model.parameters()).device, 0, log.targets
        padded = (log.first_target > 1).any()  # a batch may then have rows without a target
        for group in optimizer.param_groups:
            group["lr"] = recipe.lr * recipe.lr_decay**decays

        def step(batch: Any) -> torch.Tensor:
            assert recipe.batch_size
            progress = min((epoch * targets + done) / (self.epochs * targets), 1)
            share = rows / recipe.batch_size if model.nominal_divisor else 1
            settings = recipe.clip, progress, precision, share, self.ranks
            return train_step(model, optimizer, batch, *settings)

        # Clipping, counting targets and the optimisers' plain route all wait for the device.
        plain = not (recipe.clip or padded) and self.ranks.size == 1
        graphed = model.replayable and plain and device.type == "cuda"
        run = Replay(step) if graphed and choose(None, device, torch.float32) == "triton" else step
        total: Any = 0.0
        model.train()
        for batch in model.batches(log, recipe, self._orders[epoch] if recipe.shuffle else None):
            rows = int((batch.target >= 0).sum()) if padded else len(batch.target)
            loss = run(batch.to(device))
            total += rows * (loss.item() if loss.is_cpu else loss.double())
            done += rows
            advance(rows)
            if loss.is_cpu and not math.isfinite(total):
                break
        model.eval().zero_grad()
        self.rec.refresh()
        if not math.isfinite(mean := float(total) / done):
            raise FloatingPointError(f"the loss is {mean} in epoch {epoch + 1}: try a lower lr")
        return mean

    def _since_best(self) -> int:
        """Epochs since the one that validated best. Of equals, that is the latest."""
        scores = self._start + [x.get(WATCHED, 0) for x in self.rec.history]
        return int(np.argmax(scores[::-1])) if scores else 0

    def _validate(self, valid: Sessions) -> dict[str, float]:
        return self.rec.evaluate(valid, distributed=self.ranks.size > 1)

    def count_the_start(self, valid: Sessions) -> None:
        """The weights as they are now will be kept unless an epoch validates as well."""
        self._start = [self._validate(valid)[WATCHED]]

    def _epoch(self, parts: Parts, epoch: int, advance: Callable[[int], None]) -> str:
        if parts.valid is not None and (self._start or self.rec.history) and not self._since_best():
            state = self.model.state_dict()
            self.best = {x: y.clone() for x, y in state.items() if y.is_floating_point()}
        began = time.perf_counter()
        loss = self._pass(parts.train, epoch, epoch // self.lr_step, advance)
        record = {"loss": loss, "seconds": time.perf_counter() - began}
        line = f"loss {loss:.4f}, {parts.train.targets / record['seconds']:,.0f} targets/s"
        if parts.valid is not None:
            record |= self._validate(parts.valid)
            line += f", valid recall@20 {record['recall@20']:.4f} mrr@20 {record['mrr@20']:.4f}"
        self.rec.history.append(record)
        if not self._since_best():
            self.best = {}
        return line

    def run(self, parts: Parts, checkpoint: Checkpoint | None, show: bool) -> None:
        history, targets = self.rec.history, parts.train.targets
        with progress_bar(show and self.ranks.rank == 0) as bar:
            if checkpoint and checkpoint.restore(self.rec, self.optimizer, self.best, self.epochs):
                bar.console.print(f"resuming after epoch {len(history)}")
            self.ranks.start_together(self.model, len(history))
            task = bar.add_task("", total=self.epochs * targets)
            while len(history) < self.epochs and self._since_best() < self.recipe.patience:
                title = f"epoch {len(history) + 1}/{self.epochs}"
                bar.update(task, description=title, completed=len(history) * targets)
                line = self._epoch(parts, len(history), partial(bar.advance, task))
                if checkpoint and self.ranks.rank == 0:
                    checkpoint.save(self.rec, self.optimizer, self.best)
                bar.console.print(f"{title}: {line}")
            if self.best:
                self.model.load_state_dict(self.model.state_dict() | self.best)
                kept = len(history) - self._since_best()
                which = f"epoch {kept}" if kept else "the starting weights"
                bar.console.print(f"kept {which}, which validated best")
            if parts.last is not None:
                decays = max((len(history) - 1) // self.lr_step, 1)
                self._pass(parts.last, self.epochs, decays, lambda _: None)
