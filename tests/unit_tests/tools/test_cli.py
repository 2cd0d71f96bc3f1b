"""What all subcommands share."""

import argparse
import json
import shlex
import subprocess

import pytest

from megatok.tools.cli import COMMANDS, _with_flag_files, main
from tests.command import command_parser

BYTES = ["--tokenizer-type", "ByteLevelTokenizer"]


def test_flags_come_from_a_file_as_a_shell_would_read_them(tmp_path, capsys):
    flags = tmp_path / "job flags"
    lines = ["# the job's tokenizer", "--tokenizer-type 'NullTokenizer' \\", "", "--vocab-size=9"]
    flags.write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert main(["info", f"@{flags}", "--json", "--megatron-compat", "core"]) == 0
    assert json.loads(capsys.readouterr().out)["vocab_size"] == 9


@pytest.mark.parametrize(
    "flags",
    [
        "--where lang==C# --append-eod # it's a comment",
        "a '#b' \\#c \"d #e\"#f g\\ #h",
        "a \\\nb\\\nc 'd\n#e' '' \"\\\"#\" \\\n# a comment",
    ],
)
def test_a_comment_starts_where_a_shells_does(flags, tmp_path):
    (tmp_path / "flags").write_text(f"# a comment goes on to no next line \\\n{flags}")
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {flags}"], text=True)
    assert _with_flag_files(["info", f"@{tmp_path}/flags"]) == ["info", *words.split("\0")[:-1]]


def test_a_missing_file_of_flags_is_not_taken_for_a_value(capsys):
    assert main(["info", *BYTES, "--add-tokens", "a", "@jobs/flags"]) == 1
    assert "no file of flags jobs/flags" in capsys.readouterr().err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_that_takes_a_list_adds_up(name):
    parser = command_parser(name)
    for flag in (each for each in parser._actions if each.option_strings and each.nargs == "+"):
        args = argparse.Namespace(**{flag.dest: flag.default})
        for value in "ab":
            flag(parser, args, [value])
        assert getattr(args, flag.dest) == ["a", "b"], flag.option_strings


def test_a_file_of_flags_with_an_open_quote_is_named(tmp_path, capsys):
    (tmp_path / "flags").write_text("--tokenizer-type 'Null")
    assert main(["info", f"@{tmp_path / 'flags'}"]) == 1
    assert f"{tmp_path / 'flags'}: No closing quotation" in capsys.readouterr().err


def test_a_text_that_starts_with_an_at_sign_stays_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("other")
    assert main(["encode", "@a", "--json", *BYTES]) == 0
    assert json.loads(capsys.readouterr().out)["ids"] == [64, 97]


@pytest.mark.parametrize(
    "command",
    [
        ["save", *BYTES],
        ["prune", "--input", "corpus.jsonl", "--min-count", "1", *BYTES],
        ["synth", "--task", "var-copy"],
        ["blend", "web"],
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--output", "memory://bucket/out"]) == 1
    assert "Cannot save to the URL memory://bucket/out" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_with_the_tokenizers_flags_has_a_short_usage_and_an_example_that_parses():
    for name in sorted(COMMANDS.keys() - {"launch"}):
        parser = command_parser(name)
        if "--tokenizer-type" not in parser._option_string_actions:
            continue
        usage, _, _, example, *_ = parser.format_help().split("\n\n")
        assert len(usage.splitlines()) == 1
        words = shlex.split(example.replace("\\\n", ""))
        assert words[:2] == ["megatok", name]
        parser.parse_args(words[2:])


def test_a_missing_type_is_named(tmp_path, capsys):
    saved, chats = str(tmp_path / "saved"), tmp_path / "chats.jsonl"
    chats.write_text('{"messages": [{"role": "assistant", "content": "A"}]}')
    assert main(["save", "--tokenizer-type", "ByteLevelTokenizer", "--output", saved]) == 0
    flags = ["preprocess", "--input", str(chats), "--output-dir", str(tmp_path / "out")]
    flags += ["--conversations", "--sft-tokenizer-prompt-format", "qwen2p0"]
    assert main([*flags, "--tokenizer-model", "openai-community/gpt2"]) == 1
    assert "give --tokenizer-type HuggingFaceTokenizer." in capsys.readouterr().err
    assert main([*flags, "--tokenizer-model", saved]) == 1
    told = capsys.readouterr().err
    assert "That takes --tokenizer-type SFTTokenizer." in told
    assert "Add --tokenizer-type SFTTokenizer," in told
    assert main([*flags, "--tokenizer-model", saved, "--tokenizer-type", "SFTTokenizer"]) == 0


def test_the_help_lists_each_command_once_under_a_title(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    groups = [each.splitlines() for each in capsys.readouterr().out.split("\n\n")]
    listed = {title: [line.split()[0] for line in lines] for title, *lines in groups}
    assert listed["train with Megatron:"] == ["launch", "trace"]
    names = [name for group in listed.values() for name in group if name in COMMANDS]
    assert sorted(names) == sorted(COMMANDS)
