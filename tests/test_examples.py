import runpy

import pytest

from tests.launch import ROOT, torchrun


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(x.name for x in ROOT.glob("examples/*.py")))
def test_each_example_learns(name, tmp_path, monkeypatch, capsys):
    if "lightning" in name:
        pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    if "sharded" in name:
        output = torchrun(tmp_path, ROOT / "examples" / name).stdout
    else:
        runpy.run_path(str(ROOT / "examples" / name))
        output = capsys.readouterr().out
    assert float(output.rpartition("hit rate")[2]) > 0.5
