"""Codes outside of motion records: in conversations, collators and pruned vocabularies."""

import pytest

from megatok import build_tokenizer
from megatok.data import ConversationSamples, MotionSamples
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer import MotionTokenizer, PrunedTokenizer, SFTTokenizer
from megatok.vocabulary.pruner import Pruner
from tests.chat_templates import samples_of
from tests.motion_models import BYTES, byte_motion

FRAME = "<motion_1><motion_9>"  # of two levels with 8 codes each
SPAN = f"<MOT_BEGIN>{FRAME}{FRAME}<MOT_END>"


def two_codebooks():
    return MotionTokenizer(byte_motion(motion_levels=2), spelling="<audio_{}>", codebook_size=4)


def encoded(answer, question="Go.", **options):
    tok = SFTTokenizer(two_codebooks(), "identity")
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    samples = samples_of(ConversationSamples(**options), tok, {"messages": turns}).samples
    return [tok.detokenize(sample.ids) for sample in samples]


def test_whole_frames_pass_also_with_spaces_or_hidden_codes():
    question = "<MOT_BEGIN><MOTION_MASK><MOTION_MASK> <motion_0> <motion_8><MOT_END>"
    answer = f"So: {SPAN} and <audio_begin><audio_3><audio_end>"
    assert encoded(answer, question) == [question + answer]
    assert encoded(FRAME) == [f"Go.{FRAME}"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("<MOT_BEGIN><motion_1><motion_2><motion_3><MOT_END>", "level 0, where 1 is due"),
        (f"<MOT_BEGIN>{FRAME}<motion_1><MOT_END>", "middle of a frame"),
        (f"<MOT_BEGIN>{FRAME} then {FRAME}<MOT_END>", "'then'.* is no code"),
        ("<MOT_BEGIN><audio_1><audio_2><MOT_END>", "is no code"),
        (f"<MOT_BEGIN>{FRAME}", "never ends"),
        (f"{FRAME}<MOT_END>", "outside any span"),
        ("bare <motion_1> codes", "middle of a frame"),
        ("<audio_begin><audio_1>", "never ends"),
    ],
)
def test_a_malformed_span_in_any_turn_makes_a_bad_record(text, fault):
    for turns in ([text], ["Fine.", text]):
        with pytest.raises(MegatokError, match=fault):
            encoded(*turns)


def test_max_length_cuts_before_a_span():
    answer = f"a{SPAN}b<audio_begin><audio_3><audio_end>"  # after 3 ids: 1, 6, 1 and 3
    by_length = {length: encoded(answer, max_length=length) for length in range(4, 15)}
    assert by_length == {
        **{length: ["Go.a"] for length in range(4, 10)},
        10: [f"Go.a{SPAN}"],
        **{length: [f"Go.a{SPAN}b"] for length in range(11, 14)},
        14: [f"Go.{answer}"],
    }
    assert encoded(SPAN, max_length=6) == []  # nothing is left to train


@pytest.mark.parametrize("text", ["Press #1 #2 #3", "dial#9#1#2"])
def test_a_caption_with_number_signs_is_kept_whole(text):
    tok, codes = byte_motion(), [1, 2, 3, 4] * 5
    record = {"text": text, "motion_tokens": codes}
    (sample,) = samples_of(MotionSamples(tasks=["t2m"]), tok, record).samples
    assert sample.ids.tolist() == [
        *tok.tokenize(f"<T2M>\n\n{text}"),
        *tok.encode_motion(codes),
        tok.eod,
    ]


def test_examples_go_into_transformers_collator():
    from transformers import DataCollatorForSeq2Seq

    tok = byte_motion(motion_spelling="raw")  # it has a pad token
    short, long = (tok.motion_example("t2m", text="hi", codes=codes) for codes in ([1], [1, 2, 3]))
    batch = DataCollatorForSeq2Seq(tok.to_huggingface())([short, long])
    assert batch["input_ids"].tolist() == [[*short.input_ids, tok.pad, tok.pad], long.input_ids]
    assert batch["labels"].tolist() == [[*short.labels, -100, -100], long.labels]


def without_some_bytes(tok):
    kept = [old for old in range(tok.vocab_size) if not 128 <= old < 256]
    return {old: new for new, old in enumerate(kept)}


def test_a_mapped_vocabulary_keeps_its_codebooks():
    base = two_codebooks()
    new_id = without_some_bytes(base)
    tok = PrunedTokenizer(base, new_id)
    for codes, book in (([[1, 2]], "default"), ([3], None)):
        ids = tok.encode_motion(codes, codebook=book)
        assert ids == [new_id[old] for old in base.encode_motion(codes, codebook=book)]
        assert tok.decode_motion(ids, codebook=book) == codes
    record = {"text": "hi", "motion_tokens": [3]}
    (sample,) = samples_of(MotionSamples(tasks=["t2m"]), tok, record).samples
    old_ids = base.motion_example("t2m", text="hi", codes=[3]).input_ids
    assert sample.ids.tolist() == [new_id[old] for old in old_ids]

    with pytest.raises(ConfigError, match="lacks the motion token <motion_1>"):
        PrunedTokenizer(base, list(range(BYTES + 3))).encode_motion([3])
    assert not hasattr(PrunedTokenizer(base.innermost), "encode_motion")


def test_a_cut_vocabulary_keeps_its_codebooks_also_when_saved(tmp_path):
    from tests.vocabularies import tokenizer

    base = MotionTokenizer(tokenizer("gpt2"), codebook_size=8, participants=["a"])
    pruned, new_id = Pruner(base, target_size=300).prune([0] * base.vocab_size)
    pruned.save_pretrained(tmp_path)
    for tok in (pruned, build_tokenizer({"tokenizer_model": tmp_path})):
        assert tok.vocab_size == 300
        assert tok.encode_motion([7, 0]) == [new_id[old] for old in base.encode_motion([7, 0])]
        assert tok.participants == ("a",)
