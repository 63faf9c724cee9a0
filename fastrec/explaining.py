"""Reading an explanation off the pass that makes a recommendation."""

from typing import Any

import numpy as np
import torch

from fastrec.data import Batch, Id
from fastrec.data.lists import Lists
from fastrec.explanation import Explanation, Intent, Reason, Step
from fastrec.ops import Graph
from fastrec.ops._reference import Filters
from fastrec.ranker import Ranked, Ranker, fetched
from fastrec.request import Request


def _paths(graph: Graph, sources: dict[int, float], hops: int) -> dict[int, list[int]]:
    """To each node in reach, the shortest path from a source that carries most of its strength."""
    strengths, offsets, neighbours = (x.cpu() for x in graph)
    best = {node: (strength, [node]) for node, strength in sources.items()}
    rim = dict(best)
    for _ in range(hops):
        reached: dict[int, tuple[float, list[int]]] = {}
        for node, (strength, path) in rim.items():
            own = slice(offsets[node], offsets[node + 1])
            for other, weight in zip(
                neighbours[own].tolist(), strengths[own].tolist(), strict=True
            ):
                if other not in best and strength * weight > reached.get(other, (-1,))[0]:
                    reached[other] = strength * weight, [*path, other]
        best, rim = best | reached, reached
    return {node: path for node, (_, path) in best.items()}


def _last(intents: Any) -> dict[int, float]:
    pairs = zip(intents.concepts[-1].tolist(), intents.strengths()[-1].tolist(), strict=True)
    return {concept: strength for concept, strength in pairs if concept >= 0}


def explain(ranker: Ranker, session: list[Id], request: Request) -> Explanation:
    vocabulary, readings = ranker.vocabulary, []
    found = vocabulary.find(session)
    seen = Lists.of(known := found[found >= 0], [len(known)])
    with ranker.serving() as prepared:
        model: Any = prepared.model
        if not hasattr(model, "explain"):
            raise ValueError(
                f"explain needs intents, as 'isrec' has: {type(model).__name__} has none"
            )
        newest = known[-model.window :].astype(np.int64)

        def rank(_: Lists, filters: Filters) -> Ranked:
            batch = Batch.after(Lists.of(newest, [len(newest)]), model.window)
            stop = torch.arange(1, len(newest) + 1)
            every_prefix = batch._replace(start=torch.zeros_like(stop), stop=stop)
            queries, reading = model.explain(every_prefix.to(prepared.device))
            readings.append(reading)
            return fetched(*prepared.catalog.topk(queries[-1:], request.k, **filters._asdict()))

        out = ranker.serve(rank, request, seen, seen, prepared.device, [0], [0])
        steps, predicted, strengths, names = [], [], {}, model.names
        for _, active, moved in readings:
            for item, row in zip(vocabulary.take(newest), active.concepts.tolist(), strict=True):
                steps.append(Step(item, [names[x] for x in row]))
            strengths, paths = _last(moved), {x: [x] for x in _last(active)}
            if model.transition:
                paths = _paths(model.transition.graph, _last(active), len(model.transition.weights))
            strengths = dict(sorted(strengths.items(), key=lambda pair: -pair[1]))
            predicted = [
                Intent(names[x], y, [names[z] for z in paths[x]]) for x, y in strengths.items()
            ]
        carried = model.carried[vocabulary.find(out.items[0])].tolist()
    reasons = [
        Reason(item, score, [names[x] for x in strengths if x in own])
        for item, score, own in zip(out.items[0], out.scores[0], carried, strict=True)
    ]
    unknown = [id_ for id_, index in zip(session, found, strict=True) if index < 0]
    return Explanation(steps, predicted, reasons, unknown)
