"""verify, inspect, merge and blend, on our files and on Megatron's own."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list

from megatok.data import IndexedReader, preprocess
from megatok.data.store import indexed
from megatok.data.store.manifest import check_fit, read_manifest
from megatok.errors import MegatokError, MismatchError
from megatok.io.locations import locate
from tests.corpora import jsonl, pair, write
from tests.stored_data import (
    BYTES,
    EOD,
    by_megatron,
    encode,
    encode_chats,
    overwrite,
    rows,
    write_records,
)
from tests.vocabularies import BERT, tokenizer


@pytest.fixture
def make(tmp_path):
    def make(name, texts, tok=None, **options):
        corpus = write(tmp_path / "corpora" / f"{name}.jsonl", jsonl(texts))
        options = {"append_eod": True, "workers": 1, **options}
        return preprocess(corpus, tmp_path / name, tok or tokenizer("bytes"), **options).prefixes[0]

    return make


class TestVerify:
    def test_whole_files_pass(self, run, make, tmp_path):
        assert "checksums, tokenizer, id range" in run("verify", make("a", ["x", ""]), *BYTES)
        assert "no manifest" in run("verify", by_megatron(tmp_path / "m", [[1, 2]]) + ".bin")

    @pytest.mark.parametrize(
        ("suffix", "offset", "content", "message"),
        [
            (".bin", 0, b"\1", "checksum"),
            (".bin", 12, b"\0\0", "index calls for 12"),
            (".idx", 0, b"X", "does not start as"),
            (".idx", 17, b"\x09", "dtype code 9"),
            (".idx", 18, struct.pack("<Q", 2**62), "header calls for"),
            (".idx", 34, struct.pack("<i", -3), "negative length"),
            (".idx", 42, b"\2", "back to back"),
            (".idx", 66, b"\5", "boundaries"),
            (".json", 0, b"?", "damaged"),
        ],
    )
    def test_each_fault_is_found(self, suffix, offset, content, message, run, make):
        prefix = make("a", ["ab", "cd"])
        overwrite(prefix + suffix, offset, content)
        assert message in run("verify", prefix, fails=True)

    def test_a_dataset_without_tokens_fails(self, run, tmp_path):
        assert "has no tokens" in run("verify", by_megatron(tmp_path / "m", []), fails=True)

    def test_an_id_outside_the_vocabulary_is_found_without_a_manifest(self, run, tmp_path):
        prefix = by_megatron(tmp_path / "m", [[1, 259]])
        assert "Token 1 of" in run("verify", prefix, *BYTES, fails=True)

    def test_a_twin_with_two_ids_swapped_is_refused_and_a_moved_copy_is_not(
        self, run, make, tmp_path
    ):
        prefix = make("a", ["text"], tokenizer("bert-files"))
        lines = locate(f"{BERT}/vocab.txt").fetch().read_text().split("\n")
        flags = [
            "--tokenizer-type",
            "BertWordPieceLowerCase",
            "--vocab-extra-ids",
            5,
            "--vocab-file",
        ]
        run("verify", prefix, *flags, write(tmp_path / "moved/vocab.txt", "\n".join(lines)))
        lines[5000], lines[5001] = lines[5001], lines[5000]
        twin = write(tmp_path / "twin/vocab.txt", "\n".join(lines))
        assert "ids 4096 to 5119" in run("verify", prefix, *flags, twin, fails=True)
        run("verify", prefix, *flags, twin, "--allow-tokenizer-mismatch")


@pytest.mark.parametrize(
    ("maker", "user", "difference"),
    [
        ("gpt2", "gpt2-files", None),
        ("gpt2", "gpt2-extra", None),
        ("mistral", "mistral-llama2", None),
        ("gpt2-extra", "gpt2", "50,258 ids against 50,257"),
        ("mistral", "mistral-specials", "eod is 2 against 32002"),
    ],
)
def test_a_tokenizer_fits_if_every_id_and_eod_mean_the_same(maker, user, difference, make):
    prefix = make("a", ["text"], tokenizer(maker), engine="reference")
    if difference:
        with pytest.raises(MismatchError, match=difference):
            check_fit(read_manifest(prefix), tokenizer(user), prefix)
    else:
        assert check_fit(read_manifest(prefix), tokenizer(user), prefix) is None


def test_a_manifest_that_lacks_its_digests_fits_no_tokenizer(make):
    made = read_manifest(make("a", ["text"]))
    made.tokenizer.vocabulary_digests = []
    with pytest.raises(MismatchError, match="tokens differ"):
        check_fit(made, tokenizer("bytes"), "a")


def test_inspect_counts_and_decodes(run, make, tmp_path):
    prefix = make("a", ["a", "", ["bc", "d"], "x" * 8])
    report = json.loads(run("inspect", prefix, "--json", "--samples", 2, *BYTES))
    assert (report["documents"], report["sequences"], report["tokens"]) == (4, 4, 15)
    assert (report["empty_documents"], report["histogram"]) == (1, {"2": 1, "4": 1, "8": 1})
    assert (report["bos_rate"], report["eod_rate"]) == (0, 1)
    assert [each["text"] for each in report["samples"]] == ["a<eod>", "xxxxxxxx<eod>"]
    shown = run("inspect", by_megatron(tmp_path / "m", [[257, 1], [2, 256], [3]]), *BYTES)
    assert shown.count("33.3%") == 2


class TestMerge:
    @pytest.mark.parametrize("multimodal", [False, True])
    def test_the_bytes_are_those_of_megatrons_merge(self, multimodal, run, tmp_path):
        documents = {"a": [[5, 6], [7]], "b": [[8, 9, 10]]}
        builder = IndexedDatasetBuilder(f"{tmp_path}/m.bin", np.uint16, multimodal=multimodal)
        for name, each in documents.items():
            builder.add_index(by_megatron(tmp_path / "in" / name, each, multimodal=multimodal))
        builder.finalize(f"{tmp_path}/m.idx")
        arguments = ["merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "o"]
        run(*arguments, *["--multimodal"] * multimodal)
        assert pair(tmp_path / "o") == pair(tmp_path / "m")
        reader = IndexedReader(tmp_path / "o")
        assert (reader.lengths.tolist(), reader.offsets.tolist()) == ([2, 1, 3], [0, 4, 6])
        assert reader.document_index.tolist() == [0, 1, 2, 3]
        assert "--multimodal" in run(*arguments, *["--multimodal"] * (not multimodal), fails=True)

    def test_indexes_that_are_read_in_many_chunks(self, run, tmp_path):
        lengths = np.arange(300_000) % 4
        builder = IndexedDatasetBuilder(f"{tmp_path}/a.bin", np.uint16)
        builder.add_document(np.arange(lengths.sum()) % 256, lengths.tolist())
        builder.document_indices = list(range(0, len(lengths) + 1, 2))
        builder.finalize(f"{tmp_path}/a.idx")
        twice = ["--input", tmp_path / "a", tmp_path / "a", "--allow-repeats"]
        run("merge", *twice, "--output-prefix", tmp_path / "o")
        run("verify", tmp_path / "o", *BYTES)
        merged = IndexedReader(tmp_path / "o")
        assert np.array_equal(merged.lengths, np.tile(lengths, 2))
        assert np.array_equal(merged.tokens, np.tile(np.arange(lengths.sum()) % 256, 2))
        assert np.array_equal(merged.document_index, np.arange(0, 600_001, 2))
        report = json.loads(run("inspect", tmp_path / "o", "--json"))
        assert report["histogram"] == {"1": 150_000, "2": 0, "4": 150_000}

    def test_the_result_has_a_manifest_that_verifies(self, run, make, tmp_path):
        parts = [make("a", ["x", None], on_bad_record="skip"), make("b", ["", "y"])]
        run("merge", "--input", *parts, "--output-prefix", tmp_path / "o")
        assert "checksums" in run("verify", tmp_path / "o", *BYTES)
        counts = read_manifest(tmp_path / "o").counts
        assert (counts.records, counts.written, counts.empty, counts.skipped) == (4, 2, 1, 1)
        assert "a.jsonl" in (tmp_path / "o.skipped").read_text()

    def test_what_does_not_belong_together_is_refused(self, run, make, tmp_path, monkeypatch):
        def refusal(*parts, output=tmp_path / "o"):
            return run("merge", "--input", *parts, "--output-prefix", output, fails=True)

        ours, damaged = make("a", ["x"]), make("c", ["z"])
        overwrite(f"{damaged}.bin", 0, b"y")
        assert "different tokenizers" in refusal(ours, make("b", ["1"], tokenizer("null")))
        assert "int32" in refusal(ours, by_megatron(tmp_path / "m", [[1]], dtype=np.int32))
        assert "checksum" in refusal(ours, damaged)
        assert "among the inputs" in refusal(ours, output=ours)
        assert "no tokens" in refusal(by_megatron(tmp_path / "empty", []))
        monkeypatch.setattr(indexed, "MAX_SEQUENCES", 1)
        assert "megatok blend" in refusal(ours, ours)
        assert list(tmp_path.glob("o.*")) == []

    def test_a_damaged_index_without_a_manifest_is_refused(self, run, tmp_path):
        part = by_megatron(tmp_path / "m", [[1, 2], [3]])
        overwrite(f"{part}.idx", 34, b"\1")
        arguments = ["merge", "--input", part, "--output-prefix", tmp_path / "o"]
        assert "back to back" in run(*arguments, fails=True)

    def test_a_corpus_with_the_outputs_name_is_kept(self, run, tmp_path):
        part, corpus = by_megatron(tmp_path / "m", [[1]]), write(tmp_path / "o.json", jsonl("a"))
        arguments = ["merge", "--input", part, "--output-prefix", tmp_path / "o"]
        assert "not a manifest" in run(*arguments, fails=True)
        assert corpus.read_text() == jsonl("a")

    def test_a_runs_prefix_does_not_take_in_another_run(self, run, make, tmp_path):
        arguments = ["merge", "--input", tmp_path / "web", "--output-prefix", tmp_path / "o"]
        wanted, _ = make("web", ["a"]), make("web-old", ["b"])
        run(*arguments)
        assert pair(tmp_path / "o") == pair(wanted)
        make("web_v2", ["c"])
        assert "could mean" in run(*arguments, fails=True)
        assert run("verify", tmp_path / "web").count(": ok") == 2

    def test_a_missing_or_stale_shard_is_noticed(self, run, make, tmp_path):
        arguments = ["merge", "--input", tmp_path / "p", "--output-prefix", tmp_path / "o"]
        for index in (0, 2):
            lone = make("p", list("abcdef"), shard=(index, 3))
        run("verify", lone)
        assert "--shard 1/3" in run(*arguments, fails=True)
        make("p", list("abcdef"), shard=(1, 3), append_eod=False)
        assert "different inputs, options" in run(*arguments, fails=True)


class TestBlend:
    def test_weights_are_spread_over_shards_by_tokens(self, run, make, tmp_path):
        paths = [make("web/a", ["x" * 29]), make("web/b", ["x" * 9]), make("code/c", ["x" * 59])]
        by_megatron(tmp_path / "web/empty_text_document", [])
        sources = [f"web=7:{tmp_path}/web", f"code=3:{tmp_path}/code"]
        shown = run("blend", *sources, "--tokens", "0.2K", "--output", tmp_path / "blend.txt")
        prefixes, weights = get_blend_from_list((tmp_path / "blend.txt").read_text().split())
        assert (prefixes, weights) == (paths, pytest.approx([7 * 3 / 4, 7 / 4, 3]))
        assert "3.50 epochs" in shown
        assert "1.00 epochs" in shown

    def test_missing_shards_and_mixed_tokenizers_are_refused(self, run, make, tmp_path):
        def refusal(*sources):
            return run("blend", *sources, "--output", tmp_path / "blend.txt", fails=True)

        make("web/a", ["a", "b"], shard=(0, 2))
        assert "lacks 1 of its 2 parts" in refusal(f"web=1:{tmp_path}/web")
        one, other = make("a", ["1"]), make("b", ["1"], tokenizer("null"))
        assert "different tokenizers" in refusal(f"a=1:{one}", f"b=1:{other}")
        assert "NAME=WEIGHT:DIR" in refusal(f"a=nan:{one}")
        Path(f"{one}.idx").unlink()
        assert "a_text_document.idx" in refusal(f"a=1:{tmp_path}/a_*")
        assert not (tmp_path / "blend.txt").exists()

    def test_a_shard_named_outright_is_allowed(self, run, make, tmp_path):
        shards = [make("web/a", list("abc"), shard=(index, 3)) for index in range(3)]
        run("blend", f"one=1:{shards[1]}", f"two=1:{shards[2]}", "--output", tmp_path / "blend.txt")
        assert (tmp_path / "blend.txt").read_text().split()[1::2] == shards[1:]
        assert run.warnings == ""
        arguments = ["merge", "--input", shards[1], "--output-prefix", tmp_path / "o"]
        assert "Only 1 of the 3 shards" in run(*arguments, fails=True)

    @pytest.mark.parametrize("name", ["web ", "a b", "a\nb", "a\u2003b", "a\x1b[2J"])
    def test_a_name_that_the_file_cannot_hold_is_refused(self, name, run, tmp_path):
        prefix = by_megatron(tmp_path / name, [[1]])
        refusal = run("blend", f"a=1:{prefix}", "--output", tmp_path / "blend.txt", fails=True)
        assert "Rename it" in refusal
        assert not (tmp_path / "blend.txt").exists()


@pytest.fixture(params=["merge", "blend"])
def combine(request, run, tmp_path):
    """Merges or blends some names. Gives what went to standard error."""

    def combine(*names, flags=(), fails=False):
        arguments = ["--input", *names, "--output-prefix", tmp_path / "o"]
        if request.param == "blend":
            arguments = [*(f"a=1:{name}" for name in names), "--output", tmp_path / "blend.txt"]
        run(request.param, *arguments, *flags, fails=fails)
        return run.warnings

    return combine


class TestCombining:
    def test_datasets_that_belong_together_get_no_warning(self, combine, make, tmp_path):
        make("parts/a", ["x"]), make("parts/b", ["y"])
        (tmp_path / "parts/a_text_document/cache").mkdir(parents=True)  # as Megatron leaves it
        assert combine(tmp_path / "parts") == ""

    def test_a_dataset_named_twice(self, combine, tmp_path):
        by_megatron(tmp_path / "parts/a", [[1]])
        (tmp_path / "link").symlink_to(tmp_path / "parts")
        for again in (tmp_path / "parts/*", tmp_path / "link"):
            assert "the same files" in combine(tmp_path / "parts", again, fails=True)
        assert combine(tmp_path / "parts", again, flags=["--allow-repeats"]) == ""

    def test_two_runs_of_the_same_files(self, combine, make, tmp_path):
        make("parts/a", ["x", "y"])
        corpus = tmp_path / "corpora/parts/a.jsonl"
        encode(corpus, output_dir=tmp_path / "again", part_bytes=10)
        assert "the same input" in combine(tmp_path / "parts", tmp_path / "again", fails=True)
        make("parts/copy", ["x", "y"])
        assert "the same tokens" in combine(tmp_path / "parts", fails=True)

    def test_choices_from_one_input(self, combine, tmp_path):
        records = [{"n": n, "text": f"text {n}", "title": f"title {n}"} for n in range(20)]
        corpus = write_records(tmp_path / "in.jsonl", records)
        whole = encode(corpus, tmp_path / "whole")
        low = encode(corpus, tmp_path / "low", where="n<5")
        high = encode(corpus, tmp_path / "high", where="n>=5")
        kept = encode(corpus, tmp_path / "kept", holdout=0.5, holdout_output=tmp_path / "held")
        short = encode(whole, tmp_path / "short", where="tokens<8")
        for subset in (low, kept, tmp_path / "held", short):
            assert "would count twice" in combine(whole, subset, fails=True)
        assert "would count twice" in combine(low, kept, fails=True)
        assert "choose from the same input" in combine(low, high)
        assert combine(kept, tmp_path / "held") == ""
        encode(corpus, tmp_path / "rest", holdout=0.8, holdout_output=tmp_path / "more")
        assert combine(tmp_path / "rest", tmp_path / "held") == ""
        assert "would count twice" in combine(kept, tmp_path / "more", fails=True)
        assert combine(whole, encode(corpus, tmp_path / "titles", rename={"title": "text"})) == ""

    @pytest.mark.parametrize(
        ("options", "form"),
        [({"append_eod": False}, "no eod"), ({"prepend_bos": True}, "BOS before it")],
    )
    def test_data_that_starts_or_ends_otherwise(self, options, form, combine, make):
        unlike = make("a", ["x"]), make("b", ["y"], **options)
        assert form in combine(*unlike, fails=True).partition("b_text_document has")[2]
        assert combine(*unlike, flags=["--allow-mixed-data"]) == ""

    def test_text_beside_conversations(self, combine, make, tmp_path):
        chats = encode_chats(tmp_path / "chats.jsonl", [("q", "a")], tmp_path / "chats")
        assert "each kind apart" in combine(make("a", ["x"]), chats, fails=True)

    @pytest.mark.parametrize("pattern", ["", "/*"])
    def test_datasets_in_subfolders(self, pattern, combine, make, tmp_path):
        make("parts/a", ["x"]), make("parts/2024\x1b[2J/06/b", ["y"])
        error = combine(f"{tmp_path}/parts{pattern}", fails=True)
        assert "subfolder" in error
        assert "2024\\x1b[2J" in error
        assert "\x1b" not in error
        combine(f"{tmp_path}/parts/*.idx")

    @pytest.mark.parametrize("pattern", ["", "/*"])
    def test_an_unfinished_run_among_finished_ones(self, pattern, combine, make, tmp_path):
        make("parts/a", ["x"])
        (tmp_path / "parts/b.partial").mkdir()
        assert "has not finished" in combine(f"{tmp_path}/parts{pattern}", fails=True)
        combine(tmp_path / "parts/a")

    def test_a_folder_that_cannot_be_listed_is_an_error(self, combine, make, tmp_path, monkeypatch):
        make("parts/1/a", ["x"]), make("parts/2/b", ["y"])
        scandir = os.scandir

        def refusing(path):  # permissions would not stop root
            if str(path).endswith("parts/2"):
                raise PermissionError(13, "Permission denied")
            return scandir(path)

        monkeypatch.setattr(os, "scandir", refusing)
        assert f"Cannot list {tmp_path}/parts/2" in combine(tmp_path / "parts/*/*", fails=True)

    def test_shards_of_an_input_that_changed_in_between(self, combine, make, tmp_path):
        texts = [f"{number:04}" for number in range(1000)]
        make("parts/a", texts, shard=(0, 2)), make("parts/a", texts[::-1], shard=(1, 2))
        assert "changed in between" in combine(tmp_path / "parts", fails=True)

    def test_a_shard_under_anothers_name(self, combine, make, tmp_path):
        make("parts/a", ["x", "y"], shard=(0, 2))
        for file in list((tmp_path / "parts").iterdir()):
            shutil.copy(file, str(file).replace("-00000-", "-00001-"))
        assert "holds shard 0/2" in combine(tmp_path / "parts", fails=True)


@pytest.mark.parametrize("lost", ["ids", "mask"])
def test_half_of_data_with_a_mask_is_not_blended_or_called_ok(lost, run, tmp_path):
    for name in "ab":
        encode_chats(tmp_path / f"{name}.jsonl", [("q", name)], tmp_path / "chats" / name)
    for file in tmp_path.glob(f"chats/b_*_{lost}.*"):
        file.unlink()
    blend = ["blend", f"a=1:{tmp_path}/chats", "--output", tmp_path / "blend.txt"]
    assert "one half of data" in run(*blend, fails=True)
    assert "one half of data" in run("verify", tmp_path / "chats", fails=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rename": {"claen": "text"}}, "has a field 'claen'"),
        ({"where": "scor>0"}, "meets --where"),
    ],
)
def test_the_last_shard_judges_all_and_leaves_a_wrong_set_incomplete(
    options, error, make, tmp_path
):
    for index in (2, 0):
        make("web", list("abcdef"), shard=(index, 3), **options)
    with pytest.raises(MegatokError, match=error):
        make("web", list("abcdef"), shard=(1, 3), **options)
    with pytest.raises(MegatokError, match="lacks 1 of its 3"):
        IndexedReader(tmp_path / "web")


def test_the_files_that_a_shell_expands_stand_for_their_pair_once(run, make, tmp_path):
    for index in range(2):
        make("parts/a", ["x", "y"], shard=(index, 2))
    (tmp_path / "parts/a_text_document-00000-of-00002").mkdir()  # Megatron's cache
    run("merge", "--input", *sorted(tmp_path.glob("parts/*")), "--output-prefix", tmp_path / "o")
    assert rows(IndexedReader(tmp_path / "o")) == [[120, EOD], [121, EOD]]
    assert run.warnings == ""


def test_a_glob_takes_the_dataset_folders_that_it_matches(run, tmp_path):
    for text in "xy":
        corpus = write(tmp_path / f"{text}.jsonl", jsonl([text]))
        encode(corpus, output_dir=tmp_path / "crawls" / text)
    run("merge", "--input", tmp_path / "crawls/*", "--output-prefix", tmp_path / "o")
    assert rows(IndexedReader(tmp_path / "o")) == [[120, EOD], [121, EOD]]
