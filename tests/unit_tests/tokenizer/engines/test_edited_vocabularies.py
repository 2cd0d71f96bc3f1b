"""People append, prune, renumber and retrain. The ids stay the reference's, with no sample."""

import os
import random
from functools import cache

import pytest

from megatok import build_tokenizer
from megatok.tokenizer import PrunedTokenizer
from megatok.tokenizer.engines.families import PATTERNS
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.formats import tokenizer_json, wordpiece
from megatok.tokenizer.formats.sentencepiece_file import Kind, parse_model
from megatok.tokenizer.sentencepiece import SentencePieceTokenizer
from megatok.tokenizer.tiktoken import TikTokenizer
from scripts.suspects import from_definition
from tests import families
from tests.families import SPACE, engine_share, engine_share_of_spans, mixtures, unsampled
from tests.vocabularies import tokenizer

SEEDS = range(int(os.environ.get("MEGATOK_SEEDS", "16")))
# So few letters that every edit meets the texts.
LETTERS = "aabbc  1é猫"
ATOMS = [*LETTERS, *LETTERS, "\n", "<", ">", SPACE, "e\u0301", "\u0338", "K", "\u212a", "'s"]
MARKERS = ["<m>", "<m>a", "a<", "m>", "ab", "b a", "  ", " c", "c ", "\n", "<1>", "1b", "é", "K"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def trained(draw, alphabet):
    """A list of merges, as training might have made it."""
    tokens, merges = list(alphabet), []
    while len(merges) < 40:
        left, right = draw.choices(tokens, k=2)
        if len(left + right) < 6 and left + right not in tokens:
            tokens.append(left + right)
            merges.append((left, right))
    return merges


def words(draw, count, letters=LETTERS):
    return ["".join(draw.choices(letters, k=draw.randint(2, 4))) for _ in range(count)]


def sometimes(draw, chance=0.3):
    return draw.random() < chance


def numbered(draw, tokens):
    """Ids in order or not, with gaps, and now and then one given twice."""
    tokens = list(dict.fromkeys(tokens))
    ids = list(range(len(tokens)))
    if sometimes(draw):
        ids = sorted(draw.sample(range(len(tokens) + 20), len(tokens)))
    if sometimes(draw):
        draw.shuffle(ids)
    if sometimes(draw, 0.05):
        ids[-1] = ids[-2]
    return dict(zip(tokens, ids, strict=True))


def edited_bpe(draw, singles, merges, appended):
    """Tokens are pruned, and appended with no merge. Merges are repeated, added and moved."""
    tokens = [*singles, *map("".join, merges), *appended]
    if sometimes(draw):
        pruned = draw.sample([*tokens[-50:], *"abc"], 3)
        tokens = [token for token in tokens if token not in pruned]
    if sometimes(draw):
        merges = tokenizer_json.every_merge(dict.fromkeys(tokens))
    merges = [(a, b) for a, b in merges if {a, b, a + b}.issubset(tokens)]
    if sometimes(draw):
        merges += draw.sample(merges, 5)
    if sometimes(draw):
        draw.shuffle(merges)
    return {"type": "BPE", "vocab": numbered(draw, tokens), "merges": merges}


def with_added_tokens(draw, definition, *, may_normalize=True):
    vocab = definition["model"]["vocab"]
    for spelling in draw.sample(MARKERS, draw.choice([0, 1, 2, 4])):
        token_id = vocab.setdefault(spelling, max(vocab.values()) + 1)
        token = tokenizer_json.added_token(spelling, token_id, special=sometimes(draw, 0.5))
        token |= {flag: sometimes(draw, 0.1) for flag in ("lstrip", "rstrip", "single_word")}
        if spelling.isspace():  # tokenizers panics if two of these swallow each other
            token["lstrip"] = False
        token["normalized"] = may_normalize and sometimes(draw)
        definition["added_tokens"].append(token)
    return from_definition(definition, parse_special=sometimes(draw, 0.6))


def byte_level(draw):
    def spell(text):
        return tokenizer_json.spell_bytes(text.encode())

    singles = tokenizer_json.spell_bytes(bytes(range(256)))
    appended = [*map(spell, words(draw, 5)), *words(draw, draw.choice([0, 5]))]
    model = edited_bpe(draw, singles, trained(draw, spell(LETTERS)), appended)
    model["ignore_merges"] = sometimes(draw, 0.5)
    behavior = draw.choice([*["Isolated"] * 6, "Removed", "MergedWithNext", "Contiguous"])
    split = tokenizer_json.split_on(draw.choice(list(PATTERNS.values())), behavior)
    steps = draw.choice(
        [
            [split | {"invert": behavior == "Removed"}, tokenizer_json.byte_level(use_regex=False)],
            [tokenizer_json.byte_level(use_regex=True)],
            [
                {"type": "Digits", "individual_digits": True},
                tokenizer_json.byte_level(use_regex=True),
            ],
        ]
    )
    definition = tokenizer_json.define(
        model,
        specials={},
        normalizer=draw.choice([None, {"type": "NFC"}]),
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
    )
    return with_added_tokens(draw, definition)


def ranks(draw):
    merges = trained(draw, LETTERS.encode().decode("latin-1"))
    tokens = ["".join(pair).encode("latin-1") for pair in merges]
    singles = [bytes([byte]) for byte in range(256)]
    if sometimes(draw):
        tokens = draw.sample(tokens, 30)
        draw.shuffle(singles)
    tokens += map(str.encode, words(draw, draw.choice([0, 5])))
    return TikTokenizer(
        tokens=list(dict.fromkeys(singles + tokens)),
        pattern=draw.choice(list(PATTERNS.values())),
        specials=draw.sample(MARKERS, 3),
        specials_first=sometimes(draw, 0.5),
        parse_special=sometimes(draw, 0.5),
    )


def byte_fallback(draw):
    letters = LETTERS.replace(" ", SPACE)
    singles = ["<unk>", *draw.sample(BYTES, draw.choice([256, 256, 240])), *letters]
    model = edited_bpe(draw, singles, trained(draw, letters), words(draw, 5))
    escape = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    prepend = {"type": "Prepend", "prepend": SPACE}
    marks = {"type": "Metaspace", "replacement": SPACE, "split": sometimes(draw)}
    stages = draw.choice(
        [
            {"normalizer": escape},
            {"normalizer": {"type": "Sequence", "normalizers": [prepend, escape]}},
            *(
                {"pre_tokenizer": marks | {"prepend_scheme": s}}
                for s in ("first", "always", "never")
            ),
        ]
    )
    model |= {"byte_fallback": True, "unk_token": "<unk>"}
    return with_added_tokens(draw, tokenizer_json.define(model, specials={}, **stages))


@cache
def bare_sentencepiece():
    proto = parse_model(families.mistral_model())
    del proto.pieces[259:]  # all but the control tokens and the bytes
    return proto.SerializeToString()


def sentencepiece(draw):
    letters = LETTERS.replace(" ", SPACE)
    tokens = [*map("".join, trained(draw, letters)), SPACE, *draw.sample(letters, 8)]
    pieces = {token: (-rank, Kind.NORMAL) for rank, token in enumerate(tokens)}
    if sometimes(draw):
        pieces |= {SPACE * count: (-1e9, Kind.NORMAL) for count in draw.sample(range(2, 9), 5)}
    for kind in (Kind.NORMAL, Kind.UNUSED, Kind.USER_DEFINED, Kind.CONTROL):
        if sometimes(draw):
            edited = draw.sample([*tokens, *words(draw, 20, letters), *MARKERS], 3)
            pieces |= dict.fromkeys(edited, (draw.choice([0, -20]), kind))
    proto = parse_model(bare_sentencepiece())
    for token, (score, kind) in pieces.items():
        proto.pieces.add(piece=token, score=score, type=kind)
    proto.normalizer_spec.add_dummy_prefix = sometimes(draw, 0.7)
    return SentencePieceTokenizer(model=proto.SerializeToString(), parse_special=sometimes(draw))


def word_pieces(draw):
    letters = LETTERS.replace(" ", "")
    parts = [*letters, *words(draw, 30, letters)]
    tokens = draw.sample([*parts, *(f"##{part}" for part in parts), "", "##"], 60)
    vocab = numbered(draw, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tokens])
    variant = {"lower_case": sometimes(draw, 0.5), "original": sometimes(draw, 0.5)}
    return with_added_tokens(draw, wordpiece.define(vocab, **variant), may_normalize=False)


