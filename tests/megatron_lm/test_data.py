"""Whole jobs on dataset folders, on shards, on remote data and on data with masks."""

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from megatok import build_tokenizer
from megatok.data import ConversationSamples, preprocess
from tests.megatron_lm.inputs import (
    BYTES,
    CORPUS,
    SFT,
    as_flags,
    tokenize_chats,
    write_chats,
    write_lines,
)
from tests.megatron_lm.jobs import GLOBAL_BATCH_SIZE, MEGATRON, train


def text_folder(folder, **documents):
    """A dataset folder with a part for each letter, whose documents begin with that letter."""
    folder.mkdir()
    sources = [
        write_lines(
            folder / f"{letter}.jsonl", [{"text": f"{letter * 60} {n}"} for n in range(count)]
        )
        for letter, count in documents.items()
    ]
    largest = max(source.stat().st_size for source in sources)
    options = {"append_eod": True, "workers": 1, "part_bytes": largest}
    preprocess(sources, tokenizer=build_tokenizer(BYTES), output_dir=folder / "data", **options)
    assert len(list(folder.glob("data/parts/*.idx"))) == len(documents)
    return folder / "data"


def letter_shares(job):
    rows = [row for batch in job.batches for row in batch["tokens"]]
    counts = Counter(chr(Counter(row).most_common(1)[0][0]) for row in rows)
    return {letter: count / len(rows) for letter, count in counts.items()}


def trained_letters(job):
    labels = [label for batch in job.batches for row in batch["labels"] for label in row]
    return {chr(label) for label in labels if 0 <= label < 256}


def test_a_folder_without_a_weight_is_read_by_its_tokens_for_as_many_epochs_as_it_takes(tmp_path):
    folder = text_folder(tmp_path / "web", a=12, b=4)
    job = train(*as_flags(BYTES), "--data-path", folder, steps=10)
    assert letter_shares(job) == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.03)


def test_trace_names_the_tokens_that_a_blend_of_folders_gave(tmp_path, run):
    web, code = text_folder(tmp_path / "web", a=12, b=4), text_folder(tmp_path / "code", c=50)
    cache = tmp_path / "cache"
    flags = ["--train-data-path", 4, web, 1, code, "--data-cache-path", cache]
    job = train(*as_flags(BYTES), *flags, steps=10)
    assert letter_shares(job) == pytest.approx({"a": 0.6, "b": 0.2, "c": 0.2}, abs=0.03)

    for step in (1, 7):
        options = ["--iteration", step, "--global-batch-size", GLOBAL_BATCH_SIZE, "--json"]
        samples = map(json.loads, run("trace", cache, *options, *as_flags(BYTES)).splitlines())
        batches = job.batches[(step - 1) * GLOBAL_BATCH_SIZE : step * GLOBAL_BATCH_SIZE]
        for sample, batch in zip(samples, batches, strict=True):
            ids = [each for document in sample["documents"] for each in document["ids"]]
            assert (ids[:-1], ids[1:]) == (batch["tokens"][0], batch["labels"][0])
            for document in sample["documents"]:
                lines = Path(document["source"]["file"]).read_text().splitlines()
                line = lines[document["source"]["number"] - 1]
                text = bytes(each for each in document["ids"] if each < 256).decode()
                assert text in json.loads(line)["text"]


def cut_and_merged(run, folder, make):
    """A dataset folder of several parts, and the prefix of its merge."""
    make(output_dir=folder, part_bytes=700, workers=1)
    assert len(list(folder.glob("parts/*.idx"))) > 3
    run("merge", "--input", folder, "--output-prefix", f"{folder}-merged")
    return folder, f"{folder}-merged"


def validation_losses(job):
    return re.findall(r"validation.* loss at .*lm loss value: (\S+)", job.log)


