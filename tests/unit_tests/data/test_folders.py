"""Dataset folders: the bytes of the one-file output, written by workers, and able to grow."""

import gc
import gzip
import json
import multiprocessing
import os
import shutil
import tracemalloc
from contextlib import nullcontext

import pyarrow.parquet
import pytest

from megatok import MegatokError
from megatok.data import ConversationSamples, IndexedReader, preprocess
from megatok.data.reading.input_files import Share
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches
from megatok.data.run import worker
from megatok.data.run.folders import output as folder_output
from megatok.data.run.parts import default_part_bytes
from megatok.data.run.request import Request
from megatok.data.run.worker import Worker
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.merge import merge
from megatok.io import storage
from megatok.tokenizer import SFTTokenizer
from megatok.tools.cli import main
from tests.chat_templates import turns
from tests.corpora import byte_texts, jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

TEXTS = sentences(300)
pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture
def corpus(tmp_path):
    """A file that is cut into ranges, an archive, row groups, and small files that share a part."""
    write(tmp_path / "in/a.jsonl", jsonl(TEXTS[:120]))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(jsonl(TEXTS[120:180]).encode()))
    table = pyarrow.table({"text": TEXTS[180:280]})
    pyarrow.parquet.write_table(table, tmp_path / "in/c.parquet", row_group_size=10)
    for number in range(280, 300, 2):
        write(tmp_path / f"in/d{number}.jsonl", jsonl(TEXTS[number : number + 2]))
    return tmp_path / "in"


def run(corpus, folder, **options):
    options = {"tokenizer": tokenizer("bytes"), "workers": 1, **options}
    return preprocess(corpus, output_dir=folder, **options)


def merged(folder, prefix):
    merge([str(folder)], str(prefix))
    return pair(prefix)


def stamps(folder):
    """What would show that a part's file was written again, even with the same bytes."""
    found = {path.name: path.stat() for path in (folder / "parts").glob("part-*")}
    return {name: (status.st_ino, status.st_ctime_ns) for name, status in found.items()}


@pytest.mark.parametrize(("workers", "shards"), [(1, [0]), (2, [0]), (3, [0]), (1, [2, 0, 3, 1])])
def test_a_merged_folder_has_the_bytes_of_one_file(workers, shards, corpus, tmp_path):
    for index in shards:
        shard = (index, len(shards))
        summary = run(corpus, tmp_path / "d", append_eod=True, workers=workers, shard=shard)
        assert (summary.missing_parts == 0) == (index == shards[-1])
    assert summary.parts > 5
    assert summary.manifests[0].counts.records == 300
    expected = megatron_pair(tmp_path, tokenizer("bytes"), TEXTS, append_eod=True)
    assert merged(tmp_path / "d", tmp_path / "whole") == expected


def test_an_unfinished_folder_is_refused_with_what_it_lacks(corpus, tmp_path):
    run(corpus, tmp_path / "d", shard=(0, 2))
    with pytest.raises(MegatokError, match="part-00001"):
        IndexedReader(tmp_path / "d")


