"""Small vocabularies and corpora for the tests of pruning."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from megatok.tokenizer.huggingface import HuggingFaceTokenizer

WORDS = ["[UNK]", "[PAD]", "cat", "cats", "dog", "fish", "bird"]
MAP = {0: 0, 1: 1, 2: 2, 3: 2, 5: 3}
CORPUS = Path(__file__).parents[1] / "examples" / "corpus.jsonl"
TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text(encoding="utf-8").splitlines()]


def word_library(words=WORDS):
    vocab = {word: token_id for token_id, word in enumerate(words)}
    library = Tokenizer(models.WordLevel(vocab, unk_token="[UNK]"))
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(["[UNK]", "[PAD]"])
    return library


def word_tokenizer(words=WORDS):
    roles = {"unk": words.index("[UNK]"), "pad": words.index("[PAD]")}
    return HuggingFaceTokenizer(definition=word_library(words).to_str().encode(), roles=roles)


def specials_first(base, *, together=1):
    """A map of every id: the special ones first, then the others, `together` to each new id."""
    specials = sorted(base.special_ids)
    others = [old for old in range(base.vocab_size) if old not in base.special_ids]
    moved = {old: len(specials) + place // together for place, old in enumerate(others)}
    return {old: new for new, old in enumerate(specials)} | moved
