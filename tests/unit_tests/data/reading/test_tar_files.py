"""Tar archives give what their folders would, and WebDataset's samples are records."""

import gzip
import io
import json
import lzma
import subprocess
import tarfile

import pytest

from megatok.data import IndexedReader, preprocess
from megatok.errors import FileError, RecordError
from tests.corpora import byte_texts, jsonl, sentences, write
from tests.inputs import parquet, records, texts
from tests.vocabularies import tokenizer

TEXTS = sentences(40)
AS_TEXTS = {f"docs/{number:02}.txt": text for number, text in enumerate(TEXTS)}


def tar(files, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def some(start, stop):
    return dict(list(AS_TEXTS.items())[start:stop])


def samples(**suffixes):
    return {
        f"{number:04}.{suffix}": make(text)
        for number, text in enumerate(TEXTS)
        for suffix, make in suffixes.items()
    }


FORMS = {
    "texts.tar": tar(AS_TEXTS),
    "texts.tgz": gzip.compress(tar(AS_TEXTS)),
    "unnamed": lzma.compress(tar(AS_TEXTS, format=tarfile.GNU_FORMAT)),
    "joined.tar": tar(some(0, 9)) + tar(some(9, None)),
    "long-names.tar": tar({f"{'é' * 99}/{name}": text for name, text in AS_TEXTS.items()}),
    "from-a-mac.tar": tar({"./._docs": b"\0", "README.md": "", **AS_TEXTS, ".git/a.json": "{}"}),
    "as-openwebtext.tar.xz": lzma.compress(
        tar({f"owt/{n}_data.xz": lzma.compress(tar(some(n, n + 20))) for n in (0, 20)})
    ),
    "records.tar": tar(
        {
            "a.jsonl.gz": gzip.compress(jsonl(TEXTS[:9]).encode()),
            "b.json": json.dumps([{"text": text} for text in TEXTS[9:20]]),
            "c.parquet": parquet({"text": TEXTS[20:]}),
        }
    ),
    "objects.tar": tar(samples(json=lambda text: json.dumps({"text": text}, indent=1))),
    "json-first.tar": tar(samples(cls=str, jpg=lambda _: b"\0", json=lambda _: "{}", txt=str)),
    "text-first.tar": tar(samples(txt=str, png=lambda _: b"\0", json=lambda _: '{"text": 0}')),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_documents(name, tmp_path):
    assert texts(write(tmp_path / name, FORMS[name]), part_bytes=999, batch_bytes=300) == TEXTS


def test_a_text_may_start_as_json_does(tmp_path):
    page = '{"a": 1} is an object.\n'
    corpus = write(tmp_path / "in.tar", tar({"a.txt": page, "b.txt": jsonl(["b"])}))
    assert texts(corpus) == [page, "b"]


def test_what_the_tar_command_packed_is_read_as_its_folder_is(tmp_path):
    for name, text in AS_TEXTS.items():
        write(tmp_path / "in" / name, text.replace("\n", "\r\n").encode("utf-16"))
    subprocess.run(["tar", "--sort=name", "-czf", "in.tar.gz", "-C", "in", "."], cwd=tmp_path)
    assert texts(tmp_path / "in.tar.gz") == texts(tmp_path / "in") == TEXTS


def test_a_samples_json_holds_its_fields(tmp_path):
    files = samples(json=lambda text: json.dumps({"long": len(text) > 50}), txt=str)
    corpus = write(tmp_path / "in.tar", tar(files))
    assert texts(corpus, where="long==true") == [text for text in TEXTS if len(text) > 50]
    assert records(corpus, json_keys=())[0] == {"long": len(TEXTS[0]) > 50, "text": TEXTS[0]}


@pytest.mark.parametrize("output", ["output_prefix", "output_dir"])
def test_a_source_names_the_file_in_its_archive(output, tmp_path, small_parts):
    inner = tar({"b.jsonl": jsonl([*TEXTS, None]), "c.jsonl": "\n" + jsonl(["last"])})
    corpus = write(tmp_path / "in.tar", tar({"a.jsonl": jsonl(["first"]), "x.tar": inner}))
    options = {"tokenizer": tokenizer("bytes"), output: tmp_path / "out", "workers": 2}
    with pytest.raises(RecordError, match=r"in\.tar/x\.tar/b\.jsonl, line 41: "):
        preprocess(corpus, **options)
    (prefix,) = preprocess(corpus, on_bad_record="skip", **options).prefixes
    assert byte_texts(prefix) == ["first", *TEXTS, "last"]
    assert [str(IndexedReader(prefix).source(number)) for number in (0, 40, 41)] == [
        f"{corpus}/a.jsonl, line 1",
        f"{corpus}/x.tar/b.jsonl, line 40",
        f"{corpus}/x.tar/c.jsonl, line 2",
    ]


def test_an_archive_is_an_error_wherever_it_is_cut_or_a_header_is_damaged(tmp_path):
    content = tar({"a.txt": "a", "b.txt": "b" * 512, "c.txt": "c"}, format=tarfile.USTAR_FORMAT)
    cut = [content[:size] for size in range(0, 6 * 512 + 1, 128)]
    damaged = [content[:at] + b"X" + content[at + 1 :] for at in (0, 1024, 2048)]
    for each in cut + damaged:
        with pytest.raises(FileError, match=r"Cannot read .*in\.tar"):
            texts(write(tmp_path / "in.tar", each), on_bad_record="skip")


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_is_an_error(kind, tmp_path):
    link = tarfile.TarInfo("b.txt")
    link.type, link.linkname = kind, "a.txt"
    with pytest.raises(FileError, match=r"'b\.txt' in .* is a link"):
        texts(write(tmp_path / "in.tar", link.tobuf() + tar({"a.txt": "a"})))


def test_an_archive_without_data_is_an_error(tmp_path):
    with pytest.raises(FileError, match="holds no file of text"):
        texts(write(tmp_path / "in.tar", tar({"a.jpg": b"\0"})))


@pytest.mark.parametrize(
    "files",
    [{"a.txt": "1", "meta.json": jsonl("2")}, {"x/train/a.txt": "1", "x/test/a.txt": "2"}],
)
def test_a_mixture_is_refused_with_globs_that_work(files, tmp_path):
    with pytest.raises(FileError, match="seems to hold") as caught:
        texts(write(tmp_path / "in.tar.gz", gzip.compress(tar(files))))
    globs = str(caught.value).split("'")[-4::2]
    assert [texts(glob) for glob in globs] == [["1"], ["2"]]


def test_a_name_that_comes_twice_is_refused(tmp_path):
    archive = write(tmp_path / "in.tar", tar(AS_TEXTS) + tar({"./docs/03.txt": "A later version."}))
    with pytest.raises(FileError, match=r"1 file\(s\) under the name of an earlier one"):
        texts(archive)
