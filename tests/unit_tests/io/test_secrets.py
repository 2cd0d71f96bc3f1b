"""A URL's login and query reach its server, and no output, error or file."""

import base64
import logging
import random
import re
import shutil
import traceback
from pathlib import Path

import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from megatok import MegatokError, build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.io import remote
from megatok.io.urls import normalized, public_name, without_secrets
from megatok.tools.cli import COMMANDS, main
from tests.command import command_parser
from tests.corpora import jsonl, sentences, write
from tests.servers import ftp_server, web_server
from tests.vocabularies import tokenizer

MARK = "zq7"  # every secret starts and ends with it, so that a piece of one is found too
LOGINS = ["zq7@", "me:zq7@", "zq7:@", ":zq7@", "me:zq7@zq7@", "zq7@zq7:zq7:zq7@", "me:zq7%2Fzq7@"]
LOGINS += ["me:zq7'zq7@", "me:zq7=(&)zq7@"]
BROKEN_LOGINS = [f"me:zq7{sign}zq7@" for sign in ("/", "?", "#", "[", " ")]
QUERIES = ["?sig=zq7", "?a=zq7&X-Amz-Signature=zq7%2B/zq7", "?key=zq7@zq7", "?k=zq7::zq7"]
BYTES = "--tokenizer-type ByteLevelTokenizer"
SAVED = Path(__file__).parents[2] / "fixtures" / "format-1"

