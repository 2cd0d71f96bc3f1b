"""What holds for one file and for a folder alike: counts, sources, holdouts and bad records."""

import gzip
import json

import pyarrow.parquet
import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import ConversationSamples, IndexedReader, MotionSamples, preprocess
from megatok.data.store.merge import merge
from megatok.io import storage
from megatok.tokenizer import SFTTokenizer
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.engines.engine import EngineMismatchError
from tests.corpora import byte_texts, jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

TEXTS = sentences(200)
pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture(params=["output_prefix", "output_dir"])
def run(request, tmp_path):
    def run(inputs, *, output=tmp_path / "out/o", **options):
        options = {"tokenizer": tokenizer("bytes"), "workers": 1, request.param: output, **options}
        return preprocess(inputs, **options)

    return run


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sources(name):
    reader = IndexedReader(name)
    found = map(reader.source, range(len(reader.document_index) - 1))
    return [(each.file, each.unit, each.number, each.fields) for each in found]


@pytest.mark.parametrize("shards", [None, 3])
def test_every_record_is_counted_and_every_document_knows_its_source(shards, run, tmp_path):
    def record(number):
        text = {3: "", 5: None}.get(number % 10, f"text {number} " * 9)
        return {"text": text, "id": f"doc-{number}", "score": number % 7}

    records = list(map(record, range(1, 141)))
    plain = write(tmp_path / "in/a.jsonl", lines(records))
    packed = write(tmp_path / "in/b.jsonl.gz", gzip.compress(lines(records).encode()))
    table = tmp_path / "in/c.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), table, row_group_size=20)
    options = {"where": ["score>0"], "keep_fields": ["id"], "on_bad_record": "skip"}
    for shard in [(index, shards) for index in range(shards)] if shards else [None]:
        run(tmp_path / "in", shard=shard, **options)
    merge([str(tmp_path / "out/o")], str(tmp_path / "whole"))

    chosen = [number for number in range(1, 141) if number % 7]
    units = {plain: "line", packed: "line", table: "row"}
    assert sources(tmp_path / "whole") == [
        (str(file), unit, number, {"id": f"doc-{number}"})
        for file, unit in units.items()
        for number in chosen
        if number % 10 != 5
    ]
    skipped = map(json.loads, (tmp_path / "whole.skipped").read_text().splitlines())
    assert [(each["file"], each.get("line") or each["row"]) for each in skipped] == [
        (str(file), number) for file in units for number in chosen if number % 10 == 5
    ]
    counts = IndexedReader(tmp_path / "whole").manifest.counts
    outcomes = counts.records, counts.written, counts.empty, counts.skipped, counts.filtered
    assert outcomes == (3 * 140, 3 * 96, 3 * 12, 3 * 12, 3 * 20)


def test_a_bad_record_in_a_late_part_is_named_by_its_line_in_the_file(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl([*TEXTS[:150], None, *TEXTS[150:], None]))
    with pytest.raises(MegatokError, match=r"in\.jsonl, line 151: "):
        run(corpus, workers=2)


def test_a_repeated_text_is_never_on_both_sides_of_a_holdout(run, tmp_path):
    texts = [f"text {number}" for number in range(300)]
    records = [{"text": text, "id": number} for number, text in enumerate(texts * 2)]
    corpus = write(tmp_path / "in.jsonl", lines(records))
    summary = run(corpus, holdout=0.2, holdout_output=tmp_path / "held/o")
    kept, held = byte_texts(summary.prefixes[0]), byte_texts(summary.held_out_prefixes[0])
    assert sorted(kept + held) == sorted(texts * 2)
    assert set(kept).isdisjoint(held)
    assert 0.1 < len(held) / 600 < 0.3
    counts = summary.manifests[0].counts
    assert (counts.records, counts.written, counts.held_out) == (600, len(kept), len(held))
    numbers = [number for _, _, number, _ in sources(summary.held_out_prefixes[0])]
    assert [records[number - 1]["text"] for number in numbers] == held


def test_two_outputs_cannot_share_a_holdout(run, tmp_path):
    options = {"holdout": 0.5, "holdout_output": tmp_path / "held"}
    corpus = write(tmp_path / "a.jsonl", jsonl(TEXTS[:9]))
    held_out = run(corpus, **options).held_out_prefixes[0]
    before = byte_texts(held_out)
    with pytest.raises(MegatokError, match="another corpus"):
        run(write(tmp_path / "b.jsonl", jsonl("xyz")), output=tmp_path / "b", **options)
    assert byte_texts(held_out) == before
    kept = run([corpus, tmp_path / "b.jsonl"], **options).prefixes[0]  # its own output may
    assert sorted(byte_texts(kept) + byte_texts(held_out)) == sorted([*TEXTS[:9], *"xyz"])


