"""The publishers' files, patterns and the report."""

import csv
import gzip
import json
import os
from pathlib import Path

import pytest

from fastrec import limits, read_sessions

pytest.importorskip("duckdb")

EVENTS = [("2", "b", 1400000002), ("1", "c", 1400000001), ("2", "a", 1400000001)]


def lines(template):
    return "".join(template.format(s=s, i=i, t=t, second=t % 10) + "\n" for s, i, t in EVENTS)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("yoochoose-clicks.dat", lines("{s},2014-04-07T10:51:0{second}.277Z,{i},0"), {}),
        ("yoochoose-buys.dat", lines("{s},2014-04-07T10:51:0{second}.277Z,{i},12,1"), {}),
        ("u.data", lines("{s}\t{i}\t3\t{t}"), {}),
        ("ratings.dat", lines("{s}::{i}::3::{t}"), {}),
        ("renamed.txt", lines("{s}::{i}::3::{t}"), {"layout": "movielens"}),
        ("own.txt", lines("{t};{i};{s}"), {"layout": "time, item, session"}),
        ("ratings_Beauty.csv", lines("{s},{i},5.0,{t}"), {}),
        (
            "reviews_Beauty_5.json",
            lines('{{"reviewerID":"{s}","asin":"{i}","helpful":[0],"unixReviewTime":{t}}}'),
            {},
        ),
        (
            "events.csv",
            "timestamp,visitorid,event,itemid,transactionid\n" + lines("{t}000,{s},view,{i},"),
            {},
        ),
        (
            "userid-timestamp-artid-artname-traid-traname.tsv",
            lines('{s}\t2009-05-04T23:08:5{second}Z\t{i}\t"Weird" Al\t\t12" mix'),
            {},
        ),
    ],
)
def test_layouts(tmp_path, name, text, options):
    (tmp_path / name).write_text(text)
    assert read_sessions(tmp_path / name, **options).to_dict() == {"2": ["a", "b"], "1": ["c"]}


def test_amazons_later_files_put_the_product_first(tmp_path):
    (tmp_path / "Books.csv").write_text("0143026860,A1V6B6TNIC10QE,1.0,1424304000\n")
    assert read_sessions(tmp_path / "Books.csv").to_dict() == {"A1V6B6TNIC10QE": ["0143026860"]}


def test_a_file_with_no_header_and_no_known_name_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text(lines("{s},{i},{t}"))
    with pytest.raises(ValueError, match="layout="):
        read_sessions(tmp_path / "log.csv")


def test_a_pattern_reads_files_in_natural_order(tmp_path):
    (tmp_path / "part-10.csv").write_text("Item;Session\nc;1\n")
    (tmp_path / "part-2.csv").write_text("session,item\n1,a\n")
    (tmp_path / "part-3.csv.gz").write_bytes(gzip.compress(b"session,item\n1,b\n"))
    assert read_sessions(tmp_path / "part-*").to_dict() == {"1": ["a", "b", "c"]}
    (tmp_path / "part-4.csv").write_text("session,item\n1,a,extra\n")
    with pytest.raises(ValueError, match=r"line 2 of part-4\.csv"):
        read_sessions(tmp_path / "part-*")


def test_the_report_names_the_columns_and_counts_what_is_dropped(tmp_path):
    (tmp_path / "log.csv").write_text("user_id,session_id,item_id\nu,1,a\n,,\nu,2,\n")
    with pytest.warns(UserWarning, match="skipped 1 of 2"):
        report = "\n".join(read_sessions(tmp_path / "log.csv").report)
    for fact in ("sessions from 'session_id'", "wins over the user column", "1 empty", "skipped 1"):
        assert fact in report


