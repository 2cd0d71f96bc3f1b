"""The manual's examples run as written, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatok.builders import table
from megatok.data import IndexedReader
from tests.manual import ROOT, commands, examples, with_tiny_model

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
NEW_LANGUAGE = ROOT / "docs" / "new-language.md"
LOOK_UP = [page for page in PAGES if page != NEW_LANGUAGE]


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(table, "TYPES", dict(table.TYPES))


def run_examples(page):
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    return names


@pytest.mark.parametrize("page", list(filter(examples, LOOK_UP)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, in_a_clone):
    run_examples(page)


@pytest.mark.parametrize("page", list(filter(commands, LOOK_UP)), ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_order(page, in_a_clone):
    subprocess.run(["sh", "-ec", commands(page)], check=True)


def test_a_model_learns_a_new_language_and_to_stop(in_a_clone, tmp_path):
    page = with_tiny_model(NEW_LANGUAGE, tmp_path)
    subprocess.run(["sh", "-ec", commands(page)], check=True)
    kept = IndexedReader("out/russian")
    urls = [kept.source(number).fields["url"] for number in range(len(kept))]
    assert urls == [f"https://example.org/{number}" for number in range(200) if number != 7]

    names = run_examples(page)
    assert re.fullmatch(r"[А-яё ]+\.<\|im_end\|>", names["answer"])
    assert re.fullmatch(r"[А-яё ]+\.<\|im_end\|>", names["tokenizer"].decode(names["said"]))
    assert names["new_ids"] == range(49_152, 49_152 + 128)
    assert len(names["tokenizer"]) == names["model"].config.vocab_size == 49_152 + 128
    assert names["ids"][0, names["prompt"]["input_ids"].shape[1] :].max() >= 49_152


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
