import json
from pathlib import Path

import pytest

from megatok.io.locations import locate
from megatok.tokenizer import CharacterTokenizer
from tests.vocabularies import (
    BERT,
    GPT2,
    LLAMA3_RANKS,
    MISTRAL_MODEL,
    MOTION,
    OVER_BYTES,
    SFT,
    TURNS,
)


@pytest.fixture(scope="session")
def options_by_type(tmp_path_factory):
    """Real vocabularies, cut short where that makes them quicker to load."""
    folder = tmp_path_factory.mktemp("vocabularies")

    def file(name, content):
        (folder / name).write_text(content)
        return str(folder / name)

    def first_lines(path, count):
        return "".join(Path(path).read_text().splitlines(keepends=True)[:count])

    gpt2 = list(json.loads(locate(f"{GPT2}/vocab.json").fetch().read_text()))
    vocab = {token: each for each, token in enumerate([*gpt2[:356], gpt2[-1]])}
    bert = {"vocab_file": file("vocab.txt", first_lines(locate(f"{BERT}/vocab.txt").fetch(), 2000))}
    CharacterTokenizer().train(["12 ab"], verbose=False).save_pretrained(folder / "characters")
    (folder / "characters" / "megatok.json").unlink()
    return {
        "SentencePieceTokenizer": {"tokenizer_model": MISTRAL_MODEL},
        "GPTSentencePieceTokenizer": {"tokenizer_model": MISTRAL_MODEL},
        "Llama2Tokenizer": {"tokenizer_model": MISTRAL_MODEL},
        "TikTokenizer": {
            "tokenizer_model": file("ranks.tiktoken", first_lines(LLAMA3_RANKS, 500)),
            "tiktoken_pattern": "llama3",
            "tiktoken_num_special_tokens": 8,
        },
        "HuggingFaceTokenizer": {"tokenizer_model": folder / "characters"},
        "GPT2BPETokenizer": {
            "vocab_file": file("vocab.json", json.dumps(vocab)),
            "merge_file": file("merges", first_lines(locate(f"{GPT2}/merges.txt").fetch(), 101)),
        },
        "BertWordPieceLowerCase": bert,
        "BertWordPieceCase": bert,
        "NullTokenizer": {"vocab_size": 20},
        "NullMultimodalTokenizer": {"vocab_size": 20},
        "ByteLevelTokenizer": {},
        "MultimodalTokenizer": {"tokenizer_prompt_format": "qwen2p0", **OVER_BYTES},
        "SFTTokenizer": SFT | TURNS,
        "MotionTokenizer": MOTION,
        "PrunedTokenizer": {"pruned_id_map": file("map", str([*range(259)][::-1])), **OVER_BYTES},
        "CharacterTokenizer": {"tokenizer_model": folder / "characters"},
        "SymbolicTokenizer": {},
    }
