"""However a file is cut, each record is read once and knows its line or row."""

import gzip
import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatok.data.reading import streams
from megatok.data.reading.input_files import Share, bundle
from megatok.data.reading.json_values import split_values
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import cut, divide, lines_before, read_batches, shares_of
from megatok.data.reading.text_columns import texts_of
from megatok.errors import FileError, RecordError
from tests.corpora import jsonl, write
from tests.inputs import arrow, batches, parquet, texts

NUMBERED = [f"text {number}" for number in range(1, 101)]


def numbered(read):
    """Each text with its number in the whole file."""
    found = []
    for batch in read:
        (column,) = texts_of(batch, ["text"])
        for text, which, number in zip(column.values(), *batch.origins(), strict=True):
            extent = batch.extents[which]
            before = lines_before(extent.share, Reading()) if extent.counted_from else 0
            found.append((before + number, text))
    return found


@given(
    lines=st.lists(st.none() | st.text(max_size=20)),
    sizes=st.tuples(st.integers(5, 90), st.integers(1, 60), st.integers(1, 40)),
    ending=st.sampled_from(["\n", "\r\n"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_no_cut_loses_or_repeats_a_line(lines, sizes, ending, pack, tmp_path, monkeypatch):
    part_bytes, batch_bytes, chunk_bytes = sizes
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(streams, "HEAD_BYTES", 16)
    content = ending.join("" if line is None else jsonl([line])[:-1] for line in lines)
    corpus = write(tmp_path / "in", pack(content.encode()))
    read = list(batches(corpus, part_bytes=part_bytes, batch_bytes=batch_bytes))
    assert numbered(read) == [(n, line) for n, line in enumerate(lines, 1) if line is not None]
    assert sum(batch.stored_bytes for batch in read) == max(corpus.stat().st_size, 1)


@given(
    values=st.lists(
        st.recursive(
            st.text('a"\\,]}[{é') | st.integers(), lambda inner: st.lists(inner, max_size=3)
        )
    ),
    step=st.integers(1, 9),
)
def test_an_array_is_split_alike_wherever_its_chunks_end(values, step):
    content = json.dumps(values, indent=1).encode()
    chunks = (content[start : start + step] for start in range(0, len(content), step))
    found = split_values(chunks, in_array=True, max_bytes=len(content), name="in")
    assert list(map(json.loads, found)) == values


FILES = {
    "in.jsonl": (jsonl(NUMBERED), True),
    "in.parquet": (parquet({"text": NUMBERED}, row_group_size=10), True),
    "one-group.parquet": (parquet({"text": NUMBERED}), False),
    "in.parquet.gz": (gzip.compress(parquet({"text": NUMBERED}, row_group_size=10)), False),
    "in.arrow": (arrow({"text": NUMBERED}), False),
    "in.json": (json.dumps([{"text": text} for text in NUMBERED]), False),
    "in.jsonl.gz": (gzip.compress(jsonl(NUMBERED).encode()), False),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_divided_into_parts_that_all_hold_records(name, tmp_path):
    content, is_divisible = FILES[name]
    (file,), reading = find_inputs(write(tmp_path / name, content)), Reading(batch_bytes=100)
    parts = divide(Share.whole(file), file.size // 4 + 1, reading)
    found = [numbered(read_batches([part], reading)) for part in parts]
    assert len(parts) == (4 if is_divisible else 1)
    assert all(found)
    assert [each for part in found for each in part] == list(enumerate(NUMBERED, 1))


@pytest.mark.parametrize("name", FILES)
def test_shards_and_batches_sent_to_a_worker_hold_the_same(name, tmp_path):
    files = find_inputs(write(tmp_path / name, FILES[name][0]))
    shares = [share for shard in range(7) for share in shares_of(files, (shard, 7))]
    reading = Reading(batch_bytes=100)
    sent = (pickle.loads(pickle.dumps(raw)) for raw in cut(shares, reading))
    assert numbered(raw.parse(reading) for raw in sent) == list(enumerate(NUMBERED, 1))


def test_small_files_share_a_batch_and_keep_their_names(tmp_path):
    write(tmp_path / "a.jsonl", "\n" + jsonl(["a"]))
    write(tmp_path / "b.jsonl", "")
    write(tmp_path / "c.parquet", parquet({"text": [None, "c"]}))
    (batch,) = batches(tmp_path)
    places = [
        (batch.extents[which], number) for which, number in zip(*batch.origins(), strict=True)
    ]
    assert [(str(extent.share.file), extent.unit, number) for extent, number in places] == [
        (f"{tmp_path}/a.jsonl", "line", 2),
        (f"{tmp_path}/c.parquet", "row", 2),
    ]
    assert str(*batch.bad_records()).startswith(f"{tmp_path}/c.parquet, row 1: 'text' holds null")
    assert batch.records_read == 3


@pytest.mark.parametrize("start", [b'{"text": "a"}\n{"text": "', b'[{"text": "a"}, {"text": "'])
def test_a_huge_record_is_refused_without_being_read_to_its_end(start, tmp_path):
    """The archive is cut short, which only a reader that went on could know."""
    corpus = write(tmp_path / "in.gz", gzip.compress(start + b"x" * 3_000_000)[:-9])
    with pytest.raises(RecordError, match=r"(line|record) 2: the record is over 1,000 bytes"):
        list(batches(corpus, max_document_bytes=1000))


@pytest.mark.parametrize("change", [-100, 1])
def test_a_worker_that_sees_another_copy_of_a_file_refuses_it(change, tmp_path):
    content = jsonl(NUMBERED)
    (file,) = find_inputs(write(tmp_path / "in.jsonl", content))
    write(tmp_path / "in.jsonl", (content + "\n")[: len(content) + change])
    with pytest.raises(FileError, match="another copy"):
        list(read_batches([Share(file, range(100, 200))], Reading()))


def test_a_stream_that_ends_early_is_noticed(tmp_path, monkeypatch):
    member = gzip.compress(jsonl(NUMBERED).encode())
    monkeypatch.setattr(streams, "read_chunks", lambda file: iter([file.read(len(member))]))
    with pytest.raises(FileError, match=f"now gives {len(member):,}"):
        texts(write(tmp_path / "in.gz", member * 2))


def test_checksums_follow_the_content_and_not_the_copy(tmp_path):
    lines = jsonl(NUMBERED * 50).splitlines(keepends=True)
    contents = ["".join(lines), "".join(lines), "".join(reversed(lines))]
    files = find_inputs([write(tmp_path / str(n), each) for n, each in enumerate(contents)])
    for checksum in (lambda file: Share.whole(file).checksum(), type(files[0]).sample_checksum):
        original, copy, other = map(checksum, files)
        assert original == copy != other
    os.utime(tmp_path / "0", (0, 0))
    (tmp_path / "1").unlink()
    assert [file.changed() for file in files] == [True, True, False]


def captions_with_codes(captions, codes):
    lines = captions.decode().splitlines()
    entries = {"": None, "?": RecordError("no caption")}
    return [entries.get(line, {"caption": line, "codes": codes.decode()}) for line in lines]


def test_a_bundle_makes_records_of_several_files(tmp_path):
    paths = write(tmp_path / "1.txt", "walk\n\n?\nrun\n"), write(tmp_path / "1.codes", "4 5")
    clip = bundle(find_inputs(paths), captions_with_codes)
    (batch,) = batches([clip], json_keys=(), where="caption!=walk", part_bytes=3)
    assert batch.records == [{"caption": "run", "codes": "4 5"}]
    assert batch.origins()[1].tolist() == [4]
    assert str(*batch.bad_records()) == f"{paths[0]}, line 3: no caption."
    assert not clip.changed()
    write(paths[1], "4 5 6")
    assert clip.changed()
