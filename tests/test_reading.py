import gzip
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fastrec import read_sessions
from fastrec.data import tables

pytest.importorskip("duckdb")

CLEAN = "session_id,item_id,timestamp\n"
CLEAN += "s2,b,1700000002\ns1,c,1700000001\ns2,a,1700000001\ns2,c,1700000002\n"
EXPECTED = {"s2": ["a", "b", "c"], "s1": ["c"]}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sessions(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN + ",,\n  \n,,\n",
        "\ufeff" + CLEAN,
        re.sub(r"\w+", r'"\g<0>"', CLEAN),
        "Clicks of March\n\n" + CLEAN,
        "\n\nItem,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("session_id,item_id,timestamp", 'Session ID,"ItemId",TIME'),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text).to_dict() == EXPECTED


def test_other_formats_and_odd_file_names(read, tmp_path):
    pandas, polars, arrow = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    read("session,item\n1,other\n", "it's 1.csv")
    assert read(CLEAN, "it's [1].csv").to_dict() == EXPECTED
    assert read(gzip.compress(CLEAN.encode()), "log.csv.gz").to_dict() == EXPECTED
    frame = pandas.read_csv(tmp_path / "log.csv.gz")
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    dated = frame.assign(timestamp=pandas.to_datetime(frame.timestamp, unit="s", utc=True))
    tables = frame, dated, frame.astype("category"), polars.from_pandas(frame), arrow.table(frame)
    for source in (tmp_path / "log.parquet", tmp_path / "log.jsonl", *tables):
        log = read_sessions(source)
        assert log.to_dict() == EXPECTED
        assert log.times[0] == 1700000001 * 10**9


def test_ids_stay_as_written(read):
    ids = ["0", "007", "7", "NA", "9007199254740993", "9007199254740992", "#1", "it's", "é"]
    assert read("session,item\n" + "".join(f"1,{x}\n" for x in ids)).to_dict() == {"1": ids}


def test_json_text_stays_as_written(read):
    rows = (json.dumps({"user": 1, "item": item}) + "\n" for item in ("01-02-2024", 7, "007"))
    assert read("".join(rows), "log.jsonl").to_dict() == {1: ["01-02-2024", "7", "007"]}


def test_float_ids_are_taken_only_if_exact():
    pandas = pytest.importorskip("pandas")
    assert read_sessions(pandas.DataFrame({"user": [1, 1], "item": [7.0, 3.0]})).to_dict() == {
        1: [7, 3]
    }
    with pytest.raises(ValueError, match="'item' holds floats"):
        read_sessions(pandas.DataFrame({"user": [1], "item": [2.0**53]}))


@pytest.mark.parametrize(
    "written",
    [
        "1710426600",
        "1710426600.0",
        "1710426600000",
        "1710426600000000000",
        "1.7104266e9",
        "202403141430",
        "20240314143000",
        "2024-03-14 14:30",
        "2024/03/14 14:30:00",
        "2024-03-14T14:30:00.000Z",
        "2024-03-14T16:30:00+02:00",
        "14/03/2024 14:30",
        "14.03.24 14:30:00",
        "3/14/2024 2:30 PM",
        "14 March 2024 14:30",
        "Mar 14 2024 14:30",
        "2024-03-14 16:30:00 +0200",
        "2024.03.14 02:30 PM",
        '"3/14/2024, 2:30:00 PM"',
        "45365.604166666664",
        "202403141430.0",
    ],
)
def test_time_spellings(read, written):
    expected = int(datetime(2024, 3, 14, 14, 30, tzinfo=UTC).timestamp()) * 10**9
    assert read(f"session,item,time\n1,a,{written}\n").times.tolist() == [expected]


@pytest.mark.parametrize(
    "stem", ["170000000000000000", "1700000000.00000000", "2024-01-01 00:00:00.00000000"]
)
def test_nanoseconds_keep_their_order(read, stem):
    assert read(f"session,item,time\n1,b,{stem}2\n1,a,{stem}1\n").to_dict() == {"1": ["a", "b"]}


def test_date_and_time_in_two_columns(read):
    log = read("user,item,Date,Time\n1,b,2024-01-02,09:00:00\n1,a,2024-01-01,23:00:00\n")
    assert log.to_dict() == {"1": ["a", "b"]}


def test_diginetica_is_ordered_by_timeframe(read):
    log = read(
        "sessionId;userId;itemId;timeframe;eventdate\n1;NA;b;900;2016-05-09\n1;NA;a;80;2016-05-09\n"
    )
    assert log.to_dict() == {"1": ["a", "b"]}


def test_ambiguous_dates_need_a_format(read):
    text = "session,item,date\n1,a,01/02/2024\n1,b,02/01/2024\n"
    with pytest.raises(ValueError, match=r"01/02/2024.*time_format"):
        read(text)
    assert read(text, time_format="%d/%m/%Y").to_dict() == {"1": ["b", "a"]}


def test_unusual_column_names(read):
    text = 'who,"a ""b"" c",when\n1,x,2\n1,y,1\n'
    with pytest.raises(ValueError, match=r"no session column among.*who.*session="):
        read(text)
    assert read(text, session="WHO", item='a "b" c', time="when").to_dict() == {"1": ["y", "x"]}


def test_a_time_column_that_goes_unused_is_pointed_out(read):
    with pytest.warns(UserWarning, match="row order.*dwell_time"):
        assert read("session,item,dwell_time,x,X\n1,b,2,,\n1,a,1,,\n").to_dict() == {
            "1": ["b", "a"]
        }


def test_incomplete_rows_are_counted(read):
    with pytest.warns(UserWarning, match="skipped 2 of 6 rows"):
        assert read(CLEAN + "s1,,1700000009\ns1,z,\n").to_dict() == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("session,item\n", "empty"),
        ("session,item,date,time\n1,a,2024-01-01,235900\n", "not a time of day"),
        ("session,item,date\n1,a,24-01-31\n", "two ways"),
        (CLEAN + "s1,a,soon\n", "'soon' in column 'timestamp'"),
        (CLEAN + "s1,a,1,2,3\n", "line 6"),
        (CLEAN + 's1,"a,1\ns1,b,2\n', "line 6.*quote"),
        (b"session,item\n1,caf\xe9\n", "(?i)utf-8"),
    ],
)
def test_bad_logs_name_the_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        read_sessions("absent.csv")


def test_the_published_diginetica_split():
    folder = Path(os.environ.get("FASTREC_DATA", "")) / "diginetica"
    if not folder.is_dir():
        pytest.skip("FASTREC_DATA has no diginetica")
    train, test = (read_sessions(folder / f"{part}.parquet") for part in ("train", "test"))
    assert (train.targets, test.targets, len(train.vocabulary)) == (719_470, 60_858, 43_097)
    assert round(test.is_repeat().sum() / test.targets, 3) == 0.205


def test_interrupted_query_raises_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), tables.connect(tables.BOUNDED):
        raise RuntimeError("Query interrupted")
