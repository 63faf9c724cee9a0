"""An item table prepared for serving."""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from fastrec import _C
from fastrec.ops import _native, _quick
from fastrec.ops._checks import INDICES, Signature, is_tracing
from fastrec.ops._dispatch import choose
from fastrec.ops._reference import Filters
from fastrec.ops._watch import Watch
from fastrec.ops.catalog import MAX_ITEMS, Call, check_table

SMALL_TABLE = 1 << 17  # entries, below which looking for changes takes longer than a sweep
CENTRE_ROWS = 256  # the table's centre is the median of about this many rows
GROWTH = 1.125  # spare room when rows are added, so that adding few at a time stays cheap


def _with_room(rows: Tensor, room: int, fill: float = 0) -> Tensor:
    grown = rows.new_full((room, *rows.shape[1:]), fill)
    grown[: len(rows)] = rows[:room]
    return grown


def _allocate_codes(route: str, capacity: int, center: Tensor) -> list[Tensor]:
    """Return the tensors of the 8-bit copy of up to `capacity` rows."""
    if route == "triton":
        from fastrec.kernels.quantize import allocate_quantized_table

        return list(allocate_quantized_table(capacity, center))
    capacity += -capacity % _C.CODE_PADDING
    codes = center.new_empty(capacity, -(-len(center) // 4), dtype=torch.int32)
    return [codes, center.new_zeros(capacity), center, center.new_zeros(2)]


class CatalogIndex:
    """Exact top-k that screens the table through an 8-bit copy, and rescores what may be best.

    The index shares `weight` and `bias` and follows changes to them, until `add` or `replace`
    gives it a copy of its own: it never writes to the caller's tensors. Several threads may search
    at once, but not while one changes the index. Capture CUDA graphs again after a change.

    Args:
        weight: [V, D].
        bias: [V].
        backend: as in `ops.linear_topk`.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None
    ) -> None:
        self._weight, self._bias, self._backend = weight, bias, backend
        self._owned = False  # if so, the table, bias and mask may have spare rows
        self._active: Tensor | None = None  # None until a row is retired
        self.refresh()

    def __len__(self) -> int:
        """The number of rows, retired ones included."""
        return self._items

    def __repr__(self) -> str:
        return f"CatalogIndex({len(self):,} x {self._weight.shape[1]}, {self._weight.dtype})"

    @torch.inference_mode(False)
    def refresh(self) -> None:
        """Encodes the table again. Needed only after a write of which torch keeps no record:
        through `.data` or NumPy, or to a tensor made in inference mode."""
        check_table(Signature(), self._weight, self._bias)
        watch = Watch([] if self._owned else [self._weight], sample=self._weight.is_cpu)
        table, codes = self._weight.detach().contiguous(), []
        items = self._items if self._owned else len(table)
        route = choose(self._backend, table.device, table.dtype)
        if route in ("native", "triton"):
            sample = table[: items : items // CENTRE_ROWS + 1].float()
            center = sample.sort(0).values[(len(sample) - 1) // 2].nan_to_num(0, 0, 0)
            codes = _allocate_codes(route, len(table), center)
            self._encode(route, table[:items], None, codes, 0)
        if self._active is not None:
            self._active = _with_room(self._active.to(table.device), len(table), True)
        self._items: int = items
        self._table, self._route, self._codes, self._watch = table, route, codes, watch

    @staticmethod
    def _encode(
        route: str, table: Tensor, items: Tensor | None, codes: list[Tensor], first: int
    ) -> None:
        """Encodes `items`, or without them the rows from `first` on."""
        if route == "native":
            _native.encode(table, items, codes, first)
        elif route == "triton":
            from fastrec.kernels.quantize import QuantizedTable, quantize_table

            quantize_table(table, items, QuantizedTable(*codes), first)

    def _follow(self) -> None:
        if not self._owned and self._watch.changed([self._weight]):
            self.refresh()

    def topk(
        self,
        hidden: Tensor,
        k: int,
        *,
        exclude: Tensor | None = None,
        available: Tensor | None = None,
        candidates: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """What `ops.linear_topk` returns for the rows that are not retired."""
        plain = not self._owned and self._active is None and self._weight.numel() < SMALL_TABLE
        if plain and _quick.applies(hidden, self._weight, self._backend):
            rest = self._bias, None, None, None, exclude, available, candidates
            if best := _quick.topk(hidden, self._weight, k, rest):
                return best
        if is_tracing() and not self._owned:
            table, codes = self._weight, []  # compiled code cannot tell when codes go stale
        else:
            self._follow()
            table, codes = self._table, self._codes
        bias, active = self._bias, self._active
        if self._owned:
            table = table[: len(self)]
            bias, active = (x if x is None else x[: len(self)] for x in (bias, active))
        signature = self._signature()
        signature.check("hidden", hidden, "BD")
        if active is not None and available is not None:
            signature.check("available", available, "V", (torch.bool,))
            available = available & active
        call = Call(hidden, table, bias, None, self._backend)
        filters = Filters(exclude, active if available is None else available, candidates)
        return call.topk(k, filters, codes if call.route == self._route else [])

    def _signature(self) -> Signature:
        signature = Signature()
        signature.sizes |= {"V": len(self), "D": self._table.shape[1]}
        signature.device = self._table.device
        return signature

    def _check_rows(self, signature: Signature, weight: Tensor, bias: Tensor | None) -> None:
        signature.check("weight", weight, "ND", (self._table.dtype,))
        if (bias is None) != (self._bias is None):
            cause = "has one for each row" if bias is None else "was made without one"
            raise ValueError(f"bias must {'not ' * (bias is not None)}be given: the index {cause}")
        if bias is not None:
            signature.check("bias", bias, "N")

    def _check_items(self, signature: Signature, items: Tensor | Sequence[int]) -> Tensor:
        items = list(items) if isinstance(items, Set) else items
        items = torch.as_tensor(items, device=self._table.device)
        items = items if items.numel() else items.long()
        signature.check("items", items, "N", INDICES)
        if len(outside := items[(items < 0) | (items >= len(self))]):
            raise IndexError(f"items holds {outside[0]}, but the index has rows 0..{len(self) - 1}")
        return items.long()

    def _own(self, items: int) -> None:
        """Gives the index its own table, with room for `items` rows."""
        if self._owned and items <= len(self._table):
            return
        room = items if items == len(self) else int(items * GROWTH)
        table = _with_room(self._table, room)
        bias = None if self._bias is None else _with_room(self._bias.detach(), room)
        active = None if self._active is None else _with_room(self._active, room, True)
        if self._codes:
            layout = _allocate_codes(self._route, room, self._codes[2].to("meta"))
            self._codes = [_with_room(x, len(y)) for x, y in zip(self._codes, layout, strict=True)]
        self._weight, self._table, self._bias, self._active = table, table, bias, active
        self._owned, self._watch = True, Watch([], sample=False)

    @torch.inference_mode(False)
    def add(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Appends rows `weight` [N, D] with their `bias` [N], and returns their items [N]."""
        self._follow()
        self._check_rows(self._signature(), weight, bias)
        first, items = len(self), len(self) + len(weight)
        if items == first:
            return torch.arange(0, device=weight.device)
        if items > MAX_ITEMS:
            raise ValueError(f"an index holds at most {MAX_ITEMS} rows, not {items}")
        self._own(items)
        self._write(slice(first, items), weight, bias)
        self._encode(self._route, self._table[:items], None, self._codes, first)
        self._items = items
        return torch.arange(first, items, device=weight.device)

    @torch.inference_mode(False)
    def replace(
        self, items: Tensor | Sequence[int], weight: Tensor, bias: Tensor | None = None
    ) -> None:
        """Gives `items` [N] the rows `weight` [N, D] and `bias` [N]. Retired ones come back."""
        self._follow()
        signature = self._signature()
        items = self._check_items(signature, items)
        self._check_rows(signature, weight, bias)
        if len(items.unique()) < len(items):
            raise ValueError("items must not name a row twice")
        self._own(len(self))
        self._write(items, weight, bias)
        self._encode(self._route, self._table[: len(self)], items, self._codes, 0)

    def _write(self, items: Tensor | slice, weight: Tensor, bias: Tensor | None) -> None:
        self._table[items] = weight.detach()
        if self._bias is not None and bias is not None:
            self._bias[items] = bias.detach().to(self._bias.dtype)
        if self._active is not None:
            self._active[items] = True

    @torch.inference_mode(False)
    def retire(self, items: Tensor | Sequence[int]) -> None:
        """Keeps `items` [N] off every list from now on. The other items keep their numbers."""
        self._follow()
        items = self._check_items(self._signature(), items)
        if self._active is None:
            self._active = self._table.new_ones(len(self._table), dtype=torch.bool)
        self._active[items] = False