@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_a_folder_its_blend_file_and_its_merge_have_the_same_losses(kind, run, tmp_path):
    flags = ["--split", "8,2,0", "--eval-iters", 2, "--eval-interval", 2, "--num-workers", 2]
    made = []
    for name, count in [("web", 60), ("code", 45)]:
        if kind == "text":
            texts = [{"text": f"{name} {n} " * (n % 7 + 3)} for n in range(count)]
            source, tok = write_lines(tmp_path / f"{name}.jsonl", texts), build_tokenizer(BYTES)
            make = partial(preprocess, source, tokenizer=tok, append_eod=True)
        else:
            source = write_chats(tmp_path / f"{name}.jsonl", count, asked=name)
            tok = build_tokenizer(SFT)
            make = partial(preprocess, source, tokenizer=tok, samples=ConversationSamples())
        made.append(cut_and_merged(run, tmp_path / name, make))
    (web, merged_web), (code, merged_code) = made
    if kind == "conversations":
        flags += [*as_flags(SFT), "--sft"]
        merged_web, merged_code = f"{web}-merged_ids", f"{code}-merged_ids"
    else:
        flags += as_flags(BYTES)
    run("blend", f"web=0.7:{web}", f"code=0.2:{code}", "--output", tmp_path / "blend.txt")

    expected = train(*flags, "--data-path", 0.7, merged_web, 0.2, merged_code, steps=4)
    assert (len(expected.losses), len(validation_losses(expected))) == (4, 3)
    for data in (
        ["--data-path", 0.7, web, 0.2, code],
        ["--data-args-path", tmp_path / "blend.txt", "--data-cache-path", tmp_path / "cache"],
    ):
        job = train(*flags, *data, steps=4)
        assert (job.batches, job.losses) == (expected.batches, expected.losses)
        assert validation_losses(job) == validation_losses(expected)


def test_a_job_that_resumes_on_a_grown_folder_is_the_uninterrupted_job(tmp_path, run):
    folder, saved = text_folder(tmp_path / "web", a=30, b=20), tmp_path / "saved"
    flags = [*as_flags(BYTES), "--data-path", folder, "--data-cache-path", tmp_path / "cache"]
    flags += ["--num-workers", 2]
    unbroken = train(*flags, steps=4, dp=2)
    train(*flags, "--save", saved, "--exit-interval", 2, steps=4, dp=2)

    write_lines(folder.parent / "c.jsonl", [{"text": "c" * 60}] * 25)
    sources, tok = sorted(folder.parent.glob("*.jsonl")), build_tokenizer(BYTES)
    update = partial(preprocess, tokenizer=tok, output_dir=folder, append_eod=True, workers=1)
    update(sources)
    resumed = train(*flags, "--load", saved, steps=4, dp=2)
    assert resumed.batches == unbroken.batches[len(unbroken.batches) // 2 :]
    assert resumed.losses == {step: unbroken.losses[step] for step in (3, 4)}
    assert "has grown from 2 to 3" in resumed.log
    traced = run("trace", tmp_path / "cache", "--iteration", 4, "--json").splitlines()
    ids = [each for document in json.loads(traced[-1])["documents"] for each in document["ids"]]
    assert ids[:-1] == resumed.batches[-1]["tokens"][0]
    assert "c" in letter_shares(train(*flags, "--pretrained-checkpoint", saved, steps=4))

    update(sources[1:], follow_changes=True)
    error = train(*flags, "--load", saved, steps=4, dp=2, fails=True).error
    assert "1 of the 2 parts" in error
    changed = train(*flags, "--load", saved, "--allow-data-change", steps=4)
    assert letter_shares(changed).keys() == {"b", "c"}


def test_a_folder_is_split_as_a_whole(tmp_path):
    flags = [*as_flags(BYTES), "--data-path", text_folder(tmp_path / "web", a=40, b=2)]
    job = train(*flags, "--split", "9,1,0", "--eval-iters", 1, steps=10)
    assert letter_shares(job).keys() == {"a"}
    assert "validation loss" in job.log
    assert "no document for validation" in train(*flags, "--split", "999,1,0", fails=True).error


@pytest.mark.skipif(MEGATRON < (0, 21), reason="--full-validation crashes in stock Megatron")
def test_each_validation_folder_gets_a_loss(byte_data, tmp_path):
    sets = [text_folder(tmp_path / "web", a=9, b=1), text_folder(tmp_path / "code", c=5, d=4)]
    flags = [*as_flags(BYTES), "--train-data-path", byte_data, "--valid-data-path", *sets]
    job = train(*flags, "--full-validation", "--multiple-validation-sets")
    assert len(set(validation_losses(job))) == 2


def test_a_remote_folder_of_text_trains_as_a_local_one(byte_data, bucket, tmp_path, run):
    options = {"append_eod": True, "workers": 1, "output_dir": f"{bucket}/web", "part_bytes": 2000}
    preprocess([CORPUS], tokenizer=build_tokenizer(BYTES), **options)
    local = train(*as_flags(BYTES), "--data-path", 1, byte_data)
    shown = run("blend", f"web=1:{bucket}/web", "--output", tmp_path / "blend.txt")
    advised = re.search(r"^use +(.*)", shown, re.MULTILINE)[1].split()
    assert train(*as_flags(BYTES), *advised, "--num-workers", 2).batches == local.batches
    stock = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300, *advised]
    assert len(train(*stock, launch=False).losses) == 2


