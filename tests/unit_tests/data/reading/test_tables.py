"""Parquet and Arrow, as pyarrow and `datasets` write them."""

import datasets
import pyarrow.parquet
import pytest

from megatok.errors import FileError
from tests.corpora import write
from tests.inputs import arrow, batches, parquet, records, texts

TEXTS = [f"text {number}" for number in range(40)]


def calling(name, arguments, answer):
    call = {"function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}]


UNEVEN = [
    {"messages": calling("tide", {"port": "Oban/Mull 🌊"}, "High"), "system": "Be brief."},
    {"messages": calling("roll", {"sides": 6, "dice": [1, None]}, "4"), "system": None},
]


def test_a_saved_dataset_is_read_without_its_caches(tmp_path, caplog):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert texts(tmp_path) == TEXTS
    assert not caplog.text
    (tmp_path / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(FileError, match=r"data-00001-of-00003\.arrow', which is missing"):
        texts(tmp_path)


def test_saved_splits_are_refused_unless_each_is_named(tmp_path, caplog):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert texts(tmp_path / "train") == ["train"]
    assert not caplog.text
    with pytest.raises(FileError, match="several splits"):
        texts(tmp_path)
    with pytest.raises(FileError, match="several splits"):
        texts(tmp_path / "*" / "*.arrow")
    assert texts([tmp_path / "test", tmp_path / "train"]) == ["test", "train"]


def test_a_partitions_column_a_doubled_one_and_other_bytes_than_utf8_are_named(tmp_path):
    table = pyarrow.table({"text": ["a", "b"], "language": ["en", "de"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parted", partition_cols=["language"])
    with pytest.raises(FileError, match="give the folders language=VALUE"):
        texts(tmp_path / "parted", where=("language==en",))
    assert texts(tmp_path / "parted" / "language=en") == ["a"]

    pyarrow.parquet.write_table(table.rename_columns(["text"] * 2), tmp_path / "twice.parquet")
    with pytest.raises(FileError, match="2 columns named 'text'"):
        texts(tmp_path / "twice.parquet")

    latin = pyarrow.table({"text": pyarrow.array([b"caf\xe9"]).view(pyarrow.string())})
    pyarrow.parquet.write_table(latin, tmp_path / "latin.parquet")
    (batch,) = batches(tmp_path / "latin.parquet")
    assert "Write the table again" in batch.bad[0]


def stored(dataset, folder):
    dataset.to_parquet(folder / "in.parquet")
    dataset.save_to_disk(folder / "saved")
    return [records(folder / name, json_keys=()) for name in ("in.parquet", "saved")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on_mixed_types": "use_json"},
        {"features": datasets.Features(messages=datasets.Json(), system=datasets.Value("string"))},
    ],
    ids=["structs", "json-where-mixed", "json-column"],
)
def test_uneven_records_come_back_as_they_were(options, tmp_path):
    expected = [UNEVEN[0], {"messages": UNEVEN[1]["messages"]}]
    assert stored(datasets.Dataset.from_list(UNEVEN, **options), tmp_path) == [expected] * 2


def test_a_turns_text_stays_text_where_it_could_pass_for_json(tmp_path):
    contents = [
        [{"type": "text", "text": "a b"}],
        "42",
        "null",
        '{"tide": 4.0}',
        "[1, 2]",
        {"a": 1},
    ]
    rows = [{"messages": [{"role": "user", "content": content}]} for content in contents]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert stored(dataset, tmp_path) == [rows] * 2


def test_a_map_is_a_dict(tmp_path):
    kind = pyarrow.map_(pyarrow.string(), pyarrow.int8())
    corpus = write(tmp_path / "in.parquet", parquet({"m": pyarrow.array([[("a", 1)], []], kind)}))
    assert records(corpus, json_keys=()) == [{"m": {"a": 1}}, {"m": {}}]


@pytest.mark.parametrize("store", [parquet, arrow])
@pytest.mark.parametrize("where", [(), "n>=0"])
def test_a_text_that_many_rows_repeat_is_read_a_batch_at_a_time(store, where, tmp_path):
    codes = pyarrow.array([0, 1] * 150, pyarrow.int8())
    column = pyarrow.DictionaryArray.from_arrays(codes, ["x" * 10_000, "y" * 10_000])
    for form in (column, column.cast(pyarrow.string())):
        corpus = write(tmp_path / "in", store({"n": range(300), "text": form}))
        read = list(batches(corpus, batch_bytes=50_000, where=where))
        assert [each["text"][0] for batch in read for each in batch.records] == ["x", "y"] * 150
        assert max(batch.size for batch in read) < 3 * 50_000


@pytest.mark.parametrize("options", [{}, {"write_page_index": True}])
@pytest.mark.parametrize("later", [TEXTS, TEXTS[:3], []])
def test_parquet_files_that_were_joined_are_an_error(options, later, tmp_path):
    first, last = (
        parquet({"text": pyarrow.array(each, "string")}, **options) for each in (TEXTS, later)
    )
    assert texts(write(tmp_path / "in.parquet", last)) == later
    with pytest.raises(FileError, match="several Parquet files"):
        texts(write(tmp_path / "in.parquet", first + last))


@pytest.mark.parametrize(
    ("later", "cause"), [(TEXTS, "several Arrow"), ([], "several Arrow"), (TEXTS[:3], "corrupt")]
)
def test_arrow_files_that_were_joined_are_an_error(later, cause, tmp_path):
    first, last = (
        arrow({"text": pyarrow.array(each, "string")}, pyarrow.ipc.new_file)
        for each in (TEXTS, later)
    )
    assert texts(write(tmp_path / "in.arrow", last)) == later
    with pytest.raises(FileError, match=cause):
        texts(write(tmp_path / "in.arrow", first + last))


def test_arrow_streams_that_were_joined_are_all_read(tmp_path):
    assert texts(write(tmp_path / "in.arrow", arrow({"text": TEXTS}) * 2)) == TEXTS * 2


@pytest.mark.parametrize("new_writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_an_arrow_file_is_an_error_wherever_it_is_cut(new_writer, tmp_path):
    content = arrow({"text": TEXTS[:4]}, new_writer, rows=2)
    assert texts(write(tmp_path / "in.arrow", content)) == TEXTS[:4]
    for size in range(0, len(content), 4):
        with pytest.raises(FileError, match=r"in\.arrow"):
            texts(write(tmp_path / "in.arrow", content[:size]))
