"""Two ranks against one process."""

import json

import pytest

import fastrec
from tests.launch import torchrun
from tests.ranks import CHECKS


def test_data_parallel_and_sharded_work_agrees(tmp_path):
    torchrun(tmp_path, "-m", "tests.ranks")
    for rank in range(2):
        faults = json.loads((tmp_path / f"{rank}.json").read_text())
        assert faults == dict.fromkeys(CHECKS), list(faults.values())[-1]


def test_a_restarted_job_resumes(tmp_path):
    assert (
        torchrun(tmp_path, "-m", "tests.ranks", "restart", restarts=1).stdout.count("resumed") == 2
    )


def test_one_rank_writes_and_speaks(tmp_path):
    pytest.importorskip("duckdb")
    (tmp_path / "log.csv").write_text("session,item\n" + "1,a\n1,b\n2,b\n2,c\n" * 9)
    done = torchrun(tmp_path, "-m", "fastrec", "train", "log.csv", "-o", "m", "--epochs", 2)
    assert (done.stdout, done.stderr.count("read Sessions")) == ("saved m\n", 1)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["log.csv", "m"]
    assert len(fastrec.load(tmp_path / "m").history) == 2