@pytest.mark.parametrize(
    ("corpus_bytes", "fewest", "most"), [(10**9, 32, 128), (45 * 10**12, 4096, 32_767 // 3)]
)
def test_the_default_part_suits_a_laptop_and_a_cluster(corpus_bytes, fewest, most):
    assert fewest <= corpus_bytes / default_part_bytes(corpus_bytes) <= most


def test_more_parts_than_megatron_blends_are_refused(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["x" * 40_000]))
    with pytest.raises(MegatokError, match=r"--part-bytes 1, .* Megatron can blend"):
        run(corpus, tmp_path / "d", part_bytes=1)
    assert not (tmp_path / "d").exists()


def test_nothing_of_a_file_or_a_part_waits_for_the_garbage_collector(tmp_path):
    """The command collects seldom, so a cycle that held a chunk would cost that for each."""
    content = jsonl(["x" * 1000] * 260)
    files = [write(tmp_path / f"in/{number}.jsonl", content) for number in range(60)]
    gc.disable()
    tracemalloc.start()
    try:
        run(files, tmp_path / "d", part_bytes=200_000, shard=(0, 120))
        for file in find_inputs(files):
            assert sum(1 for _ in read_batches([Share(file, range(1, 2000))], Reading())) == 1
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 20 * len(content)


@pytest.mark.parametrize("name", ["tokens", "."])
def test_a_folder_among_its_own_inputs_is_not_read(name, corpus):
    run(corpus, corpus / name)
    write(corpus / "new.jsonl", jsonl(["new"]))
    run(corpus, corpus / name)
    assert byte_texts(corpus / name) == [*TEXTS, "new"]


def test_an_input_that_changes_during_the_run_keeps_the_folder_unfinished(corpus, tmp_path):
    with pytest.raises(MegatokError, match=r"d280\.jsonl changed during the run"):
        run(corpus, tmp_path / "d", progress=lambda _: (corpus / "d280.jsonl").touch())
    assert not (tmp_path / "d/index.json").exists()


def test_a_folder_that_workers_do_not_share_is_an_error(corpus, tmp_path):
    with pytest.raises(MegatokError, match="folder that all processes share"):
        run(corpus, f"memory://{tmp_path.name}/d")


def test_a_pipe_is_refused(tmp_path):
    with pytest.raises(MegatokError, match=r"standard input .* --output-prefix"):
        run("-", tmp_path / "d")


def test_two_runs_that_race_on_a_part_leave_it_whole(corpus, tmp_path, monkeypatch):
    """The second does all of the work while the first is in the middle of its first part."""
    split, started = Worker._split, tmp_path / "started"

    def let_another_run_pass(worker, batch):
        if not started.exists():
            started.touch()
            if (child := os.fork()) == 0:
                multiprocessing.current_process().daemon = False
                os._exit(run(corpus, tmp_path / "d").missing_parts)
            assert os.waitpid(child, 0)[1] == 0
            write(tmp_path / "stamps", json.dumps(stamps(tmp_path / "d")))
        return split(worker, batch)

    monkeypatch.setattr(Worker, "_split", let_another_run_pass)
    assert run(corpus, tmp_path / "d").missing_parts == 0
    assert json.dumps(stamps(tmp_path / "d")) == (tmp_path / "stamps").read_text()
    expected = megatron_pair(tmp_path, tokenizer("bytes"), TEXTS, append_eod=False)
    assert merged(tmp_path / "d", tmp_path / "whole") == expected


def test_an_edit_to_a_line_that_spans_two_parts_is_not_missed(tmp_path, monkeypatch):
    """The first part reads the line before the edit, and the second part's range holds the edit."""
    corpus = write(tmp_path / "in.jsonl", jsonl(["x" * 100 + "old", "end"]))

    def edit_after_reading(*arguments):
        write(corpus, corpus.read_bytes().replace(b"old", b"new"))
        return encode(*arguments)

    encode = worker.encode_batch
    with monkeypatch.context() as patch, pytest.raises(MegatokError, match="changed during"):
        patch.setattr(worker, "encode_batch", edit_after_reading)
        run(corpus, tmp_path / "d", part_bytes=70)
    run(corpus, tmp_path / "d", part_bytes=70)
    assert byte_texts(tmp_path / "d") == ["x" * 100 + "new", "end"]


@pytest.mark.parametrize("moment", ["plan_parts", "write_plan"])
def test_a_run_is_refused_if_one_with_other_inputs_ends_while_it_plans(
    moment, tmp_path, monkeypatch
):
    first, second = (write(tmp_path / f"{name}.jsonl", jsonl([name])) for name in ("one", "two"))
    owner = folder_output if moment == "plan_parts" else DatasetFolder
    original = getattr(owner, moment)

    def after_the_first_run(*arguments):
        monkeypatch.setattr(owner, moment, original)
        run(first, tmp_path / "d")
        return original(*arguments)

    monkeypatch.setattr(owner, moment, after_the_first_run)
    for _ in range(2):
        with pytest.raises(MegatokError, match=r"Another run has planned|--follow-changes"):
            run(second, tmp_path / "d")
        assert byte_texts(tmp_path / "d") == ["one"]


class TestAppending:
    @pytest.fixture
    def folder(self, corpus, tmp_path):
        run(corpus, tmp_path / "d")
        corpus.rename(tmp_path / "away")
        return tmp_path / "d"

    def test_the_earlier_inputs_need_not_be_there(self, folder, tmp_path):
        before, new = stamps(folder), write(tmp_path / "new.jsonl", jsonl(["new"]))
        with pytest.raises(MegatokError, match="use --append"):
            run(new, folder)
        assert [run([new, new], folder, append=True).made_parts for _ in range(2)] == [1, 0]
        assert byte_texts(folder) == [*TEXTS, "new"]
        assert before.items() < stamps(folder).items()

    def test_no_file_goes_in_twice_under_another_name(self, folder, tmp_path, caplog):
        for name in ("new", "same"):
            write(tmp_path / f"away/{name}.jsonl", jsonl(["new"]))
        write(tmp_path / "away/equal-in-size.jsonl", jsonl(["old"]))
        run(tmp_path / "away", folder, append=True)
        assert byte_texts(folder) == [*TEXTS, "old", "new"]
        assert "14 input(s) are left out as copies" in caplog.text

    def test_a_copy_that_has_no_checksum_is_refused(self, folder, tmp_path):
        url = f"memory://{tmp_path.name}/a.jsonl"
        storage.write(url, (tmp_path / "away/a.jsonl").read_bytes())
        with pytest.raises(MegatokError, match=r"seems to be .*in/a\.jsonl"):
            run(url, folder, append=True)

    def test_other_content_under_an_old_name_is_refused(self, corpus, folder):
        with pytest.raises(MegatokError, match=r"a\.jsonl has changed.* a new name"):
            run(write(corpus / "a.jsonl", jsonl(["other"])), folder, append=True)
        assert byte_texts(folder) == TEXTS

    def test_a_lost_part_needs_its_input(self, folder, tmp_path):
        min(folder.glob("parts/*.bin")).unlink()
        with pytest.raises(MegatokError, match=r"part-00000.* made again.*in/a\.jsonl"):
            run(write(tmp_path / "new.jsonl", jsonl(["new"])), folder, append=True)


class TestGrowing:
    @pytest.fixture
    def folder(self, corpus, tmp_path):
        run(corpus, tmp_path / "d")
        return tmp_path / "d"

    def test_only_new_files_are_read_and_their_documents_come_last(self, corpus, folder):
        before = stamps(folder)
        new = write(corpus / "0-first-by-name.jsonl", jsonl(["new"]))
        summary = run(corpus, folder)
        assert (summary.made_parts, summary.resumed_records) == (1, 300)
        assert summary.input_bytes == new.stat().st_size
        assert before.items() < stamps(folder).items()
        assert byte_texts(folder) == [*TEXTS, "new"]
        assert run(corpus, folder).made_parts == 0

    def test_readers_see_the_old_documents_until_all_shards_are_done(self, corpus, folder):
        write(corpus / "e.jsonl", jsonl(TEXTS[:100]))
        assert run(corpus, folder, shard=(1, 2)).made_parts > 0
        assert byte_texts(folder) == TEXTS
        assert run(corpus, folder, shard=(0, 2)).made_parts > 0
        assert byte_texts(folder) == TEXTS + TEXTS[:100]

    def test_a_touched_or_copied_input_is_not_a_changed_one(self, corpus, folder, tmp_path):
        corpus.rename(tmp_path / "old")
        shutil.copytree(tmp_path / "old", corpus)
        assert run(corpus, folder).made_parts == 0

    def test_a_changed_input_stops_the_run_unless_it_is_followed(self, corpus, folder):
        before, status = stamps(folder), (corpus / "a.jsonl").stat()
        changed = [text.replace("river", "rover") for text in TEXTS[:120]]
        write(corpus / "a.jsonl", jsonl(changed))
        os.utime(corpus / "a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(MegatokError, match=r"a\.jsonl has changed.* --follow-changes"):
            run(corpus, folder)
        assert byte_texts(folder) == TEXTS
        run(corpus, folder, follow_changes=True)
        assert byte_texts(folder) == TEXTS[120:] + changed
        assert before.items() < stamps(folder).items()

    def test_a_removed_input_does_not_take_its_neighbours_along(self, corpus, folder):
        (corpus / "d282.jsonl").unlink()
        with pytest.raises(MegatokError, match=r"d282\.jsonl is no longer among the inputs"):
            run(corpus, folder)
        run(corpus, folder, follow_changes=True)
        assert sorted(byte_texts(folder)) == sorted(TEXTS[:282] + TEXTS[284:])

    def test_a_file_that_is_named_twice_is_held_twice(self, corpus, folder):
        files = [*sorted(corpus.iterdir()), corpus / "a.jsonl"]
        run(files, folder)
        assert run(files, folder).made_parts == 0
        assert byte_texts(folder) == TEXTS + TEXTS[:120]

    @pytest.mark.parametrize(
        ("options", "complaint"),
        [
            ({"append_eod": True}, "other options: append_eod is false there and true here"),
            ({"where": ["score>1"]}, "other options: where"),
            ({"keep_fields": ["id"]}, "other options: keep_fields"),
            ({"max_document_bytes": 10}, "other options: max_document_bytes"),
            ({"tokenizer": "null"}, "another tokenizer"),
        ],
    )
    def test_other_options_are_refused(self, options, complaint, corpus, folder):
        options = options | {"tokenizer": tokenizer(options.get("tokenizer", "bytes"))}
        with pytest.raises(MegatokError, match=complaint):
            run(corpus, folder, **options)
        assert byte_texts(folder) == TEXTS

    def test_conversations_without_an_eod_are_not_joined_by_those_with_one(
        self, tmp_path, monkeypatch
    ):
        tok = SFTTokenizer(tokenizer("bytes"), "nemotron-h-aligned")
        chats = write(tmp_path / "chats.jsonl", jsonl([turns("Q", "A")], "messages"))
        options = {"output_dir": tmp_path / "chats", "samples": ConversationSamples(), "workers": 1}
        with monkeypatch.context() as as_in_release_0_1:
            as_in_release_0_1.setattr(SFTTokenizer, "needs_eod", False)
            preprocess(chats, tokenizer=tok, **options)
        with pytest.raises(MegatokError, match=r"eod.ends.samples"):
            preprocess(chats, tokenizer=tok, **options)

    @pytest.mark.parametrize("field", ["start", "stop", "bytes"])
    def test_a_wrong_number_in_the_plan_is_noticed(self, field, corpus, folder):
        plan = json.loads((folder / "plan.json").read_text())
        plan["parts"][1]["inputs"][0][field] += 1
        write(folder / "plan.json", json.dumps(plan))
        with pytest.raises(MegatokError, match=r"plan in .* is damaged"):
            run(corpus, folder)

    def test_a_folder_without_its_plan_is_not_written_over(self, corpus, folder):
        (folder / "plan.json").unlink()
        with pytest.raises(MegatokError, match=r"lost its plan\.json"):
            run(corpus, folder, append_eod=True)

    def test_a_lost_part_is_made_again(self, corpus, folder):
        for path in folder.glob("parts/part-00002*"):
            path.unlink()
        assert run(corpus, folder).made_parts == 1
        assert byte_texts(folder) == TEXTS

    @pytest.mark.parametrize("kind", ["bin", "idx", "json", "sources"])
    def test_a_part_that_is_cut_short_is_made_again(self, kind, corpus, folder):
        (path,) = folder.glob(f"parts/part-00002*.{kind}")
        whole = path.read_bytes()
        write(path, whole[:-4])
        assert run(corpus, folder).made_parts == 1
        assert path.read_bytes() == whole

    @pytest.mark.parametrize("mended", [False, True])
    def test_a_bad_new_file_can_be_deleted_or_mended(self, mended, corpus, folder):
        new = write(corpus / "new.jsonl", jsonl([*TEXTS[:100], None]))
        with pytest.raises(MegatokError, match="line 101"):
            run(corpus, folder)
        write(new, jsonl(TEXTS[:100])) if mended else new.unlink()
        run(corpus, folder)
        assert byte_texts(folder) == TEXTS + TEXTS[:100] * mended

    def test_lost_parts_still_bind_the_inputs_and_the_options(self, corpus, folder):
        shutil.rmtree(folder / "parts")
        with pytest.raises(MegatokError, match="other options"):
            run(corpus, folder, append_eod=True)
        write(corpus / "a.jsonl", jsonl(["less"]))
        with pytest.raises(MegatokError, match=r"a\.jsonl has changed"):
            run(corpus, folder)


class TestAHoldoutFolder:
    def test_a_run_over_some_of_the_inputs_does_not_shrink_it(self, corpus, tmp_path):
        holdout = {"holdout": 0.5, "holdout_output": tmp_path / "valid"}
        run(corpus, tmp_path / "all", **holdout)
        with pytest.raises(MegatokError, match="its own --holdout-output"):
            run(corpus / "a.jsonl", tmp_path / "some", **holdout)
        assert sorted(byte_texts(tmp_path / "all") + byte_texts(tmp_path / "valid")) == sorted(
            TEXTS
        )

    @pytest.fixture
    def as_released(self, monkeypatch):
        """megatok 0.1 finished a folder that had no tokens."""
        monkeypatch.setattr(Request, "_check_tokens", lambda self, manifests: None)

    def test_it_grows_though_it_took_every_record_so_far(self, as_released, tmp_path):
        holdout = {"holdout": 1 - 1e-9, "holdout_output": tmp_path / "valid"}
        for name in ("b", "a"):
            write(tmp_path / f"in/{name}.jsonl", jsonl([name]))
            run(tmp_path / "in", tmp_path / "d", **holdout)
        assert sorted(byte_texts(tmp_path / "valid")) == ["a", "b"]

    def test_it_is_appended_to_though_it_took_every_record_so_far(self, as_released, tmp_path):
        holdout = {"holdout": 1 - 1e-9, "holdout_output": tmp_path / "valid", "append": True}
        for name in ("b", "a"):
            run(write(tmp_path / f"{name}.jsonl", jsonl([name])), tmp_path / "d", **holdout)
        assert byte_texts(tmp_path / "valid") == ["b", "a"]


class TestAfterAFailure:
    @pytest.fixture
    def folder(self, corpus, tmp_path):
        write(corpus / "b.jsonl.gz", gzip.compress(jsonl([*TEXTS[120:180], None]).encode()))
        with pytest.raises(MegatokError, match=r"b\.jsonl\.gz, line 61"):
            run(corpus, tmp_path / "d")
        return tmp_path / "d"

    def test_skipping_keeps_the_finished_parts(self, corpus, folder):
        summary = run(corpus, folder, on_bad_record="skip", max_document_bytes=1 << 30)
        assert summary.resumed_records >= 120
        assert byte_texts(folder) == TEXTS
        assert json.loads(summary.skipped_file.read_text())["line"] == 61

    def test_a_mended_file_keeps_its_place(self, corpus, folder):
        write(corpus / "b.jsonl.gz", gzip.compress(jsonl(TEXTS[120:180]).encode()))
        assert run(corpus, folder).resumed_records >= 120
        assert byte_texts(folder) == TEXTS

    @pytest.mark.parametrize("on_bad_record", ["error", "skip"])
    def test_a_first_try_with_the_wrong_key_binds_nobody(self, on_bad_record, tmp_path):
        corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS[:50], key="content"))
        with pytest.raises(MegatokError):
            run(corpus, tmp_path / "d", on_bad_record=on_bad_record)
        run(corpus, tmp_path / "d", json_keys=["content"])
        assert byte_texts(tmp_path / "d") == TEXTS[:50]
        assert list(tmp_path.glob("d/parts/*_text_document*")) == []


