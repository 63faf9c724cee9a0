import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_end_in_recommendations(name, tmp_path, monkeypatch):
    if "read_sessions" in EXAMPLES[name]:
        pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    rows = (f"{day},{item},2024-01-{day:02}\n" for day in range(1, 20) for item in "abc")
    Path("clicks.csv").write_text("session_id,item_id,date\n" + "".join(rows))
    names = {}
    exec(EXAMPLES[name], names)
    assert len(names["out"].items[0] if "out" in names else names["items"][0]) >= 3


def test_made_pages_are_current():
    for name, script in (("api", "tools/api.py"), ("benchmarks", "benchmarks/report.py")):
        assert (
            runpy.run_path(str(ROOT / script))["page"]() == (ROOT / f"docs/{name}.md").read_text()
        )


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}
            assert anchor in slugs, f"{page.name} links to {name}#{anchor}"
