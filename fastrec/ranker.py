"""From histories to filtered lists of ids: what `recommend`, `live` and `evaluate` share."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrec import ops
from fastrec.data import Batch, Vocabulary
from fastrec.data.lists import Lists, cuts
from fastrec.models import Model
from fastrec.models.base import most_popular
from fastrec.ops._reference import Filters
from fastrec.ops._watch import Watch, weights_of
from fastrec.recommendations import Recommendations
from fastrec.request import Request

Ranked = tuple[NDArray[Any], NDArray[np.int64]]  # scores and items, [rows, k]
_CPU = torch.device("cpu")


class Prepared:
    """What is derived from a model's weights, for as long as they do not change."""

    def __init__(self, model: Model) -> None:
        weights = weights_of(model)
        self.model, self.device, self.window = model, weights[0].device, model.window
        self.watch = Watch(weights, sample=True)
        self.catalog = model.prepare()

    def is_stale(self) -> bool:
        return self.window != self.model.window or self.watch.changed(weights_of(self.model))

    @cached_property
    def width(self) -> int:
        return self.model.item_vectors().shape[1]

    @cached_property
    def _directions(self) -> tuple[Tensor, ops.CatalogIndex]:
        directions = self.model.item_directions()
        return directions, ops.CatalogIndex(directions)

    def similar(self, items: Lists, k: int, filters: Filters) -> Ranked:
        directions, index = self._directions
        queries = directions[torch.from_numpy(items.values[items.start])]
        return fetched(*index.topk(queries, k, **filters._asdict()))

    def next(
        self, batch: Batch, request: Request, filters: Filters, states: Tensor | None = None
    ) -> Ranked:
        best = self.model.topk(
            batch.to(self.device),
            request.k,
            filters=filters,
            repeat_bias=request.repeat_bias,
            catalog=self.catalog,
            states=states,
        )
        return fetched(*best)

    def after(
        self, histories: Lists, request: Request, filters: Filters, states: Tensor | None = None
    ) -> Ranked:
        """`states` has a row for each of the histories' values."""
        if states is not None:
            states = states[histories.start[0] : histories.stop[-1]]
        return self.next(Batch.after(histories, self.model.window), request, filters, states)


def fetched(scores: Tensor, items: Tensor) -> Ranked:
    ranked = scores.numpy(force=True), items.numpy(force=True)
    if np.isnan(ranked[0]).any():
        raise FloatingPointError("the model gives NaN scores: its weights are not finite")
    return ranked


class Ranker:
    def __init__(self, model: Model, vocabulary: Vocabulary, counts: NDArray[np.int64]) -> None:
        self.model, self.vocabulary, self.counts = model, vocabulary, counts
        self._lock, self._users = threading.Lock(), 0
        self._prepared: Prepared | None = None
        self._paused: list[Model] = []  # were in training mode

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranker, (self.model, self.vocabulary, self.counts)

    def refresh(self, **replaced: Any) -> None:
        """Drops what was derived. Requests in flight finish with what they have."""
        with self._lock:
            vars(self).update(replaced, _prepared=None)
            vars(self).pop("_log_shares", None)

    @contextlib.contextmanager
    def serving(self) -> Iterator[Prepared]:
        """Holds the model in evaluation mode while any thread is inside."""
        try:
            with torch.inference_mode():
                with self._lock:
                    self._users += 1
                    if self.model.training:
                        self._paused.append(self.model.eval())
                    if self._prepared is None or self._prepared.is_stale():
                        self._prepared = None  # frees the old before the new is made
                        self._prepared = Prepared(self.model)
                    prepared = self._prepared
                yield prepared
        finally:
            with self._lock:
                self._users -= 1
                while self._paused and not self._users:
                    self._paused.pop().train()

    @cached_property
    def _log_shares(self) -> Tensor:
        """An item that never occurred counts as half an event, so that it can be listed."""
        return torch.from_numpy(self.counts.clip(0.5) / self.counts.sum()).log().float()[:, None]

    def popular(self, k: int, filters: Filters) -> Ranked:
        return fetched(*most_popular(self._log_shares, k, filters))

    def serve(
        self,
        rank: Callable[[Lists, Filters], Ranked],
        request: Request,
        histories: Lists,
        seen: Lists,
        device: torch.device,
        sessions: list[Any],
        unknown: list[int],
    ) -> Recommendations:
        """The histories lie end to end. They go to `rank`, but empty ones get popular items."""
        empty, lists = histories.lengths == 0, request.lists(seen)
        scores = np.empty((len(empty), request.k))
        items = np.empty(scores.shape, np.int64)
        for part in cuts(len(empty), request.batch_size, lists, histories):
            if len(rows := part.start + np.flatnonzero(~empty[part])):
                filters = request.filters(seen, rows, device)
                scores[rows], items[rows] = rank(histories.pick(rows), filters)
            if len(rows := part.start + np.flatnonzero(empty[part])):
                filters = request._replace(exclude_seen=False).filters(seen, rows, _CPU)
                scores[rows], items[rows] = self.popular(request.k, filters)
        ids, values = self.vocabulary.take(items).tolist(), scores.tolist()
        for row in np.flatnonzero(items[:, -1] < 0).tolist():
            length = (items[row] >= 0).sum()
            del ids[row][length:], values[row][length:]
        return Recommendations(ids, values, unknown, empty.tolist(), sessions)
