"""Lists, phrases and dates in --where. A condition compares like with like, or is an error."""

import json
import pickle
import random
import subprocess
import sys
from datetime import UTC, date, datetime

import polars
import pytest

from megatok.data import preprocess
from megatok.data.reading.fields import kept_fields
from megatok.data.reading.options import Reading
from megatok.errors import ConfigError, FileError, MegatokError
from megatok.tokenizer.byte_level import ByteLevelTokenizer
from megatok.tools.cli import main
from tests.corpora import write
from tests.inputs import batches, parquet, texts


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corpus(folder, rows):
    return write(folder / "in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def holds(where, value):
    (condition,) = Reading.of(where=where).conditions
    return condition.holds(value)


@pytest.mark.parametrize(
    ("where", "value", "expected"),
    [
        ('x>="2024-01-31 12:00:00"', datetime(2024, 1, 31, 11), False),
        ('x>="2024-01-31 12:00:00"', datetime(2024, 1, 31, 12, tzinfo=UTC), True),
        ('x>="2024-01-31 12:00:00"', "2024-01-31T12:30:00+01:00", False),
        ('x=="2024-01-31 12:00"', "2024-01-31T12:00:00Z", True),
        ("x<2024-01-31T00:00:01", date(2024, 1, 31), True),
        ("x<=2024-01-31", "2024-01-31T23:00:00Z", True),
        ("x==2024-01-31", datetime(2024, 1, 31, 5), True),
        ('x>"2024-01-31"', "2024-01-31 05:00", False),
        ('x=="2024-01-31"', date(2024, 1, 31), True),
        ('x!="2024-01-31"', "unknown", True),
        ("x<2024-01-01", "", None),
        ("x<=2023-14", "2023-06", True),
        ("x<=2024-01", date(2024, 1, 31), True),
        ("x>=5_000", "600", False),
        ("x>=5_000", 10_000, True),
        ("x>=CC-MAIN-2020", "CC-MAIN-2024-10", True),
        ('x!="none"', "none", False),
        ("x!=none", "spam", True),
        ('x in (null, "null")', "null", True),
        ("x in (123, a17)", "123", True),
        ('x=="a*"', "a*", True),
        ("x contains .org/", "https://a.org/b", True),
        ("x not contains (cat, 'a dog')", "a hot dog", True),
        ("x contains 12", "a123", True),
        ("x contains null", "annulled", True),
        ("x contains dog", [{"role": "user", "content": "a dog"}], True),
        ("x contains role", [{"role": "user", "content": "a dog"}], False),
        ("x not contains dog", None, None),
    ],
)
def test_a_condition_means_what_it_says(where, value, expected):
    assert holds(where, value) is expected


@pytest.mark.parametrize(
    ("where", "value"),
    [
        ("x>=2024-01-01", "31/12/2019"),
        ("x>=2024-01", "31/12/2019"),
        ("x>=2024-01-01", 1706702400),
        ("x>=yesterday", datetime(2024, 1, 31)),
        ("x!=none", "none"),
        ("x>0.5", True),
        ("x contains 1", 12),
    ],
)
def test_a_value_of_another_kind_is_a_bad_record(where, value):
    with pytest.raises(MegatokError, match="cannot compare"):
        holds(where, value)


@pytest.mark.parametrize(
    ("where", "remedy"),
    [
        ("url!=https://site/*", "contains"),
        ("words>=5k", "neither a number nor a date"),
        ("day>=2024-1-5", "neither a number nor a date"),
        ('day>="31/12/2019"', "year first"),
        ("x in (1, true)", "different kinds"),
        ("x contains ''", "Give a phrase"),
        ("x in en", "Write it as"),
    ],
)
def test_a_condition_that_would_mislead_is_refused(where, remedy):
    with pytest.raises(ConfigError, match=remedy):
        Reading.of(where=where)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_takes_out_texts_and_whole_numbers(encoding, tmp_path):
    write(tmp_path / "my list", "007\r\n\r\n 12 \r\n9007199254740993".encode(encoding))
    ids = ["007", "7", 7, 12.0, 13, 2**53 + 1, 2**53]
    rows = corpus(tmp_path, [{"text": repr(each), "id": each} for each in ids])
    assert texts(rows, where="id not in @'my list'") == ["'7'", "13", str(2**53)]
    assert texts(rows, where='id in @"my list" and id<100') == ["'007'", "7", "12.0"]


@pytest.mark.parametrize(("value", "said"), [(7, "'id'"), (0.5, "whole"), (2.0**60, "whole")])
def test_a_number_that_a_list_cannot_name_is_a_bad_record(value, said, tmp_path):
    write(tmp_path / "list", "id\n7\n")
    with pytest.raises(MegatokError, match=said):
        holds("id in @list", value)


@pytest.mark.parametrize("content", [None, b"", b"\n \n", b"caf\xe9", b"a\0b\0", b'"a"\n"b"\n'])
def test_what_is_no_list_is_refused(content, tmp_path):
    if content is not None:
        write(tmp_path / "list", content)
    with pytest.raises(FileError, match="list"):
        Reading.of(where="id not in @list")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list", '{"id": "a"}\n{"id": "b"}\n'),
        ("list.json", '["a", "b"]'),
        ("list.json", '[\n  "a",\n  "b"\n]'),
        ("list.csv", "id,reason\na,court\n"),
        ("list.CSV", 'id\n"a"\n'),
        ("list.tsv", "a\tcourt\n"),
    ],
)
def test_a_list_whose_lines_are_not_its_values_is_refused(name, content, tmp_path):
    write(tmp_path / name, content)
    with pytest.raises(FileError, match="one value a line"):
        Reading.of(where=f"id not in @{name}")


