"""A finished dataset as an input: what comes out is what its first inputs would have given."""

import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import ConversationSamples, IndexedReader, preprocess
from megatok.data.run.counting import count_ids
from megatok.data.store.merge import merge
from megatok.tokenizer import SFTTokenizer
from megatok.vocabulary import train_characters
from tests.corpora import byte_texts, jsonl, pair, sentences, write
from tests.stored_data import BYTES, by_megatron, overwrite, rows, write_records
from tests.vocabularies import GPT2, tokenizer

pytestmark = pytest.mark.usefixtures("small_parts")
AWKWARD = ["", " lead", "trail \n", ["one.", "two."], [], "a<|endoftext|>b </s> <s>", "e\u0301\x00"]


def make(inputs, output, tok="bytes", *, kind="output_prefix", shards=1, **options):
    """Gives the dataset's name."""
    tok = tokenizer(tok) if isinstance(tok, str) else tok
    for index in range(shards):
        shard = (index, shards) if shards > 1 else None
        preprocess(inputs, tokenizer=tok, workers=1, shard=shard, **{kind: output}, **options)
    return str(output)


def whole(name):
    """Its bytes as one file, and each document's source."""
    reader = IndexedReader(name)
    merged = merge([name], f"{name}-whole")[1]
    files = [pair(each.prefix) for each in (*merged.pairs, *(merged.masks or ()))]
    return files, list(map(reader.source, range(reader.dataset.documents)))


def drawn_corpus(draw, folder):
    for number in range(draw.randint(1, 3)):
        values = [*sentences(draw.randint(1, 70), seed=draw.random()), *draw.sample(AWKWARD, 3)]
        draw.shuffle(values)
        records = [
            {"text": value, "id": f"{number}-{line}", "score": line % 7}
            for line, value in enumerate(values)
        ]
        write_records(folder / f"in/{number}.jsonl", records)
    return folder / "in"


def drawn_output(draw):
    kind = draw.choice(["output_prefix", "output_dir"])
    return {"kind": kind, "shards": draw.choice([1, 1, 2]), "part_bytes": draw.choice([900, 9000])}


@pytest.mark.parametrize("seed", range(8))
def test_filtering_a_dataset_gives_what_filtering_its_inputs_gives(seed, tmp_path):
    draw = random.Random(seed)
    corpus, listed = drawn_corpus(draw, tmp_path), tmp_path / "ids.txt"
    write(listed, "".join(f"{draw.randrange(3)}-{draw.randrange(50)}\n" for _ in range(40)))
    conditions = ["score>=2", f"id not in @{listed}", "text not contains river", "score!=5"]
    where = [conditions[seed % 4], draw.choice(conditions)]
    form = {"append_eod": draw.random() < 0.7, "keep_fields": ["id", "score"]}
    data = make(corpus, tmp_path / "data", **form, **drawn_output(draw))
    direct = make(corpus, tmp_path / "direct", where=where, **form)
    assert whole(make(data, tmp_path / "some", where=where, **drawn_output(draw))) == whole(direct)


@pytest.mark.parametrize(
    ("seed", "old", "new"),
    [
        (0, "bytes", "gpt2"),
        (1, "gpt2", "mistral-llama2"),
        (2, "mistral-llama2", "bytes"),
        (3, "mistral", "gpt2"),
        (4, "gpt2", "gpt2"),
    ],
)
def test_switching_tokenizers_gives_the_bytes_of_a_direct_run(seed, old, new, tmp_path):
    draw = random.Random(seed)
    corpus = drawn_corpus(draw, tmp_path)

    def drawn_form(name):
        has_bos = tokenizer(name).bos is not None and draw.random() < 0.5
        return {"append_eod": draw.random() < 0.5, "prepend_bos": has_bos, "engine": "reference"}

    data = make(corpus, tmp_path / "data", old, **drawn_form(old), **drawn_output(draw))
    form = drawn_form(new)
    switched = make(data, tmp_path / "new", new, input_tokenizer=tokenizer(old), **form)
    assert whole(switched) == whole(make(corpus, tmp_path / "direct", new, **form))


