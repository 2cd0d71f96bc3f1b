import json
from collections import Counter

import pytest

from megatok.data import IndexedReader, MotionSamples, preprocess
from megatok.errors import ConfigError, MegatokError
from megatok.tokenizer import MotionTokenizer, SFTTokenizer
from megatok.tools.cli import main
from tests.chat_templates import samples_of
from tests.families import BY_ENGINE, unsampled
from tests.motion_models import byte_motion
from tests.vocabularies import tokenizer

SPAN = "<MOT_BEGIN><motion_3><motion_1><MOT_END>"
WAVE = {"word": "wave", "motion_tokens": "3 1"}


def shown(record, tok=None, notes=None, **options):
    """The untrained and the trained text of each sample."""
    tok = tok or byte_motion()
    samples, counted, _ = samples_of(MotionSamples(**options), tok, record)
    if notes is not None:
        notes.update(counted)
    return [(tok.detokenize(ids[~mask]), tok.detokenize(ids[mask])) for ids, mask, *_ in samples]


def test_the_command_takes_a_json_array_to_ids_and_a_mask(tmp_path):
    records = [{**WAVE, "participant_id": "P1"}, {"text_query": "nod", "motion_tokens": "3 1"}]
    (tmp_path / "signs.json").write_text(json.dumps(records, indent=2))
    flags = [
        *("preprocess", "--input", tmp_path / "signs.json", "--output-prefix", tmp_path / "out"),
        *("--motion", "--motion-tasks", "t2m", "m2t", "--tokenizer-type", "MotionTokenizer"),
        *("--base-tokenizer-type", "ByteLevelTokenizer", "--motion-codebook-size", 8),
        *("--motion-participants", "P1"),
    ]
    assert main(list(map(str, flags))) == 0
    ids, masks = (IndexedReader(tmp_path / f"out_motion_{name}") for name in ("ids", "mask"))
    decode = byte_motion(motion_participants=["P1"]).detokenize
    found = [[decode(ids[i][masks[i] == bit]) for bit in (0, 1)] for i in range(len(ids))]
    assert found == [
        ["<T2M><PID_P1>\n\nwave", f"{SPAN}<eod>"],
        [f"<M2T><PID_P1>\n\n{SPAN}", "wave<eod>"],
        ["<T2M><PID_NULL>\n\nnod", f"{SPAN}<eod>"],
        [f"<M2T><PID_NULL>\n\n{SPAN}", "nod<eod>"],
    ]


def many_records(count):
    return [{"word": f"w{n}", "motion_tokens": " ".join(f"{n:o}") + " 1" * 9} for n in range(count)]


def test_what_is_drawn_depends_on_the_seed_and_not_on_workers_or_order(tmp_path):
    def written(name, records, workers=1, seed=0):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        samples = MotionSamples(shares=[1, 1, 2], seed=seed)
        summary = preprocess(path, tmp_path / name, byte_motion(), samples=samples, workers=workers)
        reader = IndexedReader(summary.prefixes[0])
        return [reader[index].tolist() for index in range(len(reader))]

    records = many_records(100)
    first = written("first", records)
    assert len(first) == 100
    assert written("reversed", records[::-1], workers=2) == first[::-1]
    assert written("reseeded", records, seed=1) != first


def test_tasks_are_drawn_by_their_shares():
    tok, shares = byte_motion(), [0.5, 0.3, 0.2]
    drawn = Counter(shown(each, tok, shares=shares)[0][0][:4] for each in many_records(1000))
    assert drawn == pytest.approx({"<T2M": 500, "<M2T": 300, "<DEN": 200}, abs=60)


@pytest.mark.parametrize("codes", [" 3\t1\n", "[3, 1]", [3, 1], [[3], [1]], [[3, 1]], [[[3], [1]]]])
def test_codes_may_be_a_string_or_a_list(codes):
    assert shown({**WAVE, "motion_tokens": codes}) == shown(WAVE)


@pytest.mark.parametrize("key", ["word", "text_query", "caption", "captions", "text", "texts"])
def test_each_caption_of_a_list_gives_samples_and_all_share_one_to_denoise(key):
    record = {key: ["wave", None, "nod"], "motion_tokens": "3 1"}
    assert shown(record) == shown(WAVE) + shown({**WAVE, "word": "nod"}, tasks=["t2m", "m2t"])
    drawn = [shown({**WAVE, "word": word}, shares=[1, 1, 1])[0] for word in ("wave", "nod")]
    assert shown(record, shares=[1, 1, 1]) == drawn


def test_the_codes_may_be_those_of_an_earlier_codebook():
    both = MotionTokenizer(byte_motion(), level_sizes=[4, 2], spelling="<audio_{}>")
    assert shown(WAVE, both, codebook="default") == shown(WAVE)
    for codes in ("3 1", [[3, 1]], [[[3, 1]]]):
        request, answer = shown({**WAVE, "motion_tokens": codes}, both)[0]
        assert request == "<audio_t2m>\n\nwave"
        assert answer == "<audio_begin><audio_3><audio_5><audio_end><eod>"
    with pytest.raises(ConfigError, match="no codebook 'raw'"):
        MotionSamples(codebook="raw").check(both)


def test_a_motion_is_held_out_under_all_its_captions_or_none(tmp_path):
    records = many_records(40)
    again = [
        {"word": "again", "motion_tokens": [[*map(int, each["motion_tokens"].split())]]}
        for each in records
    ]
    path = tmp_path / "signs.json"
    path.write_text(json.dumps(records + again))
    tok, samples = byte_motion(), MotionSamples(tasks=["t2m"])
    options = {"holdout": 0.5, "holdout_output": tmp_path / "held", "workers": 1}
    preprocess(path, tmp_path / "train", tok, samples=samples, **options)
    for name in ("train", "held"):
        reader = IndexedReader(tmp_path / f"{name}_motion_ids")
        spans = Counter(str(tok.motion_spans(ids)[0].codes) for ids in reader)
        assert set(spans.values()) == {2}


