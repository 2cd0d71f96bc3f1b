"""encode, decode and info, and what every command promises."""

import json
import os
import pty
import subprocess

import pytest

from megatok.tools import cli
from tests.command import COMMAND, megatok
from tests.corpora import byte_texts, jsonl, sentences, write
from tests.vocabularies import MISTRAL_MODEL, TEKKEN, tokenizer

BYTES = ["--tokenizer-type", "ByteLevelTokenizer"]
HEAVY = {"torch", "transformers"}
BACKENDS = HEAVY | {"tokenizers", "tiktoken", "sentencepiece", "gigatoken", "tokie"}


def imported_by(*arguments):
    done = megatok(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment["TERM"] = "xterm-256color"
    command = [*COMMAND, *map(str, arguments)]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=environment, check=True, timeout=60)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    return shown


def test_encode_and_decode_are_inverses():
    assert megatok("encode", "hé", *BYTES).stdout == "104 195 169\nh||é\n"
    encoded = json.loads(megatok("encode", "--json", *BYTES, input="hé").stdout)
    assert encoded == {"ids": [104, 195, 169], "tokens": ["h", "", "é"], "offsets": [0, 1, 1]}
    assert megatok("decode", 104, 195, 169, 256, *BYTES).stdout == "hé<eod>\n"
    decoded = megatok("decode", "--json", "--skip-special-tokens", *BYTES, input="[104, 256]")
    assert json.loads(decoded.stdout) == {"text": "h"}


def test_on_a_terminal_tokens_are_coloured_and_text_stays_text():
    shown = on_a_terminal("encode", "[b]\x1b[2J", *BYTES)
    assert "\x1b[30;48;5;" in shown
    assert "\\x1b" in shown
    assert "\x1b[2J" not in shown


def test_info_gives_sizes_special_ids_and_shards():
    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 1099]
    flags += ["--tensor-model-parallel-size", 2]
    info = json.loads(megatok("info", "--json", *flags).stdout)
    assert (info["vocab_size"], info["padded_vocab_size"]) == (1100, 1280)
    assert info["special_ids"]["eod"] == 1099
    assert info["shards"] == [{"start": 0, "stop": 640}, {"start": 640, "stop": 1280}]
    assert "640-1279" in megatok("info", *flags).stdout


def test_an_error_is_one_line_without_a_traceback():
    done = megatok("decode", 9999, *BYTES, fails=True)
    assert done.stderr.startswith("megatok: error: The id 9999")
    assert done.stderr.count("\n") == 1


def test_preprocess_takes_megatrons_flags_and_standard_input(tmp_path):
    flags = "--json-keys text --workers 2 --partitions 2 --keep-sequential-samples --log-interval 1"
    arguments = ["--input", "-", "--output-prefix", tmp_path / "o", *flags.split(), *BYTES]
    done = megatok("preprocess", *arguments, input=jsonl(["a", "", "b"]))
    assert byte_texts(tmp_path / "o_text_document") == ["a", "", "b"]
    assert "megatok: 3 records" in done.stderr
    for fact in ("2 written, 1 empty", "2 as uint16", "256, not appended", "numpy: ", "MB/s"):
        assert fact in done.stdout


def test_preprocess_shows_a_bar_on_a_terminal(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(sentences(10)))
    assert "━" in on_a_terminal(
        "preprocess", "--input", corpus, "--output-prefix", tmp_path / "o", *BYTES
    )


def test_help_imports_no_backend():
    assert not imported_by("--help") & (BACKENDS | {"numpy"})
    assert not imported_by("preprocess", "--help") & BACKENDS


@pytest.mark.parametrize("source", ["saved", "tiktoken", "sentencepiece"])
def test_preprocessing_from_local_files_imports_neither_transformers_nor_torch(source, tmp_path):
    tokenizer("gpt2").save_pretrained(tmp_path / "saved")
    flags = {
        "saved": [tmp_path / "saved"],
        "tiktoken": [TEKKEN, "--tokenizer-type", "TikTokenizer"],
        "sentencepiece": [MISTRAL_MODEL, "--tokenizer-type", "SentencePieceTokenizer"],
    }[source]
    files = [
        "--input",
        write(tmp_path / "in.jsonl", jsonl("abc")),
        "--output-prefix",
        tmp_path / "o",
    ]
    imported = imported_by("preprocess", *files, "--tokenizer-model", *flags)
    assert "gigatoken" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_has_help(command):
    parser = cli._parser(command)._subparsers._group_actions[0].choices[command]
    assert command in parser.format_help()
    assert [action.dest for action in parser._actions if not action.help] == []
