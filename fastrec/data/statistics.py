"""What a log is like."""

from typing import Any

import numpy as np

from fastrec.data.sessions import Sessions, check_sessions

WORTH_REPEATING = 0.02  # the repeat ratio from which a model of repeats is worth trying


def stats(log: Sessions) -> dict[str, Any]:
    """Size, lengths, time span, popularity skew and repeats, as plain data.

    "repeat_ratio" is the share of targets that occur earlier in their session, and
    "top_1_percent" the share of events that the commonest 1% of the items have.
    """
    check_sessions("the log", log)
    if log.events == 0:
        raise ValueError("the log is empty")
    counts, targets, lengths = np.sort(log.item_counts()), log.is_target(), log.lengths
    items, cases = len(counts), max(log.targets, 1)
    ends = (None, None) if log.times is None else (log.times.min(), log.times.max())
    first, last = (x if x is None else str(np.datetime64(int(x) // 10**9, "s")) for x in ends)
    return {
        "events": log.events,
        "sessions": len(log),
        "items": items,
        "targets": log.targets,
        "mean_length": float(lengths.mean()),
        "median_length": float(np.median(lengths)),
        "p99_length": float(np.quantile(lengths, 0.99)),
        "max_length": int(lengths.max()),
        "single_event_sessions": int((lengths == 1).sum()),
        "first_time": first,
        "last_time": last,
        "days": None if log.span is None else log.span.total_seconds() / 86_400,
        "top_1_percent": float(counts[-max(items // 100, 1) :].sum() / log.events),
        "gini": float(counts @ np.arange(1.0 - items, items, 2) / (items * log.events)),
        "items_seen_once": int((counts == 1).sum()),
        "repeat_ratio": float((log.is_repeat() & targets).sum() / cases),
        "immediate_repeat_ratio": float(
            ((log.items[1:] == log.items[:-1]) & targets[1:]).sum() / cases
        ),
    }