def test_a_takedown_drops_no_record_for_lack_of_an_id(tmp_path):
    write(tmp_path / "list.csv", "id\na\n")
    rows = corpus(tmp_path, [{"text": "1", "id": "a"}, {"text": "2"}, {"text": "3", "id": "c"}])
    with pytest.raises(MegatokError, match="line 2: the record has no 'id'"):
        preprocess(rows, "o", ByteLevelTokenizer(), where="id not in @list.csv")
    assert texts(rows, where=["id!=null", "id not in @list.csv"]) == ["3"]
    assert texts(rows, where="id in @list.csv") == ["1"]


def test_a_list_at_a_url_is_refused_with_the_remedy():
    with pytest.raises(FileError, match="must be a local file"):
        Reading.of(where="id not in @s3://bucket/list")


def test_many_phrases_are_found_as_each_is_alone(tmp_path):
    draw = random.Random(0)
    phrases = ["".join(draw.choices("abя猫 ", k=5)) + "b" for _ in range(300)]
    values = ["".join(draw.choices("abя猫 ", k=40)) for _ in range(200)]
    write(tmp_path / "list", "\n".join(phrases))
    expected = [value for value in values if not any(each in value for each in phrases)]
    assert 0 < len(expected) < len(values)
    table = write(tmp_path / "in.parquet", parquet({"text": values}))
    assert texts(table, where="text not contains @list") == expected

    (used,) = Reading.of(where="text contains @list").conditions
    assert used.holds(phrases[0])
    assert pickle.loads(pickle.dumps(used)).holds(phrases[0])


def test_the_summary_tells_what_each_condition_removed(tmp_path, capsys):
    write(tmp_path / "list", "1\n2\n2\n99\n")
    rows = corpus(tmp_path, [{"text": f"text {n}", "id": n} for n in range(10)])
    where = ["id not in @list", "id>=2 and text not contains zebra"]
    flags = ["--output-prefix", "o", "--tokenizer-type", "ByteLevelTokenizer"]
    assert main(["preprocess", "--input", str(rows), "--where", *where, *flags]) == 0
    printed = capsys.readouterr().out
    for told in ("id not in @list (3 listed): 2", "id>=2: 1", "text not contains zebra: 0"):
        assert f"records removed by {told}" in printed


