"""A simulated shop, for demos and tests."""

import numpy as np

from fastrec.data.sessions import Sessions, offsets_of
from fastrec.data.vocabulary import Vocabulary

CATEGORIES = (
    "books",
    "garden",
    "kitchen",
    "music",
    "office",
    "pets",
    "shoes",
    "sports",
    "tools",
    "toys",
)
_DAY, _START = 86_400, 1_704_067_200  # 2024-01-01


def simulate_shop(
    sessions: int = 20_000, items: int = 2_000, days: int = 60, seed: int = 0
) -> Sessions:
    """A seeded click log with repeats, drifting popularity and item categories.

    Each click returns to an item of the session (25%), moves to one shelved near the last (40%),
    picks from the same category by that day's popularity (28%), or changes category (7%).
    `items` is rounded up to fill the categories evenly.
    """
    if min(sessions, items, days) < 1:
        raise ValueError("sessions, items and days must be at least 1")
    random, kinds = np.random.default_rng(seed), len(CATEGORIES)
    shelf = -(-items // kinds)
    drift = random.normal(0, 0.15, (days, kinds, shelf)).cumsum(0)
    appeal = np.exp(random.normal(0, 1.2, (kinds, shelf)) + drift).reshape(-1, shelf)
    # One rising array holds the distribution of every (day, category), each in its own unit range.
    ladder = (appeal / appeal.sum(1, keepdims=True)).cumsum()

    began = np.sort(random.integers(days * _DAY, size=sessions))
    lengths = 1 + random.geometric(0.25, sessions)
    offsets = offsets_of(lengths)
    clicks = np.zeros(offsets[-1], np.int64)
    for step in range(lengths.max()):
        live = np.flatnonzero(lengths > step)
        at, size = offsets[live] + step, len(live)
        move = random.choice(4, size, p=[0.25, 0.4, 0.28, 0.07]) if step else np.full(size, 3)
        last = clicks[at - 1]
        category = np.where(move == 3, random.integers(kinds, size=size), last // shelf)
        rung = began[live] // _DAY * kinds + category + random.random(size)
        popular = category * shelf + np.searchsorted(ladder, rung) % shelf
        near = category * shelf + (last + random.integers(1, 4, size)) % shelf
        again = clicks[at - np.minimum(random.geometric(0.5, size), step)]
        clicks[at] = np.choose(move, [again, near, popular, popular])
    waited = random.integers(5, 120, len(clicks)).cumsum()
    seconds = _START + (began - waited[offsets[:-1]]).repeat(lengths) + waited
    used, clicks = np.unique(clicks, return_inverse=True)
    ids = (f"{CATEGORIES[item // shelf]}-{item % shelf:03}" for item in used.tolist())
    return Sessions(clicks, offsets, Vocabulary(ids), times=seconds * 10**9)
