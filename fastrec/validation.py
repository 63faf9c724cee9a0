"""What a run trains on and what it validates on."""

from datetime import timedelta
from typing import NamedTuple

import numpy as np

from fastrec.data import Sessions
from fastrec.data.splitting import Split, held_out
from fastrec.options import check_log

Valid = Sessions | Split | bool | None
# By default a run validates if it has this many epochs and targets: less leaves nothing to stop.
LONG_RUN, LARGE_LOG = 10, 10_000
MOST_CASES, MOST_SHARE = 5000, 0.05


class Parts(NamedTuple):
    train: Sessions
    valid: Sessions | None = None
    last: Sessions | None = None  # to learn from once validation is over


def _some_last_events(log: Sessions, seed: int) -> np.ndarray:
    able = np.flatnonzero(log.lengths > log.first_target)
    count = min(len(able), MOST_CASES, max(int(MOST_SHARE * log.targets), 1))
    held = np.zeros(log.events, bool)
    held[log.offsets[1:][np.random.default_rng(seed).choice(able, count, replace=False)] - 1] = True
    return held


def parts_of(log: Sessions, valid: Valid, epochs: int, seed: int) -> Parts:
    """See `fit`."""
    if valid is None:
        valid = epochs >= LONG_RUN and log.targets >= LARGE_LOG
    if valid is False:
        return Parts(log)
    if not isinstance(valid, str | float | int | timedelta):
        check_log("valid", valid)
        return Parts(log, valid)
    held = _some_last_events(log, seed) if valid is True else held_out(log, valid)
    train, own = log.hold_out(held, whole_vocabulary=True)
    check_log(f"what valid={valid!r} leaves to train on", train)
    check_log(f"what valid={valid!r} holds out", own)
    return Parts(train, own, own)
