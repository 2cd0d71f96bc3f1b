"""--rename, --where, --holdout and --keep-fields mean the same in every container."""

import csv
import datetime
import io
import json

import pyarrow
import pytest
import xxhash

from megatok.data.reading.fields import kept_fields
from megatok.data.reading.options import Reading
from megatok.data.reading.selection import hold_out, hold_out_texts
from megatok.errors import ConfigError, FileError
from tests.corpora import jsonl, write
from tests.inputs import arrow, batches, parquet, records, texts

ROWS = [
    {"text": "a", "score": 0.7, "lang": "en", "ok": True, "day": "2024-01-31", "n": 2**60},
    {"text": "b", "score": 0.25, "lang": "de", "ok": False, "day": "2023-12-01", "n": 2**60 + 1},
    {"text": "c", "lang": "en and de", "ok": True, "day": "2024-02-01", "n": -3},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def containers():
    table = pyarrow.Table.from_pylist(ROWS)
    typed = table.set_column(1, "score", table["score"].cast("float32"))
    typed = typed.set_column(4, "day", table["day"].cast("date32"))
    sheet = io.StringIO()
    writer = csv.DictWriter(sheet, list(ROWS[0]))
    writer.writeheader()
    writer.writerows(ROWS)
    files = {"jsonl": lines(ROWS), "csv": sheet.getvalue()}
    return files | {"parquet": parquet(typed), "arrow": arrow(table)}


CONTAINERS = containers()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("score>=0.7", "a"),
        ("score > .7", ""),
        ("score<1e0", "ab"),
        ("score!=0.25", "a"),
        ("score==null", "c"),
        ("score != null", "ab"),
        ("lang=en", "a"),
        ("lang=='en and de'", "c"),
        ("lang in (en, de)", "ab"),
        ("lang NOT IN ['en']", "bc"),
        ("ok==true", "ac"),
        ("day>=2024-01-01", "ac"),
        (f"n=={2**60 + 1}", "b"),
        ("n>-4 and n<0", "c"),
        (["ok==True", "lang!=en"], "c"),
    ],
)
def test_where_takes_the_records_that_meet_all_conditions(where, expected, tmp_path):
    for suffix, content in CONTAINERS.items():
        (batch,) = batches(write(tmp_path / f"in.{suffix}", content), where=where)
        assert "".join(record["text"] for record in batch.records) == expected, suffix
        assert (batch.filtered, batch.records_read) == (3 - len(expected), 3)


@pytest.mark.parametrize(
    "where",
    [
        "",
        "a",
        "a>",
        "a=>1",
        "a>1 or b>1",
        "a>1 and",
        "0<a<1",
        "a==b c",
        "a<null",
        "len(a)>1",
        "a in ()",
    ],
)
def test_what_is_no_condition_is_refused(where):
    with pytest.raises(ConfigError):
        Reading.of(where=where)


def test_a_missing_field_is_counted_and_one_of_another_kind_is_a_bad_record(tmp_path):
    rows = [{"text": "a", "m": {"n": value}} for value in (1, "1", None, "many", [1])]
    (batch,) = batches(write(tmp_path / "in", lines([*rows, {"text": "a"}])), where="m.n>0")
    assert (len(batch.records), batch.filtered) == (2, 2)
    assert batch.notes == {
        "records filtered out for lack of 'm.n'": 2,
        "records removed by m.n>0": 2,
    }
    assert [bad.number for bad in batch.bad_records()] == [4, 5]
    assert "'m.n' holds 'many', which --where cannot compare with a number" in batch.bad[3]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "csv"])
@pytest.mark.parametrize("options", [{"json_keys": "body"}, {"where": "body==1"}])
def test_a_table_without_the_column_is_an_error(suffix, options, tmp_path):
    corpus = write(tmp_path / f"in.{suffix}", CONTAINERS[suffix])
    with pytest.raises(FileError, match=r"'body'.*\['text', 'score', 'lang'"):
        records(corpus, on_bad_record="skip", **options)


def test_one_run_reads_sources_that_name_their_fields_differently(tmp_path):
    inputs = [
        write(tmp_path / "a.jsonl", lines([{"text": "a", "q": 1}, {"m": {"body": "b"}, "q": 1}])),
        write(tmp_path / "c.parquet", parquet({"content": ["c", "x"], "stars": [1, 0]})),
        write(tmp_path / "d.csv", "Text,Content,Stars\nd,,1\n,e,1\n"),
        write(
            tmp_path / "f.arrow", arrow({"text": ["f", None], "content": [None, "g"], "q": [1, 1]})
        ),
    ]
    names = {"content": "text", "m.body": "text", "stars": "q"}
    assert texts(inputs, rename=names, where="q==1") == list("abcdefg")


def test_fields_can_swap_and_one_that_is_replaced_is_counted(tmp_path):
    corpus = write(tmp_path / "in", lines([{"a": 1, "b": 2}]))
    assert records(corpus, json_keys=(), rename={"a": "b", "b": "a"}) == [{"a": 2, "b": 1}]
    (batch,) = batches(corpus, json_keys=(), rename={"a": "b"})
    assert batch.records == [{"b": 1}]
    assert batch.notes == {"records whose 'b' was replaced by their 'a'": 1}


def test_a_text_is_held_out_by_its_hash_wherever_it_occurs(tmp_path):
    values = [f"текст {number}" for number in range(2000)]
    write(tmp_path / "a.jsonl", jsonl(values))
    write(
        tmp_path / "b.parquet", parquet({"id": range(2000), "text": [v.encode() for v in values]})
    )
    (batch,) = batches(tmp_path, keep_fields="id")
    held = hold_out_texts(batch, 0.125, "text")
    expected = [value for value in values if xxhash.xxh3_64_intdigest(value.encode()) < 2**61]
    assert 200 < len(expected) < 300
    assert [record["text"] for record in held.records] == expected * 2
    assert {record["text"] for record in batch.records} == set(values) - set(expected)
    assert [values[number - 1] for number in held.origins()[1]] == expected * 2


def test_the_order_of_a_records_fields_does_not_decide_its_side(tmp_path):
    rows = [row for n in range(50) for row in ({"a": n, "b": 0}, {"b": 0, "a": n})]
    (batch,) = batches(write(tmp_path / "in", lines(rows)), json_keys=())
    held = hold_out(batch, 0.5, lambda record: record).records
    assert 0 < len(held) < 100
    assert held[::2] == held[1::2]


def test_kept_fields_are_values_that_json_can_hold(tmp_path):
    columns = {
        "text": ["a", "b"],
        "seen": [datetime.datetime(2024, 1, 2, 3), None],
        "meta": [{"url": "u", "score": float("inf")}, {"url": "v", "score": 0.5}],
        "image": [{"bytes": b"\x89PNG", "path": "a.png"}, {"bytes": b"\x89PNG", "path": None}],
    }
    fields = ["seen", "meta.url", "meta.score", "image"]
    (batch,) = batches(write(tmp_path / "in.parquet", parquet(columns)), keep_fields=fields)
    assert kept_fields(batch, fields) == {
        "seen": ["2024-01-02T03:00:00", None],
        "meta.url": ["u", "v"],
        "meta.score": ["inf", 0.5],
        "image": ["a.png", None],
    }
    assert batch.notes == {"records without the kept field 'seen'": 1}
