import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastrec
from fastrec import cli

duckdb = pytest.importorskip("duckdb")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in a folder with clicks.csv. Returns its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", cli.warnings.formatwarning)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    rows = "".join(f"{s},{item}\n" for s in range(20) for item in ("007", "=1+1", "\x1b[2J"))
    (tmp_path / "clicks.csv").write_text("visit,item\n" + rows)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["fastrec", *command.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr()

    return run


@pytest.mark.parametrize("model", ["", "--model gru4rec --set loss=bpr-max --set negatives=9"])
def test_train_evaluate_recommend(run, model):
    status, output = run(
        f"train clicks.csv -o m --session visit --epochs 20 --set width=8 --set lr=0.05 {model}"
    )
    assert status == 0
    assert re.search(r"targets/s.*left", output.err)
    result = json.loads(run("evaluate m clicks.csv --session visit -k 1 --json")[1].out)
    assert (result["recall@1"], result["cases"], result["repeat_recall@1"]) == (1, 40, None)
    assert json.loads(run("recommend m --items 007 -k 1 --json")[1].out)["items"] == ["=1+1"]
    rows = list(csv.DictReader(run("recommend m clicks.csv --session visit")[1].out.splitlines()))
    assert len(rows) == 60
    assert {row["item"] for row in rows} == {"007", "'=1+1", "\\x1b[2J"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train absent.csv -o m", "absent.csv"),
        ("train clicks.csv -o m", "--session"),
        ("train clicks.csv -o clicks.csv", "overwrite"),
        ("train *.csv -o clicks.csv", "overwrite"),
        ("train clicks.csv -o absent/m", "cannot write"),
        ("train clicks.csv -o m --session visit --set widht=3", "'width'"),
        ("evaluate clicks.csv clicks.csv", "not a fastrec model"),
        ("recommend m", "--items"),
        ("recommend m clicks.csv -o clicks.csv", "overwrite"),
        ("recommend m clicks.csv -o next.xlsx", "parquet"),
        ("recommend m clicks.csv -o next.csv --json", "jsonl"),
        ("export m -o vectors.txt", "npz"),
    ],
)
def test_failures_are_one_line(run, command, cause):
    status, _ = run(command)
    assert re.fullmatch(f"error: .*{cause}.*", status)


@pytest.fixture
def shop(run, monkeypatch):
    """Saves a model as m, and writes open.csv with its rows in no order."""
    monkeypatch.setattr("fastrec.data.streaming.PIECE_EVENTS", 7)
    log = fastrec.Sessions.from_lists([["007", "a,b", "é", "7", "007"]])
    rec = fastrec.fit("repeatnet", log, width=8, epochs=1, progress=False, device="cpu")
    rec.save("m")
    ids, random = [*rec.vocabulary.ids, "?"], np.random.default_rng(0)
    rows = [(f"s{random.integers(9)}", random.choice(ids), random.integers(5)) for _ in range(40)]
    with open("open.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("session", "item", "time"), *rows, ("lost", "?", 0)])
    return rec


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("name", ["next.csv", "next.jsonl", "next.PARQUET"])
def test_recommend_streams_to_a_file(run, shop, name):
    Path("stock.csv").write_text("Item ID\n007\n\n7\né\nnew\n", encoding="utf-8")
    options = "-k 2 --exclude-seen --repeat-bias -1 --available stock.csv --device cpu"
    status, output = run(f"recommend m open.csv -o {name} {options}")
    assert (status, output.out) == (0, "")
    assert "sessions/s" in output.err
    same = {"exclude_seen": True, "available": ["007", "7", "é"], "repeat_bias": -1}
    table = shop.recommend(fastrec.read_sessions("open.csv"), 2, **same).to_table()
    if name.endswith("jsonl"):
        lines = [json.loads(line).values() for line in Path(name).read_text().splitlines()]
        sessions, *rest = map(list, zip(*lines, strict=True))
        written = fastrec.Recommendations(*rest, sessions).to_table()
    else:
        read = duckdb.read_parquet if "PARQUET" in name else duckdb.read_csv
        rows = read(name, **({"dtype": {"item": "VARCHAR"}} if "csv" in name else {}))
        written = dict(
            zip(rows.columns, map(list, zip(*rows.fetchall(), strict=True)), strict=True)
        )
    assert written.pop("score") == pytest.approx(table.pop("score"), abs=1e-4)
    assert written == table
    assert table["popular"][-1]


def test_a_failure_on_the_way_leaves_the_old_file(run, shop):
    old_content = "session,rank,item,score,popular\nold,1,a,0.5,false\n"
    Path("next.csv").write_text(old_content)
    Path("stock.csv").write_text("007\n7\n")
    before = sorted(Path().iterdir())
    assert "finite" in run("recommend m open.csv -o next.csv --repeat-bias nan")[0]
    assert "header" in run("recommend m open.csv -o next.csv --available stock.csv")[0]
    assert (Path("next.csv").read_text(), sorted(Path().iterdir())) == (old_content, before)


def test_a_terminated_command_tidies_up(shop):
    code = (
        "import signal, fastrec.cli\n"
        "fastrec.Recommender.recommend = lambda *_, **__: signal.raise_signal(signal.SIGTERM)\n"
        "fastrec.cli.main()"
    )
    before = sorted(Path().iterdir())
    done = subprocess.run([sys.executable, "-c", code, "recommend", "m", "open.csv", "-o", "x.csv"])
    assert (done.returncode, sorted(Path().iterdir())) == (143, before)


def test_export(run, shop):
    ids, vectors = shop.item_vectors()
    assert run("export m -o v.npz")[0] == run("export m -o v.parquet")[0] == 0
    with np.load("v.npz") as archive:
        assert archive["item"].tolist() == ids
        np.testing.assert_allclose(archive["vector"], vectors)
    assert duckdb.read_parquet("v.parquet").fetchall() == [*zip(ids, vectors.tolist(), strict=True)]


def test_demo(run):
    status, output = run("demo")
    assert status == 0
    assert "simulated" in output.out
    assert float(re.search(r"^new +\S+ +(\S+)", output.out, re.MULTILINE)[1]) > 0.6


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("cli", {"torch", "numpy"}), ("nn", {"duckdb", "rich", "safetensors", "fastrec.kernels"})],
)
def test_imports_stay_light(module, unwanted):
    code = f"import sys, fastrec.{module}; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_transfer_keeps_the_logs_times(run):
    log = fastrec.data.simulate_shop(100, 30)
    names = log.vocabulary.take(log.items)
    with open("timed.csv", "w", newline="") as file:
        rows = zip(log.session_ids.repeat(log.lengths), names, log.times // 10**9, strict=True)
        csv.writer(file).writerows([("session", "item", "time"), *rows])
    assert (
        run("train timed.csv -o m --model preprec --epochs 1 --set period=6h --device cpu")[0] == 0
    )
    assert "timestamps" in run("transfer m clicks.csv -o n --session visit")[0]
    assert run("transfer m timed.csv -o n")[0] == 0
    rec, log = fastrec.load("m"), fastrec.read_sessions("timed.csv")
    at = int(np.median(log.times)) // 10**9
    lines = run(f"recommend n timed.csv --json --at {at}")[1].out.splitlines()
    expected = rec.recommend(log, at=at).scores
    np.testing.assert_allclose([json.loads(x)["scores"] for x in lines], expected, atol=1e-4)
    result = json.loads(run("evaluate n timed.csv -k 3 --negatives 5 --json")[1].out)
    assert result["mrr@3"] == rec.evaluate(log, 3, negatives=5)["mrr@3"]


def test_stats_and_compare(run):
    status, output = run("stats clicks.csv --session visit")
    assert (status, "repeat ratio  0.0%" in output.out, "in row order" in output.err) == (
        0,
        True,
        True,
    )
    assert json.loads(run("stats clicks.csv --session visit --json")[1].out)["events"] == 60
    command = (
        "compare clicks.csv --session visit --models pop,item-knn,narm -k 1 --set narm.width=8"
    )
    assert json.loads(run(f"{command} --epochs 1 --json")[1].out)["results"]["narm"]["cases"] == 4
    assert "leaks" in run(f"{command} --epochs 1 --split last")[1].out


def test_isrec_trains_and_explains(run):
    Path("items.csv").write_text("item,tags\n007,spy|film\n=1+1,\x1b[1msum|film\n")
    with pytest.warns(UserWarning, match="1 of its 3 items have no row"):
        run("train clicks.csv -o m --session visit --model isrec --items items.csv --set active=3")
    told = json.loads(run("explain m --items 007 --json")[1].out)
    assert {"spy", "film"} < set(told["steps"][0]["intents"])
    assert "\\x1b[1msum" in run("explain m --items 007")[1].out


def test_a_killed_run_resumes_to_the_same_file(run):
    train = "train clicks.csv --session visit --model gru4rec --epochs 4 --set negatives=4 -o"
    kill = (
        "import os, fastrec.cli, fastrec.checkpoints as c; save = c.Checkpoint.save\n"
        "c.Checkpoint.save = lambda *x: save(*x) or x[1].history[1:] and os.kill(os.getpid(), 9)\n"
        "fastrec.cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", kill, *train.split(), "m"]).returncode == -9
    assert "resuming after epoch 2" in run(f"{train} m")[1].err
    run(f"{train} whole")
    assert fastrec.load("m").recommend([["007"]]) == fastrec.load("whole").recommend([["007"]])
    assert not list(Path().glob("*.checkpoint"))
    Path("more.csv").write_text("session,item\n1,007\n1,new\n")
    assert run("train more.csv --from m -o m")[0] == 0
    assert fastrec.load("m").vocabulary.ids[-1] == "new"