@cache
def t5_stages():
    definition = tokenizer("t5").parsed_definition()
    return {name: definition[name] for name in ("normalizer", "pre_tokenizer")}


def unigram(draw):
    letters = LETTERS.replace(" ", SPACE)
    tokens = [SPACE, *draw.sample(letters, 6), *words(draw, 40, letters)]
    scores = [draw.choice([-1.0, -2.0, -3.5, -draw.random() * 20]) for _ in tokens]
    vocab = [("<unk>", 0.0), *zip(tokens, scores, strict=True)]
    model = {"type": "Unigram", "unk_id": 0, "vocab": vocab}
    return from_definition(tokenizer_json.define(model, specials={"<unk>": 0}, **t5_stages()))


def wrapped(draw, tok):
    for _ in range(draw.choice([0, 0, 1, 2])):
        tokens = draw.sample(MARKERS, 2)
        options = {"parse_special": sometimes(draw, 0.6), "reopen": sometimes(draw)}
        tok = ExtendedTokenizer(
            tok, tokens=tokens, ordinary=tokens[: draw.randint(0, 1)], **options
        )
    if sometimes(draw, 0.15):
        kept = [old for old in tok.inv_vocab if sometimes(draw, 0.9)]
        tok = PrunedTokenizer(tok, {old: new for new, old in enumerate(kept)}, unmapped="shared")
    return tok