@pytest.mark.parametrize("old", ["mistral", "mistral-llama2", "gpt2"])
@pytest.mark.parametrize("new", ["bytes", "mistral-llama2"])
def test_what_ids_do_not_show_comes_back_also_from_a_subset(old, new, tmp_path):
    values = ["▁", "a b", "▁猫▁▂ b▁", ["a", "", "é▁ b"], [], "", [""], ["", "a"], "a\u2582"]
    records = [{"text": value, "title": values[-1 - at]} for at, value in enumerate(values)]
    corpus = write_records(tmp_path / "in.jsonl", records)
    data = make(corpus, tmp_path / "data", old, json_keys=["title", "text"], append_eod=True)
    for key in ("text", "title"):
        some = make(f"{data}_{key}_document", tmp_path / f"some-{key}", old, where=["tokens<99"])
        switched = make(some, tmp_path / f"new-{key}", new, input_tokenizer=tokenizer(old))
        assert whole(switched) == whole(make(corpus, tmp_path / key, new, json_keys=[key]))
    marked = make(some, tmp_path / "marked", old, where=["text contains ▁"])
    assert [source.number for source in whole(marked)[1]] == [6, 7, 9]


@pytest.mark.parametrize("name", ["bytes", "mistral-specials", "bert"])
def test_rows_decode_together_as_they_do_alone(name):
    tok, draw = tokenizer(name), np.random.default_rng(0)
    choices = [*tok.special_ids, *draw.integers(tok.vocab_size, size=20).tolist()]
    lengths = draw.integers(4, size=tok.vocab_size)  # enough ids for the fast way
    ids, bounds = draw.choice(choices, lengths.sum()), np.append(0, lengths.cumsum())
    alone = [tok.stream().whole(row.tolist()) for row in np.split(ids, bounds[1:-1])]
    assert tok.decode_rows(ids, bounds) == alone


@pytest.fixture
def data(tmp_path):
    records = [{"text": text, "id": number} for number, text in enumerate(sentences(100))]
    corpus = write_records(tmp_path / "in.jsonl", records)
    return make(corpus, tmp_path / "data", kind="output_dir", keep_fields=["id"])


def test_a_subset_by_length_needs_no_engine_and_no_decoding(data, tmp_path, monkeypatch):
    tok = tokenizer("bytes")
    monkeypatch.setattr(type(tok), "detokenize", None)
    summary = preprocess(data, tmp_path / "long", tok, where=["tokens>=150"])
    assert summary.engine == "copy"
    long = [text for text in sentences(100) if len(text.encode()) >= 150]
    assert byte_texts(tmp_path / "long") == long != []


def test_a_kept_field_with_the_name_of_a_documents_own_must_be_told_from_it(tmp_path):
    records = [
        {"body": "long", "tokens": 1, "text": "x"},
        {"body": "ab", "tokens": 9, "text": "long"},
    ]
    corpus = write_records(tmp_path / "in.jsonl", records)
    data = make(corpus, tmp_path / "data", json_keys="body", keep_fields=["tokens", "text"])
    for where, remedy in [("tokens>3", "dataset.tokens or kept.tokens"), ("text==x", "body or")]:
        with pytest.raises(MegatokError, match=remedy):
            make(data, tmp_path / "chosen", where=where)
    for where, text in [
        ("dataset.tokens>3", "long"),
        ("kept.tokens>3", "ab"),
        ("body==long", "long"),
        ("kept.text==long", "ab"),
    ]:
        assert byte_texts(make(data, tmp_path / "chosen", where=where)) == [text]


def test_the_turns_of_one_conversation_are_not_divided_by_a_late_holdout(tmp_path):
    turns = [{"role": role, "content": role} for role in ("user", "assistant")]
    corpus = write_records(tmp_path / "in.jsonl", [{"messages": turns * 3}])
    tok = SFTTokenizer(tokenizer("bytes"), "identity")
    data = make(corpus, tmp_path / "data", tok, samples=ConversationSamples(split_turns=True))
    with pytest.raises(MegatokError, match="records belong together"):
        make(data, tmp_path / "late", tok, holdout=0.5, holdout_output=tmp_path / "held")


def test_a_late_holdout_has_the_sides_of_an_early_one(data, tmp_path):
    for name, inputs in (("early", tmp_path / "in.jsonl"), ("late", data)):
        held = tmp_path / f"held/{name}"
        make(inputs, tmp_path / name, holdout=0.3, holdout_output=held, keep_fields=["id"])
    for folder in (tmp_path, tmp_path / "held"):
        assert whole(f"{folder}/late") == whole(f"{folder}/early")


