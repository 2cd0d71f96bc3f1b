"""Inputs as people have them give the clean file's documents; damaged ones give an error."""

import bz2
import codecs
import datetime
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import s3fs

from megatok import MegatokError
from megatok.data import preprocess
from megatok.data.reading import streams
from megatok.data.reading.listing import find_inputs
from tests.corpora import byte_texts, jsonl, sentences, write
from tests.inputs import arrow, good_texts, parquet, texts
from tests.vocabularies import tokenizer

TEXTS = [*sentences(60), "line\u2028separator and \x85, [brackets] {braces}, \\"]
CLEAN = jsonl(TEXTS).encode()
RECORDS = [{"text": text, "meta": {"n": [1, 2]}} for text in TEXTS]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


COMPRESSORS = {"gz": gzip.compress, "zst": zstd, "xz": lzma.compress, "bz2": bz2.compress}
FORMS = {
    "bom.jsonl": codecs.BOM_UTF8 + CLEAN,
    "joined-with-boms.jsonl": CLEAN.replace(b"\n{", b"\n" + codecs.BOM_UTF8 + b"{"),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n \n" + CLEAN.replace(b"\n", b"\n\r\n\t\n"),
    "no-final-newline.jsonl": CLEAN[:-1],
    "ctrl-z.jsonl": CLEAN + b"\x1a",
    "utf-16.jsonl": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be.jsonl": codecs.BOM_UTF16_BE + CLEAN.decode().encode("utf-16-be"),
    "utf-32.jsonl": CLEAN.decode().encode("utf-32"),
    "escaped.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "nan.jsonl": CLEAN.replace(b'{"text"', b'{"score": NaN, "n": 1e999, "text": 0, "text"'),
    "array.json": json.dumps(RECORDS),
    "indented-array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "utf-16-array.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "pretty-objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "json-named.txt": CLEAN,
    "unpacked-by-a-browser.jsonl.gz": CLEAN,
    "compressed-without-saying-so": gzip.compress(CLEAN),
    "rows.parquet": parquet({"id": range(len(TEXTS)), "text": TEXTS}, row_group_size=7),
    "one-large-group.parquet": parquet({"pad": [f"{n:0999}" for n in range(61)], "text": TEXTS}),
    "whole-groups.parquet": parquet({"text": TEXTS}, row_group_size=31, write_statistics=False),
    "stream.arrow": arrow({"id": range(len(TEXTS)), "text": TEXTS}),
    "file.feather": arrow({"text": TEXTS}, pyarrow.ipc.new_file),
    "binary.parquet": parquet({"text": [text.encode() for text in TEXTS]}),
    **{f"one.jsonl.{suffix}": pack(CLEAN) for suffix, pack in COMPRESSORS.items()},
    **{f"two.jsonl.{s}": pack(CLEAN[:999]) + pack(CLEAN[999:]) for s, pack in COMPRESSORS.items()},
}


def run(inputs, folder, **options):
    return preprocess(inputs, folder / "out/o", tokenizer("bytes"), **{"workers": 1, **options})


def texts_in(inputs, folder, **options):
    return byte_texts(run(inputs, folder, **options).prefixes[0])


def skipped(summary):
    return [json.loads(line) for line in summary.skipped_file.read_text().splitlines()]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_documents(name, tmp_path):
    assert texts(write(tmp_path / name, FORMS[name]), part_bytes=1500, batch_bytes=700) == TEXTS