@pytest.mark.parametrize("output", ["--output-prefix", "--output-dir"])
def test_it_tells_that_in_the_order_of_the_conditions(output, tmp_path, capsys):
    rows = corpus(tmp_path, [{"text": "t", "z": z, "a": a} for z in (0, 1) for a in (0, 1, None)])
    flags = ["--where", "z=1", "a=1", output, "o", "--tokenizer-type", "ByteLevelTokenizer"]
    assert main(["preprocess", "--input", str(rows), *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.removeprefix("note").strip() for line in lines if line.startswith("note")] == [
        "records removed by z=1: 3",
        "records removed by a=1: 2",
        "records filtered out for lack of 'a': 1",
    ]


def test_a_folder_is_not_passed_off_as_filtered_by_a_list_that_has_changed(tmp_path):
    rows = corpus(tmp_path, [{"text": "a", "id": 1}, {"text": "b", "id": 2}])
    options = {"output_dir": "o", "tokenizer": ByteLevelTokenizer(), "where": "id not in @list"}
    write(tmp_path / "list", "1\n")
    preprocess(rows, **options)
    write(tmp_path / "list", "2\n")
    with pytest.raises(MegatokError, match="where_lists"):
        preprocess(rows, **options)


@pytest.mark.parametrize("output", ["output_prefix", "output_dir"])
def test_renaming_a_field_that_no_record_has_is_an_error(output, tmp_path):
    rows = corpus(tmp_path, [{"text": "raw", "clean": "clean " * 20}] * 500)
    options = {output: "o", "tokenizer": ByteLevelTokenizer()}
    with pytest.raises(ConfigError, match="none of the 500 records has a field 'claen'"):
        preprocess(rows, rename={"claen": "text"}, **options)


def polars_file(folder, suffix):
    times = polars.Series([1706702400123456789, 1706702300000000000])
    frame = polars.DataFrame(
        {
            "text": ["a text that is too long to lie within its view", "b"],
            "lang": polars.Series(["en", "de"], dtype=polars.Categorical),
            "seen": times.cast(polars.Datetime("ns", "UTC")),
        }
    ).with_columns(meta=polars.struct("seen", "lang"))
    path = folder / f"in.{suffix}"
    frame.write_ipc(path) if suffix == "arrow" else frame.write_parquet(path)
    return path


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_the_categories_and_nanoseconds_of_polars_are_read(suffix, tmp_path):
    path = polars_file(tmp_path, suffix)
    assert texts(path, where="lang==de") == texts(path, where="meta.lang!=en") == ["b"]
    assert texts(path, where='seen<"2024-01-31 12:00:00"') == ["b"]
    (batch,) = batches(path, keep_fields="meta.seen")
    assert kept_fields(batch, ["meta.seen"]) == {
        "meta.seen": ["2024-01-31T12:00:00.123456789+00:00", "2024-01-31T11:58:20+00:00"]
    }


def test_nanoseconds_need_no_pandas(tmp_path, request):
    program = (
        "import sys; sys.modules['pandas'] = None\n"
        "from tests.inputs import texts\n"
        "assert texts(sys.argv[1], where='seen<2024-01-31T12:00') == ['b']"
    )
    command = [sys.executable, "-c", program, polars_file(tmp_path, "parquet")]
    subprocess.run(command, cwd=request.config.rootpath, check=True)


@pytest.mark.parametrize(
    ("where", "values", "expected"),
    [
        ("x>=0.7", [0.5, 0.699999988079071, 0.9], [False, True, True]),
        ("x!=2", [1, 2], [True, False]),
        ("x==en", ["en", "", "de"], [True, False, False]),
        ("x!=en", ["en", "nan"], [False, True]),
        ("x>=0.7", [0.9, float("nan")], None),
        ("x>=1", [1, None], None),
        ("x>=1", [True], None),
        ("x==en", ["en", 1], None),
    ],
)
def test_only_plain_values_are_tested_all_at_once(where, values, expected):
    (condition,) = Reading.of(where=where).conditions
    assert condition.holds_for_all(values) == expected
    if expected:
        assert list(map(condition.holds, values)) == expected