def test_a_condition_that_leaves_no_record_is_an_error(run, tmp_path):
    with pytest.raises(MegatokError, match="None of the 1 records meets --where"):
        run(write(tmp_path / "in.jsonl", lines([{"text": "a", "score": 1}])), where=["score>1"])
    with pytest.raises(MegatokError):
        IndexedReader(tmp_path / "out/o")


def test_inputs_without_a_record_are_an_error(run, tmp_path):
    with pytest.raises(MegatokError, match="hold no record"):
        run(write(tmp_path / "in.jsonl", ""))
    assert byte_texts(run(write(tmp_path / "in.jsonl", jsonl(["a"]))).prefixes[0]) == ["a"]


def test_a_dataset_without_tokens_is_an_error(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", lines([{"text": "a", "title": ""}] * 2))
    with pytest.raises(MegatokError, match="All 2 documents of title_document are empty"):
        run(corpus, json_keys=["text", "title"], append_eod=True)
    with pytest.raises(MegatokError):
        IndexedReader(tmp_path / "out/o")


@pytest.mark.parametrize(("fraction", "said"), [(1e-9, "none"), (1 - 1e-9, "all")])
def test_a_holdout_that_leaves_one_side_empty_is_an_error(fraction, said, run, tmp_path):
    corpus, held = write(tmp_path / "in.jsonl", jsonl(TEXTS[:30])), tmp_path / "held"
    with pytest.raises(MegatokError, match=f"sets aside {said} of"):
        run(corpus, holdout=fraction, holdout_output=held)
    with pytest.raises(MegatokError):
        IndexedReader(held)


def test_a_field_to_keep_that_no_record_has_is_an_error(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", lines([{"text": "a", "id": 1}, {"text": "b"}]))
    with pytest.raises(MegatokError, match="'idd', but none of the 2 documents"):
        run(corpus, keep_fields=["id", "idd"])
    (prefix,) = run(corpus, output=tmp_path / "mended", keep_fields=["id"]).prefixes
    assert [fields for *_, fields in sources(prefix)] == [{"id": 1}, {}]


def test_a_conversation_as_strings_and_as_parts_is_on_one_side(run, tmp_path):
    def chat(*contents):
        roles = zip(("user", "assistant"), contents, strict=True)
        return {"messages": [{"role": role, "content": content} for role, content in roles]}

    records = [
        record | {"id": number}
        for number, text in enumerate(TEXTS[:30])
        for record in (
            chat(text, "Yes."),
            chat(*([{"type": "text", "text": each}] for each in (text, "Yes."))),
        )
    ]
    summary = run(
        write(tmp_path / "in.jsonl", lines(records)),
        tokenizer=SFTTokenizer(tokenizer("bytes"), "nemotron-nano-v2"),
        samples=ConversationSamples(),
        keep_fields=["id"],
        holdout=0.5,
        holdout_output=tmp_path / "held",
    )
    sides = summary.prefixes[0], summary.held_out_prefixes[0]
    kept, held = ({fields["id"] for *_, fields in sources(side)} for side in sides)
    assert sorted([*kept, *held]) == list(range(30))


def test_a_part_size_without_its_unit_is_refused_before_the_inputs_are_cut(run, tmp_path):
    for number in range(50):
        with write(tmp_path / f"in/{number}.jsonl", jsonl(["a"])).open("r+b") as sparse:
            sparse.truncate(200 << 20)
    with pytest.raises(MegatokError, match="as in 256M"):
        run(tmp_path / "in", part_bytes=256)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"holdout": 0.1}, "go together"),
        ({"holdout": 1, "holdout_output": "held"}, "between 0 and 1"),
        ({"holdout": 0.1, "holdout_output": "out/../out/o"}, "the output itself"),
        ({"max_bad_fraction": 0.1}, "Add --on-bad-record skip"),
        ({"max_bad_fraction": 5, "on_bad_record": "skip"}, "from 0 to 1"),
        ({"holdout": 0.1, "holdout_output": "held", "json_keys": ["a", "b"]}, "each key apart"),
        ({"samples": ConversationSamples(), "json_keys": ["turns"]}, "not used for conversations"),
        ({"append": True, "follow_changes": True}, "--append"),
        ({"part_bytes": 0}, "part_bytes is 0"),
        ({"shard": (2, 2)}, "no shard 2/2"),
        ({"output_prefix": "a", "output_dir": "b"}, "either --output-dir"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_output(
    options, complaint, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    corpus = write(tmp_path / "in.jsonl", jsonl(["a"]))
    with pytest.raises(MegatokError, match=complaint):
        run(corpus, **options)
    assert list(tmp_path.iterdir()) == [corpus]


def test_a_run_that_skips_every_record_fails(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS[:30], key="content"))
    with pytest.raises(MegatokError, match="All 30 records are bad"):
        run(corpus, on_bad_record="skip")
    with pytest.raises(MegatokError):
        IndexedReader(tmp_path / "out/o")


def test_skipping_stops_at_its_cap_and_goes_on_once_that_is_raised(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl([*TEXTS[:95], *[None] * 5]))
    with pytest.raises(MegatokError, match=r"5 of 100 records are bad.* 0\.049"):
        run(corpus, on_bad_record="skip", max_bad_fraction=0.049)
    with pytest.raises(MegatokError, match="line 96"):  # what skipped records is not taken over
        run(corpus)
    summary = run(corpus, on_bad_record="skip", max_bad_fraction=0.05)
    assert byte_texts(summary.prefixes[0]) == TEXTS[:95]


def test_a_corpus_that_is_far_over_the_cap_is_not_read_to_its_end(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["a", None] * 5000))
    with pytest.raises(MegatokError, match=r"^\d{3} of \d{3} records are bad"):
        run(corpus, on_bad_record="skip", max_bad_fraction=0.005)


