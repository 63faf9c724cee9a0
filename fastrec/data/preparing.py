"""From a raw log to sessions to train and test on. Each step counts what it drops in `report`."""

from datetime import timedelta

import numpy as np

from fastrec.data.sessions import Sessions, check_sessions, offsets_of
from fastrec.data.splitting import Split, held_out, nanoseconds, times_of
from fastrec.ops._checks import check_count


def cut_sessions(log: Sessions, gap: str | timedelta) -> Sessions:
    """Starts a new session after each idle time longer than `gap`, such as "30min".

    Those of user u are named "u#1", "u#2" and so on.
    """
    times, starts = times_of(log, "cutting sessions"), ~log.is_from(np.ones(len(log), np.int64))
    starts[1:] |= np.diff(times) > nanoseconds(gap)
    counts, offsets = log.count(starts), np.append(np.flatnonzero(starts), log.events)
    numbers = np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts) + 1
    pairs = zip(log.session_ids.repeat(counts).tolist(), numbers.tolist(), strict=True)
    names = np.fromiter((f"{user}#{number}" for user, number in pairs), object, len(numbers))
    cut = Sessions(log.items, offsets, log.vocabulary, names, times)
    cut.first_target = cut.count(~log.is_target()).clip(min=1)
    cut.carried = cut.count(~log.is_from(log.carried))
    cut.report = (
        *log.report,
        f"cut {len(log):,} histories into {len(cut):,} sessions at gaps over {gap}",
    )
    return cut


def merge_repeats(log: Sessions) -> Sessions:
    """Keeps only the first of each run of one item in a session."""
    again = log.is_from(np.ones(len(log), np.int64))
    again[1:] &= log.items[1:] == log.items[:-1]
    return log.select(~again, note=f"merged {again.sum():,} immediate repeats")


def drop_rare(log: Sessions, min_item_count: int = 5, min_length: int = 2) -> Sessions:
    """Drops rare items and short sessions, again and again until none is left.

    It counts the whole log that it is given, so split first.
    """
    least = check_count("min_item_count", min_item_count), check_count("min_length", min_length)
    keep, left = np.ones(log.events, bool), -1
    while left != (left := keep.sum()):
        keep &= (np.bincount(log.items[keep], minlength=len(log.vocabulary)) >= least[0])[log.items]
        keep &= (log.count(keep) >= least[1]).repeat(log.lengths)
    rule = f"items with under {least[0]} events, and sessions with under {least[1]}"
    if not left:
        raise ValueError(f"nothing is left after dropping {rule}")
    return log.select(keep, note=f"dropped {log.events - left:,} events of {rule}")


def prepare(
    log: Sessions,
    split: Split | None = 0.1,
    *,
    gap: str | timedelta | None = None,
    merge: bool = False,
    min_item_count: int = 1,
    min_length: int = 1,
) -> tuple[Sessions, Sessions | None]:
    """(train, test), by the steps above in the order that lets nothing of test reach train.

    Args:
        split: what test is: a last period such as "7d", the newest share of the events, "last"
            for each session's last event, or None.
        gap, merge: for `cut_sessions` and `merge_repeats`.
        min_item_count, min_length: for `drop_rare`, on train alone. A test target that it drops
            from the catalog counts as a miss.
    """
    check_sessions("the log", log)
    log = log if gap is None else cut_sessions(log, gap)
    log = merge_repeats(log) if merge else log
    train, test = (log, None) if split is None else log.hold_out(held_out(log, split))
    if (min_item_count, min_length) != (1, 1):
        train = drop_rare(train, min_item_count, min_length)
    return train, test