@pytest.mark.parametrize("command", ["trian", "train", "stats clicks.csv --jsno", "compare x -k 0"])
def test_a_wrong_command_is_one_line(run, command):
    status, output = run(command)
    assert (status.startswith("error: "), "\n" in status, output.err) == (True, False, "")


def test_profile(run):
    run("train clicks.csv -o m --session visit --epochs 1 --set width=4")
    result = json.loads(run("profile m --rows 8 --seconds 0 --json --trace t.json")[1].out)
    assert (result["items"], result["width"], "linear_topk" in result["ops"]) == (3, 4, True)
    assert "fastrec::gru" in Path("t.json").read_text()
    assert "plain ms" in run("profile sasrec --items 50 --width 4 --rows 8 --seconds 0")[1].out


WRITING_COMMANDS = [
    *(f"recommend m --items 007 -o out.{suffix}" for suffix in ("csv", "jsonl", "parquet")),
    *(f"export m -o out.{suffix}" for suffix in ("npz", "parquet")),
    "train clicks.csv --session visit --model pop -o out.fastrec",
    "profile pop --items 50 --width 4 --rows 4 --seconds 0 --trace out.json",
]


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_command_overwrites_only_its_own_kind_of_file(run, command):
    assert run("train clicks.csv --session visit --model narm --epochs 1 -o m")[0] == 0
    assert [run(command)[0], run(command)[0]] == [0, 0]
    path = Path(command.split()[-1])
    if path.suffix == ".parquet":
        duckdb.sql("SELECT 1 AS session, 2 AS item").write_parquet(str(path))
    elif path.suffix == ".npz":
        np.savez(path, item=[1], price=[2])
    else:
        path.write_text("session,item\n1,2\n")
    content = path.read_bytes()
    assert f"cannot overwrite {path}" in run(command)[0]
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        *((item, item) for item in ("棚\u3000B", "a\u200cb", "1\xa0kg", "a;b", "a-b", "a\\b")),
        ("a;=B1", "a;'=B1"),
        ('a;"@x', "a;'\"@x"),
        (" =B1", "' =B1"),
        ("a\t=B1\x9b", "a\\t=B1\\x9b"),
    ],
)
def test_csv_cells_keep_text_and_disarm_formulas(run, item, expected):
    fastrec.fit("pop", fastrec.Sessions.from_lists([["z", item]]), progress=False).save("m")
    rows = csv.DictReader(run("recommend m --items z --exclude-seen")[1].out.splitlines())
    assert [row["item"] for row in rows] == [expected]