@pytest.mark.parametrize("others", [0, 100])
def test_a_raised_limit_brings_in_the_record_that_it_kept_out(others, tmp_path):
    texts = [*TEXTS[:others], "long" * 500, *TEXTS[:others]]
    corpus = write(tmp_path / "in.jsonl", jsonl(texts))
    with nullcontext() if others else pytest.raises(MegatokError, match="All 1 records are bad"):
        run(corpus, tmp_path / "d", on_bad_record="skip", max_document_bytes=1000)
    before = stamps(tmp_path / "d") if others else {}
    summary = run(corpus, tmp_path / "d", on_bad_record="skip")
    assert (summary.made_parts, summary.skipped_file) == (1, None)
    assert byte_texts(tmp_path / "d") == texts
    assert before.items() < stamps(tmp_path / "d").items()


def test_a_damaged_manifest_in_an_unfinished_folder_is_made_again(corpus, tmp_path):
    run(corpus, tmp_path / "d", shard=(0, 2))
    write(min(tmp_path.glob("d/parts/*.json")), "")
    run(corpus, tmp_path / "d")
    assert byte_texts(tmp_path / "d") == TEXTS


def test_whoever_asks_for_the_reference_gets_none_of_an_engines_unfinished_work(corpus, tmp_path):
    assert run(corpus, tmp_path / "d", shard=(0, 2)).engine == "numpy"
    summary = run(corpus, tmp_path / "d", engine="reference")
    assert (summary.resumed_records, summary.manifests[0].engine) == (0, "reference")


def test_the_command_says_what_is_left_to_other_shards(corpus, tmp_path, capsys):
    command = ["preprocess", "--input", str(corpus), "--output-dir", str(tmp_path / "d")]
    command += ["--tokenizer-type", "ByteLevelTokenizer", "--part-bytes", "1M", "--workers", "1"]
    assert main([*command, "--shard", "1/2"]) == 0
    assert "other shards have 1 part(s) to make" in capsys.readouterr().out
    assert main([*command, "--shard", "0/2"]) == 0
    assert "300 written" in capsys.readouterr().out
