"""Inputs behind a URL, from servers that fail as real ones do."""

import gc
import multiprocessing
import threading
import weakref
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile

from megatok.data import preprocess
from megatok.data.reading.input_files import Share
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches
from megatok.errors import FileError
from megatok.io import remote, stores
from tests.corpora import byte_texts, jsonl, sentences
from tests.inputs import parquet, texts
from tests.vocabularies import tokenizer

TEXTS = sentences(5000)
FILES = {
    "/web/a.jsonl": jsonl(TEXTS).encode(),
    "/web/b.parquet": parquet({"text": TEXTS}, row_group_size=1000),
    "/web": b'<a href="a.jsonl">a</a> <a href="b.parquet">b</a>',
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections alive

    def do_GET(self):
        server = self.server
        fault = server.faults.popleft() if server.faults else None
        content = FILES.get(self.path.partition("?")[0].rstrip("/"))
        if content is None or isinstance(fault, int):
            self.send_error(fault or 404)
            return
        wanted = self.headers["Range"] if server.has_ranges else None
        self.send_response(206 if wanted else 200)
        if wanted:
            first, last = wanted.removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(content) - 1)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            content = content[first : last + 1]
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", "other" if fault == "replaced" else "first")
        self.end_headers()
        self.close_connection = fault in ("drop", "stall")
        self.wfile.write(content[: len(content) // 2] if self.close_connection else content)
        if fault == "stall":
            server.has_ended.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.has_ranges, server.has_ended = deque(), True, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/web"
        server.handle_error = lambda *arguments: None  # a reader hangs up once it has enough
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.has_ended.set()
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "b.parquet?signature=x"])
def test_a_read_goes_on_after_errors_and_dropped_connections(name, has_ranges, server):
    server.has_ranges = has_ranges
    server.faults += [503, None, "drop", 503, 429, "drop", None, "drop"]
    assert texts(f"{server.url}/{name}", part_bytes=100_000) == TEXTS


def test_a_glob_matches_the_links_of_a_page(server):
    assert texts(f"{server.url}/*.parquet") == TEXTS


def test_forked_workers_read_from_a_server_that_keeps_connections_alive(server, tmp_path):
    options = {"workers": 2, "part_bytes": 200_000}
    summary = preprocess(f"{server.url}/", tmp_path / "o", tokenizer("bytes"), **options)
    assert byte_texts(summary.prefixes[0]) == TEXTS * 2


def test_a_stall_is_retried_and_then_an_error_that_blames_the_server(server, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.5)
    server.faults += [None, "stall"]
    assert texts(f"{server.url}/a.jsonl") == TEXTS
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    server.faults += [None, "stall"]
    with pytest.raises(FileError, match=r"Cannot fetch .*a\.jsonl.*stalled"):
        texts(f"{server.url}/a.jsonl")


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([403, None], "403 Forbidden"),
        ([None, *[503] * remote.ATTEMPTS, None], "after several tries: the server answers 503"),
        ([None, "drop", "replaced", None], "changed during the run"),
    ],
)
def test_a_lasting_failure_is_named_without_the_urls_secrets(faults, cause, server):
    server.faults += faults
    with pytest.raises(FileError, match=cause) as caught:
        texts(server.url.replace("//", "//me:secret@") + "/a.jsonl?signature=secret")
    assert "secret" not in str(caught.value)
    assert list(server.faults) == [None]


def test_any_file_system_is_retried_timed_out_and_read_by_ranges(monkeypatch):
    faults, sizes, has_ended = deque(["reset", "stall"]), [], threading.Event()

    def read(file, size):
        fault = faults.popleft() if faults else None
        if fault == "stall":
            has_ended.wait()
        if fault:
            raise ConnectionResetError
        sizes.append(size)
        return super(MemoryFile, file).read(size)

    fsspec.filesystem("memory").pipe("/ranges/in.jsonl", FILES["/web/a.jsonl"] * 4)
    monkeypatch.setattr(MemoryFile, "read", read, raising=False)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.5)
    (file,) = find_inputs("memory://ranges/in.jsonl")
    (batch,) = read_batches([Share(file, range(file.size // 4, file.size // 4 + 1))], Reading())
    has_ended.set()
    assert batch.records == [{"text": TEXTS[0]}]
    assert not faults
    assert sum(sizes) < file.size / 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_free_its_parents_file_system():
    """Its finalizer would close the connections that the parent goes on using."""
    parents = weakref.ref(stores.file_system("memory://a")[0])

    def work():
        assert stores.file_system("memory://a")[0] is not parents()
        gc.collect()
        assert parents() is not None

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
