"""A trained model with its item ids: recommend, evaluate, save and load."""

import copy
import os
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from fastrec import storage
from fastrec.data import Batch, Id, Sessions, Vocabulary
from fastrec.data.lists import Lists, cuts
from fastrec.data.moments import Time
from fastrec.data.sessions import check_sessions
from fastrec.evaluation import Cases, Sampling, score
from fastrec.explaining import explain
from fastrec.explanation import Explanation
from fastrec.live import Live
from fastrec.models import Model, build
from fastrec.options import check_device
from fastrec.ranker import Ranker
from fastrec.recommendations import Recommendations
from fastrec.request import At, EachRow, Options, asking_times, checked_request, event_times, listed

Asked = Iterable[Iterable[Id]] | Sessions


class Recommender:
    """What `fit` and `load` return.

    Attributes:
        model: a plain `torch.nn.Module`. Its item i is `vocabulary.ids[i]`.
        name, options: the model's name and the arguments that built it.
        counts: how often each item occurred in training.
        recipe: the training options, which `fit` takes up to go on from this model.
        history: for each epoch, its loss, seconds and any validation metrics.
    """

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        model: Model,
        vocabulary: Vocabulary,
        counts: NDArray[np.int64],
    ) -> None:
        self.name, self.options, self.vocabulary, self.counts = name, options, vocabulary, counts
        self.model = model
        self._ranker = Ranker(model, vocabulary, counts)
        self.history: list[dict[str, float]] = []
        self.recipe: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Recommender({self.name!r}, {len(self.vocabulary):,} items)"

    def __copy__(self) -> "Recommender":
        model = copy.deepcopy(self.model) if self.model.itemless else self.model  # for `update`
        twin = Recommender(self.name, self.options, model, self.vocabulary, self.counts)
        twin.history, twin.recipe = self.history, self.recipe
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "vocabulary", "counts") and hasattr(self, "_ranker"):
            self._ranker.refresh(**{name: value})
        super().__setattr__(name, value)

    def refresh(self) -> None:
        """Drops what was derived from the weights.

        Needed only after writing part of a weight through `.data`, NumPy or inference mode.
        """
        self._ranker.refresh()

    def _histories(
        self, sessions: Asked, times: Iterable[Iterable[Time]] | None = None, at: At = None
    ) -> tuple[Sessions, Lists]:
        log = sessions if isinstance(sessions, Sessions) else Sessions.from_lists(sessions)
        items = self.vocabulary.find(log.vocabulary.ids)[log.items]
        histories = Lists.of(items[known := items >= 0], log.count(known))
        if not self.model.timed:
            return log, histories
        return log, histories._replace(
            times=event_times(log, times)[known], at=asking_times(at, log.session_ids.tolist())
        )

    def recommend(
        self,
        sessions: Asked,
        k: int = 20,
        *,
        times: Iterable[Iterable[Time]] | None = None,
        at: At = None,
        **options: Unpack[Options],
    ) -> Recommendations:
        """The k likeliest next items of each session, in the user's own ids.

        Unknown items are skipped, and a session with no known item gets the most popular ones,
        scored by the log of their share of training events. Filters change no score, and a list is
        shorter if fewer than k items pass them.

        Args:
            times, at: for PrepRec, the time of each event and that of asking (one, or one for
                each session). By default a `Sessions`' own times, and else the training log's end.
            exclude_seen: never list an item of the session itself.
            exclude: for each session, in order or by its id, ids that it must not get.
            available: the ids that may be listed at all, `vocabulary.mask(ids)` of them, or a
                mapping from id to True or False.
            candidates: for each session, the only ids that it may get.
            repeat_bias: added to the logit of repeating. Below 0, the model explores more.
            batch_size: sessions at a time, by default 1,024.
        """
        log, histories = self._histories(sessions, times, at)
        names = log.session_ids.tolist()
        request = checked_request(self.vocabulary, names, k, options)
        with self._ranker.serving() as prepared:
            return self._ranker.serve(
                lambda some, filters: prepared.after(some, request, filters),
                request,
                histories,
                histories,
                prepared.device,
                names,
                (log.lengths - histories.lengths).tolist(),
            )

    def explain(
        self,
        session: Iterable[Id],
        k: int = 10,
        *,
        exclude_seen: bool = False,
        exclude: Iterable[Id] | None = None,
        available: Any = None,
        candidates: Iterable[Id] | None = None,
    ) -> Explanation:
        """For ISRec: one session's list, with the intents of the very pass that made it.

        The filters are those of `recommend`, for this one session.
        """
        exclude_rows, candidate_rows = (None if x is None else [x] for x in (exclude, candidates))
        options = Options(
            exclude_seen=exclude_seen,
            exclude=exclude_rows,
            available=available,
            candidates=candidate_rows,
        )
        request = checked_request(self.vocabulary, [0], k, options)
        return explain(self._ranker, listed("session", session), request)

    def live(self, capacity: int = 100_000) -> Live:
        """A store of up to `capacity` sessions, where a click costs one step of the encoder."""
        return Live(self._ranker, capacity)

    def similar_items(
        self,
        items: Iterable[Id],
        k: int = 20,
        *,
        exclude: EachRow | None = None,
        available: Any = None,
        candidates: EachRow | None = None,
    ) -> Recommendations:
        """For each item, the k others whose vectors have the highest cosine with its own.

        The filters are those of `recommend`. An unknown item gets the most popular ones.
        """
        ids = listed("items", items)
        found = self.vocabulary.find(ids)
        asked = Lists.of(found[found >= 0], found >= 0)
        options = Options(exclude=exclude, available=available, candidates=candidates)
        request = checked_request(self.vocabulary, ids, k, options)._replace(exclude_seen=True)
        with self._ranker.serving() as prepared:
            return self._ranker.serve(
                lambda some, filters: prepared.similar(some, request.k, filters),
                request,
                asked,
                asked,
                prepared.device,
                ids,
                (1 - asked.lengths).tolist(),
            )

    def item_vectors(self) -> tuple[list[Id], NDArray[np.float32]]:
        """The ids and a copy of their vectors [items, D], for an index of the user's own."""
        vectors = self.model.item_vectors().detach().to("cpu", torch.float32, copy=True)
        return list(self.vocabulary.ids), vectors.numpy()

    def session_vectors(
        self, sessions: Asked, *, times: Iterable[Iterable[Time]] | None = None
    ) -> NDArray[np.float32]:
        """[sessions, D]: queries that score `item_vectors` by inner product.

        RepeatNet's are those of its explore decoder. A session with no known item gets zeros.
        """
        log, histories = self._histories(sessions, times)
        rows = np.flatnonzero(histories.lengths)
        histories = histories.pick(rows)
        with self._ranker.serving() as prepared:
            vectors = np.zeros((len(log), prepared.width), np.float32)
            for part in cuts(len(rows), 1024, (), histories):
                batch = Batch.after(histories.pick(part), self.model.window).to(prepared.device)
                queries = self.model.queries(batch, prepared.catalog)
                vectors[rows[part]] = queries.float().numpy(force=True)
        return vectors

    def evaluate(
        self,
        test: Sessions,
        k: int = 20,
        *,
        exclude_seen: bool = False,
        repeat_bias: float = 0.0,
        negatives: int | None = None,
        sampling: Sampling = "uniform",
        seed: int = 0,
        batch_size: int = 1024,
        distributed: bool = False,
        progress: bool = False,
    ) -> dict[str, float]:
        """Scores the list that `recommend` serves for every prefix of each test session.

        Args:
            negatives: rank each target only against this many items, none of its session's own.
            sampling, seed: how those are drawn: "uniform" or by "popularity" in training.
            distributed: under `torchrun`, share the cases among the ranks. All must call.

        Returns:
            "recall@k", "mrr@k" and "ndcg@k" (0..1) and "cases". The same with "repeat_" and
            "new_" in front, for targets that do and do not occur earlier in their session.
            "unknown_targets" counts those that the model cannot name, which are misses.
            "exclude_seen" is 1 if that option was on, which makes every repeat target a miss.
            "recall@k_ci" and so on are the half-widths of 95% intervals. "repeat_ratio" is the
            share of repeat targets, "recommended_repeats" that of lists led by an item of their
            session, and "coverage" that of the catalog which some list holds.
        """
        options = Options(exclude_seen=exclude_seen, repeat_bias=repeat_bias, batch_size=batch_size)
        request = checked_request(self.vocabulary, [], k, options)
        cases = Cases(test, self.vocabulary, self.counts, negatives, sampling, seed)
        return score(self._ranker, cases, request, k, distributed, progress)

    def _check_itemless(self, call: str, log: Sessions) -> None:
        check_sessions(f"the log of {call}", log)
        if not self.model.itemless:
            raise ValueError(
                f"{call} needs a model with no weights for particular items, such as 'preprec', "
                f"but this is {self.name!r}"
            )

    def transfer(self, log: Sessions) -> "Recommender":
        """A recommender for the catalog of another log, with these weights and no training."""
        self._check_itemless("transfer", log)
        model = copy.deepcopy(self.model)
        model.observe(log)
        return Recommender(self.name, self.options, model, log.vocabulary, log.item_counts())

    def update(self, log: Sessions) -> None:
        """Takes in more events, never-seen items included, with no training.

        Items keep their indices. The history that a split's test part carries is not counted again.
        No other thread may be serving meanwhile.
        """
        self._check_itemless("update", log)
        log = log.extending(self.vocabulary)
        self.model.observe(log, more=True)
        self.counts, self.vocabulary = log.added_to(self.counts), log.vocabulary

    def stored(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """What a file holds: tensors and plain data."""
        tensors = {f"model.{name}": x for name, x in self.model.state_dict().items()}
        record = {
            "model": self.name,
            "options": self.options,
            "recipe": self.recipe,
            "items": self.vocabulary.ids,
            "history": self.history,
        }
        return tensors | {"counts": torch.from_numpy(self.counts)}, record

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights, ids and settings to one file, which `fastrec.load` reads."""
        storage.write(path, *self.stored())


def load(path: str | os.PathLike[str], *, device: str | torch.device | None = None) -> Recommender:
    """Reads a saved recommender onto `device`: by default a GPU if there is one."""
    device = check_device(device)
    tensors, record = storage.read(path)
    name, options, ids = record["model"], record["options"], record["items"]
    counts = tensors.pop("counts").numpy()
    with torch.random.fork_rng([]):
        model = build(name, len(ids), options)
    model.load_state_dict(storage.section(tensors, "model"), assign=True)
    rec = Recommender(name, options, model.to(device).eval(), Vocabulary(ids), counts)
    rec.history, rec.recipe = record["history"], record.get("recipe", {})
    return rec
