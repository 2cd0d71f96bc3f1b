"""Every document knows its file, its line and its kept fields, however it was stored."""

import gzip
import io
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from megatok.data import IndexedReader
from megatok.data.store.manifest import read_manifest
from megatok.data.store.merge import merge
from megatok.data.store.sources import SourceRun, encode_block
from megatok.errors import FileError
from tests.corpora import write
from tests.stored_data import BYTES, EOD, by_megatron, encode, overwrite, write_records

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

OPTIONS = {"keep_fields": ["id"], "where": ["score>0"], "on_bad_record": "skip", "part_bytes": 900}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A folder of inputs, the documents that they must give, and their bad lines."""
    folder = tmp_path_factory.mktemp("corpus")
    documents, bad = [], []
    for name, pack in (("a.jsonl", bytes), ("b.jsonl.gz", gzip.compress)):
        lines = []
        for line in range(1, 81):
            text = "" if line % 11 == 0 else f"{name} {line}"
            record = {"text": text, "id": f"é{line}", "score": line % 7}
            if line % 13 == 0:
                lines.append("")
            elif line % 17 == 0:
                lines.append("{broken")
                bad.append((str(folder / name), line))
            else:
                lines.append(json.dumps(record))
                if record["score"]:
                    documents.append((text, str(folder / name), line, {"id": record["id"]}))
        write(folder / name, pack("\n".join(lines).encode()))
    return folder, documents, bad


def documents_in(name):
    reader, found = IndexedReader(name), []
    for number in range(len(reader.document_index) - 1):
        text = "".join(bytes(row[:-1].tolist()).decode() for row in reader.document(number))
        source = reader.source(number)
        assert (source.unit, source.after_byte) == ("line", 0)
        found.append((text, source.file, source.number, source.fields))
    return found


def skipped_in(name):
    entries = map(json.loads, Path(f"{name}.skipped").read_text().splitlines())
    return [(entry["file"], entry["line"]) for entry in entries]


def in_shards(folder, output):
    for index in (2, 0, 1):
        encode(folder, output, shard=(index, 3), **OPTIONS)
    return f"{output}_text_document"


STORED = {
    "one file": lambda folder, output: encode(folder, output, **OPTIONS),
    "folder": lambda folder, output: encode(folder, output_dir=output, **OPTIONS),
    "shards": in_shards,
}


@pytest.mark.parametrize("how", STORED)
def test_sources_survive_filters_skips_and_a_merge(how, corpus, tmp_path):
    folder, documents, bad = corpus
    name = STORED[how](folder, tmp_path / "out")
    assert documents_in(name) == documents
    merge([name], tmp_path / "merged")
    assert documents_in(tmp_path / "merged") == documents
    assert skipped_in(tmp_path / "merged") == bad
    if how != "shards":
        assert skipped_in(name) == bad


@pytest.mark.parametrize("how", ["folder", "shards"])
def test_a_part_opened_alone_counts_lines_from_the_top_of_the_file(how, corpus, tmp_path):
    folder, documents, _ = corpus
    pairs = IndexedReader(STORED[how](folder, tmp_path / "out")).dataset.pairs
    assert len(pairs) > 2
    assert [each for pair in pairs for each in documents_in(pair.prefix)] == documents


def test_the_manifests_of_many_parts_are_read_once_for_all_sources(tmp_path, monkeypatch):
    corpus = write_records(tmp_path / "in.jsonl", [{"text": f"{n:05}"} for n in range(40)])
    encode(corpus, output_dir=tmp_path / "web", part_bytes=36)
    reader, read = IndexedReader(tmp_path / "web"), Mock(wraps=read_manifest)
    monkeypatch.setattr("megatok.data.store.pairs.read_manifest", read)
    assert [reader.source(n).number for n in reversed(range(40))] == [*range(40, 0, -1)]
    assert read.call_count == len(reader.dataset.pairs) == 20


def test_a_shard_without_its_neighbours_says_from_where_it_counts(tmp_path):
    corpus = write_records(tmp_path / "in.jsonl", [{"text": f"{n:05}"} for n in range(10)])
    reader = IndexedReader(encode(corpus, tmp_path / "out", shard=(1, 2)))
    source = reader.source(2)
    rest = corpus.read_bytes()[source.after_byte :].splitlines()
    assert bytes(reader[2][:-1].tolist()) == b"00007"
    assert rest[source.number - 1] == b'{"text": "00007"}'
    assert str(source).endswith(f"line 3 after byte {corpus.stat().st_size // 2}")


def test_lines_are_not_added_up_across_two_versions_of_a_file(tmp_path):
    for name, texts in (("old", ["a" * 15, "b"]), ("new", ["a", "a", "b"])):
        corpus = write_records(tmp_path / "in.jsonl", [{"text": text} for text in texts])
        encode(corpus, tmp_path / name, part_bytes=28)
    merge([tmp_path / "old", tmp_path / "new"], tmp_path / "both", allow_repeats=True)
    assert [IndexedReader(tmp_path / name).source(-1).number for name in ("old", "new")] == [2, 3]
    source = IndexedReader(tmp_path / "both").source(-1)
    assert source.after_byte
    assert source.number == 1


def test_a_merge_with_older_data_keeps_the_sources_that_there_are(tmp_path):
    old = by_megatron(tmp_path / "old", [[1], [2, 3]])
    new = encode(write_records(tmp_path / "in.jsonl", [{"text": "a"}] * 2), tmp_path / "new")
    merge([old, new, old], tmp_path / "all", allow_repeats=True)
    sources = map(IndexedReader(tmp_path / "all").source, range(6))
    assert [source and source.number for source in sources] == [None, None, 1, 2, None, None]
    assert IndexedReader(old).source(0) is None
    merge([old], tmp_path / "all")
    assert not (tmp_path / "all.sources").exists()


def test_sources_that_an_older_release_left_behind_are_not_used(tmp_path):
    name = encode(write_records(tmp_path / "in.jsonl", [{"text": "a"}] * 3), tmp_path / "out")
    for file in Path(__file__).parents[3].glob("fixtures/format-1/data/small_text_document.*"):
        shutil.copy(file, name + file.suffix)
    assert IndexedReader(name).source(0) is None


def test_the_record_is_small_and_any_zstd_reader_opens_it(tmp_path):
    corpus = write_records(tmp_path / "in.jsonl", [{"text": "a"}] * 20_000)
    content = Path(f"{encode(corpus, tmp_path / 'out')}.sources").read_bytes()
    assert len(content) < 20_000 / 10
    runs = [run for line in zstd.open(io.BytesIO(content)) for run in json.loads(line)]
    assert {run["file"] for run in runs} == {str(corpus)}
    assert sum(len(run["steps"]) for run in runs) == 20_000


def test_a_kept_value_may_hold_a_lone_surrogate():
    run = SourceRun("chats.jsonl", "line", [3], [{"images": ["\ud800.png"]}])
    [stored] = json.loads(zstd.decompress(encode_block([run])))
    assert stored == {"file": run.file, "steps": [3], "unit": "line", "fields": run.fields}


def test_every_file_belongs_to_a_pair_as_megatrons_merge_tool_demands(corpus, tmp_path):
    in_shards(corpus[0], tmp_path / "shards/web")
    encode(corpus[0], output_dir=tmp_path / "folder", **OPTIONS)
    for folder in (tmp_path / "shards", tmp_path / "folder/parts"):
        files = list(folder.iterdir())
        assert {file.suffix for file in files} == {".bin", ".idx", ".json", ".sources", ".skipped"}
        assert all(file.with_suffix(".idx").is_file() for file in files)


@pytest.mark.parametrize(
    ("offset", "content", "message"),
    [
        (20, b"\xff\xff", "block 0"),
        (-1, b"?", "does not end in its table"),
        (-12, b"\2", "Upgrade megatok"),
        (-20, b"\xff" * 8, "does not end in its table"),
        (-36, b"\7", "not one of 2 documents"),
    ],
)
def test_a_damaged_record_is_refused(offset, content, message, run, tmp_path):
    name = encode(write_records(tmp_path / "in.jsonl", [{"text": "a"}] * 2), tmp_path / "out")
    file = Path(f"{name}.sources")
    overwrite(file, offset % file.stat().st_size, content)
    with pytest.raises(FileError, match=message):
        IndexedReader(name).source(0)
    assert file.name in run("verify", name, fails=True)
    assert file.name in run("merge", "--input", name, "--output-prefix", tmp_path / "o", fails=True)
    file.unlink()
    run("verify", name)
    assert "have no source" in run.warnings


def test_inspect_finds_a_document_by_its_number_or_by_a_token(run, tmp_path):
    texts = ["ab", "", ["c", "de"], "f\x1b[2Jg"]
    records = [{"text": text, "url": f"u\x1b{n}"} for n, text in enumerate(texts)]
    corpus = write_records(tmp_path / "in.jsonl", records)
    encode(corpus, output_dir=tmp_path / "out", keep_fields=["url"], part_bytes=40)

    def inspect(*flags):
        return json.loads(run("inspect", tmp_path / "out", "--json", *flags))

    third = inspect("--document", 2, *BYTES)
    assert (third["text"], third["sequence_lengths"]) == ("cde<eod>", [1, 3])
    where = {"file": str(corpus), "unit": "line", "number": 3, "after_byte": 0}
    assert third["source"] == where | {"fields": {"url": "u\x1b2"}}
    places = [(0, n) for n in range(3)] + [(2, n) for n in range(4)] + [(3, n) for n in range(7)]
    found = [inspect("--token", token) for token in range(14)]
    assert [(each["document"], each["position"]) for each in found] == places
    assert found[0]["ids"] == [97, 98, EOD]

    shown = run("inspect", tmp_path / "out", "--token", 13, *BYTES)
    assert "in.jsonl, line 4" in shown
    assert "f\\x1b[2Jg<eod>" in shown
    assert "\x1b" not in shown
    assert "has 14" in run("inspect", tmp_path / "out", "--token", 14, fails=True)
    assert "no document -1" in run("inspect", tmp_path / "out", "--document", -1, fails=True)
