"""Paths and URLs mean the same to inputs, outputs, datasets and tokenizers."""

import json
import time
import zipfile
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import fsspec
import huggingface_hub.constants
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from megatok import MegatokError, build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.io import remote, stores
from tests.corpora import byte_texts, jsonl, sentences, write
from tests.inputs import texts
from tests.servers import FolderHandler, ftp_server, web_server
from tests.vocabularies import tokenizer

TEXTS = sentences(60)
SAVED = Path(__file__).parents[2] / "fixtures" / "format-1"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which pass at once."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(remote, "time", clock)
    return slept


class ByQuery(FolderHandler):
    def serve(self):
        number = self.path.partition("f=")[2][0]
        self.reply(200, {"Last-Modified": "the same"}, jsonl([number]).encode())


def test_a_query_tells_files_apart_and_a_new_signature_does_not(tmp_path):
    def grow(*queries):
        urls = [f"http://{server.host}/get?{query}" for query in queries]
        summary = preprocess(urls, None, tokenizer("bytes"), output_dir=tmp_path / "out")
        return byte_texts(summary.prefixes[0])

    with web_server(tmp_path, ByQuery) as server:
        assert grow("f=1&X-Amz-Signature=a") == ["1"]
        assert grow("f=2", "X-Amz-Signature=b&f=1&Expires=9") == ["1", "2"]


def test_a_files_format_is_told_by_its_name_and_not_by_its_query(tmp_path):
    write(tmp_path / "in" / "a.csv", "text\nrow\n")
    with web_server(tmp_path) as server:
        urls = [f"http://{server.host}/in/{name}?v=1.txt" for name in ("a.csv", "*.csv", "")]
        assert list(map(texts, urls)) == [["row"]] * 3
        assert all(request.path.endswith("?v=1.txt") for request in server.requests)


def test_a_url_that_went_through_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS))
    url, tok = Path("s3://b/x"), tokenizer("bytes")
    for use in (
        lambda: preprocess(url, "out", tok),
        lambda: preprocess(corpus, url, tok),
        lambda: preprocess(corpus, None, tok, output_dir=url),
        lambda: IndexedReader(url),
        lambda: tok.save_pretrained(url),
        lambda: build_tokenizer({"tokenizer_model": url}),
    ):
        with pytest.raises(MegatokError, match="s3://b/x has lost a slash"):
            use()
    assert list(tmp_path.iterdir()) == [corpus]


@pytest.mark.parametrize("scheme", ["ftp", "local"])
def test_output_makes_its_folders(scheme, pauses, tmp_path):
    tok = tokenizer("bytes")
    for number in range(3):
        write(tmp_path / "in" / f"{number}" / "a.jsonl", jsonl(TEXTS))
    with ftp_server(tmp_path) as host:
        root = f"ftp://me:word@{host}" if scheme == "ftp" else f"local://{tmp_path}"
        for made in (
            preprocess(f"{root}/in", f"{root}/new/one/web", tok),
            preprocess(f"{root}/in", None, tok, output_dir=f"{root}/new/a/web", part_bytes=9000),
        ):
            assert byte_texts(made.prefixes[0]) == TEXTS * 3
    assert byte_texts(tmp_path / "new/one/web_text_document") == TEXTS * 3
    assert byte_texts(tmp_path / "new/a/web") == TEXTS * 3


def test_a_dataset_is_read_from_a_web_server_and_not_written_to_one(tmp_path):
    corpus, tok = write(tmp_path / "in.jsonl", jsonl(TEXTS[:5])), tokenizer("bytes")
    preprocess(corpus, None, tok, output_dir=tmp_path / "web")
    with web_server(tmp_path) as server:
        assert byte_texts(f"http://{server.host}/web") == TEXTS[:5]
        with pytest.raises(MegatokError, match="web server"):
            preprocess(corpus, None, tok, output_dir=f"http://{server.host}/new")


def test_the_files_in_a_zip_file_are_named_with_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as file:
        file.writestr("in/a.csv", "text\nrow\n")
    for pattern in ("", "in", "*/*.csv", "in/a.csv"):
        made = preprocess(f"zip://{pattern}::{tmp_path}/x.zip", tmp_path / "o", tokenizer("bytes"))
        assert byte_texts(made.prefixes[0]) == ["row"]
        assert IndexedReader(made.prefixes[0]).source(0).file == f"zip://in/a.csv::{tmp_path}/x.zip"


class Unpinned(MemoryFileSystem):
    """As gcsfs, it gives each range from whatever the object then holds."""

    protocol, store, pseudo_dirs = "unpinned", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unpinned://"))

    def info(self, path, **options):
        found = super().info(path, **options)
        return {**found, "generation": found.get("created")}


