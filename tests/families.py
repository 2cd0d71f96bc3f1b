"""A tokenizer of each family in each form, and the check that an encoder agrees with one."""

from collections import Counter
from functools import cache, partial
from pathlib import Path

import msgspec

from megatok import build_tokenizer
from megatok.tokenizer.engines.encoder import BY_ENGINE, Encoder
from megatok.tokenizer.engines.families import FAMILIES, PATTERNS
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.rank_files import read_rank_lines
from megatok.tokenizer.formats.sentencepiece_file import Kind, parse_model
from megatok.tokenizer.sentencepiece import SentencePieceTokenizer
from scripts.suspects import as_definition, as_ranks, from_definition
from tests.vocabularies import LLAMA3_RANKS, MISTRAL_MODEL, TEKKEN, package_file, tokenizer

LLAMA4_RANKS = package_file("llama_models", "llama4/tokenizer.model")
QWEN_RANKS = package_file("qwen_agent", "utils/qwen.tiktoken")
CL100K_SIZE = 100_256  # Llama 3's ranks begin with cl100k's, which are also OLMo 2's
NFC = {"normalizer": {"type": "NFC"}}
SPACE = "\u2581"


def hub(name):
    return build_tokenizer({"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name})


def rank_file(path, pattern):
    options = {"tokenizer_model": path, "tiktoken_pattern": pattern}
    return build_tokenizer({"tokenizer_type": "TikTokenizer", **options})


@cache
def ranks(path):
    return read_rank_lines(Path(path).read_bytes(), path)


def converted(tokens, name, **stages):
    """Ranks as a `tokenizer.json` with the splitting of a family."""
    [family] = (each for each in FAMILIES if name in each.names)
    return as_definition(tokens, [*family.first, family.pattern]) | stages


def olmo2():
    definition = converted(ranks(LLAMA3_RANKS)[:CL100K_SIZE], "olmo2")
    definition["pre_tokenizer"]["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
    definition["model"]["ignore_merges"] = False
    return from_definition(definition)


def mistral_model(pieces=(), *, size=None, dummy_prefix=True):
    """Mistral's `.model`, with further pieces as (spelling, score, kind)."""
    proto = parse_model(Path(MISTRAL_MODEL).read_bytes())
    if size:  # its single characters come last
        kept = [p for n, p in enumerate(proto.pieces) if n < size or 28705 <= n < 29000]
        proto.ClearField("pieces")
        proto.pieces.extend(kept)
    known = {each.piece: each for each in proto.pieces}
    for spelling, score, kind in pieces:
        piece = known.setdefault(spelling, known.get(spelling) or proto.pieces.add())
        piece.piece, piece.score, piece.type = spelling, score, kind
    proto.normalizer_spec.add_dummy_prefix = dummy_prefix
    return proto.SerializeToString()


def llama2_definition(form, size=None):
    """Mistral's pieces in one of the forms that transformers has given Llama 2."""
    files = SentencePieceTokenizer(model=mistral_model(size=size)).huggingface_files()
    definition = msgspec.json.decode(files["tokenizer.json"])
    if form == "legacy":
        return definition
    marks = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": form, "split": False}
    return definition | {"normalizer": None, "pre_tokenizer": marks}


GEMMA_TOKENS = [
    *("\n" * count for count in range(1, 32)),
    *(SPACE * count for count in range(2, 32)),
    *(f"<{slash}{tag}>" for tag in ("b", "i", "table", "td", "tr") for slash in ("", "/")),
    *(f"<unused{number}>" for number in range(100)),
]


def gemma_model(size=None):
    """Gemma's rules: no dummy prefix, tokens that are taken whole, and one across a space."""
    pieces = [(token, 0, Kind.USER_DEFINED) for token in GEMMA_TOKENS]
    pieces += [(f"{SPACE}</", -40_000, Kind.NORMAL), (f">{SPACE}</", -40_001, Kind.NORMAL)]
    return mistral_model(pieces, size=size, dummy_prefix=False)


def gemma_definition(size=None):
    definition = llama2_definition("legacy", size)
    vocab, merges = definition["model"]["vocab"], definition["model"]["merges"]
    for token in (*GEMMA_TOKENS, "</", f"{SPACE}</", f">{SPACE}</"):
        vocab.setdefault(token, len(vocab))
    merges += [["<", "/"], [SPACE, "</"], [">", f"{SPACE}</"]]
    definition["added_tokens"] += [
        tokenizer_json.added_token(token, vocab[token], special=False) for token in GEMMA_TOKENS
    ]
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    escape = definition["normalizer"]["normalizers"][-1]
    return definition | {"normalizer": escape, "pre_tokenizer": split | {"invert": False}}


def byte_level_families(stand_in_size=None):
    """The stand-ins are Qwen 2's ranks, or the first of them, under the family's own rules."""

    def stand_in():
        return ranks(QWEN_RANKS)[:stand_in_size]

    return {
        "GPT-2": partial(tokenizer, "gpt2"),
        "SmolLM2": lambda: tokenizer("smollm2"),
        "Pythia": partial(hub, "EleutherAI/pythia-70m"),
        "ModernBERT": partial(hub, "answerdotai/ModernBERT-base"),
        "Llama 3, ranks": partial(tokenizer, "llama3"),
        "Llama 3, JSON": partial(hub, "HuggingFaceTB/SmolLM3-3B"),
        "Llama 4, ranks": partial(rank_file, LLAMA4_RANKS, "llama4"),
        "Qwen 2, ranks": partial(rank_file, QWEN_RANKS, "qwen2"),
        "cl100k, ranks": lambda: as_ranks(ranks(LLAMA3_RANKS)[:CL100K_SIZE], PATTERNS["cl100k"]),
        "OLMo 2, JSON": olmo2,
        "Tekken": partial(tokenizer, "tekken"),
        "pattern v1": partial(rank_file, TEKKEN, "v1"),
        "Qwen 3.5, stand-in": lambda: from_definition(converted(stand_in(), "qwen3.5", **NFC)),
        "DeepSeek V3, stand-in": lambda: from_definition(converted(stand_in(), "deepseek-v3")),
        "Kimi, stand-in": lambda: as_ranks(stand_in(), PATTERNS["kimi"]),
    }


BYTE_FALLBACK_FAMILIES = {
    "Mistral, .model": partial(tokenizer, "mistral-specials"),
    "Llama 2, old JSON": lambda: from_definition(llama2_definition("legacy")),
    "Llama 2, JSON": lambda: from_definition(llama2_definition("first")),
    "Gemma, stand-in .model": lambda: SentencePieceTokenizer(model=gemma_model()),
    "Gemma, stand-in JSON": lambda: from_definition(gemma_definition()),
}


class _Unsampled(Encoder):
    def _check_sample(self, *arguments):
        pass


def unsampled(tok, **options):
    """An encoder that only its static guards keep right."""
    return _Unsampled(tok.describe(), tok, **options)


def engine_share(tok, texts, encoder=None):
    """Asserts that the ids are the reference's. Returns the engine's share of the bytes."""
    usage = Counter()
    rows = (encoder or unsampled(tok)).encode(texts, usage=usage).rows()
    pairs = zip(texts, rows, strict=True)
    wrong = [text for text, row in pairs if row != tok.tokenize(text, bos=False, eos=False)]
    assert not wrong, ascii(sorted(wrong, key=len)[:5])
    return usage[BY_ENGINE] / max(usage.total(), 1)


def engine_share_of_spans(tok, texts, literals=None, encoder=None):
    """The same for ids with their spans."""
    usage, literals = Counter(), literals or [[]] * len(texts)
    rows = (encoder or unsampled(tok)).encode_spans(texts, literals, usage=usage).split()
    for text, literal, (ids, starts, ends) in zip(texts, literals, rows, strict=True):
        found = ids.tolist(), list(zip(starts.tolist(), ends.tolist(), strict=True))
        assert found == tuple(tok.encode_spans(text, literal=literal)), ascii((text, literal))
    return usage[BY_ENGINE] / max(usage.total(), 1)


ATOMS = [
    *"   \n\n\t\ra.=-0'_/я猫の，。🦊▁\xa0\u200b\u0301Σſ\ufffd\x1c²",
    "the",
    "Hello",
    "'S",
    "'re",
]
ATOMS += ["ﬁ", "ｶﾞ", "＜s＞", "हिं", "> </", " of", "ing"]


def mixtures(draw, count, more=(), *, atoms=ATOMS):
    """Runs make ties, and mixed whitespace is where patterns differ. `more` come up often."""

    def part():
        if more and draw.random() < 0.25:
            return draw.choice(more)
        return draw.choice(atoms) * draw.choice([1] * 12 + [2, 2, 3, 5, 9, 22, 101])

    return ["".join(part() for _ in range(draw.randint(0, 9))) for _ in range(count)]