def test_a_programming_error_is_no_bad_record(run, tmp_path, monkeypatch):
    tok = tokenizer("null")
    monkeypatch.setattr(type(tok), "_encode", lambda self, text: self.misspelt)
    with pytest.raises(RuntimeError, match=r"AttributeError: .*misspelt"):
        run(write(tmp_path / "in.jsonl", jsonl(["1"])), tokenizer=tok, on_bad_record="skip")


def test_conversations_keep_their_masks_sources_and_eod(run, tmp_path):
    def conversation(number):
        turns = [("user", f"Question {number}?"), ("assistant", f"Answer {number}.")]
        return {"messages": [{"role": role, "content": text} for role, text in turns], "id": number}

    corpus = write(tmp_path / "in.jsonl", lines(map(conversation, range(100))))
    tok = SFTTokenizer(tokenizer("bytes"), "identity")
    summary = run(
        corpus,
        tokenizer=tok,
        samples=ConversationSamples(),
        append_eod=True,
        keep_fields=["id"],
    )
    ids = IndexedReader(summary.prefixes[0])
    for number in (0, 99):
        trained = ids[number][ids.mask[number] == 1].tolist()
        assert trained == [*f"Answer {number}.".encode(), tok.eod]
        assert ids.source(number).fields == {"id": number}


def test_output_goes_to_an_object_store(run, bucket, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS[:100]))
    summary = run(corpus, output=f"{bucket}/out/web", workers=2)
    assert summary.prefixes[0].startswith(f"{bucket}/out/web")
    merge([f"{bucket}/out/web"], str(tmp_path / "whole"))
    expected = megatron_pair(tmp_path, tokenizer("bytes"), TEXTS[:100], append_eod=False)
    assert pair(tmp_path / "whole") == expected


def test_one_file_goes_to_a_url_and_not_to_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS[:3]))
    preprocess(corpus, f"memory://{tmp_path.name}/web", tokenizer("bytes"))
    assert byte_texts(f"memory://{tmp_path.name}/web_text_document") == TEXTS[:3]
    assert list(tmp_path.iterdir()) == [corpus]


@pytest.fixture
def faulty_engine(monkeypatch):
    """It gives wrong ids all along, and is caught only on the text "caught"."""

    def encode(encoder, texts, **counters):
        encoded = original(encoder, texts, **counters)
        if encoder.name == "reference":
            return encoded
        if "caught" in texts:
            raise EngineMismatchError("It differs.")
        return encoded._replace(ids=encoded.ids ^ 1)

    original = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", encode)


