"""Reading input rows from the table that `sampled_loss` scores, with one gradient for both uses.

Left to itself, torch adds the two sparse gradients by merging them into new memory. That takes a
tenth or more of a GRU4Rec step on a CPU, and on CUDA it can wait for the device.
"""

from typing import Any

import torch
from torch import Tensor


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(items)
        return weight.detach(), weight.index_select(0, items)

    @staticmethod
    def backward(ctx: Any, table: Tensor, rows: Tensor) -> tuple[Tensor, None]:
        places = torch.cat([table._indices(), ctx.saved_tensors[0].unsqueeze(0)], 1)
        values, N, (B, D) = table._values(), table._nnz(), rows.shape
        if (
            values.is_contiguous()
            and values.untyped_storage().nbytes() == values.nbytes + rows.nbytes
        ):
            values = values.as_strided((N + B, D), (D, 1))  # the room left for this
            values.narrow(0, N, B).copy_(rows)
        else:
            values = torch.cat([values, rows])
        grad = torch.sparse_coo_tensor(places, values, table.shape, check_invariants=False)
        return grad, None


def shared_rows(weight: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """The table, to be passed to one `sampled_loss` and nothing else, and its rows `items` [B]."""
    table, rows = _Shared.apply(weight, items)
    table.takes_sparse = True
    return table, rows