def test_lists_of_one_text_keep_their_sides_of_a_late_holdout(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl([[text] for text in sentences(30)]))
    for name, inputs in (("early", corpus), ("late", make(corpus, tmp_path / "data"))):
        make(inputs, tmp_path / name, holdout=0.5, holdout_output=tmp_path / f"held/{name}")
    assert whole(f"{tmp_path}/late") == whole(f"{tmp_path}/early")


def test_a_subset_folder_grows_with_its_input_and_by_raw_files(data, tmp_path):
    options = {"kind": "output_dir", "keep_fields": ["id"]}
    some = make(data, tmp_path / "some", where=["id<3"], **options)
    more = write_records(tmp_path / "more.jsonl", [{"text": "more", "id": 0}])
    make(more, data, append=True, **options)
    make(data, some, where=["id<3"], **options)
    raw = write_records(tmp_path / "raw.jsonl", [{"text": "raw", "id": n} for n in (0, 9)])
    make(raw, some, where=["id<3"], append=True, **options)
    assert byte_texts(some) == [*sentences(100)[:3], "more", "raw"]


@pytest.mark.parametrize(
    "names", [["o"], ["o_text_document"], ["o_text_document.bin"], ["o*"], ["."], None]
)
def test_a_pair_has_the_names_that_it_has_elsewhere(names, data, tmp_path):
    make(data, tmp_path / "one/o")
    given = [f"{tmp_path}/one/{name}" for name in names] if names else tmp_path.glob("one/*")
    assert byte_texts(make(list(given), tmp_path / "copy")) == sentences(100)


def test_a_note_in_a_dataset_folder_is_not_taken_for_the_corpus(data, tmp_path):
    write(Path(data, "blend.txt"), "1 web")
    assert byte_texts(make(data, tmp_path / "copy")) == sentences(100)


def test_a_dataset_at_a_url_is_read(data, bucket, tmp_path):
    remote = make(data, f"{bucket}/web", part_bytes=1 << 20)
    copy = make(remote, tmp_path / "copy", part_bytes=9000)
    assert whole(copy) == whole(data)


def test_masks_are_copied_with_their_ids(tmp_path):
    def chat(number):
        turns = [("user", f"Question {number}?"), ("assistant", f"Answer {number}.")]
        return {"messages": [{"role": role, "content": text} for role, text in turns], "id": number}

    corpus = write_records(tmp_path / "in.jsonl", map(chat, range(60)))
    tok = SFTTokenizer(tokenizer("bytes"), "identity")
    form = {"samples": ConversationSamples(), "append_eod": True, "keep_fields": ["id"]}
    data = make(corpus, tmp_path / "data", tok, kind="output_dir", **form)
    direct = whole(make(corpus, tmp_path / "direct", tok, where=["id not in (7, 42)"], **form))
    where = ["text not contains 'Answer 7.'", "id!=42"]
    assert whole(make(data, tmp_path / "a", tok, where=where)) == direct
    assert whole(make(data, tmp_path / "b", tok, where=where, **form)) == direct
    make(data, tmp_path / "c", tok, holdout=0.5, holdout_output=tmp_path / "held")
    sides = rows(IndexedReader(tmp_path / "c").mask) + rows(IndexedReader(tmp_path / "held").mask)
    assert sorted(sides) == sorted(rows(IndexedReader(data).mask))
    with pytest.raises(MegatokError, match=r"another tokenizer.* Use its first inputs"):
        make(data, tmp_path / "d", "null", input_tokenizer=tok)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"append_eod": True}, "--append-eod asks for others.* --input-tokenizer"),
        ({"json_keys": ["id"]}, "--json-keys asks for others"),
        ({"tok": "null"}, "made by another tokenizer.* --input-tokenizer"),
        ({"input_tokenizer": "null"}, "not that of the --input-tokenizer"),
        ({"also": "in.jsonl"}, "would be copied, and .*in.jsonl must be encoded"),
        ({"output": "data", "kind": "output_dir"}, "both an input and an output"),
    ],
)
def test_what_contradicts_a_dataset_is_refused(options, complaint, data, tmp_path):
    options = dict(options)
    if "input_tokenizer" in options:
        options["input_tokenizer"] = tokenizer(options["input_tokenizer"])
    inputs = [data, *([tmp_path / options.pop("also")] if "also" in options else [])]
    with pytest.raises(MegatokError, match=complaint):
        make(inputs, tmp_path / options.pop("output", "new"), **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "in.jsonl"]


