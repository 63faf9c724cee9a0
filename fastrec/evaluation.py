"""What `evaluate` asks of a model, under each protocol."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from fastrec.data import Batch, Batches, Sessions, Vocabulary
from fastrec.data.lists import MOST_PADDED, Lists, cuts
from fastrec.data.sessions import offsets_of
from fastrec.distributed import Ranks
from fastrec.metrics import intervals, metrics
from fastrec.models import Model
from fastrec.ops._checks import check_count, check_seed
from fastrec.ops._reference import Filters
from fastrec.options import check_choice, check_log
from fastrec.progress import progress_bar
from fastrec.ranker import Ranked, Ranker
from fastrec.request import Request, event_times

Sampling = Literal["uniform", "popularity"]
FEWEST_TIED = 20  # a list with more entries, all of one score, has no order
Events = NDArray[np.int64]  # places in the test log


class Cases:
    """The targets of a test log that a model can name.

    Attributes:
        modelled, cold: those with and without a known item before them.
        items: the model's index of each event's item, or -1.
    """

    def __init__(
        self,
        test: Sessions,
        vocabulary: Vocabulary,
        counts: NDArray[np.int64],
        negatives: int | None,
        sampling: Sampling,
        seed: int,
    ) -> None:
        check_log("the log to score", test)
        check_choice("sampling", sampling, get_args(Sampling))
        self.test, self.items = test, vocabulary.find(test.vocabulary.ids)[test.items]
        known, targets = self.items >= 0, test.is_target()
        self.unknown, self._known = int((targets & ~known).sum()), np.flatnonzero(known)
        self._seen = Sessions(
            self.items[known],
            offsets_of(test.count(known)),
            vocabulary,
            times=None if test.times is None else test.times[known],
            first_target=test.count(known & ~targets),
        )
        self.modelled = self._known[self._seen.is_target()]
        self.cold = self._known[targets[known] & ~self._seen.is_target()]
        if negatives is None and sampling != "uniform":
            raise ValueError("sampling says how to draw negatives, so it needs negatives=")
        self._negatives, seed = 0, check_seed(seed)
        if negatives is not None:
            self._negatives = min(check_count("negatives", negatives), len(vocabulary))
            self._weights = (
                counts.astype(float) if sampling == "popularity" else np.ones(len(counts))
            )
            self._totals = self._weights.cumsum()
        self._catalog = len(vocabulary)
        self._seeds = np.random.default_rng(seed).integers(2**63, size=test.events)

    def list_size(self, request: Request) -> int:
        return self._negatives + 1 if self._negatives else max(request.k, FEWEST_TIED) + 1

    def _sampled(self, events: Events, filters: Filters, device: torch.device) -> Filters:
        if not self._negatives:
            return filters
        from fastrec.data.rivals import draw_rivals  # loads numba

        offsets = self.test.offsets
        ends = offsets.searchsorted(events, "right")
        own = self.items, offsets[ends - 1], offsets[ends]
        drawn = draw_rivals(*own, self._seeds[events], self._weights, self._totals, self._negatives)
        candidates = np.concatenate([self.items[events, None], drawn], 1)
        return filters._replace(candidates=torch.from_numpy(candidates).to(device))

    def _most_rows(self, request: Request) -> int:
        return min(request.batch_size, MOST_PADDED // self.list_size(request) + 1)

    def cold_batches(self, request: Request) -> Iterator[tuple[Events, Filters]]:
        for part in cuts(len(self.cold), self._most_rows(request), ()):
            yield self.cold[part], self._sampled(self.cold[part], Filters(), torch.device("cpu"))

    def batches(
        self, model: Model, request: Request, device: torch.device
    ) -> Iterator[tuple[Events, Batch, Filters]]:
        """Each modelled target once, after its history. The filters are on `device`."""
        ordered = self._by_time if model.timed else self._by_session
        for events, batch, seen in ordered(model.window, request):
            filters = request.filters(seen, slice(None), device)
            yield events, batch, self._sampled(events, filters, device)

    def _by_session(self, window: int, request: Request) -> Iterator[tuple[Events, Batch, Lists]]:
        """A session's prefixes share its encoding."""
        left = self.modelled
        for batch in Batches(self._seen, request.batch_size, window=window, split=False):
            offsets, stop = batch.offsets.numpy(), batch.stop.numpy()
            seen = Lists(batch.items.numpy(), offsets[offsets.searchsorted(stop) - 1], stop)
            for part in cuts(len(stop), self._most_rows(request), request.lists(seen)):
                yield left[part], batch.rows(part), seen.pick(part)
            left = left[len(stop) :]

    def _by_time(self, window: int, request: Request) -> Iterator[tuple[Events, Batch, Lists]]:
        """Asked at each target's time. The targets of a period share its catalog."""
        log = self._seen
        times = event_times(log, None)
        stop = np.flatnonzero(log.is_target())
        stop = stop[times[stop].argsort(kind="stable")]
        start = log.offsets[log.offsets.searchsorted(stop, "right") - 1]
        seen = Lists(log.items.astype(np.int64), start, stop, times, times[stop])
        for part in cuts(len(stop), self._most_rows(request), request.lists(seen), seen):
            some = seen.pick(part)
            yield self._known[stop[part]], Batch.after(some.end_to_end(), window), some

    def ranks(
        self, events: Events, scores: NDArray[Any], lists: NDArray[np.int64], k: int
    ) -> NDArray[np.float64]:
        """Each target's place in its list, from 1, or infinity past k.

        Among sampled negatives, it takes a random place among those that it ties with. If a
        whole list ties, it takes a random place in the catalog.
        """
        hits = lists == self.items[events, None]
        ranks = hits.argmax(1) + 1
        if self._negatives:
            own = np.take_along_axis(scores, ranks[:, None] - 1, 1)
            tied = (scores == own).sum(1)
            ranks = 1 + (scores > own).sum(1) + self._seeds[events] % tied
        ranks = np.where(hits.any(1), ranks, np.inf)
        listed = (lists >= 0).sum(1)
        blank = (scores == scores[:, :1]).sum(1) == listed
        if not self._negatives and (blank := blank & (listed > 1)).any():
            whole = listed < lists.shape[1]  # it holds all that pass
            places = 1 + self._seeds[events] % np.where(whole, listed.clip(1), self._catalog)
            ranks = np.where(blank & (hits.any(1) | ~whole), places, ranks)
        return np.where(ranks <= k, ranks, np.inf)


