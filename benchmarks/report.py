"""Makes the suite's tables in docs/benchmarks.md, and docs/speed.svg, from benchmarks/results/."""

import json
import re
from typing import Any

from benchmarks.harness import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def results(name: str) -> list[dict[str, Any]]:
    return json.loads((ROOT / f"benchmarks/results/suite-{name}.json").read_text())["results"]


def grid(corner: str, cells: dict[tuple[str, str], str]) -> str:
    rows, columns = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    lines = [[corner, *columns], ["---", *["--:"] * len(columns)]]
    lines += ([row, *(cells.get((row, column), "") for column in columns)] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def short(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def ratio(row: dict[str, Any]) -> str:
    """Under 2x it comes with the ratio that the machine's limits allow."""
    ours, best = row["plain_ms"] / row["ms"], row["plain_ms"] / row["floor_ms"]
    note = "*" if row["ms"] < 0.1 else f" ({short(best)})" if ours < 2 else ""
    return f"{ours:.1f}{note}"


def tables() -> dict[str, str]:
    ops, jobs = results("cpu"), results("models")
    usual = {}
    for x in (x for x in ops if x["size"] == "usual"):
        figures = {"ms": short(x["ms"]), "Plain, ms": short(x["plain_ms"])}
        figures |= {"Of the ceiling": f"{x['floor_ms'] / x['ms']:.0%}"}
        figures |= {"MiB": f"{x['mib']:,.0f}", "Plain, MiB": f"{x['plain_mib']:,.0f}"}
        usual |= {(f"`{x['feature']}`", title): text for title, text in figures.items()}
    ratios = {(f"`{x['feature']}`", x["size"]): ratio(x) for x in ops}
    for name in ("one-thread", "avx2"):
        ratios |= {(f"`{x['feature']}`", f"usual, {name}"): ratio(x) for x in results(name)}
    made = {"ratios": grid("Op or layer", ratios), "usual": grid("Op or layer", usual)}
    for job in dict.fromkeys(x["job"] for x in jobs):
        value = (lambda x: x["ms"]) if job == "one request" else lambda x: x["count"] / x["ms"]
        cells = {(f"`{x['feature']}`", x["size"]): short(value(x)) for x in jobs if x["job"] == job}
        made[job] = grid("Model", cells)
    return made


def page() -> str:
    """With each table between the marks <!-- NAME --> and <!-- end -->."""
    made = tables()
    marked = r"(<!-- ([a-z ]+) -->\n).*?(<!-- end -->)"
    return re.sub(
        marked, lambda x: f"{x[1]}{made[x[2]]}\n{x[3]}", PAGE.read_text(), flags=re.DOTALL
    )


def plot() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [x for x in results("cpu") if x["size"] == "usual"]
    speeds = dict(
        sorted(((x["feature"], x["plain_ms"] / x["ms"]) for x in rows), key=lambda x: x[1])
    )
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color="#2166ac"), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set_xlabel("Speed against plain PyTorch: 1,024 rows, 43,097 items, 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastrec"}):
        figure.savefig(PAGE.with_name("speed.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    PAGE.write_text(page())
    plot()