# {file} and {end} stand round a file on the web; {store} is a place that can be written to.
USES = [
    "preprocess --input {file}/in/a.jsonl{end} {file}/in/*.txt{end} --on-bad-record skip "
    "--keep-fields text --output-dir web --tokenizer-model {file}/bytes/{end} --workers 1",
    f"preprocess --input {{store}}/in/b.txt --output-prefix {{store}}/{{new}}/one {BYTES}",
    f"preprocess --input {{store}}/in/a.jsonl --output-dir {{store}}/{{new}}/web {BYTES} "
    "--on-bad-record skip --holdout 0.5 --holdout-output {store}/{new}/valid --workers 1",
    "verify {store}/{new}/web",
    "verify {file}/{new}/web",
    "inspect {store}/{new}/web",
    "inspect {store}/{new}/web --json",
    "inspect {file}/{new}/one --document 0",
    "merge --input {store}/{new}/web {file}/{new}/valid --output-prefix {store}/{new}/merged",
    "blend a=1:{store}/{new}/web b=1:{store}/{new}/valid",
    "encode text --tokenizer-model {store}/bytes",
    "decode 97 --tokenizer-model {store}/bytes",
    "info --json --tokenizer-type SentencePieceTokenizer "
    "--tokenizer-model {file}/sentencepiece/base/tokenizer.model{end}",
    "train-characters --input {file}/in/b.txt{end} --output characters",
]
NAMES_A_PLACE = re.compile(r"input|output|file|model|path|dir|list|template$|save|prefix|cache")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write(folder / "in/a.jsonl", jsonl(sentences(20)) + "a bad line\n")
    write(folder / "in/b.txt", "A text.")
    for name in ("bytes", "sentencepiece"):
        shutil.copytree(SAVED / name, folder / name)
    with web_server(folder) as server, ftp_server(folder) as server.ftp_host:
        server.folder = folder
        yield server


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs a command line in an empty folder, checks its output, and gives its status and that."""

    def run(arguments):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        output = "".join(capfd.readouterr())
        assert MARK not in output, (arguments, output)
        return status, output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    return run


def files_with_secrets(*folders):
    def content(path):
        stored = path.read_bytes() if path.is_file() else b""
        return zstd.decompress(stored) if path.suffix == ".sources" else stored

    paths = [path for folder in folders for path in folder.rglob("*")]
    return [path for path in paths if MARK in path.name or MARK.encode() in content(path)]


@pytest.mark.parametrize("seed", range(3))
def test_commands_that_succeed_keep_secrets(seed, served, command, tmp_path):
    draw = random.Random(seed)
    served.requests.clear()
    for use in USES:
        places = {
            "file": f"http://{draw.choice(LOGINS)}{served.host}",
            "end": draw.choice(QUERIES),
            "store": f"ftp://{draw.choice(LOGINS)}{served.ftp_host}",
            "new": f"new-{seed}",
        }
        status, output = command([word.format(**places) for word in use.split()])
        assert status == 0, (use, places, output)
    assert files_with_secrets(tmp_path, served.folder) == []
    logins = [request.headers["Authorization"] or "" for request in served.requests]
    assert any(MARK.encode() in base64.b64decode(each.removeprefix("Basic ")) for each in logins)
    assert any(MARK in request.path for request in served.requests)


def command_lines(name, url):
    """For each argument that names a place, a line that gives it the URL, as all required ones."""
    parser = command_parser(name)

    def given(action):
        if action.choices or action.type is int or action.dest == "text":
            return [*action.option_strings[:1], next(iter(action.choices or ["1"]))]
        return [*action.option_strings[:1], url()]

    def names_a_place(action):
        return action.nargs != 0 and not action.choices and NAMES_A_PLACE.search(action.dest)

    required = [action for action in parser._actions if action.required or action.dest == "text"]
    yield [name, *(word for action in required for word in given(action)), "--no-such-flag", url()]
    for action in [None, *filter(names_a_place, parser._actions)]:
        line = [word for each in dict.fromkeys([*required, action]) if each for word in given(each)]
        yield [name, *line]
        if "--tokenizer-type" in parser._option_string_actions:
            yield [name, *line, *BYTES.split()]


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_that_fail_keep_secrets(name, served, command, tmp_path):
    draw = random.Random(name)

    def url():
        login, query = draw.choice(LOGINS + BROKEN_LOGINS), draw.choice(["", *QUERIES])
        place = draw.choice([f"http://{login}{served.host}", f"ftp://{login}{served.ftp_host}"])
        return f"{place}/in/b.txt/{draw.choice(['gone.json', 'gone/', '*/*'])}{query}"

    for line in command_lines(name, url):
        command(line)
    assert files_with_secrets(tmp_path, served.folder) == []


@pytest.mark.parametrize("login", LOGINS + BROKEN_LOGINS)
def test_tracebacks_keep_secrets(login, served, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path))
    for use in (
        lambda url: preprocess(url, tmp_path / "out", tokenizer("bytes")),
        lambda url: build_tokenizer({"tokenizer_model": url}),
        IndexedReader,
    ):
        for end in ("a", "a/*", f"a{QUERIES[0]}"):
            served.refusals += [(503,)] * (remote.ATTEMPTS if end == "a/*" else 0)
            with pytest.raises(MegatokError) as caught:
                use(f"http://{login}{served.host}/{end}")
            served.refusals.clear()
            assert MARK not in "".join(traceback.format_exception(caught.value))


def test_the_log_keeps_secrets(caplog):
    logging.getLogger("megatok").warning("Leaving out %a.", "ftp://me:zq7@host/a")
    assert caplog.messages == ["Leaving out 'ftp://host/a'."]


@settings(max_examples=300)
@given(
    st.sampled_from(["{}", "simplecache::{}", "zip://a.jsonl::{}"]),
    st.sampled_from(["https", "s3", "sftp"]),
    st.text("@:%=&1a", max_size=4),
    st.sampled_from(["", "?sig=zq7", "?token=zq7/zq7"]),
)
def test_what_is_shown_is_the_url_without_its_secrets(chain, scheme, signs, query):
    url = chain.format(f"{scheme}://me:zq7{signs}zq7@host/a/b.jsonl{query}")
    assert public_name(url) == without_secrets(url) == chain.format(f"{scheme}://host/a/b.jsonl")


@pytest.mark.parametrize("login", [*BROKEN_LOGINS, "me:/zq7@", "me:zq7@/zq7@"])
@pytest.mark.parametrize("chain", ["", "zip://a::"])
def test_a_url_whose_password_has_no_clear_end_is_refused(chain, login):
    with pytest.raises(MegatokError, match=f"in the {chain}s3:// URL. Write .* percent-escape"):
        normalized(f"{chain}s3://{login}host/a?key=zq7@zq7")


@pytest.mark.parametrize(
    "name",
    [
        "a@b/c?d=e",
        "abfs://container@account.dfs.core.windows.net/a",
        "hf://gpt2@main/a",
        "hf://datasets/me/web@main/a",
        "http://[::1]:80/a@b",
        "s3://b/year=202?/month=01/a#1",
    ],
)
def test_what_is_no_secret_is_shown(name):
    assert public_name(name) == name
