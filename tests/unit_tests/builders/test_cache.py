"""What is kept from one start to the next, and what makes it be worked out again."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.tokenizer import loading
from megatok.tokenizer.core import cache
from tests.transformers_folders import write_byte_level_folder
from tests.vocabularies import OPTIONS

SECOND_START = """
import json, sys, megatok
from megatok.data import preprocess
from megatok.tokenizer import huggingface
from megatok.tokenizer.engines import choice
huggingface._rules_of = choice._work_out = None  # neither may be needed
tok = megatok.build_tokenizer(json.loads(sys.argv[1]))
summary = preprocess(sys.argv[2], sys.argv[3], tok, workers=1)
print(tok.fingerprint, summary.engine, "transformers" in sys.modules)
"""


@pytest.fixture(autouse=True)
def derived(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "derived"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tok").mkdir()
    write_byte_level_folder(tmp_path / "tok", tokenizer_class="GPT2Tokenizer")
    return tmp_path / "tok"


@pytest.fixture
def loads(monkeypatch):
    """Grows each time that transformers is asked."""
    calls, load = [], loading._load
    monkeypatch.setattr(loading, "_load", lambda *a, **k: calls.append(a) or load(*a, **k))
    return calls


def build(model, **options):
    return build_tokenizer(OPTIONS["gpt2"] | {"tokenizer_model": model} | options)


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_a_second_start_by_hub_name_imports_no_transformers_and_works_nothing_out(tmp_path):
    from megatok.data import preprocess

    (tmp_path / "a.txt").write_text("Some text.")
    tok = build_tokenizer(OPTIONS["gpt2"])
    preprocess(tmp_path / "a.txt", tmp_path / "first", tok, workers=1)
    arguments = [json.dumps(OPTIONS["gpt2"]), tmp_path / "a.txt", tmp_path / "second"]
    shown = subprocess.check_output([sys.executable, "-c", SECOND_START, *arguments], text=True)
    assert shown.split() == [tok.fingerprint, "gigatoken", "False"]


@pytest.mark.parametrize("name", [".", "tokenizer.json"])
def test_the_second_result_is_the_first_with_its_warnings(name, folder, loads, caplog):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    if name == "tokenizer.json":
        (folder / "tokenizer_config.json").unlink()
    first, said = build(folder / name), list(caplog.messages)
    second = build(folder / name)
    assert (second.to_files(), second.context) == (first.to_files(), first.context)
    assert (len(loads), caplog.messages) == (1, said * 2)


def test_each_file_and_option_that_decides_is_followed(folder):
    assert build(folder).tokenize("a</s>") == [97, 257]
    assert build(folder, special_tokens_in_text="literal").tokenize("</s>") == list(b"</s>")
    edit(folder / "tokenizer_config.json", lambda config: config | {"pad_token": "</s>"})
    assert build(folder).pad == 257
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert build(folder).chat_template == "{{ 1 }}"

    path, before = folder / "tokenizer.json", (folder / "tokenizer.json").stat()
    path.write_text(path.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(folder).tokenize("a") == [98]


def test_another_release_of_transformers_is_asked_again(folder, loads, monkeypatch):
    build(folder)
    monkeypatch.setattr(loading, "installed_version", lambda library: "99")
    build(folder)
    assert len(loads) == 2


def test_a_change_in_any_file_of_the_tokenizer_package_gives_entries_new_names(
    tmp_path, monkeypatch
):
    package, copy = Path(loading.__file__).parent, tmp_path / "tokenizer"
    shutil.copytree(package, copy, ignore=shutil.ignore_patterns("*.pyc", "*.pyi"))
    monkeypatch.setattr(cache, "__file__", str(copy / "core" / "cache.py"))
    monkeypatch.setattr(cache, "_code_digest", cache._code_digest.__wrapped__)
    files, names = [path for path in copy.rglob("*") if path.is_file()], set()
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        names.add(cache.Entry("test", bytes).path)
    assert len(names) == len(files) > 50


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b":97", b":98")]
)
def test_a_damaged_entry_is_made_again(damage, folder, derived, loads):
    build(folder)
    [entry] = derived.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build(folder).tokenize("a") == build(folder).tokenize("a") == [97]
    assert len(loads) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(folder, derived):
    derived.parent.write_text("a file")
    assert build(folder).tokenize("a") == [97]


def test_the_entries_that_were_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
    entries = [cache.Entry("test", bytes, number) for number in range(3)]
    for number, entry in enumerate(entries[:2]):
        entry.write(bytes(1000))
        os.utime(entry.path, (number, number))
    entries[0].read()
    entries[2].write(bytes(1000))
    assert [entry.read() for entry in entries] == [bytes(1000), None, bytes(1000)]