def test_all_forms_go_through_one_run(tmp_path, small_parts):
    inputs = [write(tmp_path / name, content) for name, content in FORMS.items()]
    assert texts_in(inputs, tmp_path, workers=2, part_bytes=3000) == TEXTS * len(FORMS)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_read_only_folder_is_read_in_place_in_sorted_order(workers, tmp_path, caplog):
    folder = tmp_path / "in"
    for name in ("e.jsonl.gz", "a.jsonl.gz", "sub/c.jsonl.gz"):
        write(folder / name, gzip.compress(jsonl([name]).encode()))
    for name in ("d.parquet", "b.parquet"):
        write(folder / name, parquet({"text": [name]}))
    for name in ("README.md", ".DS_Store", "_SUCCESS", ".git/config.json"):
        write(folder / name, "not data")
    before = sorted(folder.rglob("*"))
    folder.chmod(0o555)
    expected = ["a.jsonl.gz", "b.parquet", "d.parquet", "e.jsonl.gz", "sub/c.jsonl.gz"]
    assert texts_in(folder, tmp_path, workers=workers) == expected
    assert sorted(folder.rglob("*")) == before
    assert "README.md" in caplog.text
    assert texts_in([f"{folder}/*.parquet", folder / "a.jsonl.gz"], tmp_path) == [
        "b.parquet",
        "d.parquet",
        "a.jsonl.gz",
    ]


def test_our_own_output_is_not_taken_for_input(tmp_path, caplog):
    corpus = write(tmp_path / "index.json", jsonl([*TEXTS, None]))
    options = {"tokenizer": tokenizer("bytes"), "workers": 1, "part_bytes": 1000}
    preprocess(corpus, tmp_path / "file", on_bad_record="skip", **options)
    preprocess(corpus, output_dir=tmp_path / "folder", on_bad_record="skip", **options)
    with pytest.raises(MegatokError, match="holds null"):
        preprocess(corpus, tmp_path / "unfinished", **options)
    assert list(tmp_path.glob("unfinished.partial/**/*.json"))
    caplog.clear()
    assert [file.location for file in find_inputs(tmp_path)] == [str(corpus)]
    assert not caplog.text


def test_a_corpus_that_shares_its_name_with_an_index_is_read(tmp_path):
    write(tmp_path / "in/a.json", jsonl(["a"]))
    write(tmp_path / "in/a.idx", "0\n")
    assert texts_in(tmp_path / "in", tmp_path) == ["a"]


def test_a_circle_of_links_repeats_nothing(tmp_path):
    write(tmp_path / "in/sub/a.jsonl", jsonl(["a"]))
    write(tmp_path / "elsewhere/b.jsonl", jsonl(["b"]))
    (tmp_path / "in/sub/up").symlink_to("..")
    (tmp_path / "in/sub/out").symlink_to(tmp_path / "elsewhere")
    assert texts_in(tmp_path / "in", tmp_path) == ["a", "b"]


def test_repeated_and_empty_files_are_pointed_out(tmp_path, caplog):
    corpus = write(tmp_path / "in/a.jsonl", jsonl(["a"]))
    write(tmp_path / "in/a.jsonl.gz", gzip.compress(corpus.read_bytes()))
    (tmp_path / "in/link.jsonl").symlink_to(corpus)
    write(tmp_path / "in/none.jsonl", "")
    assert texts_in([*sorted(corpus.parent.iterdir()), corpus], tmp_path) == ["a"] * 4
    assert "3 input file(s) seem to repeat" in caplog.text
    assert "1 input file(s) are empty" in caplog.text


def test_a_glob_works_in_a_folder_with_brackets_in_its_name(tmp_path, monkeypatch):
    write(tmp_path / "v1/a.jsonl", jsonl(["other"]))
    monkeypatch.chdir(write(tmp_path / "v[1]/a.jsonl", jsonl(["a"])).parent)
    assert texts_in("*.jsonl", tmp_path) == ["a"]


def test_a_listed_file_is_opened_on_the_file_system_that_listed_it(tmp_path):
    archive = write(tmp_path / "in.zip", zipped(CLEAN))
    assert texts_in(f"zip://*.jsonl::{archive}", tmp_path) == TEXTS


