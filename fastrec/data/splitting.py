"""Which events of a log a split holds out."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from fastrec.data.sessions import Sessions

Split = str | float | timedelta  # "last", a period such as "7d", or a share
_UNITS = {
    "seconds": "s|secs?|seconds?",
    "minutes": "m|mins?|minutes?",
    "hours": "h|hours?",
    "days": "d|days?",
    "weeks": "w|weeks?",
}


def nanoseconds(period: str | timedelta) -> int:
    if isinstance(period, timedelta):
        return period // timedelta(microseconds=1) * 1000
    for unit, spellings in _UNITS.items():
        match = re.fullmatch(rf"(\d+(?:\.\d+)?) *({spellings})", str(period).strip().lower())
        if match and not str(period).strip().endswith("M"):  # which may mean months
            return nanoseconds(timedelta(**{unit: float(match[1])}))
    raise ValueError(f"period must be like '7d', in one of s, min, h, d, w; not {period!r}")


def times_of(log: "Sessions", job: str, instead: str = "") -> NDArray[np.int64]:
    if log.times is None:
        raise ValueError(
            f"there are no timestamps for {job}: name their column with time= (--time){instead}"
        )
    return log.times


def _last_share(log: "Sessions", share: float) -> NDArray[np.bool_]:
    if not 0 < share < 1:
        raise ValueError(f"a share to hold out must lie between 0 and 1, not {share}")
    place = min(int((1 - share) * log.events), log.events - 1)
    if log.times is None:
        first = log.offsets[max(int(log.offsets.searchsorted(place, "right")) - 1, 1)]
        return np.arange(log.events) >= first
    cut = np.partition(log.times, place)[place]
    return log.times >= cut if cut > log.times.min() else log.times > cut


def held_out(log: "Sessions", split: Split) -> NDArray[np.bool_]:
    """[events]: each session's last, or the log's newest: without times, its last sessions."""
    if log.events == 0:
        raise ValueError("the log is empty")
    if split == "last":
        held = np.zeros(log.events, bool)
        held[log.offsets[1:][log.lengths > 1] - 1] = True
        return held
    if isinstance(split, int | float) or re.fullmatch(r"0?\.\d+", str(split)):
        held = _last_share(log, float(str(split)))
    else:
        period = nanoseconds(split)
        times = times_of(log, "a split by time", ", or use leave_last_out()")
        held = times > int(times.max()) - period
    if held.all() or not held.any():
        span = f"{len(log):,} sessions" if log.span is None else log.span
        raise ValueError(f"the period {split!r} leaves one part empty: the log spans {span}")
    return held