def test_an_object_that_is_replaced_during_its_read_gives_no_part(tmp_path, monkeypatch):
    def read(file, size):
        content = super(MemoryFile, file).read(size)
        Unpinned().pipe("/in.jsonl", jsonl(["new"] * 9).encode())
        return content

    fsspec.register_implementation("unpinned", Unpinned, clobber=True)
    Unpinned().pipe("/in.jsonl", jsonl(["old"] * 9).encode())
    monkeypatch.setattr(MemoryFile, "read", read, raising=False)
    with pytest.raises(MegatokError, match="changed during the run"):
        preprocess("unpinned://in.jsonl", None, tokenizer("bytes"), output_dir=tmp_path, workers=1)
    assert list(tmp_path.rglob("*.idx")) == []


@pytest.mark.parametrize("as_date", [False, True])
def test_a_server_that_asks_for_a_pause_gets_it(as_date, pauses, tmp_path):
    write(tmp_path / "a.jsonl", jsonl(TEXTS))
    asked = formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    with web_server(tmp_path) as server:
        server.refusals += [(429, {"Retry-After": asked}), (503, {"Retry-After": "soon"})]
        assert texts(f"http://{server.host}/*.jsonl") == TEXTS
        assert pauses == [pytest.approx(100, abs=10), 0.5]
        server.refusals += [(429, {"Retry-After": "86400"})]
        with pytest.raises(MegatokError, match="429"):
            texts(f"http://{server.host}/a.jsonl")


class Hub(FolderHandler):
    """One repository of 40 files, which are served at its commit alone."""

    def serve(self):
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            size = len(jsonl(["00"]))
            files = [f"{number:02}.jsonl" for number in range(40)]
            answer = [{"type": "file", "oid": name, "size": size, "path": name} for name in files]
            self.reply(200, content=json.dumps(answer).encode())
        elif path.startswith("/api/"):
            self.reply(200, content=b'{"id": "me/web", "sha": "c0ffee"}')
        elif "/resolve/c0ffee/" in path and self.headers["Authorization"] == "Bearer dummy":
            self.reply(200, content=jsonl([path[-8:-6]]).encode())
        else:
            self.reply(404)


@pytest.mark.parametrize("names", [["*.jsonl"], [f"{number:02}.jsonl" for number in range(40)]])
def test_the_hub_is_listed_once_and_its_rate_limit_is_sat_out(names, pauses, tmp_path, monkeypatch):
    with web_server(tmp_path, Hub) as server:
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": f"http://{server.host}"})
        monkeypatch.setattr(stores, "_systems", {})
        urls = [f"hf://datasets/me/web/{name}" for name in names]
        made = preprocess(urls, None, tokenizer("bytes"), output_dir=tmp_path / "out", workers=1)
        assert byte_texts(made.prefixes[0]) == [f"{number:02}" for number in range(40)]
        assert sum("/tree/" in request.path for request in server.requests) == 1
        server.refusals += [(429, {"RateLimit": '"api";r=0;t=100'})]
        assert texts(urls[0])[0] == "00"
    assert pauses == [101]


def test_a_tokenizer_loads_from_a_store_as_it_is_now(bucket, tmp_path, monkeypatch):
    def fingerprint(model, **options):
        return build_tokenizer({"tokenizer_model": str(model), **options}).fingerprint

    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path))
    s3 = s3fs.S3FileSystem()
    for name in ("bytes", "sentencepiece"):
        s3.put(f"{SAVED / name}/", f"{bucket}/tok", recursive=True)
        s3.pipe(f"{bucket}/tok/model.safetensors", b"weights")
        assert fingerprint(f"{bucket}/tok") == fingerprint(SAVED / name)
    assert list(tmp_path.rglob("*.safetensors")) == []
    model, kind = "base/tokenizer.model", {"tokenizer_type": "SentencePieceTokenizer"}
    assert fingerprint(f"{bucket}/tok/{model}", **kind) == fingerprint(SAVED / name / model, **kind)
    with pytest.raises(MegatokError, match=f"no file or folder {bucket}/none"):
        fingerprint(f"{bucket}/none")


def test_a_saved_tokenizer_that_runs_as_python_code_loads_from_a_store(bucket, tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    options = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tmp_path / "byt5"}
    build_tokenizer(options).save_pretrained(tmp_path / "saved")
    s3fs.S3FileSystem().put(f"{tmp_path}/saved/", f"{bucket}/tok", recursive=True)
    assert build_tokenizer({"tokenizer_model": f"{bucket}/tok"}).tokenize("a") == [ord("a") + 3, 1]
