"""verify, inspect, merge and blend, on our files and on Megatron's own."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list

from megatok.data import IndexedReader, preprocess
from megatok.data.store import merge
from megatok.data.store.manifest import check_fit, read_manifest
from megatok.errors import MismatchError
from megatok.locations import locate
from megatok.tools.cli import main
from tests.corpora import jsonl, pair, write
from tests.vocabularies import BERT, tokenizer

BYTES = ["--tokenizer-type", "ByteLevelTokenizer"]


@pytest.fixture
def run(capsys):
    def run(*arguments, fails=False):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture
def make(tmp_path):
    def make(name, texts, tok=None, **options):
        corpus = write(tmp_path / "corpora" / f"{name}.jsonl", jsonl(texts))
        options = {"append_eod": True, "workers": 1, **options}
        return preprocess(corpus, tmp_path / name, tok or tokenizer("bytes"), **options).prefixes[0]

    return make


def by_megatron(prefix, documents, *, dtype=np.uint16, multimodal=False):
    prefix.parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, multimodal=multimodal)
    for ids in documents:
        builder.add_document(ids, [len(ids)], [len(ids) % 2])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def overwrite(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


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

        ours, damaged = make("a", ["x"]), make("c", ["x"])
        overwrite(f"{damaged}.bin", 0, b"y")
        assert "different tokenizers" in refusal(ours, make("b", ["1"], tokenizer("null")))
        assert "int32" in refusal(ours, by_megatron(tmp_path / "m", [[1]], dtype=np.int32))
        assert "checksum" in refusal(ours, damaged)
        assert "among the inputs" in refusal(ours, output=ours)
        monkeypatch.setattr(merge, "MAX_SEQUENCES", 1)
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
        make("web/empty", [""])
        sources = [f"web=7:{tmp_path}/web", f"code=3:{tmp_path}/code"]
        shown = run("blend", *sources, "--tokens", "0.2K", "--output", tmp_path / "blend.txt")
        prefixes, weights = get_blend_from_list((tmp_path / "blend.txt").read_text().split())
        assert (prefixes, weights) == (paths, pytest.approx([0.7 * 3 / 4, 0.7 / 4, 0.3]))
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
        assert "a_text_document.idx" in refusal(f"a=1:{tmp_path}")
        assert not (tmp_path / "blend.txt").exists()
