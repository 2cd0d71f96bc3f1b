"""Downloads, against a server on loopback."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from megatok import MegatokError, build_tokenizer
from megatok.io import locations, remote
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, tokenizer

CONTENT = Path(MISTRAL_MODEL).read_bytes()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "stall":
            self.server.ended.wait(10)
            return
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if fault else CONTENT)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path))
    monkeypatch.setattr(remote, "STALL_SECONDS", 1)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults, server.ended = 0, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/tokenizer.model"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.ended.set()
        server.shutdown()


def test_a_url_is_downloaded_once_however_many_ask(server):
    options = OPTIONS["mistral"] | {"tokenizer_model": server.url}
    with ThreadPoolExecutor(4) as pool:
        prints = {tok.fingerprint for tok in pool.map(build_tokenizer, [options] * 4)}
    assert (prints, server.requests) == ({tokenizer("mistral").fingerprint}, 1)


def test_passing_faults_are_retried(server):
    server.faults = [503, "cut", "stall"]
    assert locations.locate(server.url).fetch().read_bytes() == CONTENT


@pytest.mark.parametrize("faults", [[404], ["cut"] * remote.ATTEMPTS])
def test_a_lasting_fault_is_an_error_and_leaves_no_file(faults, server, tmp_path):
    server.faults = list(faults)
    with pytest.raises(MegatokError, match="Cannot download http://127"):
        locations.locate(server.url).fetch()
    assert server.requests == len(faults)
    assert list(tmp_path.rglob("*model*")) == []


def test_a_pinned_hash_is_checked(server, tmp_path):
    with pytest.raises(MegatokError, match="has SHA-256"):
        locations.locate(f"{server.url}#sha256={'0' * 64}").fetch()
    assert list(tmp_path.rglob("*model*")) == []
    pinned = f"{server.url}#sha256={hashlib.sha256(CONTENT).hexdigest()}"
    assert locations.locate(pinned).fetch().read_bytes() == CONTENT
