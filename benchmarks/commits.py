"""Runs the suite at two commits, each built in a temporary folder, and lists what changed."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT


def timings(commit: str, chosen: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        suite = [sys.executable, "-m", "pytest", "-q", "benchmarks/suite.py", "-k", chosen]
        build = ["make", "extension", f"PYTHON={sys.executable}"]
        for command in (build, [*suite, "--benchmark-json", "times.json"]):
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        runs = json.loads(Path(folder, "times.json").read_text())["benchmarks"]
    return {x["param"]: 1000 * x["stats"]["median"] for x in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before")
    parser.add_argument("after", nargs="?", default="HEAD")
    parser.add_argument("-k", default="usual", help="the cases, as pytest chooses them")
    args = parser.parse_args()
    before, after = (timings(commit, args.k) for commit in (args.before, args.after))
    for name in sorted(before.keys() & after.keys(), key=lambda x: before[x] / after[x]):
        old, new = before[name], after[name]
        print(f"{name:48}{old:10.3f} ms{new:10.3f} ms{old / new:7.2f}x")


if __name__ == "__main__":
    main()