def test_a_row_that_python_cannot_hold_is_a_bad_record(tmp_path):
    times = pyarrow.array([datetime.datetime(2000, 1, 1), 2**60], pyarrow.timestamp("us"))
    nested = pyarrow.StructArray.from_arrays([pyarrow.array(["a", "b"]), times], ["t", "when"])
    corpus = write(tmp_path / "in.parquet", parquet({"m": nested}))
    summary = run(corpus, tmp_path, json_keys=["m.t"], on_bad_record="skip")
    assert byte_texts(summary.prefixes[0]) == ["a"]
    assert [each["row"] for each in skipped(summary)] == [2]


def test_a_text_file_is_one_document(tmp_path):
    write(tmp_path / "in/a.txt", codecs.BOM_UTF8 + "Мир\r\nend\r\n".encode())
    write(tmp_path / "in/b.txt.gz", gzip.compress("[1] packed".encode("utf-16")))
    write(tmp_path / "in/c.md", "")
    write(tmp_path / "in/d.txt", "old\rMac\r")
    assert texts_in(tmp_path / "in", tmp_path) == ["Мир\nend\n", "[1] packed", "", "old\nMac\n"]


def test_utf16_that_is_also_valid_utf8_is_not_misread(tmp_path):
    corpus = write(tmp_path / "in.txt", "Мир вам".encode("utf-16-le"))
    with pytest.raises(MegatokError, match="--encoding utf-16-le"):
        run(corpus, tmp_path)
    assert texts_in(corpus, tmp_path, encoding="utf-16-le") == ["Мир вам"]


def test_s3_is_read_by_folder_glob_and_name(bucket, tmp_path):
    s3 = s3fs.S3FileSystem()
    for name in ("crlf.jsonl", "one.jsonl.zst", "rows.parquet"):
        s3.pipe(f"{bucket}/web/{name}", FORMS[name])
    assert texts_in(f"{bucket}/web", tmp_path, workers=2, part_bytes=5000) == TEXTS * 3
    assert texts([f"{bucket}/web/*.zst", f"{bucket}/web/crlf.jsonl"]) == TEXTS * 2
    for marker in ("web/", "web"):  # the empty objects that tools make to stand for a folder
        s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=marker)
        assert [texts(f"{bucket}/{name}") for name in ("web", "web/", "w*")] == [TEXTS * 3] * 3
    with pytest.raises(MegatokError, match=f"no input file at {bucket}/none"):
        find_inputs(f"{bucket}/none")

    listed = find_inputs(f"{bucket}/web/crlf.jsonl")
    s3.pipe(f"{bucket}/web/crlf.jsonl", FORMS["crlf.jsonl"].swapcase())
    with pytest.raises(MegatokError, match="changed during the run"):
        texts(listed)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_needs_the_flag(encoding, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["plain", "café"]).encode(encoding))
    with pytest.raises(MegatokError, match="--encoding"):
        run(corpus, tmp_path)
    assert texts_in(corpus, tmp_path, encoding=encoding) == ["plain", "café"]


BAD_LINES = {
    '{"text": null}': "holds null",
    '{"text": 5}': "holds 5",
    '{"text": ["a", {}]}': "holds {}",
    '{"body": "a", "id": 1}': r"no key 'text'; the keys there are \['body', 'id'\]",
    '{"text": "cut': "not valid JSON",
    '{"text": "a"} {"text": "b"}': "not valid JSON",
    '["a"]': "expected an object",
    '{"text": ' + "[" * 90_000: "nested too deeply",
    json.dumps({"text": "x" * 300_000}): "over 100,000 bytes",
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: line[:20])
def test_a_bad_line_stops_the_run_or_is_listed(line, pack, tmp_path, small_parts):
    content = jsonl(TEXTS[:40]) + "\n" + line + "\n" + jsonl(TEXTS[40:])
    corpus = write(tmp_path / "in.jsonl", pack(content.encode()))
    with pytest.raises(MegatokError, match=rf"in\.jsonl, line 42: .*{BAD_LINES[line]}"):
        run(corpus, tmp_path, max_document_bytes=100_000)
    assert list(tmp_path.glob("out/o_*")) == []

    summary = run(corpus, tmp_path, max_document_bytes=100_000, on_bad_record="skip")
    counts = summary.manifests[0].counts
    assert byte_texts(summary.prefixes[0]) == TEXTS
    assert (counts.records, counts.written, counts.empty, counts.skipped) == (62, 61, 0, 1)
    assert [(each["file"], each["line"]) for each in skipped(summary)] == [(str(corpus), 42)]