@pytest.mark.parametrize("limit", ["events", "items"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setitem(limits.LIMITS, limit, 2)
    (tmp_path / "u.data").write_text(lines("{s}\t{i}\t3\t{t}"))
    with pytest.raises(ValueError, match=f"{limit} is limited to 2"):
        read_sessions(tmp_path / "u.data")


# The separator, the header's lines, and the columns of session, item and time.
RAW = {
    "yoochoose-clicks.dat": (",", 0, 0, 2, 1),
    "yoochoose-clicks-100k_test.txt": ("\t", 1, 0, 1, 2),
    "train-item-views.csv": (";", 1, 0, 2, 3),
    "u.data": ("\t", 0, 0, 1, 3),
    "ratings.dat": (":", 0, 0, 2, 6),
    "ratings.csv": (",", 1, 0, 1, 3),
    "ml-100k.inter": ("\t", 1, 0, 1, 3),
    "otto-train.jsonl": None,
}


@pytest.mark.parametrize("name", RAW)
def test_real_samples_against_a_plain_reading(name):
    if not (path := Path(os.environ.get("FASTREC_DATA", "")) / "raw" / name).exists():
        pytest.skip(f"FASTREC_DATA has no {name}")
    text = path.read_text().splitlines()
    if RAW[name] is None:
        events = [
            (x["session"], y["aid"], y["ts"]) for x in map(json.loads, text) for y in x["events"]
        ]
    else:
        separator, skip, s, i, t = RAW[name]
        rows = csv.reader(text[skip:], delimiter=separator)
        events = [(x[s], x[i], x[t] if "T" in x[t] else float(x[t])) for x in rows]
    expected = {}
    for session, item, _ in sorted(events, key=lambda event: event[2]):
        expected.setdefault(session, []).append(item)
    assert read_sessions(path).to_dict() == expected


ORDERED = "session,item,time\n1,b,2\n1,a,1\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('"Clicks\nMarch 2024\nUK",,\n' + ORDERED, {}),
        (f"```csv\n{ORDERED}```\n", {}),
        ("Group by,Product\n" + ORDERED, {}),
        ("Clicks by session and item\n" + ORDERED, {}),
        (ORDERED.replace(",", " "), {}),
        ("1,b,2,product\n1,a,1,page\n", {"layout": "session,item,time,kind"}),
        ("session,item,date,Timestamp (UTC)\n1,b,2024-01-01,9\n1,a,2024-01-01,8\n", {}),
        ("session,item,event_date,event_time\n1,b,2024-01-02,01:00\n1,a,2024-01-01,09:00\n", {}),
        ("session,item,event_date,event_time\n1,b,0,1700000002\n1,a,0,1700000001\n", {}),
        ('{"session":"1","item":"b","ts":2}\n{"session":"1","item":"a","ts":1}\n', {}),
    ],
)
def test_the_header_is_found(tmp_path, text, options):
    (tmp_path / "log.txt").write_text(text)
    assert read_sessions(tmp_path / "log.txt", **options).to_dict() == {"1": ["a", "b"]}


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([ORDERED, ORDERED.replace("item", "sku")], "same columns"),
        (['session\titem\ttitle\n1\ta\t"Heroes\n1\tb\tx\n1\tc\t12"\n'], "quote"),
        (["session,item,time\n1,a,1700000000\n1,b,1700000000000\n"], "mixes units"),
        (["session,item,time\n1,a,24/01/13\n1,b,24/02/01\n"], "two ways"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, texts, cause):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_sessions(tmp_path / "*.txt")


def test_digineticas_anonymous_users_are_not_one_user(tmp_path):
    rows = "1;NA;a;1;2016-05-09\n2;7;b;1;2016-05-09\n"
    (tmp_path / "log.csv").write_text("sessionId;userId;itemId;timeframe;eventdate\n" + rows)
    with pytest.warns(UserWarning, match="skipped 1 of 2"):
        assert read_sessions(tmp_path / "log.csv", session="userId").to_dict() == {"7": ["b"]}


def test_times_in_a_pandas_index():
    frame = pytest.importorskip("pandas").DataFrame({"user": 1, "item": ["b", "a"], "time": [2, 1]})
    assert read_sessions(frame.set_index("time")).to_dict() == {1: ["a", "b"]}
