"""A folder trains as its merge does: `launch`'s datasets against stock Megatron's on one pair."""

import pickle
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from megatron.core.datasets import bert_dataset, t5_dataset
from megatron.core.datasets.gpt_dataset import GPTDataset

from megatok import build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.data.store import indexed
from megatok.errors import ConfigError, FileError, MismatchError
from megatok.io import storage
from megatok.tools.megatron.datasets.fim import with_real_eod
from tests.corpora import jsonl, sentences, write
from tests.launched_data import (  # noqa: F401 - a fixture
    TOK,
    Launched,
    blend,
    by_stock,
    gpt_config,
    one_rank,
    samples,
)
from tests.stored_data import BYTES, by_megatron, encode, encode_chats

pytestmark = pytest.mark.usefixtures("one_rank")


def stored(draw, place, make):
    """The same corpus cut at random, into a folder or into shards, and as one pair."""
    if draw.random() < 0.3:
        count = draw.randint(2, 5)
        for index in range(count):
            make(place / "cut", shard=(index, count))
    else:
        make(output_dir=place / "cut", part_bytes=draw.randint(100, 900))
    return place / "cut", make(place / "whole")


def stored_text(draw, place):
    texts = sentences(draw.randint(30, 60), seed=draw.random(), words=6)
    for _ in range(3):  # enough empty ones in a row to fill a part
        at = draw.randrange(len(texts))
        texts[at:at] = draw.choice([[""], [""] * 20, [["two", "sequences"]]])
    corpus = write(place / "in.jsonl", jsonl(texts))
    return stored(draw, place, lambda *prefix, **cut: encode(corpus, *prefix, **cut))


def stored_chats(draw, place):
    exchanges = [("q" * draw.randint(1, 7), "A" * draw.randint(1, 8)) for _ in range(40)]
    corpus = place / "in.jsonl"
    return stored(draw, place, lambda *at, **cut: encode_chats(corpus, exchanges, *at, **cut))


def weighted(weights, paths):
    return [word for pair in zip(weights, paths, strict=True) for word in pair]


def blend_file(run, file, weights, paths):
    specs = [f"n={weight!r}:{path}" for weight, path in zip(weights, paths, strict=True)]
    run("blend", *specs, "--output", file)
    return file.read_text().split()


@pytest.mark.parametrize("seed", range(12))
def test_a_folder_and_its_blend_file_give_the_samples_of_the_merge(seed, run, tmp_path):
    draw, is_sft = random.Random(seed), seed % 3 == 2
    make = stored_chats if is_sft else stored_text
    pairs = [make(draw, tmp_path / str(number)) for number in range(draw.randint(1, 3))]
    cut, whole = zip(*pairs, strict=True)
    weights = [draw.choice([1, 3, 0.7, 0.1, draw.random() + 0.1]) for _ in pairs]
    split = draw.choice(["1,0,0", "8,2,0", "6,2,2"])
    sizes = (draw.randint(20, 150), draw.randint(5, 30), 4)

    def launched(words):
        config = gpt_config(*words, split=split, cache=draw.choice([None, tmp_path / "cache"]))
        return samples(Launched(config, sizes, sft=is_sft).splits)

    def merged(words):  # stock Megatron has no packed rows
        return (
            launched(words) if is_sft else samples(by_stock(gpt_config(*words, split=split), sizes))
        )

    expected = merged(weighted(weights, whole))
    assert len(expected[0]) >= sizes[0]
    assert launched(weighted(weights, cut)) == expected
    assert launched(blend_file(run, tmp_path / "blend.txt", weights, cut)) == expected
    assert launched(cut) == merged(whole)


