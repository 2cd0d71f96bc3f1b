"""Texts for the tests of making vocabularies, and what the tokenizers library makes of them."""

import json
import random
from collections import Counter
from functools import cache
from pathlib import Path

import tokenizers

from megatok.tokenizer.engines.families import FAMILIES, PATTERNS
from megatok.tokenizer.formats.tokenizer_json import unspell_bytes

ONE_NAME_EACH = [family.names[0] for family in FAMILIES if family.names[0] in PATTERNS]
ATOMS = [
    *"aasttdAZ019  \t\n\n\r'/(_.<-\0\x1c\x7f",
    *("'s", "'LL", "'re", "word", "Word", "    ", "1234", "\r\n"),
    *"яёЯé\u0301\u0338ſ猫のー。٣²\x85\xa0\u1680\u2003\u2028\u205f\u3000\u200d\u2581—🦊\u088f",
]
RUSSIAN = "имя пользователя пользователь использовать файл каталог значение настройка окно ёлка"
TELUGU = "తెలుగు భాష పుస్తకం నేను చదువుతున్నాను ఇది మంచి రోజు విద్యార్థులు పాఠశాల"
CHINESE = "文件 目录 用户 设置 窗口 饕餮 魑魅魍魉 鑫淼 我们 可以"
ENGLISH = "the river bends past wharfingers and quaysides, 12,345 boats; zugzwang isn't x=y+1"


def jumbles(count, *, seed=0, atoms=ATOMS, longest=12):
    draw = random.Random(seed)
    return ["".join(draw.choices(atoms, k=draw.randint(0, longest))) for _ in range(count)]


def prose(*languages, count=300, seed=0):
    """Each text has words of one language."""
    draw = random.Random(seed)
    return [
        " ".join(draw.choices(draw.choice(languages).split(), k=draw.randint(3, 12))) + ".\n"
        for _ in range(count)
    ]


@cache
def real_text():
    """Prose, tables and code."""
    root = Path(__file__).parents[1]
    paths = [root / "LICENSE", root / "README.md", root / "megatok/tokenizer/core/codec.py"]
    return [path.read_text() for path in paths]


def reference_words(library, texts):
    """`library` is a tokenizer of the tokenizers library, with byte-level splitting."""
    if library.normalizer:
        texts = map(library.normalizer.normalize_str, texts)
    split = library.pre_tokenizer.pre_tokenize_str
    counts = Counter(word for text in texts for word, _ in split(text))
    return {unspell_bytes(word).decode(): count for word, count in counts.items()}


def untrained(pattern):
    """Splits by a named pattern. tokenizers spells cl100k's {1,3}+ and $ otherwise."""
    spelled = PATTERNS[pattern].replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(spelled), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return library


def reference_model(texts, pattern, merges):
    """What BpeTrainer learns, as the model of a tokenizer.json."""
    library, alphabet = untrained(pattern), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "show_progress": False}
    library.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=256 + merges, **options)
    )
    return json.loads(library.to_str())["model"]
