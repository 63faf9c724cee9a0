"""Concepts, graphs, the model and its explanations."""

import gzip
import json
import os
from pathlib import Path

import pytest
import torch

import fastrec
from fastrec import Sessions
from fastrec.data import Batches, Vocabulary, simulate_shop
from fastrec.data.concepts import read_concepts
from fastrec.data.graphs import read_edges

pytest.importorskip("duckdb")
pandas = pytest.importorskip("pandas")

ABCD = Vocabulary("abcd")
TAGS = {"a": {"Ice cream", "Cake"}, "b": {"Cake", "Tea"}, "c": {"Tea"}, "d": set()}
QUICK = {
    "width": 16,
    "epochs": 3,
    "lr": 0.01,
    "batch_size": 128,
    "progress": False,
    "device": "cpu",
}


def named(concepts, ids="abcd"):
    return {
        x: {concepts.names[i] for i in row if i >= 0}
        for x, row in zip(ids, concepts.carried, strict=True)
    }


def tagged():
    return pandas.DataFrame({"item": list(TAGS), "tags": list(map(sorted, TAGS.values()))})


@pytest.mark.parametrize(
    "text",
    [
        "item_id,title,genres\na,x,Ice cream|Cake\nb,y,cake|Tea\nc,z,Tea\nd,w,(no genres listed)\n",
        'Our range\n\nID;Tags\na;"Ice cream, Cake"\nb;Cake, Tea\nc;Tea\nd;\n',
        "sku\tflavours\na\t['Ice cream', 'Cake']\nb\t['Cake' 'Tea']\nc\t[\"Tea\"]\nd\t[]\n".replace(
            '"', "'"
        ),
        "item,tag\na,Ice cream\nb,Tea\na,Cake\nb,Cake\nc,Tea\nd,\n",
    ],
)
def test_tags_as_people_save_them(tmp_path, text):
    (tmp_path / "items.csv").write_text(text)
    assert named(read_concepts(tmp_path / "items.csv", ABCD)) == TAGS


def test_lists_win_over_text_unless_columns_are_named():
    items = tagged().assign(
        title=["The red shoe", "A red hat", "Blue shoe 12", "the lamp"], brand=[1, 1, 2, 2]
    )
    assert named(read_concepts(items, ABCD)) == TAGS
    words = {"a": {"red", "shoe"}, "b": {"red"}, "c": {"shoe"}, "d": set()}
    assert named(read_concepts(items.drop(columns="tags"), ABCD)) == words
    assert named(read_concepts(items, ABCD, ["Title", "brand"]))["c"] == {"shoe", "brand=2"}


def test_prices_links_and_flags_are_no_lists():
    items = tagged().assign(
        price="5,99", also_buy=[["a"]] * 4, photos=[["http://x"]] * 4, new=[1, 0, 0, 1]
    )
    assert named(read_concepts(items, ABCD)) == named(read_concepts(TAGS, ABCD)) == TAGS
    assert named(read_concepts(items.assign(tags=list(TAGS.values())), ABCD)) == TAGS
    assert named(read_concepts(items, ABCD, "new")) == {
        "a": {"new"},
        "b": set(),
        "c": set(),
        "d": {"new"},
    }


def test_going_on_reads_the_same_columns():
    items = tagged().assign(brand=["x", "y", "y", "x"]).rename(columns={"item": "page"})
    options = {"items": items, "item_column": "page", "epochs": 1, "progress": False}
    with pytest.warns(UserWarning, match="match no item"):
        rec = fastrec.fit("isrec", Sessions.from_lists([list("abc")]), concepts="brand", **options)
    later = fastrec.fit(rec, Sessions.from_lists([list("cd")]), **options)
    assert [later.model.names[i] for i in later.model.carried[:, 0]] == list("xyyx")


def test_what_all_items_have_is_dropped():
    ids = list(range(30))
    items = pandas.DataFrame(
        {"id": ids, "text": [f"acme {['nut', 'bolt', 'pin', 'cog'][i % 4]}" for i in ids]}
    )
    assert set(read_concepts(items, Vocabulary(ids)).names) == {"nut", "bolt", "pin", "cog"}
    items["tags"] = [["all", f"t{i % 2}"] for i in ids]
    assert read_concepts(items, Vocabulary(ids)).names == ["t0", "t1"]


@pytest.mark.parametrize("name", ["movies.dat", "ml-100k.item"])
def test_the_publishers_item_tables(name):
    if not (path := Path(os.environ.get("FASTREC_DATA", "")) / "raw" / name).exists():
        pytest.skip(f"FASTREC_DATA has no {name}")
    with pytest.warns(UserWarning, match="match no item"):
        found = read_concepts(path, Vocabulary([1, 2]))
    assert named(found, [1, 2])[1] == {"Animation", "Children's", "Comedy"}


