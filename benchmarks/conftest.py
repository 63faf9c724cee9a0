"""`--record NAME` keeps the suite's results, in short, as benchmarks/results/suite-NAME.json."""

from typing import Any

from benchmarks.harness import record


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--record", metavar="NAME")


def pytest_sessionfinish(session: Any) -> None:
    if name := session.config.getoption("record"):
        rows = []
        for run in session.config._benchmarksession.benchmarks:
            times = {"ms": 1000 * run.stats.median, "iqr_ms": 1000 * run.stats.iqr}
            row = run.extra_info | times
            rows.append({x: float(f"{y:.4g}") if type(y) is float else y for x, y in row.items()})
        record(f"suite-{name}", rows)