def test_datasets_with_and_without_eod_are_not_copied_into_one(data, tmp_path):
    other = make(tmp_path / "in.jsonl", tmp_path / "other", append_eod=True)
    with pytest.raises(MegatokError, match="differ in their BOS, eod"):
        make([data, other], tmp_path / "both")


def test_an_unfinished_or_damaged_dataset_is_refused(data, tmp_path):
    overwrite(max(Path(data).glob("parts/*.bin")), 0, b"\x01")
    with pytest.raises(MegatokError, match="checksum"):
        make(data, tmp_path / "copy")
    Path(data, "index.json").unlink()
    with pytest.raises(MegatokError, match="is unfinished"):
        make(data, tmp_path / "copy")


def test_ids_that_cannot_give_the_text_back_are_decoded_only_on_request(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["The Café", "Other"]))
    data = make(corpus, tmp_path / "data", "bert", engine="reference")
    for options in ({"input_tokenizer": tokenizer("bert")}, {"where": ["text contains Café"]}):
        with pytest.raises(MegatokError, match=r"'Plain Text' into 'plain text'.* --as-decoded"):
            make(data, tmp_path / "new", "bert", **options)
    make(data, tmp_path / "new", input_tokenizer=tokenizer("bert"), as_decoded=True)
    assert byte_texts(tmp_path / "new") == ["the cafe", "other"]


def test_a_document_with_an_unknown_token_is_a_bad_record(tmp_path, run):
    corpus = write(tmp_path / "in.jsonl", jsonl(["Plain Text"]))
    run("train-characters", "--input", corpus, "--output", tmp_path / "letters")
    letters = build_tokenizer({"tokenizer_model": tmp_path / "letters"})
    data = make(write(corpus, jsonl(["Plain", "Plain?"])), tmp_path / "data", letters)
    with pytest.raises(MegatokError, match=r"record 2: its id .* does not tell what text"):
        make(data, tmp_path / "new", input_tokenizer=letters)


def test_megatrons_own_files_are_read_with_the_tokenizer_that_gives_their_ids(tmp_path):
    texts, tok = ["The river bends.", "Boats go by."], tokenizer("gpt2")
    data = by_megatron(tmp_path / "m", [[*tok.tokenize(text), tok.eod] for text in texts])
    with pytest.raises(MegatokError, match=r"no manifest.* --input-tokenizer"):
        make(data, tmp_path / "new", "gpt2")
    with pytest.raises(MegatokError, match="does not give its ids"):
        make(data, tmp_path / "new", input_tokenizer=tokenizer("tekken"))
    assert byte_texts(make(data, tmp_path / "new", input_tokenizer=tok)) == texts
    assert str(IndexedReader(tmp_path / "new").source(1)) == f"{data}.bin, record 2"


@pytest.mark.parametrize("name", ["web", "shards/web"])
def test_datasets_of_the_first_release_are_inputs(name, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/folders-1", tmp_path / "old")
    old = str(tmp_path / "old" / name)
    assert whole(make(old, tmp_path / "copy")) == whole(old)


def test_other_commands_read_a_datasets_text_and_ids(data, tmp_path):
    characters = train_characters(data, input_tokenizer=tokenizer("bytes"), workers=1)
    assert [*characters.character_counts.items()] == [*Counter("".join(sentences(100))).items()]
    with pytest.raises(MegatokError, match="name the tokenizer that made it"):
        train_characters(data, workers=1)
    content = np.frombuffer("".join(sentences(100)).encode(), np.uint8)
    counts = count_ids(data, tokenizer("bytes"), workers=1)
    assert counts.tolist() == np.bincount(content, minlength=len(counts)).tolist()


@pytest.mark.parametrize("old", ["bytes", "gpt2"])
def test_one_flag_names_the_old_tokenizer(old, run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["The river"]))
    data = make(corpus, tmp_path / "data", old, engine="reference")
    name = {"bytes": BYTES[1], "gpt2": GPT2}[old]
    flags = ["--input-tokenizer", name, "--output-prefix", tmp_path / "new", "--workers", 1]
    run("preprocess", "--input", data, *flags, *BYTES)
    assert byte_texts(tmp_path / "new") == ["The river"]