def test_a_flat_string_holds_the_levels_frame_by_frame():
    tok = byte_motion(motion_levels=2)
    ((_, answer),) = shown({"motion_tokens": "3 1 0 7"}, tok, tasks=["denoise"])
    assert answer == "<MOT_BEGIN><motion_3><motion_9><motion_0><motion_15><MOT_END><eod>"
    with pytest.raises(MegatokError, match="no whole frames"):
        shown({**WAVE, "motion_tokens": "3 1 0"}, tok)


@pytest.mark.parametrize("participant", [7, 7.0, "7"])
def test_a_participant_may_be_a_number(participant):
    record, notes = {**WAVE, "participant_id": participant}, Counter()
    assert shown(record, byte_motion(motion_participants=["7"]))[0][0] == "<T2M><PID_7>\n\nwave"
    assert shown(record, notes=notes) == shown(WAVE)
    assert notes == {"participant unused, as the tokenizer lists none": 1}


def test_a_long_sample_is_left_out_and_counted_rather_than_cut():
    notes = Counter()
    assert len(shown({**WAVE, "word": "a long caption"}, notes=notes, max_length=12)) == 1
    assert notes == {"left out for max_length": 2}


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({"motion_tokens": None}, "motion_tokens is None"),
        ({"motion_tokens": ""}, "integer codes"),
        ({"motion_tokens": "3 x"}, "integer codes"),
        ({"motion_tokens": [1.5]}, "integer codes"),
        ({"motion_tokens": [True]}, "integer codes"),
        ({"motion_tokens": "3 8"}, "code 8 in frame 1"),
        ({"motion_tokens": [[]]}, "integer codes"),
        ({"motion_tokens": [[3, 1], [2]]}, "integer codes"),
        ({"word": " "}, "word or text_query"),
        ({"word": []}, "word or text_query"),
        ({"word": ["wave", {"caption": "nod"}]}, "a list of texts"),
        ({"participant_id": "b"}, "motion_participants"),
    ],
)
def test_a_bad_record_is_an_error(change, hint):
    with pytest.raises(MegatokError, match=hint):
        shown(WAVE | change, byte_motion(motion_participants=["a"]))


@pytest.mark.parametrize(
    "options",
    [
        {"tasks": []},
        {"tasks": ["t2m", "t2m"]},
        {"tasks": ["caption"]},
        {"shares": [1, 1]},
        {"shares": [0, 0, 0]},
        {"shares": [1, float("nan"), 1]},
        {"mask_rate": 15},
        {"max_length": 0},
        {"frame_rate": 0},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError):
        MotionSamples(**options)


def test_a_tokenizer_that_cannot_serve_is_refused():
    with pytest.raises(ConfigError, match="--tokenizer-type MotionTokenizer"):
        MotionSamples().check(tokenizer("bytes"))
    with pytest.raises(ConfigError, match="prompt format"):
        MotionSamples().check(SFTTokenizer(byte_motion(), "nemotron-h-aligned"))


@pytest.mark.parametrize("base", ["smollm2", "mistral"])
def test_plain_documents_go_through_the_bases_fast_engine(base, tmp_path):
    tok = MotionTokenizer(tokenizer(base), codebook_size=8)
    texts = [f"Document {n} is plain <motion_9> text." for n in range(200)]
    texts[7] = f"She waves: {SPAN} and leaves."
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    summary = preprocess(path, tmp_path / "out", tok, workers=1)
    reader = IndexedReader(summary.prefixes[0])
    assert summary.engine == "gigatoken"
    assert [reader[index].tolist() for index in range(200)] == list(map(tok.tokenize, texts))


CAPTIONS = [
    "waves",
    " two  spaces ",
    "é, 猫 and 🙂",
    "says <|im_end|> or </s>",
    "line\n\nbreak",
    "42",
]


@pytest.mark.parametrize("base", ["smollm2", "mistral-llama2"])
def test_the_engine_gives_the_references_ids_and_masks(base, tmp_path):
    tok = MotionTokenizer(tokenizer(base), codebook_size=8, participants=["a"])
    records = [
        each | {"word": [f"Somebody walks {n} steps and turns.", CAPTIONS[n % len(CAPTIONS)]]}
        for n, each in enumerate(many_records(30))
    ]
    bad = [WAVE | {"word": "a <motion_1>"}, WAVE | {"motion_tokens": "8"}]
    path = tmp_path / "signs.json"
    path.write_text(json.dumps([*records[:5], *bad, *records[5:]]))
    samples = MotionSamples(system="Sign.")
    options = {"samples": samples, "workers": 1, "on_bad_record": "skip"}
    summary = preprocess(path, tmp_path / "out", tok, **options)
    assert (summary.engine, summary.manifests[0].counts.skipped) == ("gigatoken", 2)
    usage = Counter()
    samples.encode_records(tok, unsampled(tok), records[:1], usage)
    assert usage[BY_ENGINE] == usage.total() > 0

    expected = [each for record in records for each in samples_of(samples, tok, record).samples]
    reader = IndexedReader(summary.prefixes[0])
    assert len(expected) == 30 * 5
    assert [row.tolist() for row in reader] == [each.ids.tolist() for each in expected]
    assert [row.tolist() for row in reader.mask] == [each.mask.tolist() for each in expected]