def _seen_before(
    log: Sessions, items: NDArray[np.integer], asked: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """[events]: whether the item `asked` for an event is one of its session's earlier `items`."""
    owners = np.arange(len(log)).repeat(log.lengths) << 32
    pairs, first = np.unique(owners + items + 1, return_index=True)
    found = pairs.searchsorted(wanted := owners + asked + 1).clip(max=len(pairs) - 1)
    return (asked >= 0) & (pairs[found] == wanted) & (first[found] < np.arange(log.events))


def score(
    ranker: Ranker, cases: Cases, request: Request, k: int, distributed: bool, progress: bool
) -> dict[str, float]:
    """See `Recommender.evaluate`."""
    test, request = cases.test, request._replace(k=cases.list_size(request))
    places, leaders = np.zeros(test.events, np.int64), np.full(test.events, -1)
    listed = np.zeros(len(ranker.vocabulary) + 1, np.int64)

    def note(events: Events, ranked: Ranked) -> None:
        scores, lists = (np.broadcast_to(x, (len(events), x.shape[1])) for x in ranked)
        places[events] = np.nan_to_num(cases.ranks(events, scores, lists, k), posinf=0)
        leaders[events], listed[lists[:, :k]] = lists[:, 0], 1

    for events, filters in cases.cold_batches(request):
        note(events, ranker.popular(request.k, filters))
    with ranker.serving() as prepared:
        ranks = Ranks.join(prepared.device, distributed)
        if ranks.size > 1:
            ranks.agree({"the test log": test.checksum(), "k": k})
        with progress_bar(progress and ranks.rank == 0) as bar:
            task = bar.add_task("evaluating", total=len(cases.modelled))
            batches = cases.batches(prepared.model, request, prepared.device)
            for number, (events, batch, filters) in enumerate(batches):
                if number % ranks.size == ranks.rank:
                    note(events, prepared.next(batch, request, filters))
                bar.advance(task, len(events))
        places, leaders, listed = map(ranks.highest, (places, leaders, listed))
    targets = test.is_target()
    found, repeat = np.where(places, places, np.inf)[targets], test.is_repeat()[targets]
    sessions = np.arange(len(test)).repeat(test.lengths)[targets]
    return (
        metrics(found, repeat, k)
        | intervals(found, sessions, k)
        | {
            "repeat_ratio": float(repeat.mean()),
            "recommended_repeats": float(_seen_before(test, cases.items, leaders)[targets].mean()),
            "coverage": float(listed[:-1].mean()),
            "unknown_targets": cases.unknown,
            "exclude_seen": int(request.exclude_seen),
        }
    )
