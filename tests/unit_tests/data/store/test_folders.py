"""Dataset folders and data with masks, as the commands and IndexedReader take them."""

import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.utils import get_blend_from_list

from megatok import build_tokenizer
from megatok.data import IndexedReader, PackedSFTDataset
from megatok.data.store import indexed, names
from megatok.errors import FileError
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.stored_data import BYTES, EOD, encode, encode_chats, overwrite, rows, write_records

TOK = build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
TEXTS = [*sentences(12), "", ["one", "two"], *sentences(12, seed=1), ""]
EXCHANGES = [("q" * asked, "a" * (1 + asked * 3 % 7)) for asked in range(1, 13)]
IDS = [list(f"{asked}{said}".encode()) for asked, said in EXCHANGES]
MASKS = [[0] * len(asked) + [1] * len(said) for asked, said in EXCHANGES]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("corpus") / "in.jsonl", jsonl(TEXTS))


@pytest.fixture(scope="module")
def megatrons(tmp_path_factory):
    """The prefix of what Megatron's builder makes of the texts."""
    folder = tmp_path_factory.mktemp("megatron")
    megatron_pair(folder, TOK, TEXTS, append_eod=True)
    return folder / "m"


@pytest.fixture
def folder(corpus, tmp_path):
    encode(corpus, output_dir=tmp_path / "web", part_bytes=600)
    return tmp_path / "web"


def commands(data, tmp_path):
    return [
        ["verify", data],
        ["inspect", data],
        ["merge", "--input", data, "--output-prefix", tmp_path / "merged"],
        ["blend", f"web=1:{data}", "--output", tmp_path / "blend.txt"],
    ]


def assert_same_reader(ours, expected):
    assert rows(ours) == rows(expected)
    for name in ("tokens", "lengths", "offsets", "document_index"):
        assert np.array_equal(getattr(ours, name), getattr(expected, name)), name
    documents = range(-len(TEXTS), len(TEXTS))
    assert [rows(ours.document(n)) for n in documents] == [
        rows(expected.document(n)) for n in documents
    ]


