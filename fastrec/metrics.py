"""Ranking metrics, from each target's place in its list: from 1, or infinity if it is in none."""

import numpy as np
from numpy.typing import NDArray


def _gains(ranks: NDArray[np.float64], k: int) -> dict[str, NDArray[np.float64]]:
    gains = {"recall": 1.0 * np.isfinite(ranks), "mrr": 1 / ranks, "ndcg": 1 / np.log2(ranks + 1)}
    return {f"{name}@{k}": x for name, x in gains.items()}


def _means(ranks: NDArray[np.float64], k: int) -> dict[str, float]:
    means = {name: float(x.mean()) if len(x) else np.nan for name, x in _gains(ranks, k).items()}
    return means | {"cases": len(ranks)}


def metrics(ranks: NDArray[np.float64], repeat: NDArray[np.bool_], k: int) -> dict[str, float]:
    """Recall, MRR and NDCG of all cases, of the repeat targets and of the new ones."""
    groups = {"": ranks, "repeat_": ranks[repeat], "new_": ranks[~repeat]}
    return {
        prefix + name: value
        for prefix, group in groups.items()
        for name, value in _means(group, k).items()
    }


def intervals(ranks: NDArray[np.float64], sessions: NDArray[np.int64], k: int) -> dict[str, float]:
    """Half-widths at 95%. The units are sessions, since their cases are not independent."""
    units, found = np.count_nonzero(np.bincount(sessions)), {}
    for name, gains in _gains(ranks, k).items():
        errors = np.bincount(sessions, gains - gains.mean())
        spread = np.sqrt(errors @ errors * units / (units - 1)) if units > 1 else np.nan
        found[f"{name}_ci"] = float(1.96 * spread / len(ranks))
    return found