def test_a_mismatch_of_the_engine_drops_all_of_its_work(run, faulty_engine, tmp_path):
    summary = run(write(tmp_path / "in.jsonl", jsonl([*TEXTS[:99], "caught"])))
    assert (summary.engine, summary.manifests[0].engine) == ("reference", "reference")
    assert byte_texts(summary.prefixes[0]) == [*TEXTS[:99], "caught"]


def test_a_mismatch_in_one_shard_of_a_folder_condemns_the_others_parts(faulty_engine, tmp_path):
    texts = ["caught", *TEXTS[:99]]
    options = {"tokenizer": tokenizer("bytes"), "output_dir": tmp_path / "d"}
    corpus = write(tmp_path / "in.jsonl", jsonl(texts))
    runs = [preprocess(corpus, shard=(index, 2), **options) for index in (1, 0, 1)]
    assert [each.missing_parts > 0 for each in runs] == [True, True, False]
    assert byte_texts(tmp_path / "d") == texts


def test_a_mismatch_while_a_folder_grows_has_its_earlier_parts_made_again(faulty_engine, tmp_path):
    options = {"tokenizer": tokenizer("bytes"), "output_dir": tmp_path / "d", "workers": 1}
    preprocess(write(tmp_path / "in/b.jsonl", jsonl(TEXTS[:60])), **options)
    before = {path: path.read_bytes() for path in tmp_path.glob("d/parts/*")}
    for name in ("caught", "after"):  # the engine stays out, though nothing catches it then
        write(tmp_path / f"in/{name}.jsonl", jsonl([name]))
        assert preprocess(tmp_path / "in", **options).engine == "reference"
    assert byte_texts(tmp_path / "d") == [*TEXTS[:60], "caught", "after"]
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_mismatch_in_one_shard_of_a_file_keeps_the_others_from_merging(faulty_engine, tmp_path):
    texts = ["caught", *TEXTS[:20]]
    arguments = write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "o", tokenizer("bytes")
    for index in (0, 1):
        preprocess(*arguments, shard=(index, 2), workers=1)
    with pytest.raises(MegatokError, match=r"such as shard 1.* --engine reference"):
        merge([str(tmp_path / "o")], str(tmp_path / "whole"))
    preprocess(*arguments, shard=(1, 2), workers=1, engine="reference")
    merge([str(tmp_path / "o")], str(tmp_path / "whole"))
    assert byte_texts(tmp_path / "whole") == texts


def test_the_summary_says_how_much_the_reference_encoded(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["plain", "\u088f" * 5]))  # new in Unicode 17
    summary = preprocess(corpus, tmp_path / "o", tokenizer("gpt2"), workers=1)
    assert "75" in summary.reference_share  # 15 bytes of 20


def test_motion_records_of_one_clip_stay_on_one_side(run, tmp_path):
    tokenizer("bytes").save_pretrained(tmp_path / "base")
    options = {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 40}
    tok = build_tokenizer(options | {"tokenizer_model": tmp_path / "base"})
    records = [{"word": word, "motion_tokens": [n], "clip": n} for word in "ab" for n in range(40)]
    summary = run(
        write(tmp_path / "in.jsonl", lines(records)),
        tokenizer=tok,
        samples=MotionSamples(tasks=["t2m", "m2t"]),
        keep_fields=["clip"],
        holdout=0.5,
        holdout_output=tmp_path / "held/o",
    )
    sides = [summary.prefixes[0], summary.held_out_prefixes[0]]
    kept, held = ({fields["clip"] for *_, fields in sources(side)} for side in sides)
    assert kept and held and kept.isdisjoint(held)
    assert sum(len(IndexedReader(side).mask) for side in sides) == 2 * 80


def test_a_folder_in_an_object_store_grows_with_a_corpus_there(bucket):
    def upload_and_run(name, texts):
        storage.write(f"{bucket}/in/{name}", gzip.compress(jsonl(texts).encode()))
        return preprocess(f"{bucket}/in", tokenizer=tokenizer("bytes"), output_dir=f"{bucket}/d")

    upload_and_run("a.jsonl.gz", ["one", "two"])
    assert upload_and_run("b.jsonl.gz", ["three"]).resumed_records == 2
    assert byte_texts(f"{bucket}/d") == ["one", "two", "three"]
    with pytest.raises(MegatokError, match=r"a\.jsonl\.gz has changed"):
        upload_and_run("a.jsonl.gz", ["one", "owt"])
