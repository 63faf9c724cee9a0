"""The options of `recommend`, checked and turned into item indices."""

import math
import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrec.data import Id, Sessions, Vocabulary
from fastrec.data.lists import Lists
from fastrec.data.moments import NO_TIME, Time, moment
from fastrec.limits import check_limit
from fastrec.ops._checks import check_count
from fastrec.ops._reference import Filters

EachRow = Iterable[Iterable[Id]] | Mapping[Any, Iterable[Id]]  # in the rows' order, or by their ids
At = Time | Iterable[Time] | None  # for all rows, or for each


class Options(TypedDict, total=False):
    """See `Recommender.recommend`."""

    exclude_seen: bool
    exclude: EachRow | None
    available: Iterable[Id] | NDArray[np.bool_] | Tensor | None
    candidates: EachRow | None
    repeat_bias: float
    batch_size: int


class Request(NamedTuple):
    k: int
    batch_size: int
    exclude_seen: bool
    repeat_bias: float
    exclude: Lists | None
    available: Tensor | None
    candidates: Lists | None

    def lists(self, seen: Lists) -> list[Lists]:
        """Those that `filters` will pad."""
        return [x for x in (self.exclude_seen and seen, self.exclude, self.candidates) if x]

    def filters(self, seen: Lists, rows: slice | NDArray[Any], device: torch.device) -> Filters:
        def padded(*lists: Lists | None) -> Tensor | None:
            parts = [x.pick(rows).padded() for x in lists if x]
            return torch.from_numpy(np.concatenate(parts, 1)).to(device) if parts else None

        return Filters(
            padded(self.exclude, seen if self.exclude_seen else None),
            None if self.available is None else self.available.to(device),
            padded(self.candidates),
        )


def listed(name: str, values: Any, of: str = "item ids") -> list[Any]:
    if hasattr(values, "columns"):
        raise TypeError(f"{name} must be a list of {of}, not a table: pass one of its columns")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of {of}, not {values!r}")
    return values.tolist() if isinstance(values, np.ndarray | Tensor) else list(values)


def moments(name: str, times: Any, count: int) -> NDArray[np.int64]:
    """One time for all `count`, or one for each."""
    times = times.tolist() if isinstance(times, Tensor) else times
    times = times[()] if isinstance(times, np.ndarray) else times  # a scalar, if it has no axis
    if isinstance(times, Mapping):
        raise TypeError(f"{name} must be a time or a list of times, not a mapping")
    if isinstance(times, str) or not isinstance(times, Iterable):
        return np.full(count, moment(name, times))
    found = [moment(name, time) for time in times]
    if len(found) != count:
        raise ValueError(f"{name} has {len(found)} times where {count} are needed")
    return np.array(found, np.int64)


def asking_times(at: Any, sessions: list[Any]) -> NDArray[np.int64]:
    return moments("at", _in_order("at", at, sessions, None), len(sessions))


def event_times(log: Sessions, given: Any) -> NDArray[np.int64]:
    if given is None:
        return np.full(log.events, NO_TIME) if log.times is None else log.times
    given = _in_order("times", given, log.session_ids.tolist(), None)
    rows = (
        list(given) if isinstance(given, np.ndarray) else listed("times", given, "lists of times")
    )
    if len(rows) != len(log):
        raise ValueError(f"times must have a list for each of {len(log)} sessions, not {len(rows)}")
    parts = [moments("times", *x) for x in zip(rows, log.lengths.tolist(), strict=True)]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _is_labelled(values: Any) -> bool:
    """A mapping, or a pandas Series."""
    return hasattr(values, "keys") and not hasattr(values, "columns")


def _in_order(name: str, values: Any, rows: list[Any], missing: Any) -> Any:
    """Values that are keyed by the rows' ids, as a list."""
    if not _is_labelled(values):
        return values
    values = dict(values.items())
    if strangers := values.keys() - set(rows):
        raise ValueError(
            f"{name} has the key {next(iter(strangers))!r}, which is not asked about: "
            "key it by what is, or pass a list in the same order"
        )
    if name == "candidates" and (absent := set(rows) - values.keys()):
        raise ValueError(f"candidates has no list for {next(iter(absent))!r}")
    return [values.get(row, missing) for row in rows]


def _lists(name: str, lists: Any, rows: list[Any], vocabulary: Vocabulary) -> Lists | None:
    if lists is None:
        return None
    lists = _in_order(name, lists, rows, ())
    lists = [listed(f"each entry of {name}", x) for x in listed(name, lists, "lists of item ids")]
    if len(lists) != len(rows):
        raise ValueError(
            f"{name} must have a list for each of {len(rows)} rows, not {len(lists)} lists"
        )
    return Lists.of(vocabulary.find(id_ for ids in lists for id_ in ids), list(map(len, lists)))


def _available(available: Any, vocabulary: Vocabulary) -> Tensor | None:
    if available is None:
        return None
    if isinstance(available, np.ndarray | Tensor) and available.dtype in (torch.bool, np.bool_):
        if available.shape != (len(vocabulary),):
            raise ValueError(
                f"available has shape {list(available.shape)}, but a mask needs an entry for each "
                f"of the model's {len(vocabulary):,} items: make it with rec.vocabulary.mask(ids)"
            )
        return available if isinstance(available, Tensor) else torch.from_numpy(np.array(available))
    by_id = isinstance(available, Mapping)
    if by_id or (_is_labelled(available) and available.dtype.kind == "b"):
        if not all(isinstance(flag, bool | np.bool_) for _, flag in available.items()):
            raise TypeError("available must map each item id to True or False")
        in_stock = [id_ for id_, flag in available.items() if flag]
        if by_id and available and not in_stock:  # only False: every item but these
            return torch.from_numpy(~vocabulary.mask(available))
        available = in_stock
    ids = listed("available", available)
    if len(ids) == len(vocabulary) > 2 and all(id_ in (0, 1) for id_ in ids):
        raise TypeError(
            "available holds only flags, not ids: a mask must be an array of dtype bool"
        )
    mask = vocabulary.mask(ids)
    if ids and not mask.any():
        warnings.warn("available names no item that the model knows", stacklevel=4)
    return torch.from_numpy(mask)


def checked_request(vocabulary: Vocabulary, rows: list[Any], k: int, options: Options) -> Request:
    """`rows` are the ids of what is asked about."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(
            f"unknown option {min(unknown)!r}: choose from {', '.join(Options.__annotations__)}"
        )
    exclude_seen, bias = options.get("exclude_seen", False), options.get("repeat_bias", 0.0)
    if not isinstance(exclude_seen, bool | np.bool_):
        raise TypeError(f"exclude_seen must be True or False, not {exclude_seen!r}")
    if not isinstance(bias, Real) or not math.fabs(bias) < 1e30:
        raise ValueError(f"repeat_bias must be a finite number, not {bias!r}")
    return Request(
        check_limit("k", min(check_count("k", k), len(vocabulary))),
        check_count("batch_size", options.get("batch_size", 1024)),
        bool(exclude_seen),
        float(bias),
        _lists("exclude", options.get("exclude"), rows, vocabulary),
        _available(options.get("available"), vocabulary),
        _lists("candidates", options.get("candidates"), rows, vocabulary),
    )
