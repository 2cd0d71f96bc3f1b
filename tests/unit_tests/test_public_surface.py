"""Every name here is a promise to all later releases."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import surface

RELEASES = sorted(Path(__file__).parents[1].glob("fixtures/release-*/surface.json"))

PUBLIC = {
    "megatok": "MegatokError Tokenizer TokenizerConfig add_tokenizer_args build_on_all_ranks "
    "build_tokenizer check_agreement register_tokenizer",
    "megatok.tokenizer": "CharacterTokenizer Layout MotionTokenizer MultimodalTokenizer Piece "
    "PrunedTokenizer Roles SFTTokenizer Stream SymbolicTokenizer Tokenizer",
    "megatok.data": "ConversationSamples IndexedReader MotionSamples PackedSFTDataset preprocess",
    "megatok.model": "MotionSpanProcessor grow_embeddings join_shards load_adapter "
    "mask_padding_logits pad_rows prune_model save_adapter take_shard train_only_rows",
    "megatok.recipes.motion": "apply_gradient_mask build_special_tokens "
    "ensure_tokenizer_has_motion_tokens get_motion_token_info setup_model_and_tokenizer "
    "setup_model_and_tokenizer_raw",
    "megatok.recipes.synthetic": "Accuracy Dataset EvalDataset Tokenizer accuracy force_args "
    "generate_seq_and_mask get_eval_dataset get_tokenizer get_train_dataset rand_seq "
    "rand_seq_special task_choices",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, each) is not None for each in module.__all__)


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def signature_breaks(old, new):
    """The ways in which a call that `old` took could fail, or mean something else, under `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind or (kind.startswith("POSITIONAL") and new_place != place):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and required"


def flag_breaks(old, new):
    """The same for a command line."""
    old, new = dict(old), dict(new)
    for flag in set(old.pop("tokenizer flags", ())) - set(new.pop("tokenizer flags", ())):
        yield f"{flag} is gone"
    for flag, was in old.items():
        now = new.get(flag)
        if now is None:
            yield f"{flag} is gone"
        elif any(now[fact] != was[fact] for fact in ("dest", "nargs", "default")):
            yield f"{flag} is read another way"
        elif now["choices"] and not set(was["choices"] or [None]) <= set(now["choices"]):
            yield f"{flag} has lost a choice"
    for flag, now in new.items():
        if now["required"] and not old.get(flag, {}).get("required"):
            yield f"{flag} has become required"


def test_every_released_call_still_works(released):
    now = surface.signatures()
    assert not released["signatures"].keys() - now.keys()
    assert not [
        f"{name}: {fault}"
        for name, old in released["signatures"].items()
        for fault in signature_breaks(old, now[name])
    ]


def test_every_released_command_line_still_parses(released):
    now = surface.flags()
    assert not [
        f"{command}: {fault}"
        for command, old in released["flags"].items()
        for fault in flag_breaks(old, now[command])
    ]


def test_importing_loads_no_backend():
    code = """
import sys, megatok, megatok.tokenizer
from megatok.data import IndexedReader, preprocess
megatok.build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    backends = {"torch", "transformers", "tokenizers", "tiktoken", "sentencepiece", "gigatoken"}
    assert not backends.intersection(loaded)
