"""Hub names, against a mirror on loopback that answers a plain 404 for what it lacks."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from megatok import MegatokError, build_tokenizer
from megatok.tokenizer import MotionTokenizer
from tests.command import megatok
from tests.transformers_folders import write_byte_level_folder
from tests.vocabularies import MISTRAL_MODEL, OPTIONS, tokenizer


class Mirror(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests += 1
        if self.path.startswith("/api/"):
            return self.send_error(404)
        self.path = self.path.split("/", 5)[5]  # /OWNER/NAME/resolve/REVISION/FILE
        return super().send_head()

    def end_headers(self):
        if (path := Path(self.directory, self.path)).is_file():
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(path.read_bytes()).hexdigest())
        super().end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=folder)) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "c")}

        def fingerprint(*flags):
            done = megatok("info", "--json", "--tokenizer-model", "a/b", *flags, env=environment)
            return json.loads(done.stdout)["fingerprint"]

        server.folder, server.requests, server.fingerprint = folder, 0, fingerprint
        server.environment = environment
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("base", ["bytes", "mistral"])  # with and without files for AutoTokenizer
def test_an_uploaded_folder_is_restored_whole_and_then_needs_no_network(base, hub):
    tok = MotionTokenizer(tokenizer(base), codebook_size=4)
    tok.save_pretrained(hub.folder)
    assert hub.fingerprint("--tokenizer-type", "HuggingFaceTokenizer") == tok.fingerprint
    hub.requests = 0
    assert (hub.fingerprint(), hub.requests) == (tok.fingerprint, 0)


ENCODE_ON_REQUEST = """
import sys, megatok, transformers
for library, name in map(str.split, sys.stdin):
    if library.startswith("megatok"):
        options = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name}
        options["special_tokens_in_text"] = library.partition(":")[2] or "auto"
        print(megatok.build_tokenizer(options).tokenize("20 a"), flush=True)
    else:
        print(transformers.AutoTokenizer.from_pretrained(name)("20 a").input_ids, flush=True)
"""


def test_a_cached_name_gives_the_same_ids_again_and_needs_no_network(hub):
    """transformers 5 follows the file for some names, and else rebuilds it by its class's rules."""
    write_byte_level_folder(hub.folder, tokenizer_class="GPT2Tokenizer")
    command = [sys.executable, "-c", ENCODE_ON_REQUEST]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=hub.environment, **pipes) as child:

        def ids(library, name):
            hub.requests = 0
            print(library, name, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        assert ids("megatok", "owner/no-model") == ids("megatok", "owner/no-model") == [*b"20 a"]
        assert hub.requests == 0
        assert ids("megatok:literal", "owner/no-model") == [*b"20 a"]  # which is converted anew
        assert hub.requests == 0

        (hub.folder / "config.json").write_text('{"model_type": "llama"}')
        name = "deepseek-ai/deepseek-coder-tiny"
        first, second = ids("megatok", name), ids("megatok", name)
        assert hub.requests == 0
        assert first == second == ids("transformers", name)


def test_each_usual_file_name_is_tried(hub):
    shutil.copy(MISTRAL_MODEL, hub.folder / "spiece.model")
    found = hub.fingerprint("--tokenizer-type", "GPTSentencePieceTokenizer")
    assert found == tokenizer("mistral").fingerprint


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@pytest.mark.parametrize("location", ["/" + "x" * 300, "~no-such-user/x"], ids=["long", "home"])
def test_a_path_that_cannot_exist_is_an_ordinary_error(name, location):
    with pytest.raises(MegatokError, match="There is no"):
        build_tokenizer(OPTIONS[name] | {"tokenizer_model": location})