def test_shards_name_lines_and_rows_of_the_whole_file(tmp_path):
    values = [None if number % 10 == 0 else "x" * number for number in range(1, 101)]
    files = {"line": jsonl(values), "row": parquet({"text": values}, row_group_size=10)}
    for unit, content in files.items():
        corpus = write(tmp_path / unit, content)
        runs = (run(corpus, tmp_path, shard=(i, 3), on_bad_record="skip") for i in range(3))
        assert [each[unit] for summary in runs for each in skipped(summary)] == [
            *range(10, 101, 10)
        ]


def test_a_record_is_skipped_for_all_keys(tmp_path):
    lines = '{"a": "1", "b": "2"}\n{"a": "3"}\n{"a": "4", "b": "x"}\n{"a": "5", "b": "6"}\n'
    corpus = write(tmp_path / "in.jsonl", lines)
    options = {"json_keys": ["a", "b"], "on_bad_record": "skip"}
    summary = preprocess(corpus, tmp_path / "o", tokenizer("null"), **options)
    assert list(map(byte_texts, summary.prefixes)) == [["\1", "\5"], ["\2", "\6"]]
    assert [each["line"] for each in skipped(summary)] == [2, 3]


def test_a_clean_run_removes_an_earlier_list_of_skipped_records(tmp_path):
    corpus = write(tmp_path / "a", jsonl(["a", None]))
    listing = run(corpus, tmp_path, on_bad_record="skip").skipped_file
    assert listing.exists()
    assert run(write(tmp_path / "a", jsonl(["b"])), tmp_path).skipped_file is None
    assert not listing.exists()


def flip(content, place):
    return content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :]


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.jsonl", content)
    return file.getvalue()


DAMAGED = {
    **{f"cut.jsonl.{suffix}": pack(CLEAN)[:-9] for suffix, pack in COMPRESSORS.items()},
    **{f"later.jsonl.{s}": pack(CLEAN) + flip(pack(CLEAN), 1) for s, pack in COMPRESSORS.items()},
    "flipped.jsonl.gz": flip(gzip.compress(CLEAN), 300),
    **{f"start.jsonl.{suffix}": flip(pack(CLEAN), 0) for suffix, pack in COMPRESSORS.items()},
    "error-page.jsonl.gz": "<html>403 Forbidden</html>",
    "empty.jsonl.gz": b"",
    "cut.parquet": FORMS["rows.parquet"][:-20],
    "cut.json": FORMS["array.json"][:-1],
    "cut-utf-16.jsonl": FORMS["utf-16.jsonl"][:-1],
    "archive.zip": zipped(CLEAN),
    "pointer.jsonl": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_an_error_even_when_skipping(name, tmp_path):
    with pytest.raises(MegatokError, match=name):
        run(write(tmp_path / name, DAMAGED[name]), tmp_path, on_bad_record="skip")
    assert list(tmp_path.glob("out/o_*")) == []


@pytest.mark.parametrize("form", ["plain", "gzip", "array"])
def test_an_overlong_record_is_passed_over_without_being_held(form, tmp_path):
    values = ["before", "x" * (100 * streams.CHUNK_BYTES), "after"]
    content = json.dumps([{"text": v} for v in values]) if form == "array" else jsonl(values)
    corpus = write(
        tmp_path / "in", gzip.compress(content.encode(), 1) if form == "gzip" else content
    )
    tracemalloc.start()
    try:
        found = good_texts(corpus, max_document_bytes=1000)
        held = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == ["before", "after"]
    assert held < len(values[1]) / 2