MASKED = {
    "masking_probability": 0.15,
    "short_sequence_probability": 0.1,
    "masking_max_ngram": 3,
    "masking_do_full_word": True,
    "masking_do_permutation": False,
    "masking_use_longer_ngrams": False,
    "masking_use_geometric_distribution": False,
}


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        (
            bert_dataset.BERTMaskedWordPieceDataset,
            bert_dataset.BERTMaskedWordPieceDatasetConfig,
            {"classification_head": True},
        ),
        (
            t5_dataset.T5MaskedWordPieceDataset,
            t5_dataset.T5MaskedWordPieceDatasetConfig,
            {"sequence_length_decoder": 32},
        ),
    ],
)
def test_so_it_does_for_bert_and_t5(kind, config, options, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    vocabulary = write(tmp_path / "vocab.txt", "\n".join(words))
    tok = build_tokenizer(
        {"tokenizer_type": "BertWordPieceCase", "vocab_file": vocabulary, "vocab_extra_ids": 20}
    )
    draw = random.Random(0)
    documents = [[" ".join(draw.choices("abcdefgh", k=6)) for _ in range(n % 5)] for n in range(50)]
    corpus = write(tmp_path / "in.jsonl", jsonl(documents))
    preprocess(corpus, tokenizer=tok, output_dir=tmp_path / "cut", part_bytes=300, workers=1)
    [whole] = preprocess(corpus, tmp_path / "whole", tok, workers=1).prefixes

    def on(path):
        shared = {"random_seed": 1, "sequence_length": 32, "split": "8,2,0", "tokenizer": tok}
        return config(blend=blend(path), **shared, **MASKED, **options)

    expected = samples(by_stock(on(whole), (30, 5, 0), kind))
    assert len(expected[0]) >= 30
    assert samples(Launched(on(tmp_path / "cut"), (30, 5, 0), kind).splits) == expected
    saved = Launched(on(whole), (30, 5, 0), kind).args
    with pytest.raises(MismatchError, match="samples has gone from 30 to 300"):
        Launched(on(whole), (300, 5, 0), kind, resumes=saved)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A folder of several parts, and the same as one pair."""
    place = tmp_path_factory.mktemp("web")
    corpus = write(place / "in.jsonl", jsonl(sentences(60, words=6)))
    encode(corpus, output_dir=place / "cut", part_bytes=300)
    return place / "cut", encode(corpus, place / "whole")


def lettered(place, letter, count, part_bytes=200):
    corpus = write(place / f"{letter}.jsonl", jsonl([letter * 30] * count))
    encode(corpus, output_dir=place / letter, part_bytes=part_bytes)
    return place / letter


def letters(dataset):
    return [chr(max(each for each in row["tokens"] if each < 256)) for row in samples(dataset)]


def test_the_weights_hold_in_every_step(run, tmp_path):
    folders = [lettered(tmp_path, letter, 100) for letter in "ab"]
    words = blend_file(run, tmp_path / "blend.txt", [3, 1], folders)
    taken = letters(Launched(gpt_config(*words), (200, 0, 0)).train)
    assert {taken[step : step + 8].count("b") for step in range(0, 200, 8)} == {2}

    # In stock Megatron they hold over as many samples as blend says, and not over a tenth of them.
    shown = run("blend", f"a=3:{folders[0]}", f"b=1:{folders[1]}", "--output", tmp_path / "b.txt")
    window = int(shown.split("only over about ")[1].split()[0])
    taken = letters(by_stock(gpt_config(*words), (2 * window, 0, 0))[0])

    def worst(size):
        shares = (taken[at : at + size].count("b") / size for at in range(window))
        return max(abs(share - 0.25) for share in shares)

    assert worst(window) <= 0.25 / 10 < worst(window // 10)


def test_parts_with_weights_of_their_own_stay_apart(tmp_path):
    sources = [write(tmp_path / f"{each}.jsonl", jsonl([each * 30] * 5)) for each in "ab"]
    encode(sources, output_dir=tmp_path / "web", part_bytes=sources[0].stat().st_size)
    parts = [pair.prefix for pair in IndexedReader(tmp_path / "web").dataset.pairs]
    train = Launched(gpt_config(*weighted([3, 1], parts))).train
    assert Counter(letters(train)) == {"a": 30, "b": 10}


def test_files_that_another_tool_named_like_shards_are_read_as_stock_reads_them(tmp_path):
    prefixes = [by_megatron(tmp_path / f"x-0000{n}-of-00002", [[n] * 99] * 9) for n in range(2)]
    config = gpt_config(*weighted([1, 1], prefixes))
    assert samples(Launched(config).splits) == samples(by_stock(config))


def test_each_conversation_is_trained_once_in_an_epoch_however_long(tmp_path):
    exchanges = [(f"{n}", "A") for n in range(80)] + [(f"{n}", "B" * 12) for n in range(9)]
    encode_chats(tmp_path / "in.jsonl", exchanges, output_dir=tmp_path / "chat", part_bytes=900)
    for _ in ("packed", "cached"):
        config = gpt_config(tmp_path / "chat", cache=tmp_path / "cache")
        train = Launched(config, (None, 0, 0), sft=True).train
        trained = [each.document for row in range(len(train)) for each in train.records(row)]
        assert sorted(trained) == list(range(89))


def test_a_rank_that_finds_the_index_cached_reads_no_lengths(web, tmp_path, monkeypatch):
    chats = [(f"{n}", "A") for n in range(30)]
    encode_chats(tmp_path / "in.jsonl", chats, output_dir=tmp_path / "chat", part_bytes=900)

    def both():
        cached = {"cache": tmp_path / "cache"}
        text = Launched(gpt_config(web[0], **cached))
        assert text.train.indices is None
        chat = Launched(gpt_config(tmp_path / "chat", **cached), sft=True)
        return samples(pickle.loads(pickle.dumps([text.train, chat.train])))

    first = both()
    monkeypatch.delattr(IndexedReader, "_read_each")
    monkeypatch.delattr(IndexedReader, "mask")
    assert both() == first


def test_validation_sets_that_are_folders(web, tmp_path):
    tiny = lettered(tmp_path, "t", 5)

    def valid(*words, size=None, **options):
        config = gpt_config(blend_per_split=[blend(web[0]), blend(*words), None], **options)
        return Launched(config, (8, size, 0)).valid

    def stock(*words, size=None, **options):
        config = gpt_config(blend_per_split=[blend(web[1]), blend(*words), None], **options)
        return by_stock(config, (8, size, 0))[1]

    assert samples(valid(1, web[0], 1, tiny, size=3)) == samples(valid(1, web[1], 1, tiny, size=3))
    once = samples(stock(web[1], full_validation=True))
    assert samples(valid(web[0], full_validation=True)) == once
    apart = valid(1, web[0], 1, tiny, full_validation=True, multiple_validation_sets=True)
    assert samples(apart[0]) == once
    assert set(letters(apart[1])) == {"t"}
    with pytest.raises(ConfigError, match="--valid-data-path"):
        Launched(gpt_config(1, web[0], 1, tiny, split="1,1,0"), (8, None, 0))


def test_a_split_without_documents_is_refused_where_megatron_would_hang(web):
    with pytest.raises(ConfigError, match=r"no document for validation in .* holds 60"):
        Launched(gpt_config(web[0], split="999,1,0"), (8, 8, 0))


def test_a_folder_is_divided_only_as_far_as_megatrons_numbers_force(web, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_SEQUENCES", 45)
    train = Launched(gpt_config(web[0]), (600, 0, 0)).train
    pieces = [each.dataset.reader for each in train.datasets]
    assert len(pieces) == 2
    assert [row.tolist() for piece in pieces for row in piece] == [
        row.tolist() for row in IndexedReader(web[1])
    ]
    tokens = [piece.dataset.tokens for piece in pieces]
    assert train.weights == pytest.approx([each / sum(tokens) for each in tokens])


def test_several_datasets_without_weights_say_when_they_run_out(web, tmp_path, caplog):
    Launched(gpt_config(web[0], lettered(tmp_path, "t", 5)), (10_000, 0, 0))
    assert "of the job's 10000 samples" in caplog.text


@pytest.mark.parametrize("has_manifest", [True, False])
def test_new_data_at_an_old_prefix_gets_a_new_index(has_manifest, tmp_path):
    for letter, count in [("a", 5), ("b", 50)]:
        prefix = encode(write(tmp_path / "in.jsonl", jsonl([letter * 30] * count)), tmp_path / "x")
        if not has_manifest:
            storage.remove(f"{prefix}.json")
        train = Launched(gpt_config(prefix, cache=tmp_path / "cache")).train
        assert set(train.document_index.tolist()) == set(range(count))


def test_a_withdrawn_part_is_refused_under_every_name(run, tmp_path):
    sources = [write(tmp_path / f"{each}.jsonl", jsonl([each * 30] * 5)) for each in "ab"]
    options = {"output_dir": tmp_path / "web", "part_bytes": sources[0].stat().st_size}
    encode(sources, **options)
    words = blend_file(run, tmp_path / "blend.txt", [1], [tmp_path / "web"])
    encode(sources[:1], follow_changes=True, **options)
    assert set(letters(Launched(gpt_config(tmp_path / "web")).train)) == {"a"}
    with pytest.raises(FileError, match="has been withdrawn"):
        Launched(gpt_config(*words), allow_data_change=True)
    (tmp_path / "link").symlink_to(tmp_path / "web/parts")
    for name in (words[-1], tmp_path / "web/parts/*", tmp_path / "link"):
        for command in (
            ["merge", "--input", name, "--output-prefix", tmp_path / "merged"],
            ["blend", f"a=1:{name}", "--output", tmp_path / "again.txt"],
            ["inspect", name],
            ["verify", name],
        ):
            assert "has been withdrawn" in run(*command, fails=True)


class TestAddedTokens:
    BEFORE = ("old words", "more words")

    @pytest.fixture
    def data(self, tmp_path):
        def made(name, tok):
            corpus = write(tmp_path / f"{name}.jsonl", jsonl([f"{name} {t}" for t in self.BEFORE]))
            return preprocess(corpus, tmp_path / name, tok, append_eod=True, workers=1).prefixes[0]

        return made

    @pytest.mark.parametrize(("token", "fits"), [("words", False), ("unseen", True)])
    def test_data_that_would_now_get_the_new_ids_is_refused(self, token, fits, data, run, tmp_path):
        grown = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer", "add_tokens": [token]})
        before, after = data("before", TOK), data("after", grown)
        config = gpt_config(1, before, 1, after, tokenizer=grown)
        command = ["blend", f"a=1:{before}", f"b=1:{after}", "--output", tmp_path / "blend.txt"]
        run(*command)
        assert "has more ids" in run.warnings
        shown = run(*command, *BYTES, "--add-tokens", token, fails=not fits)
        if fits:
            assert len(Launched(config).train) == 40
        else:
            assert "2 of 2 sampled texts" in shown
            with pytest.raises(MismatchError, match=r"2 of 2 sampled texts .* 'words'"):
                Launched(config)
            assert len(Launched(config, allow_tokenizer_mismatch=True).train) == 40


def test_data_with_and_without_eod_is_refused(web, tmp_path):
    bare = encode(web[0].with_name("in.jsonl"), tmp_path / "bare", append_eod=False)
    config = gpt_config(1, web[0], 1, bare)
    with pytest.raises(MismatchError, match="bare_text_document has no eod"):
        Launched(config, allow_mixed_data=False)
    assert len(Launched(config, allow_mixed_data=True).train) == 40


def test_fim_ends_documents_at_the_datas_eod():
    spelling = TOK.inv_vocab[TOK.eod]
    assert with_real_eod({"eod": "<|endoftext|>"}, TOK) == {"eod": spelling}
    with pytest.raises(ConfigError, match="would run them together"):
        with_real_eod({"eod": "a"}, TOK)


def test_a_class_that_opens_its_own_files_gets_no_folder(web):
    class Own(GPTDataset):
        build_low_level_dataset = staticmethod(lambda path, config: SimpleNamespace())

    with pytest.raises(ConfigError, match="Own opens its files by itself"):
        Launched(gpt_config(web[0]), kind=Own)


def test_in_a_store_a_cached_start_makes_as_many_requests_for_any_number_of_parts(
    web, bucket, tmp_path, monkeypatch
):
    import s3fs

    requests, call = [], s3fs.S3FileSystem._call_s3

    async def counted(system, method, *arguments, **options):
        requests.append((method, options.get("MaxKeys")))
        return await call(system, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    monkeypatch.setenv("MEGATOK_CACHE", str(tmp_path))
    expected, made = samples(by_stock(gpt_config(web[1]), (4, 0, 0))), []
    for part_bytes in (1500, 400):
        folder = f"{bucket}/{part_bytes}"
        encode(web[0].with_name("in.jsonl"), output_dir=folder, part_bytes=part_bytes)
        Launched(gpt_config(folder), (4, 0, 0))
        requests.clear()
        job = Launched(gpt_config(folder), (4, 0, 0))
        made.append(Counter(requests))
        assert samples(job.train)[:4] == expected[0][:4]
    assert made[0] == made[1]
    assert ("list_objects_v2", None) not in made[0]  # a whole listing takes a request a thousand
