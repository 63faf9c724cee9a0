"""Choosing the weights of a blend."""

import copy
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastrec.data import Sessions
from fastrec.evaluation import Cases, Sampling
from fastrec.metrics import metrics
from fastrec.models import Blend
from fastrec.ops._reference import best_among
from fastrec.ranker import fetched
from fastrec.recommender import Recommender
from fastrec.request import checked_request

MOST_MEMBERS, MOST_TRIED = 8, 120


def _mixtures(members: int) -> list[list[float]]:
    """An even grid of weights that sum to 1, the most equal first."""
    steps = max(n for n in range(1, 21) if math.comb(n + members - 1, n) <= MOST_TRIED)
    picks = itertools.combinations_with_replacement(range(members), steps)
    return sorted(([x.count(i) / steps for i in range(members)] for x in picks), key=max)


def _best_weights(rec: Recommender, cases: Cases, k: int, exclude_seen: bool) -> list[float]:
    model = rec.model
    assert isinstance(model, Blend)
    request = checked_request(rec.vocabulary, [], k, {"exclude_seen": exclude_seen})
    tried = _mixtures(len(model.members))
    ranks = np.full((len(tried), cases.test.events), np.inf)
    with rec._ranker.serving() as prepared:
        for events, batch, filters in cases.batches(model, request, prepared.device):
            batch, size = batch.to(prepared.device), cases.list_size(request)
            scores, items = model.member_scores(batch, size, filters, prepared.catalog)
            for row, weights in zip(ranks, tried, strict=True):
                best = best_among(scores @ scores.new_tensor(weights), items, size, filters)
                row[events] = cases.ranks(events, *fetched(*best), k)
    gains = [metrics(x[cases.modelled], cases.modelled < 0, k)[f"ndcg@{k}"] for x in ranks]
    return tried[int(np.argmax(gains))]


def blend(
    members: Sequence[Recommender],
    *,
    valid: Sessions | None = None,
    weights: Sequence[float] | None = None,
    k: int = 10,
    exclude_seen: bool = False,
    negatives: int | None = None,
    sampling: Sampling = "uniform",
    seed: int = 0,
) -> Recommender:
    """A recommender that interpolates the scores of copies of `members`, which share a catalog.

    Args:
        valid: a log that none has trained on. The weights with its best NDCG@k are chosen.
        weights: instead, one for each member.
        k, exclude_seen, negatives, sampling, seed: how `valid` is scored, as in `evaluate`.
    """
    if not isinstance(members, Sequence) or not all(isinstance(x, Recommender) for x in members):
        raise TypeError("members must be a list of recommenders, from fit or load")
    if not 2 <= len(members) <= MOST_MEMBERS:
        raise ValueError(f"a blend takes 2 to {MOST_MEMBERS} members, not {len(members)}")
    first = members[0]
    if any(x.vocabulary.ids != first.vocabulary.ids for x in members):
        raise ValueError("the members have different catalogs: fit or transfer them to one log")
    if (valid is None) == (weights is None):
        raise ValueError("give either valid=, to choose the weights on, or weights=")
    shares = np.ones(len(members)) if weights is None else np.asarray(weights, float)
    if shares.shape != (len(members),) or not (shares.min() >= 0 and 0 < shares.sum() < math.inf):
        raise ValueError(f"weights must be {len(members)} numbers of at least 0, not all 0")
    device = [*first.model.parameters(), *first.model.buffers()][0].device
    models = [copy.deepcopy(x.model).to(device) for x in members]
    model = Blend(len(first.vocabulary), models, (shares / shares.sum()).tolist()).eval()
    options = {"members": [[x.name, x.options] for x in members], "weights": model.weights}
    rec = Recommender("blend", options, model, first.vocabulary, first.counts)
    if valid is not None:
        cases = Cases(valid, rec.vocabulary, rec.counts, negatives, sampling, seed)
        model.weights[:] = _best_weights(rec, cases, k, exclude_seen)
    return rec
