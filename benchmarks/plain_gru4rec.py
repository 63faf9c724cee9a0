"""The yardstick: GRU4Rec with a shared table, in careful plain PyTorch.

It gathers the sampled rows once, scores only them, and steps only them. Its batches are ready-made.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrec.data import Step
from fastrec.models import GRU4Rec, Recipe


class Plain:
    def __init__(self, model: GRU4Rec, recipe: Recipe) -> None:
        """Starts from the model's weights."""
        self.options: dict[str, Any] = model.output.options
        self.dropouts, self.recipe = (model.embedding_dropout, model.dropout), recipe
        self.table, self.bias = (x.detach().clone() for x in model.output.parameters())
        self.cell = [x.detach().clone().requires_grad_() for x in model.cells.parameters()]
        self.squares, self.moves = (
            [torch.zeros_like(x) for x in (self.table, self.bias, *self.cell)] for _ in range(2)
        )
        self.state = self.table.new_zeros(recipe.batch_size, self.table.shape[1])
        self.own = self.table.new_zeros(recipe.batch_size, recipe.batch_size + recipe.negatives)
        self.own.fill_diagonal_(-torch.inf)

    def loss(self, scores: Tensor, log_q: Tensor) -> Tensor:
        if self.options["loss"] == "cross-entropy":
            return F.cross_entropy(scores - log_q, torch.arange(len(scores), device=scores.device))
        scores = F.elu(scores, self.options["elu"])
        shares = (scores + self.own).softmax(1)
        wins = ((scores.diagonal()[:, None] - scores).sigmoid() * shares).sum(1)
        penalty = (scores.square() * shares).sum(1)
        return (self.options["regularization"] * penalty - (wins + 1e-24).log()).mean()

    def step(self, step: Step) -> Tensor:
        """For steps of the full width."""
        B, items = len(step.items), torch.cat([step.items, step.target, step.negatives])
        rows = self.table.index_select(0, items)
        inputs, outputs = (x.requires_grad_() for x in (rows[:B], rows[B:]))
        bias = self.bias.index_select(0, items[B:]).requires_grad_()
        state = self.state.masked_fill(step.reset[:, None], 0)
        state = torch.gru_cell(F.dropout(inputs, self.dropouts[0]), state, *self.cell)
        state = F.dropout(state, self.dropouts[1])
        loss, self.state = self.loss(F.linear(state, outputs, bias), step.log_q), state.detach()
        grads = torch.autograd.grad(loss, [inputs, outputs, bias, *self.cell])
        with torch.no_grad():
            self.step_rows(0, self.table, items, torch.cat(grads[:2]))
            self.step_rows(1, self.bias, items[B:], grads[2])
            self.adagrad(self.squares[2:], self.moves[2:], grads[3:])
            torch._foreach_add_(self.cell, self.moves[2:])
        return loss.detach()

    def adagrad(self, squares: list[Tensor], moves: list[Tensor], grads: Any) -> None:
        torch._foreach_addcmul_(squares, grads, grads)
        roots = torch._foreach_add(squares, 1e-6)
        torch._foreach_sqrt_(roots)
        torch._foreach_mul_(moves, self.recipe.momentum)
        torch._foreach_addcdiv_(moves, grads, roots, -self.recipe.lr)

    def step_rows(self, slot: int, weight: Tensor, items: Tensor, grads: Tensor) -> None:
        items, places = items.unique(return_inverse=True)
        grads = grads.new_zeros(len(items), *grads.shape[1:]).index_add_(0, places, grads)
        squares, moves = (x[slot].index_select(0, items) for x in (self.squares, self.moves))
        self.adagrad([squares], [moves], [grads])
        self.squares[slot].index_copy_(0, items, squares)
        self.moves[slot].index_copy_(0, items, moves)
        weight.index_add_(0, items, moves)
