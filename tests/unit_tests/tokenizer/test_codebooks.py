"""Spellings by pattern, levels of different sizes, and several codebooks in one vocabulary."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megatok import build_tokenizer
from megatok.data import ConversationSamples, preprocess
from megatok.errors import ConfigError, TokenizationError
from megatok.model import MotionSpanProcessor, grow_embeddings
from megatok.tokenizer import MotionTokenizer, PrunedTokenizer, SFTTokenizer
from megatok.tools.cli import main
from tests.contract import Contract
from tests.motion_models import BYTES, byte_motion, tiny_llama

AUDIO = "<audio_{}>"
MOTION_CODES = range(BYTES + 2, BYTES + 10)
FIRST_AUDIO_CODE = BYTES + 14 + 2
AUDIO_LEVELS = (
    range(FIRST_AUDIO_CODE, FIRST_AUDIO_CODE + 4),
    range(FIRST_AUDIO_CODE + 4, BYTES + 22),
)


def with_audio(**options):
    return MotionTokenizer(byte_motion(**options), level_sizes=[4, 2], spelling=AUDIO)


class TestContract(Contract):
    sample = "<MOT_BEGIN><motion_3><MOT_END> to <audio_begin><audio_0><audio_5><audio_end>"

    @pytest.fixture
    def tok(self):
        return with_audio()


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (None, "<audio_begin> <audio_end> <audio_mask>"),
        (["<|go|>", "<|stop|>"], "<|go|> <|stop|> <audio_mask>"),
        (["<a>", "</a>", "<?>"], "<a> </a> <?>"),
    ],
)
def test_a_pattern_has_markers_and_task_tokens_of_its_own(markers, expected):
    tok = byte_motion(motion_codebook_size=2, motion_spelling=AUDIO, motion_markers=markers)
    begin, end, mask = expected.split()
    tasks = ["<audio_t2m>", "<audio_m2t>", "<audio_denoise>"]
    tokens = [begin, end, "<audio_0>", "<audio_1>", *tasks, mask]
    assert [tok.inv_vocab[each] for each in range(BYTES, tok.vocab_size)] == tokens
    example = tok.motion_example("denoise", codes=[1], mask_rate=1)
    shown = f"<audio_denoise>\n\n{begin}{mask}{end}{begin}<audio_1>{end}<eod>"
    assert tok.detokenize(example.input_ids) == shown
    assert pickle.loads(pickle.dumps(tok)).vocab == tok.vocab


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"spelling": "audio"}, "or a pattern"),
        ({"spelling": "<a_{}_{}>"}, "one {}"),
        ({"spelling": "a{}"}, "on each side"),
        ({"spelling": "<a1{}>"}, "no digit"),
        ({"markers": ["<a>", "<b>"]}, "as a pattern: <motion_{}>"),
        ({"spelling": AUDIO, "markers": ["<a>"]}, "two or three"),
        ({"spelling": AUDIO, "markers": "ab"}, "two or three"),
        ({"spelling": AUDIO, "markers": ["<a>", "<a>"]}, "differ"),
        ({"spelling": AUDIO, "markers": ["<a>", "<audio_1>"]}, "differ"),
        ({"spelling": AUDIO, "markers": ["<a>", "<eod>"]}, "is the base's eo"),
        ({"spelling": AUDIO, "markers": ["<MOT_BEGIN>", "<b>"]}, "share a marker"),
        ({"level_sizes": [4, 2]}, "Leave out the codebook size"),
        ({"codebook_size": None, "level_sizes": [4, 2], "levels": 3}, "Leave out"),
        ({"codebook_size": None, "level_sizes": [4, 0]}, "at least 1"),
        ({"codebook_size": None, "level_sizes": 4}, "a list"),
        ({"codebook_size": None, "level_sizes": [1 << 20, 1]}, "at most 1,048,576"),
        ({"levels": 1 << 40}, "at most 1,048,576"),
        ({"codebook_size": None}, "codebook_size is None"),
    ],
)
def test_bad_options_are_refused(options, hint):
    with pytest.raises(ConfigError, match=hint):
        MotionTokenizer(byte_motion(), **{"codebook_size": 4} | options)


def test_levels_may_differ_in_size():
    tok = with_audio()
    ids = tok.encode_motion([[3, 0], [0, 1]])
    assert tok.detokenize(ids[1:-1]) == "<audio_3><audio_4><audio_0><audio_5>"
    assert tok.decode_motion(ids) == [[3, 0], [0, 1]]
    assert tok.motion_code_ids.tolist() == [[*AUDIO_LEVELS[0]], [*AUDIO_LEVELS[1], -1, -1]]
    for codes, hint in [([[4, 0]], "level 0 .* 0 to 3"), ([[0, 2]], "level 1 .* 0 to 1")]:
        with pytest.raises(TokenizationError, match=hint):
            tok.encode_motion(codes)


def test_levels_of_one_size_are_the_same_tokenizer_however_they_are_given():
    listed = byte_motion(motion_codebook_size=None, motion_level_sizes=[8, 8])
    assert listed.fingerprint == byte_motion(motion_levels=2).fingerprint


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_batch_of_one_is_one_motion(kind):
    tok = with_audio()
    assert tok.decode_motion(tok.encode_motion(kind([[[3, 1]]]))) == [[3, 1]]
    span = tok.encode_motion(kind([[5, 6, 7]]), codebook="default")
    assert tok.decode_motion(span, codebook="default") == [5, 6, 7]
    with pytest.raises(TokenizationError, match=r"shape \(2, 3\)"):
        tok.encode_motion(kind([[5, 6, 7]] * 2), codebook="default")


def test_each_codebook_has_its_ranges_and_its_spans(caplog):
    tok = with_audio()
    assert tok.layout.codebooks == {"default": (MOTION_CODES,), AUDIO: AUDIO_LEVELS}
    assert tok.layout.motion == (MOTION_CODES, *AUDIO_LEVELS)
    assert tok.layout.text == (range(256),)
    for wrapper in (SFTTokenizer(tok, "identity"), PrunedTokenizer(tok)):
        assert wrapper.layout.codebooks["default"] == (MOTION_CODES,)

    ids = [*tok.encode_motion([7], codebook="default"), *b" to ", *tok.encode_motion([[0, 1]])]
    assert ids[:3] == byte_motion().encode_motion([7])
    assert tok.motion_spans(ids, codebook="default") == [(0, 3, [7])]
    assert tok.motion_spans(ids) == tok.motion_spans(ids, codebook=AUDIO) == [(7, 11, [[0, 1]])]
    with pytest.raises(ConfigError, match=r"spellings: default, <audio_{}>"):
        tok.encode_motion([7], codebook="raw")
    assert not caplog.text


def test_examples_of_an_earlier_codebook_stay_as_they_were():
    tok, alone = with_audio(motion_participants=["a"]), byte_motion(motion_participants=["a"])
    record = {"codes": [3, 1], "text": "wave", "participant": "a"}
    example = tok.motion_example("t2m", **record, codebook="default")
    assert example == alone.motion_example("t2m", **record)
    assert tok.motion_prompt("m2t", **record, codebook="default") == alone.motion_prompt(
        "m2t", **record
    )
    with pytest.raises(TokenizationError, match="spells the motion token <motion_1>"):
        tok.motion_example("t2m", codes=[[0, 0]], text="a <motion_1>")


@pytest.mark.parametrize(
    "options",
    [
        {"codebook_size": 8},
        {"codebook_size": 4, "participants": ["a"]},
        {"codebook_size": 4, "levels": 2},
        {"codebook_size": 8, "spelling": "<motion_{}>"},
    ],
)
def test_a_second_codebook_of_the_same_spelling_is_refused(options):
    with pytest.raises(ConfigError, match=r"a spelling of its own, such as <audio_\{\}>"):
        MotionTokenizer(byte_motion(), **options)


def test_the_same_codebook_may_be_named_to_open_its_folder_or_to_add_participants(tmp_path):
    byte_motion().save_pretrained(tmp_path)
    assert MotionTokenizer(tmp_path, codebook_size=8).vocab == byte_motion().vocab
    more = MotionTokenizer(byte_motion(), codebook_size=8, participants=["a"])
    assert more.vocab == byte_motion(motion_participants=["a"]).vocab


@pytest.mark.parametrize(
    "other", [{"motion_codebook_size": 4}, {"motion_levels": 2}, {"motion_level_sizes": [8, 2]}]
)
def test_flags_for_another_codebook_of_a_saved_spelling_are_refused(other, tmp_path):
    byte_motion().save_pretrained(tmp_path)
    saved = {"tokenizer_type": "MotionTokenizer", "tokenizer_model": tmp_path}
    same = {"motion_codebook_size": 8}
    assert build_tokenizer(saved | same).fingerprint == byte_motion().fingerprint
    with pytest.raises(ConfigError, match="a saved tokenizer does not change"):
        build_tokenizer(saved | (other if "motion_level_sizes" in other else same | other))


def test_a_stored_tokenizer_whose_codebooks_share_ids_still_opens():
    tok = build_tokenizer({"tokenizer_model": Path(__file__).parents[2] / "fixtures/shared-codes"})
    for each in (tok, pickle.loads(pickle.dumps(tok))):
        assert each.layout.codebooks == {"default": (MOTION_CODES[:4],)}


def test_flags_add_a_codebook_to_a_saved_tokenizer(tmp_path, capsys):
    byte_motion().save_pretrained(tmp_path / "motion")
    flags = ["--tokenizer-type", "MotionTokenizer", "--motion-spelling", AUDIO]
    flags += ["--motion-level-sizes", "4", "2", "--json", "--tokenizer-model"]
    with_audio().save_pretrained(tmp_path / "both")
    for folder in ("motion", "both"):  # the second has that codebook already
        assert main(["info", *flags, str(tmp_path / folder)]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["fingerprint"] == with_audio().fingerprint
        assert report["codebooks"][AUDIO] == [
            {"start": r.start, "stop": r.stop} for r in AUDIO_LEVELS
        ]

    tok, text = build_tokenizer({"tokenizer_model": tmp_path / "both"}), TestContract.sample
    assert list(tok.codebooks) == ["default", AUDIO]
    assert AutoTokenizer.from_pretrained(tmp_path / "both")(text).input_ids == tok.tokenize(text)


@pytest.mark.parametrize(("codebook", "expected"), [(None, {0, 1, 2, 3}), ("default", {*range(8)})])
def test_generation_keeps_to_one_codebook_and_to_each_levels_codes(codebook, expected):
    tok, model = with_audio(), tiny_llama()
    assert grow_embeddings(model, tok) == range(BYTES, tok.vocab_size)
    spans = MotionSpanProcessor(tok, prompt_length=1, min_frames=9, max_frames=9, codebook=codebook)
    options = {"max_new_tokens": spans.max_new_tokens, "do_sample": True, "top_k": 0}
    rows = model.generate(torch.full((8, 1), 5), logits_processor=[spans], **options)
    codes = [tok.decode_motion(row[1:-1], codebook=codebook) for row in rows]
    assert set(np.ravel(codes)) == expected


def test_chosen_codes_must_leave_each_level_one():
    with pytest.raises(ConfigError, match="level of 2 codes"):
        MotionSpanProcessor(with_audio(), prompt_length=1, max_frames=2, codes=[2, 3])


@pytest.mark.parametrize("token", ["<motion_99>", "<motion_-1>", "<motion_07>", "<audio_6>"])
def test_a_conversation_that_spells_no_real_code_is_refused(token):
    tok = SFTTokenizer(with_audio(), "identity")
    turns = [{"role": "user", "content": "wave"}, {"role": "assistant", "content": "<motion_7>"}]
    assert MOTION_CODES[7] in tok.tokenize_conversation(turns, False, False)
    turns[1]["content"] = f"<MOT_BEGIN>{token}<MOT_END>"
    with pytest.raises(TokenizationError, match=f"{token} is no token"):
        tok.tokenize_conversation(turns, True, False)
    with pytest.raises(TokenizationError, match=f"{token} is no token"):
        with_audio().motion_example("m2t", codes=[[0, 0]], text=f"like {token}")


def test_such_a_conversation_is_a_bad_record(tmp_path):
    answers = [f"<MOT_BEGIN><motion_{code}><MOT_END>" for code in (7, 99)]
    records = [{"prompt": "wave", "completion": answer} for answer in answers]
    (tmp_path / "chats.json").write_text(json.dumps(records))
    tok, samples = SFTTokenizer(byte_motion(), "identity"), ConversationSamples()
    options = {"samples": samples, "workers": 1, "on_bad_record": "skip"}
    counts = (
        preprocess(tmp_path / "chats.json", tmp_path / "out", tok, **options).manifests[0].counts
    )
    assert (counts.written, counts.skipped) == (1, 1)
    assert "<motion_99> is no token" in (tmp_path / "out_conversations_ids.skipped").read_text()
