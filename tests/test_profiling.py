import json

import pytest

from fastrec.models import MODELS
from fastrec.profiling import breakdown, rivals
from fastrec.profiling.jobs import untrained

SIZE = rivals.Size(12, 40, 6, 4)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR")


@pytest.mark.parametrize("size", [SIZE, rivals.Size(1, 2, 2, 1)], ids=str)
@pytest.mark.parametrize("name", rivals.PAIRS)
def test_each_rival_computes_the_same(name, size):
    pair = rivals.checked_pair(name, size)
    assert pair.fastrec().shape == pair.plain().shape


def test_a_rival_that_differs_is_refused(monkeypatch):
    monkeypatch.setattr(rivals.F, "cross_entropy", lambda scores, _: scores.mean())
    with pytest.raises(RuntimeError, match="different results"):
        rivals.checked_pair("linear_cross_entropy", SIZE)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_profiled_and_left_as_it_was(name, tmp_path):
    rec = untrained(name, SIZE)
    before, jobs = rec.recommend([[0]]), breakdown(rec, SIZE, tmp_path / "trace.json", 0)
    assert ("training step" in jobs) == bool(list(rec.model.parameters()))
    assert 0 < sum(jobs["evaluation"]["parts"].values()) <= 1.001
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert rec.recommend([[0]]) == before