def test_graphs(tmp_path):
    concepts = read_concepts(tagged(), ABCD)

    def edges(graph, text=None, **options):
        if text is not None:
            graph = tmp_path / graph
            graph.write_bytes(
                gzip.compress(text.encode()) if graph.suffix == ".gz" else text.encode()
            )
        return {
            frozenset(concepts.names[i] for i in x) for x in read_edges(graph, concepts, **options)
        }

    one = {frozenset(["Ice cream", "Tea"])}
    assert edges(None) == {frozenset(["Cake", x]) for x in ("Ice cream", "Tea")}
    assert edges([("tea", "ice_cream"), ("Ice cream", "Tea", 0.5), ("Tea", "Tea")]) == one
    assert edges(pandas.DataFrame({"weight": [1], "from": ["Tea"], "to": ["Ice cream"]})) == one
    for header in ("", "source,target\n", "first,second\n"):
        assert edges("g.csv", f"{header}Tea,Ice cream\n") == one
    assert edges("g.txt", "Tea ice_cream {}\n") == one
    with pytest.warns(UserWarning, match="1 of the graph's 3"):
        assert len(edges("g.csv", "Tea,Cake\nTea,Ice cream,0.5\nsource,Tea\n")) == 2
    ends = [("en/tea/n/wn/food", "en/ice_cream"), ("en/tea", "fr/cake"), ("en/cake", "en/cake/v")]
    lines = (
        f'/a/[/r/IsA/,/c/{a}/,/c/{b}/]\t/r/IsA\t/c/{a}\t/c/{b}\t{{"weight": 1.0}}\n'
        for a, b in ends
    )
    assert edges("assertions.csv.gz", "".join(lines)) == one
    with pytest.raises(ValueError, match="language='de'"):
        edges(tmp_path / "assertions.csv.gz", language="de")
    with pytest.warns(UserWarning, match="1 of the graph's 2 edges.*'Soup'"):
        assert edges([("Tea", "Ice cream"), ("Tea", "Soup")]) == one
    with pytest.raises(ValueError, match="unknown concept, such as 'Soup'"):
        edges([("Tea", "Soup")])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs items="),
        ({"items": tagged().assign(item=list("wxyz"))}, "no id in items, such as 'w'"),
        ({"items": tagged(), "concepts": "genre"}, "'genre', but items has"),
        ({"items": tagged().assign(tags="|")}, "no concepts"),
        ({"items": pandas.DataFrame({"item": list("abcd"), "price": 1.5})}, "concepts="),
    ],
)
def test_bad_items_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        fastrec.fit("isrec", Sessions.from_lists([list("abcd")]), **options)


@pytest.fixture(scope="module")
def shop():
    train, test = simulate_shop(1200, 200).split_by_time("7d")
    ids = train.vocabulary.ids
    tags = [[x[:-4], f"shelf {int(x[-3:]) // 5}"] if i % 9 else [] for i, x in enumerate(ids)]
    return train, test, pandas.DataFrame({"item": ids, "tags": tags})


@pytest.fixture(scope="module")
def rec(shop):
    return fastrec.fit("isrec", shop[0], items=shop[2], window=6, **QUICK)


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper"},
        {"graph_layers": 0},
        {"intents": False},
        {"negatives": 64},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_variants_learn_and_evaluate_alike_each_time(shop, options):
    rec = fastrec.fit("isrec", shop[0], items=shop[2], **QUICK, **options)
    assert rec.evaluate(shop[1]) == rec.evaluate(shop[1])
    assert rec.evaluate(shop[1])["recall@20"] > 0.4


def test_an_explanation_is_that_of_the_served_list(rec, shop, tmp_path):
    session = ["?", *next(x for x in shop[0].to_dict().values() if len(x) > 7)]
    rec.save(tmp_path / "m")
    told = fastrec.load(tmp_path / "m", device="cpu").explain(session, 5, exclude_seen=True)
    served = rec.recommend([session], 5, exclude_seen=True)
    assert (told.items, told.unknown) == (served.items[0], ["?"])
    assert told.scores == pytest.approx(served.scores[0], abs=1e-5)
    assert [x.item for x in told.steps] == session[-6:]
    assert told.steps[1] == rec.explain(session[-6:-4]).steps[-1]
    names, tags = rec.options["names"], dict(shop[2].to_numpy())
    edges = {frozenset(names[i] for i in edge) for edge in rec.options["edges"]}
    for intent in told.predicted:
        assert (intent.path[0] in told.steps[-1].intents, intent.path[-1]) == (True, intent.name)
    assert set(map(frozenset, told.edges)) <= edges
    for reason in told.recommended:
        assert set(reason.intents) == {x.name for x in told.predicted} & set(tags[reason.item])
    assert json.loads(json.dumps(told.to_dict()))["predicted"][0]["name"] in str(told)


def test_paths_follow_the_graph(shop):
    rec = fastrec.fit("isrec", shop[0], items=shop[2], preset="paper", active=3, **QUICK)
    edges = {frozenset(rec.options["names"][i] for i in edge) for edge in rec.options["edges"]}
    used = {frozenset(x) for item in rec.vocabulary.ids[:30] for x in rec.explain([item]).edges}
    assert set() < used <= edges


def test_predicted_intents_name_the_next_items_concepts(rec, shop):
    batch = Batches(shop[0], window=6)[0]
    with torch.no_grad():
        predicted = rec.model.read(batch).predicted.concepts
    wanted = rec.model.carried[batch.target]
    hits = (wanted[:, :, None] == predicted[:, None]).any((1, 2))
    assert hits[wanted[:, 0] >= 0].float().mean() > 0.7


def test_plots_and_sessions_with_no_known_item(rec, tmp_path):
    pytest.importorskip("matplotlib")
    rec.explain(rec.vocabulary.ids[:3]).plot(tmp_path / "why.svg")
    assert rec.vocabulary.ids[0] in (tmp_path / "why.svg").read_text()
    cold = rec.explain(["$\\oops$\x1b"])
    assert cold.items == rec.recommend([[]], 10).items[0]
    assert "\x1b" not in str(cold)
    assert len(cold.plot(tmp_path / "cold.png").axes) == 3


def test_only_intents_explain(shop):
    with pytest.raises(ValueError, match="explain needs intents"):
        fastrec.fit("pop", shop[0]).explain(["a"])
