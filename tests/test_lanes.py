"""Session-parallel batches and their negatives."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from fastrec import Sessions
from fastrec.data import Batches, Lanes, Vocabulary, lanes, simulate_shop


def numbered(lengths, **columns):
    """A log in which event i is of item i."""
    items = range(sum(lengths))
    return Sessions(items, np.cumsum([0, *lengths]), Vocabulary(items), **columns)


def walked(steps):
    """The sessions as the lanes tell them, in the order in which they start."""
    sessions, running = [], {}
    for step in steps:
        for item, target, lane, reset in zip(*(x.tolist() for x in step[:4]), strict=True):
            if reset:
                sessions.append([item])
                running[lane] = sessions[-1]
            assert running[lane][-1] == item
            running[lane].append(target)
    return sessions


@given(st.lists(st.integers(0, 7), max_size=30), st.integers(1, 9), st.none() | st.integers(0, 9))
@example([3, 2], 100, None)
@example([1, 1], 2, None)
@example([2, 5, 1, 3], 10**12, 0)
def test_every_pair_comes_once_and_no_state_crosses_sessions(lengths, width, seed):
    log = numbered(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "BLOCK_ENTRIES", 20)
        steps = list(Lanes(log, width, seed=seed, negatives=2))
    expected = [x for x in log.to_dict().values() if len(x) > 1]
    assert (walked(steps) if seed is None else sorted(walked(steps))) == expected
    widths = [len(step.lane) for step in steps]
    assert sum(widths) == log.events - np.count_nonzero(lengths)
    assert widths == sorted(widths, reverse=True)
    assert widths[:1] == [min(width, len(expected))][: len(expected)]
    narrow = [step for step in steps if len(step.lane) < widths[0]]
    assert not any(step.reset.any() for step in narrow[1:])  # no lane idles while sessions wait


def test_sessions_come_by_their_first_events_or_shuffled():
    log = numbered([2, 3, 2, 0], times=[5, 6, 1, 2, 9, 1, 3])
    assert walked(Lanes(log, 1)) == [[2, 3, 4], [5, 6], [0, 1]]
    orders = [walked(Lanes(numbered([2] * 30), 4, seed=seed)) for seed in (1, 1, 2)]
    assert orders[0] == orders[1] != orders[2]


def test_history_is_fed_but_is_no_target():
    steps = list(Lanes(numbered([4, 2], first_target=[3, 2]), 2))
    assert [(x.items.item(), x.target.item()) for x in steps] == [(0, -100), (1, -100), (2, 3)]


@pytest.mark.parametrize("alpha", [0, 0.5, 1, 500])
def test_negatives_follow_popularity_and_log_q_says_so(alpha):
    counts = np.array([40, 0, 1, 10, 3, 6])
    log = Sessions(np.arange(6).repeat(counts), [0, 60], Vocabulary(range(6)))
    steps = list(Lanes(log, negatives=5000, alpha=alpha, seed=0))
    drawn = torch.stack([step.negatives for step in steps])
    assert len(drawn.unique(dim=0)) == (1 if alpha == 500 else 59)
    shares = (counts / 40) ** alpha / ((counts / 40) ** alpha).sum()
    errors = np.bincount(drawn.flatten(), minlength=6) / drawn.numel() - shares
    assert (abs(errors) <= 4 * np.sqrt(shares / drawn.numel())).all()
    logs, step = np.log(counts.clip(1)), steps[45]
    expected = [logs[step.target.item()], *alpha * logs[step.negatives.numpy()]]
    assert step.log_q.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", [Lanes, Batches])
def test_without_a_seed_torch_gives_the_negatives(kind):
    log, drawn = simulate_shop(100, 50), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append([x.negatives.tolist() for x in kind(log, 32, negatives=9)])
    assert drawn[0] == drawn[1] != drawn[2]
    assert drawn[0][0] != drawn[0][1]


@pytest.mark.parametrize("change", [{"lanes": 0}, {"negatives": -1}, {"alpha": -1}, {"seed": -1}])
def test_errors_name_the_cause(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Lanes(numbered([2]), **change)