@pytest.mark.parametrize(
    "edit", [byte_level, ranks, byte_fallback, sentencepiece, word_pieces, unigram]
)
def test_any_edit_leaves_the_ids_to_the_reference(edit, monkeypatch):
    monkeypatch.setattr("megatok.tokenizer.engines.probe.texts", lambda *_: [])  # it hides faults
    for size in ("_AROUND_TOKEN", "_AROUND_SUSPECT_IN_SPANS", "_LONG_FOR_REFERENCE"):
        monkeypatch.setattr(f"megatok.tokenizer.engines.routing.{size}", 2)
    shares = []
    for seed in SEEDS:
        print("seed", seed)
        draw = random.Random(seed)
        tok = wrapped(draw, edit(draw))
        texts = mixtures(draw, 200, [*tok.all_markers(), *words(draw, 20)], atoms=ATOMS)
        encoder = unsampled(tok)
        shares.append(engine_share(tok, texts, encoder))
        literals = [draw.choice([[], [], [(0, 2)], [(0, len(text))]]) for text in texts[:80]]
        engine_share_of_spans(tok, texts[:80], literals, encoder)
    assert sum(shares) > len(shares) / 5  # so that the reference is not all that was tested


def test_pieces_of_one_score_are_merged_from_the_left():
    model = families.mistral_model([("国人", 0, Kind.NORMAL), ("中国", 0, Kind.NORMAL)])
    tok = SentencePieceTokenizer(model=model)
    assert tok.token_id("中国") in tok.tokenize("中国人")
    assert engine_share(tok, ["中国人", "国人 中国", "The boats. " * 500 + "中国人"]) > 0.95


def bert_with(tmp_path, lines):
    vocab = [*tokenizer("bert").inv_vocab.values(), *lines]
    (tmp_path / "vocab.txt").write_text("\n".join(vocab), encoding="utf-8")
    options = {"tokenizer_type": "BertWordPieceLowerCase", "vocab_file": tmp_path / "vocab.txt"}
    return build_tokenizer(options)


def test_a_repeated_line_moves_no_later_id(tmp_path):
    tok = bert_with(tmp_path, ["covid", "covid", "omicron"])
    assert unsampled(tok).encode(["covid omicron"]).rows() == [[30523, 30524]]
    assert engine_share(tok, ["covid omicron"]) == 1


def test_a_word_that_ends_in_the_beginning_of_a_token_is_unknown(tmp_path):
    tok = bert_with(tmp_path, ["##ƀx"])
    assert unsampled(tok).encode(["riverƀ"]).rows() == [[tok.unk]]
    assert engine_share(tok, ["riverƀx", "the boats " * 500 + "riverƀ"]) > 0.95