class TestFolder:
    def test_it_reads_as_the_one_file_that_megatron_writes(self, folder, megatrons):
        reader = IndexedReader(folder)
        assert len(reader.dataset.pairs) > 3
        assert_same_reader(reader, IndexedReader(megatrons))
        assert_same_reader(pickle.loads(pickle.dumps(reader)), IndexedReader(megatrons))
        assert [reader.document_of(n) for n in range(11, 15)] == [11, 13, 13, 14]
        assert reader[-1][-1] == EOD
        with pytest.raises(IndexError):
            reader[len(reader)]

    def test_the_commands_take_it(self, folder, megatrons, run, tmp_path):
        verified, _, _, _ = (run(*command) for command in commands(folder, tmp_path))
        assert "checksums" in verified
        assert pair(tmp_path / "merged") == pair(megatrons)
        prefixes, weights = get_blend_from_list((tmp_path / "blend.txt").read_text().split())
        tokens = [IndexedReader(prefix).tokens for prefix in prefixes]
        whole = IndexedReader(megatrons).tokens
        assert np.array_equal(np.concatenate(tokens), whole)
        assert weights == pytest.approx([len(each) / len(whole) for each in tokens])
        ours, theirs = (
            json.loads(run("inspect", data, "--json", *BYTES)) for data in (folder, megatrons)
        )
        for figure in ("documents", "tokens", "histogram", "empty_documents", "eod_rate"):
            assert ours[figure] == theirs[figure]
        assert (ours["records"], ours["empty_documents"]) == (len(TEXTS), 2)

    @pytest.mark.parametrize("inside", ["", "parts", "text_document"])
    def test_an_unfinished_one_is_refused_with_what_it_lacks(self, inside, corpus, run, tmp_path):
        encode(corpus, output_dir=tmp_path / "web", part_bytes=600, shard=(0, 2))
        planned = json.loads((tmp_path / "web/plan.json").read_text())["parts"]
        for command in commands(tmp_path / "web" / inside, tmp_path):
            refusal = run(*command, fails=True)
            assert f"lacks {len(planned) // 2} of its {len(planned)} parts" in refusal
            assert f"{planned[1]['name']} ({corpus} from byte" in refusal
        with pytest.raises(FileError, match="unfinished"):
            IndexedReader(tmp_path / "web" / inside)

    def test_one_that_lost_a_file_or_its_index_is_refused(self, folder, run, tmp_path):
        lost = sorted(folder.glob("parts/*.bin"))[2]
        lost.rename(tmp_path / "aside")
        for command in commands(folder, tmp_path):
            assert lost.name in run(*command, fails=True)
        (tmp_path / "aside").rename(lost)
        (folder / "index.json").unlink()
        assert "no index.json" in run("verify", folder, fails=True)

    def test_a_part_that_is_not_the_listed_one_is_refused(self, folder, run, tmp_path):
        first, second, *_ = sorted(folder.glob("parts/*.bin"))
        for suffix in (".bin", ".idx", ".json", ".sources"):
            shutil.copy(first.with_suffix(suffix), second.with_suffix(suffix))
        for command in commands(folder, tmp_path):
            assert "not the part that" in run(*command, fails=True)

    def test_a_flipped_bit_in_any_part_is_found(self, folder, run):
        last = sorted(folder.glob("parts/*.bin"))[-2]
        overwrite(last, 0, b"\1")
        assert f"{last.name} does not match" in run("verify", folder, fails=True)

    def test_an_index_cannot_lead_outside_its_folder(self, folder, run):
        index = json.loads((folder / "index.json").read_text())
        index["parts"][0]["name"] = "../../elsewhere"
        write(folder / "index.json", json.dumps(index))
        assert "cannot be a name" in run("verify", folder, fails=True)
        write(folder / "index.json", json.dumps(index | {"format": 2}))
        assert "Upgrade megatok" in run("verify", folder, fails=True)

    def test_while_it_grows_it_reads_as_before_with_a_warning(self, corpus, folder, run, tmp_path):
        before = IndexedReader(folder)
        more = write(tmp_path / "more.jsonl", jsonl(sentences(30, seed=2)))
        encode([corpus, more], output_dir=folder, part_bytes=600, shard=(0, 2))
        assert json.loads(run("inspect", folder, "--json"))["documents"] == len(TEXTS)
        assert "more.jsonl" in run.warnings
        encode([corpus, more], output_dir=folder, part_bytes=600)
        assert len(IndexedReader(folder)) == len(before) + 30
        assert len(pickle.loads(pickle.dumps(before))) == len(before)

    def test_with_several_keys_one_must_be_chosen(self, run, tmp_path):
        corpus = write_records(tmp_path / "in.jsonl", [{"text": "a", "title": "b"}])
        encode(corpus, output_dir=tmp_path / "web", json_keys=["text", "title"])
        verify, *others = commands(tmp_path / "web", tmp_path)
        assert run(*verify).count(": ok") == 2
        for command in others:
            assert "web/title_document" in run(*command, fails=True)
        assert rows(IndexedReader(tmp_path / "web/title_document")) == [[98, EOD]]

    @pytest.mark.parametrize("name", ["index.json", "plan.json", "parts/notes.txt"])
    def test_a_users_file_in_its_place_is_left_alone(self, name, corpus, tmp_path):
        own = write(tmp_path / "web" / name, '{"mine": 1}')
        with pytest.raises(FileError, match="not made by megatok"):
            encode(corpus, output_dir=tmp_path / "web")
        assert [path for path in (tmp_path / "web").rglob("*") if path.is_file()] == [own]
        assert own.read_text() == '{"mine": 1}'

    def test_a_reader_does_not_keep_every_part_open(self, tmp_path, monkeypatch):
        monkeypatch.setattr("megatok.data.store.open_pair.MAPPED_PAIRS", 2)
        corpus = write(tmp_path / "in.jsonl", jsonl("abcdefghijklmnop"))
        encode(corpus, output_dir=tmp_path / "web", part_bytes=14)
        reader, limits = IndexedReader(tmp_path / "web"), resource.getrlimit(resource.RLIMIT_NOFILE)
        free = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]
        for descriptor in free:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(free), limits[1]))
        try:
            assert bytes(int(row[0]) for row in reader) == b"abcdefghijklmnop"
            assert Path("/proc/self/maps").read_text().count(f"{tmp_path}/web/") == 2 * 2
            assert len(reader.lengths) + 1 == len(reader.document_index) == 17
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def test_readers_of_one_pair_share_its_mappings(self, megatrons):
        first, second = IndexedReader(megatrons), IndexedReader(megatrons)
        assert np.shares_memory(first.tokens, second.tokens)
        assert np.shares_memory(first.lengths, second.lengths)

    def test_a_blend_of_more_parts_than_megatron_takes_is_for_launch_alone(
        self, folder, run, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(indexed, "MAX_DATASETS", 3)
        assert "at most 3 pairs. Run 'megatok merge'" in run(*commands(folder, tmp_path)[3])


def chats_in_shards(tmp_path):
    for index in range(2):
        encode_chats(tmp_path / "in.jsonl", EXCHANGES, tmp_path / "chat/sft", shard=(index, 2))
    return tmp_path / "chat"


def chats_in_folder(tmp_path):
    encode_chats(tmp_path / "in.jsonl", EXCHANGES, output_dir=tmp_path / "chat", part_bytes=400)
    return tmp_path / "chat"


class TestMasks:
    @pytest.mark.parametrize("store", [chats_in_shards, chats_in_folder])
    def test_they_stay_with_their_ids(self, store, run, tmp_path):
        data = store(tmp_path)
        verified, *_ = [run(*command) for command in commands(data, tmp_path)]
        assert (verified.count(": ok"), "loss mask" in verified) == (1, True)
        for reader in (IndexedReader(data), IndexedReader(tmp_path / "merged_ids")):
            assert (rows(reader), rows(reader.mask)) == (IDS, MASKS)
            assert reader.source(11).number == 12
        blended = list(map(IndexedReader, (tmp_path / "blend.txt").read_text().split()[1::2]))
        assert len(blended) > 1
        assert [row for reader in blended for row in rows(reader.mask)] == MASKS

    def test_they_are_found_by_name_without_manifests(self, run, tmp_path):
        data = chats_in_shards(tmp_path)
        for manifest in data.glob("*.json"):
            manifest.unlink()
        for command in commands(data, tmp_path):
            run(*command)
        assert rows(IndexedReader(tmp_path / "merged_ids").mask) == MASKS
        assert "_mask" not in (tmp_path / "blend.txt").read_text()

    @pytest.mark.parametrize("output", ["a", "a_ids"])
    def test_they_come_along_when_only_the_ids_are_merged(self, output, run, tmp_path):
        stem = chats_in_shards(tmp_path) / "sft_conversations"
        run("merge", "--input", f"{stem}_ids", "--output-prefix", tmp_path / output)
        run("merge", "--input", f"{stem}_mask", "--output-prefix", tmp_path / "b")
        found = [rows(IndexedReader(tmp_path / name)) for name in ("a_ids", "a_mask", "b")]
        assert found == [IDS, MASKS, MASKS]

    @pytest.mark.parametrize("lost", ["00001-of-00002.idx", "00001-of-00002.*"])
    @pytest.mark.parametrize("name", ["", "sft_conversations_ids"])
    def test_a_shard_without_its_mask_is_refused(self, lost, name, run, tmp_path):
        data = chats_in_shards(tmp_path)
        for file in data.glob(f"*_mask-{lost}"):
            file.unlink()
        for command in commands(data / name, tmp_path):
            assert "sft_conversations_mask" in run(*command, fails=True)

    @pytest.mark.parametrize("exchanges", [[("qq", "a")], [("q", "aaa")]])
    def test_another_runs_mask_is_refused(self, exchanges, run, tmp_path):
        ours = encode_chats(tmp_path / "a.jsonl", [("q", "aa")], tmp_path / "a/sft")
        other = encode_chats(tmp_path / "b.jsonl", exchanges, tmp_path / "b/sft")
        for file in Path(other).parent.glob("*_mask.*"):
            shutil.copy(file, tmp_path / "a")
        for command in commands(tmp_path / "a", tmp_path)[:3]:
            assert "is not the mask of" in run(*command, fails=True)
        with pytest.raises(FileError, match="is not the mask of"):
            IndexedReader(ours).mask  # noqa: B018

    def test_inspect_shows_what_is_trained_and_how_it_packs(self, run, tmp_path):
        ids = encode_chats(tmp_path / "in.jsonl", EXCHANGES, tmp_path / "sft")
        report = json.loads(run("inspect", ids, "--json", "--sequence-length", 24, *BYTES))
        packed = PackedSFTDataset(ids, TOK, sequence_length=24)
        trained, tokens = sum(map(sum, MASKS)), sum(map(len, IDS))
        assert report["trained_tokens"] == trained == sum(row["loss_mask"].sum() for row in packed)
        assert report["trained_share"] == trained / tokens
        assert report["packed_rows"] == len(packed)
        assert report["packing_efficiency"] == tokens / (24 * len(packed))
        assert (report["too_long_samples"], report["untrained_samples"]) == (0, 0)
        assert report["samples"][0]["trained"] == ["aaaa"]
        assert "\nq[[aaaa]]\n" in run("inspect", ids, *BYTES)
        assert "\n113 113 [[97 97" in run("inspect", ids, "--document", 1)
        short = json.loads(run("inspect", ids, "--json", "--seq-length", 9))
        assert short["too_long_samples"] == sum(len(each) > 9 for each in IDS)

    def test_inspect_counts_samples_that_train_nothing(self, run, tmp_path):
        ids = encode_chats(tmp_path / "in.jsonl", [("q", "a"), ("qq", "a")], tmp_path / "sft")
        overwrite(f"{names.mask_prefix(ids)}.bin", 0, b"\1\0")  # a first token is never a label
        report = json.loads(run("inspect", ids, "--json"))
        assert (report["trained_tokens"], report["untrained_samples"]) == (1, 1)

    def test_text_is_not_packed(self, folder, run):
        assert "no loss mask" in run("inspect", folder, "--sequence-length", 8, fails=True)


class TestObjectStore:
    def test_a_folder_is_written_and_read_there(self, bucket, corpus, megatrons, run, tmp_path):
        web = f"{bucket}/web"
        encode(corpus, output_dir=web, part_bytes=2000, shard=(1, 2))
        assert "unfinished" in run("verify", web, fails=True)
        encode(corpus, output_dir=web, part_bytes=2000, shard=(0, 2))
        for command in commands(web, tmp_path):
            run(*command)
        assert pair(tmp_path / "merged") == pair(megatrons)
        assert (tmp_path / "blend.txt").read_text().split()[1].startswith(f"{web}/parts/")
        reader = IndexedReader(f"{web}/")
        assert rows(reader) == rows(IndexedReader(megatrons))
        assert reader.source(len(TEXTS) - 1).number == len(TEXTS)

    def test_shards_with_masks_are_merged_there(self, bucket, run, tmp_path):
        for index in range(2):
            encode_chats(tmp_path / "in.jsonl", EXCHANGES, f"{bucket}/in/sft", shard=(index, 2))
        run("merge", "--input", f"{bucket}/i*/*", "--output-prefix", f"{bucket}/all")
        reader = IndexedReader(f"{bucket}/all_ids")
        assert (rows(reader), rows(reader.mask)) == (IDS, MASKS)

    @pytest.mark.parametrize("scheme", ["memory://bucket", "file://{}"])
    def test_a_url_never_becomes_a_local_name(self, scheme, megatrons, run, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        url = f"{scheme.format(tmp_path)}/out/web"
        run("merge", "--input", megatrons, "--output-prefix", url)
        assert_same_reader(IndexedReader(url), IndexedReader(megatrons))
        assert {path.name for path in tmp_path.iterdir()} <= {"out"}
        assert "lacks a name" in run(
            "merge", "--input", megatrons, "--output-prefix", "memory://bucket", fails=True
        )