@pytest.mark.parametrize(
    ("column", "flags"),
    [("in_stock", "TRUE false"), ("Stock", "3 0"), ("availability", "in_stock Out-of-stock")],
)
def test_available_file_applies_its_stock_column(run, column, flags):
    fastrec.fit("pop", fastrec.Sessions.from_lists([list("abcd")]), progress=False).save("m")
    Path("stock.csv").write_text("item_id,{}\nb,{}\nc,{}\nd,\n".format(column, *flags.split()))
    command = "recommend m --items a --available stock.csv --json"
    assert json.loads(run(command)[1].out)["items"] == ["b"]
    Path("stock.csv").write_text(f"item_id,{column}\nb,perhaps\n")
    assert f"column {column!r} holds 'perhaps'" in run(command)[0]


def test_default_checkpoint_of_another_log_restarts(run):
    train = "train --session visit --model gru4rec --epochs 1 --set negatives=4 -o m"
    Path("old.csv").write_text("visit,item\n1,x\n1,y\n")
    assert run(f"{train} old.csv --checkpoint m.checkpoint")[0] == 0
    assert "differs in the log" in run(f"{train} clicks.csv --checkpoint m.checkpoint")[0]
    with pytest.warns(UserWarning, match="training from the start"):
        assert run(f"{train} clicks.csv")[0] == 0
    assert "007" in fastrec.load("m").vocabulary.ids
    assert not Path("m.checkpoint").exists()
