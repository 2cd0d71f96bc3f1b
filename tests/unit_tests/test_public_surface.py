"""Every name here is a promise to all later releases."""

import importlib
import subprocess
import sys

import pytest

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
