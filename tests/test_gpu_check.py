"""The parts of `make gpu-check` that need no GPU."""

import ast
import json

import pytest

pytest.importorskip("triton")

from benchmarks import gpu_check, harness, tile_search


def test_stages_end_within_ten_minutes():
    build_seconds, kill_seconds = 30, 3
    assert build_seconds + sum(x + kill_seconds for x in gpu_check.TIMEOUTS.values()) < 600


def test_rows_survive_a_stage_that_times_out(monkeypatch, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    worker = "import time; print('a warning'); print('{\"B\": 1}'); time.sleep(60)"
    (tmp_path / "benchmarks" / "gpu_check.py").write_text(worker)
    (tmp_path / "benchmarks" / "__init__.py").touch()
    for module in (gpu_check, harness):
        monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.setitem(gpu_check.TIMEOUTS, "loss", 4)
    gpu_check.run_stage("loss")
    results = json.loads((tmp_path / "benchmarks/results/gpu-loss.json").read_text())["results"]
    assert results["rows"] == [{"B": 1}]
    assert (results["exit_code"], results["output"]) == (124, ["a warning"])


def test_recommended_table_ranks_by_relative_time_over_workloads():
    workload = {"kernel": "loss_forward", "operands": "half"}
    rows = [
        workload | {"width": 100, "ms": {"(1, 0)": 1.0, "(2, 0)": 2.0, "(3, 0)": 1.0}},
        workload | {"width": 128, "ms": {"(1, 0)": 12.0, "(2, 0)": 10.0}},
    ]
    table = ast.literal_eval(f"{{{tile_search.recommend_table(rows)}}}")
    assert table == {("loss_forward", "half", 128): [(1, 0), (2, 0), (3, 0)]}
