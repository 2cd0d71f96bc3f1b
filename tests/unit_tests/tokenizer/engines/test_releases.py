"""A release of an engine that we have not swept is swept on the tokenizer at hand, once."""

import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from megatok.data import preprocess
from megatok.tokenizer import PrunedTokenizer
from megatok.tokenizer.engines import choice, encoder, sweep
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tokenizer.engines.libraries import Library
from scripts.suspects import as_ranks, revealing_ranks
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.families import unsampled

PREPROCESS = """
import json, sys, megatok, megatok.data
tok = megatok.build_tokenizer({"tokenizer_model": sys.argv[1]})
summary = megatok.data.preprocess(sys.argv[2], sys.argv[3], tok, workers=1)
print(json.dumps([summary.engine, summary.engine_reason]))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path / "cache"))


def revealing(pattern="llama3"):
    return as_ranks(revealing_ranks(), PATTERNS[pattern])


def test_a_real_other_release_earns_trust_and_is_not_swept_again(tmp_path):
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "old", "gigatoken==0.9.0"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    tok, texts = revealing(), sentences(50)
    tok.save_pretrained(tmp_path / "tok")
    corpus = write(tmp_path / "in.jsonl", jsonl(texts))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
    for name, is_first in (("first", True), ("second", False)):
        command = [sys.executable, "-c", PREPROCESS, tmp_path / "tok", corpus, tmp_path / name]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        engine, reason = json.loads(done.stdout)
        assert engine == "gigatoken" and "0.9.0 passed a sweep" in reason
        assert ("Checking gigatoken 0.9.0" in done.stderr) == is_first
        expected = megatron_pair(tmp_path, tok, texts, append_eod=False)
        assert pair(tmp_path / f"{name}_text_document") == expected


@pytest.fixture
def faulty_release(monkeypatch):
    """Makes the engine an unknown release that takes one character for another."""

    def install(character):
        def faulty_route(description):
            route = choice.route_for(description)

            def load(markers):
                encode, pieces = route.load(markers)
                return Library(
                    lambda texts, room: encode([t.replace(character, "?") for t in texts], room),
                    pieces,
                )

            return replace(route, load=load)

        monkeypatch.setattr(encoder, "route_for", faulty_route)
        monkeypatch.setitem(sweep.SWEPT_VERSIONS, "gigatoken", "0.0.1")

    return install


# The second lies beside a character that the guards send to the reference.
@pytest.mark.parametrize("character", ["\u0149", "\u088e"])
def test_one_wrong_character_rules_a_release_out(character, faulty_release, tmp_path, caplog):
    faulty_release(character)
    tok, texts = revealing(), [f"a {character}", "b"]
    summary = preprocess(write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "o", tok, workers=1)
    assert pair(summary.prefixes[0]) == megatron_pair(tmp_path, tok, texts, append_eod=False)
    assert summary.engine == "reference"
    assert character in summary.engine_reason and "gigatoken==0.0.1" in summary.engine_reason

    assert unsampled(revealing()).reason == summary.engine_reason
    assert caplog.text.count("Checking gigatoken") == 1
    assert "failed its sweep" in unsampled(revealing("qwen2")).reason
    assert caplog.text.count("Checking gigatoken") == 2


def test_a_vocabulary_that_refuses_most_text_is_swept_by_its_base(faulty_release):
    faulty_release("\u0149")
    pruned = PrunedTokenizer(revealing(), {byte: byte for byte in range(256)})
    assert "failed its sweep" in unsampled(pruned).reason


def test_the_allowed_releases_hold_ours_and_the_one_that_megatron_core_needs():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert all(version in allowed[name] for name, version in sweep.SWEPT_VERSIONS.items())
    assert "0.11.0" in allowed["gigatoken"]
