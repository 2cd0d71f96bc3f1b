"""Only the stretch around something suspect goes to the reference, and the summary says so."""

import random
from collections import Counter

import pytest

from megatok.data import preprocess
from megatok.errors import RecordError, TokenizationError
from megatok.tokenizer import MotionTokenizer, MultimodalTokenizer, PrunedTokenizer
from megatok.tokenizer.engines.encoded import SPARE, Room
from megatok.tokenizer.engines.encoder import BY_ENGINE, CONTROL_NOTE, reference_share
from megatok.tokenizer.engines.engine import CHARACTERS
from megatok.tokenizer.engines.libraries import JOINT
from megatok.tokenizer.engines.suspects import CodePoints
from megatok.tokenizer.engines.texts import Texts
from tests.corpora import jsonl, sentences, write
from tests.families import engine_share, engine_share_of_spans, unsampled
from tests.vocabularies import tokenizer

PLAIN = "The night train reaches the coast at six. " * 100
NEW_LETTER, NEW_EMOJI = "\u088f", "\U0001fae9"


def seen_by_reference(tok, texts, monkeypatch, **options):
    guarded, seen, honest = unsampled(tok, **options), [], tok.tokenize
    guarded.load()
    with monkeypatch.context() as patch:
        patch.setattr(
            tok, "tokenize", lambda text, **edges: seen.append(text) or honest(text, **edges)
        )
        rows = guarded.encode(texts).rows()
    assert rows == [honest(text, bos=False, eos=False) for text in texts]
    return seen


@pytest.mark.parametrize(
    ("name", "oddity", "expected"),
    [
        ("gpt2", "<|endoftext|>", []),
        ("gpt2", NEW_EMOJI, []),
        ("gpt2", f"x{NEW_LETTER}y", [f" x{NEW_LETTER}y"]),
        ("gpt2-extra", "<fim>", []),
        ("mistral-specials", "</s>", []),
        ("tekken-v1-core", "O'Melia's ('string')", [" O'Melia's"]),
        ("bert", "[MASK]", [" [MASK]"]),
        ("t5", NEW_EMOJI, []),
    ],
)
def test_the_reference_sees_only_the_suspect_word(name, oddity, expected, monkeypatch):
    texts = [PLAIN, f"{PLAIN}{oddity} {PLAIN}"]
    assert seen_by_reference(tokenizer(name), texts, monkeypatch) == expected


def test_a_word_that_the_engine_splits_otherwise_is_found_right_after_a_marker():
    tok = tokenizer("tekken-v1-core")
    texts = [f"{PLAIN}</s>{word}" for word in ("'Sa", "'Tis", "'really", "'table")]
    assert 0.99 < engine_share(tok, texts) < 1
    assert 0.5 < engine_share_of_spans(tok, texts) < 1


def test_chinese_is_cut_at_its_stops(monkeypatch):
    text = "今天下雨，" * 50 + f"猫{NEW_LETTER}猫。" + "明天晴。" * 50
    assert seen_by_reference(tokenizer("gpt2"), [text], monkeypatch) == [f"，猫{NEW_LETTER}猫"]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("Qm9v+/Zg7", f"7Qm{NEW_LETTER}Qm"), ("строка\n", f"\nстрока{NEW_LETTER}строка")],
)
def test_text_without_spaces_is_cut_too(unit, expected, monkeypatch):
    word = "Qm" if unit.isascii() else "строка"
    text = f"{unit * 100}{word}{NEW_LETTER}{unit * 100}"
    assert seen_by_reference(tokenizer("gpt2"), [text], monkeypatch) == [expected]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_run_too_long_for_a_workers_memory_is_a_bad_record(engine, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["fine", "a " + "ACGT" * (1 << 19) + "A", "too"]))
    with pytest.raises(RecordError, match=r"line 2: It has 2,097,155 bytes in a row"):
        preprocess(corpus, tmp_path / "o", tokenizer("gpt2"), engine=engine, workers=1)


def test_a_long_text_with_places_to_cut_is_not_refused():
    unsampled(tokenizer("t5")).check_breakable(Texts.of(["строка\n" * 300_000]))
    with pytest.raises(TokenizationError, match="too much memory"):
        unsampled(tokenizer("t5")).check_breakable(Texts.of(["строка" * 300_000]))


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_reference_alone_gets_a_long_document_in_stretches(name, monkeypatch):
    seen = seen_by_reference(tokenizer(name), [PLAIN * 40], monkeypatch, refusal="asked for")
    assert len(seen) == 3
    assert max(map(len, seen)) < 70_000


@pytest.mark.parametrize("name", ["gpt2", "mistral-specials", "t5", "bert"])
def test_a_long_conversation_keeps_its_spans_in_stretches(name, monkeypatch):
    monkeypatch.setattr("megatok.tokenizer.engines.routing._LONG_FOR_REFERENCE", 100)
    tok = tokenizer(name)
    control, words = tok.inv_vocab[tok.eod or tok.sep], " ".join(sentences(200))
    texts, literals = [f"{words}{control} {words}{control}"], [[(len(words), len(words) + 1)]]
    engine_share_of_spans(tok, texts, literals, unsampled(tok, refusal="asked for"))
    share = engine_share_of_spans(tok, texts, literals)
    assert share == 0 if name in ("t5", "bert") else 0.9 < share < 1


