"""Ranks on one machine share the download cache."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONTENT = bytes(range(256)) * (16 << 10)
FETCH = """
import hashlib, sys
from megatok.io.locations import locate
print("ready", flush=True)
print(hashlib.sha256(locate(sys.argv[1]).fetch().read_bytes()).hexdigest())
"""


class _StallsOnce(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        if self.server.requests == 1:
            self.wfile.write(CONTENT[: len(CONTENT) // 2])
            self.server.released.wait()
        else:
            self.wfile.write(CONTENT)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _StallsOnce) as server:
        server.requests, server.released = 0, threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.mark.timeout(90)  # far below the ten minutes that a lock left behind would cost
def test_the_others_finish_when_the_first_download_is_killed_half_way(server, tmp_path):
    command = [sys.executable, "-c", FETCH, f"http://127.0.0.1:{server.server_port}/vocab.bin"]
    environment = {**os.environ, "MEGATOK_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}
    with ExitStack() as stack:

        def start():
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n"
            return process

        first = start()
        while not any(path.is_file() and path.stat().st_size > 1e5 for path in tmp_path.rglob("*")):
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(0.05)
        others = [start() for _ in range(3)]
        assert [process.poll() for process in others] == [None] * 3
        first.kill()
        digests = [process.stdout.read().strip() for process in others]
    assert digests == [sha256(CONTENT).hexdigest()] * 3
    assert server.requests == 2