def test_a_cache_that_stock_megatron_made_is_explained(tmp_path, byte_data):
    stock = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300]
    stock += ["--train-data-path", byte_data, "--data-cache-path", tmp_path]
    train(*stock, launch=False)
    flags = [*stock, "--allow-tokenizer-mismatch"]
    fast = [*flags, "--dataloader-fast-cache-load"]
    assert "megatok launch tools/prepare_cache.py" in train(*fast, fails=True).error
    assert train(*flags).losses == train(*fast).losses


class TestMasks:
    @pytest.fixture(scope="class")
    @classmethod
    def chats(cls, tmp_path_factory):
        return tokenize_chats(tmp_path_factory.mktemp("chats") / "chats", build_tokenizer(SFT))

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, chats):
        return train(*as_flags(SFT), "--sft", "--data-path", chats, "--mask-padding-logits")

    def test_only_the_answers_are_trained(self, alone):
        assert trained_letters(alone) == set("TOLDY")
        assert alone.losses[2] < alone.losses[1]

    @pytest.mark.skipif(MEGATRON < (0, 19), reason="older ones take one row, or are not sharded")
    @pytest.mark.parametrize(("rows", "pp"), [(2, 1), (1, 2)])
    def test_a_sharded_model_has_the_same_losses(self, rows, pp, chats, byte_checkpoint):
        flags = [*as_flags(SFT), "--sft", "--data-path", chats, "--micro-batch-size", rows]
        # So that both start with the same weights, and their padding makes no difference.
        flags += ["--pretrained-checkpoint", byte_checkpoint, "--mask-padding-logits"]
        whole, sharded = train(*flags), train(*flags, tp=2, pp=pp)
        assert len(whole.losses) == 2
        assert sharded.losses == pytest.approx(whole.losses, abs=1e-4)

    def test_several_rows_cannot_cross_pipeline_stages(self, chats):
        flags = [*as_flags(SFT), "--sft", "--data-path", chats, "--micro-batch-size", 2]
        assert "--micro-batch-size" in train(*flags, pp=2, fails=True).error

    def test_remote_data_trains_as_local_data_does(self, alone, bucket, tmp_path):
        source, tok = write_chats(tmp_path / "chats.jsonl"), build_tokenizer(SFT)
        options = {"samples": ConversationSamples(), "workers": 1}
        preprocess([source], tokenizer=tok, output_dir=f"{bucket}/chats", **options)
        flags = [*as_flags(SFT), "--data-path", f"{bucket}/chats", "--mask-padding-logits"]
        assert train(*flags, "--sft").losses == alone.losses
        assert "comes with a loss mask" in train(*flags, fails=True).error

    @pytest.mark.parametrize("has_manifests", [True, False])
    def test_blended_shards_keep_their_masks(self, has_manifests, tmp_path, run):
        source, tok = write_chats(tmp_path / "chats.jsonl"), build_tokenizer(SFT)
        for shard in [(0, 2), (1, 2)]:
            options = {"samples": ConversationSamples(), "workers": 1, "shard": shard}
            preprocess([source], tmp_path / "shards" / "chats", tok, **options)
        if not has_manifests:
            for manifest in tmp_path.glob("shards/*.json"):
                manifest.unlink()
        run("blend", f"chats=1:{tmp_path / 'shards'}", "--output", tmp_path / "blend.txt")
        flags = [*as_flags(SFT), "--data-args-path", tmp_path / "blend.txt"]
        assert trained_letters(train(*flags, "--sft")) == set("TOLDY")
        assert "comes with a loss mask" in train(*flags, fails=True).error

    def test_trace_names_the_tokens_of_the_packed_rows(self, chats, tmp_path, run):
        job = train(*as_flags(SFT), "--sft", "--data-path", chats, "--data-cache-path", tmp_path)
        lines = run("trace", tmp_path, "--samples", "0:8", "--json", *as_flags(SFT)).splitlines()
        pad = build_tokenizer(SFT).pad
        for sample, batch in zip(map(json.loads, lines), job.batches, strict=True):
            ids = [each for document in sample["documents"] for each in document["ids"]]
            assert ids == [each for each in batch["tokens"][0] if each != pad]

    def test_json_lines_go_to_megatrons_own_dataset(self, tmp_path):
        job = train(*as_flags(SFT), "--sft", "--data-path", write_chats(tmp_path / "chats.jsonl"))
        assert trained_letters(job) == set("TOLDY")

    def test_sft_on_plain_text_stops_at_start_up(self, byte_data):
        job = train(*as_flags(SFT), "--sft", "--data-path", byte_data, fails=True)
        assert "is plain text" in job.error
        assert "number of parameters" not in job.log
