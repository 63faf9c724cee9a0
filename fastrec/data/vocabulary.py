"""The user's own item ids, and their indices."""

import re
from collections.abc import Iterable
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

Id = str | int
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,999}")  # as str() writes it


def as_id(value: object) -> Id:
    if type(value) is int:
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise TypeError(f"an item id must be text or an integer, not {value!r}")


class Vocabulary:
    """Distinct ids; `ids[i]` is the id of item i."""

    def __init__(self, ids: Iterable[Id]) -> None:
        self.ids = list(ids)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index(self) -> dict[Id, int]:
        return {id_: i for i, id_ in enumerate(self.ids)}

    @cached_property
    def _array(self) -> NDArray[np.object_]:
        return np.fromiter(self.ids, object, len(self.ids))

    def _find_respelled(self, id_: Id) -> int:
        if isinstance(id_, int):
            return self._index.get(str(id_), -1)
        return self._index.get(int(id_), -1) if _INTEGER.fullmatch(id_) else -1

    def find(self, ids: Iterable[object]) -> NDArray[np.int32]:
        """The index of each id, or -1.

        A CSV file gives "7" where Parquet gives 7, so each finds the other unless both are items.
        """
        index = self._index
        found = (index[x] if x in index else self._find_respelled(x) for x in map(as_id, ids))
        return np.fromiter(found, np.int32)

    def mask(self, ids: Iterable[object]) -> NDArray[np.bool_]:
        """For each item, whether it is among `ids`."""
        if isinstance(ids, str):
            raise TypeError(f"ids must be a list of item ids, not {ids!r}")
        found, mask = self.find(ids), np.zeros(len(self), bool)
        mask[found[found >= 0]] = True
        return mask

    def take(self, items: NDArray[np.integer]) -> NDArray[np.object_]:
        """The id of each index."""
        return self._array[items]