def test_many_batches_and_long_texts_keep_their_order(monkeypatch):
    monkeypatch.setattr("megatok.tokenizer.engines.routing._BATCH", 100)
    monkeypatch.setattr("megatok.tokenizer.engines.routing._LONG_FOR_ENGINE", 300)
    texts = ["", PLAIN, "", "short", f"{PLAIN}{NEW_LETTER}", "x" * 400, NEW_LETTER, ""]
    assert engine_share(tokenizer("gpt2"), texts) > 0.99


@pytest.mark.parametrize("name", ["bert", "bert-files"])
def test_bert_agrees_on_texts_so_long_that_its_engine_would_cut_them(name):
    tok = tokenizer(name)
    guarded = unsampled(tok)
    assert (
        engine_share(tok, ["understanding\n" * 5041, ("понимание," * 700 + " ") * 5], guarded) == 1
    )
    assert engine_share(tok, ["understanding," * 5041, "a " + "понимание," * 3501], guarded) == 0


def test_a_text_that_tiktoken_fails_on_is_bad_with_an_engine_too():
    with pytest.raises(TokenizationError, match="library failed"):
        unsampled(tokenizer("tekken")).encode([f"a{' ' * 1_000_000}b"])


def test_a_token_that_a_pruned_vocabulary_spells_otherwise_costs_only_its_stretch():
    base = tokenizer("gpt2")
    kept = [old for old in range(base.vocab_size) if [old] != base.tokenize(" river")]
    tok = PrunedTokenizer(base, {old: new for new, old in enumerate(kept)}, unmapped="resplit")
    assert 0.98 < engine_share(tok, [f"{PLAIN}a river. {PLAIN}"]) < 1


@pytest.mark.parametrize("name", ["gpt2", "mistral-specials"])
def test_motion_tokens_and_their_spans_come_from_the_engine(name):
    tok = MotionTokenizer(tokenizer(name), codebook_size=16)
    guarded, control = unsampled(tok), tok.inv_vocab[tok.eod]
    text = f"Wave: <MOT_BEGIN><motion_1><motion_15><MOT_END>and bow{control}again"
    assert engine_share(tok, [text], guarded) == 1
    assert engine_share_of_spans(tok, [text, text], [[], [(0, 20)]], guarded) == 1
    assert engine_share_of_spans(tok, [text, text], [[], [(0, len(text))]], guarded) == 0.5


def test_an_image_in_a_document_gets_its_tags():
    tok = MultimodalTokenizer(
        tokenizer("smollm2"),
        prompt_format="chatml",
        special_tokens=["<image>"],
        image_tag_type="nvlm",
        special_tokens_in_text="parse",
    )
    texts = [f"{PLAIN}<image> {PLAIN}"]
    assert "<Image><image></Image>" in tok.detokenize(unsampled(tok).encode(texts).ids)
    assert 0.95 < engine_share(tok, texts) < 1


def test_suspect_code_points_are_traced_to_their_places():
    suspects = CodePoints(["unsettled", "standard-bert-uncased"])
    texts = ["", "ab", "\u088f", "é", "", "x\U0010ffff", "a\x7f" + "b" * 99 + "\x7fc\x7f"]
    found = suspects.find(Texts.of(texts))
    assert list(found) == [(2, 0, 1), (5, 1, 2), (6, 1, 2), (6, 101, 104)]


def test_bytes_and_spelled_control_tokens_are_counted():
    notes, usage = Counter(), Counter()
    texts = ["é<|endoftext|>", f"one {NEW_LETTER} two", "<|"]
    unsampled(tokenizer("gpt2")).encode(texts, notes=notes, usage=usage)
    assert notes == {CONTROL_NOTE: 1}
    assert usage == {BY_ENGINE: 15 + 7 + 2, CHARACTERS: 4}


def test_the_references_share_is_told_when_it_is_over_one_percent(tmp_path):
    assert reference_share({BY_ENGINE: 99, "odd words": 1}) is None
    assert reference_share({}) is None
    corpus = write(tmp_path / "in.jsonl", jsonl(["x" * 97, NEW_LETTER]))
    assert preprocess(corpus, tmp_path / "o", tokenizer("gpt2")).reference_share == (
        f"The reference encoded 3.0% of the text: 3.0% for {CHARACTERS}."
    )


@pytest.mark.parametrize("name", ["gpt2", "tekken-v1-core", "mistral-specials", "bert"])
@pytest.mark.parametrize("room", [Room(0, 0), Room(0, 1), Room(1, 0), Room(2, 3)])
@pytest.mark.parametrize("short_texts", [0, 3000])
def test_each_text_gets_its_room_and_no_neighbour_changes_it(name, room, short_texts):
    ends = ["", " ", "a", "\n", "'", "s", "<|endof", "text|>", *JOINT, f"a{JOINT}b c", NEW_LETTER]
    texts = [PLAIN * 20, *random.Random(0).choices(ends, k=20 + short_texts), PLAIN * 20]
    tok = tokenizer(name)
    ids = {text: tok.tokenize(text, bos=False, eos=False) for text in set(texts)}
    found = unsampled(tok).encode(texts, room=room).split()
    before, after = [SPARE] * room.before, [SPARE] * room.after
    assert [row.tolist() for row in found] == [before + ids[text] + after for text in texts]
