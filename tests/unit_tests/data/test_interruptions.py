"""Real processes, killed in every way, resume and end with the same bytes."""

import io
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import preprocess
from megatok.data.run import workspace
from megatok.tools.cli import main
from megatok.tools.progress import progress_display
from tests.corpora import byte_texts, jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

TEXTS = sentences(3000)


class Job:
    """A run of the command in a child process, on a corpus of some 700 pieces."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "out/o"
        half = len(TEXTS) // 2
        write(folder / "in/a.jsonl", jsonl([*TEXTS[:half], None]))
        write(folder / "in/b.jsonl", jsonl(TEXTS[half:]).encode("utf-16"))
        self.expected = megatron_pair(folder, tokenizer("bytes"), TEXTS, append_eod=True)
        self.flags = [
            "--input",
            f"{folder}/in",
            "--output-prefix",
            str(self.prefix),
            "--append-eod",
        ]
        self.flags += ["--tokenizer-type", "ByteLevelTokenizer", "--on-bad-record", "skip"]

    def start(self, *, pause=0.003, prepare=lambda: None):
        def child():
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.stdout = sys.stderr = (self.folder / "log").open("w", buffering=1)
            checkpoint = workspace.Workspace.checkpoint
            workspace.CHECKPOINT_SECONDS = 0.01
            workspace.Workspace.checkpoint = lambda *a: (time.sleep(pause), checkpoint(*a))
            prepare()
            sys.exit(main(["preprocess", *self.flags, "--workers", "2"]))

        self.process = multiprocessing.get_context("fork").Process(target=child)
        self.process.start()

    def saved_records(self):
        try:
            content = Path(f"{self.prefix}.partial/checkpoint.json").read_text()
        except FileNotFoundError:
            return 0
        return json.loads(content)["state"]["place"]["records"]

    def wait_for(self, records):
        while self.saved_records() < records:
            assert self.process.is_alive(), self.log()
            time.sleep(0.002)

    def members(self):
        """The live processes of the job's own group."""
        found = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            try:
                state, _, group = path.read_text().rpartition(")")[2].split()[:3]
            except OSError:
                continue
            if int(group) == self.process.pid and state != "Z":
                found.append(int(path.parent.name))
        return found

    def end(self):
        self.process.join(60)
        deadline = time.monotonic() + 10
        while self.members():
            assert time.monotonic() < deadline, "a process was left behind"
            time.sleep(0.01)
        return self.process.exitcode

    def log(self):
        return (self.folder / "log").read_text()

    def finish(self):
        self.start(pause=0)
        assert self.end() == 0, self.log()
        assert pair(f"{self.prefix}_text_document") == self.expected
        assert len(Path(f"{self.prefix}_text_document.skipped").read_text().splitlines()) == 1
        assert not Path(f"{self.prefix}.partial").exists()


@pytest.fixture
def job(tmp_path, small_pieces):
    job = Job(tmp_path)
    yield job
    job.process.kill()


def test_a_run_killed_at_twenty_random_moments(job):
    draw = random.Random(0)
    for records in sorted(draw.sample(range(1, 2400), 20)):
        job.start()
        job.wait_for(records)
        time.sleep(draw.random() * 0.02)
        job.process.kill()
        assert job.end() == -signal.SIGKILL
        assert list(job.folder.glob("out/o_*")) == []
    job.finish()


def kill_a_worker(job):
    os.kill(next(pid for pid in job.members() if pid != job.process.pid), signal.SIGKILL)


STOPS = {
    "terminate": (lambda job: job.process.terminate(), 143),
    "scheduler": (lambda job: os.killpg(job.process.pid, signal.SIGTERM), 143),
    "ctrl-c": (lambda job: os.killpg(job.process.pid, signal.SIGINT), 130),
    "dead worker": (kill_a_worker, 1),
}


@pytest.mark.parametrize("how", STOPS)
def test_a_stopped_run_resumes_where_it_was(how, job):
    stop, status = STOPS[how]
    job.start()
    job.wait_for(500)
    stop(job)
    assert job.end() == status
    assert "Traceback" not in job.log()
    reached = job.saved_records()
    job.finish()
    assert f"after {reached:,} records" in job.log()


def test_a_run_that_cannot_write_resumes_once_there_is_room(job):
    job.start(prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    assert job.end() == 1
    assert "megatok: error: Cannot write" in job.log()
    job.finish()
    assert "resumed" in job.log()


def test_a_second_run_on_the_prefix_is_refused(job):
    job.start()
    job.wait_for(1)
    os.kill(job.process.pid, signal.SIGSTOP)
    with pytest.raises(MegatokError, match="Another run is writing"):
        preprocess(job.folder / "in", job.prefix, tokenizer("bytes"))
    os.kill(job.process.pid, signal.SIGCONT)
    assert job.end() == 0
    assert pair(f"{job.prefix}_text_document") == job.expected


@pytest.mark.parametrize("renames", [0, 1, 2, 3])
def test_a_run_killed_while_publishing_leaves_no_mixed_dataset(renames, job):
    preprocess(write(job.folder / "old.jsonl", jsonl(["old"])), job.prefix, tokenizer("bytes"))

    def die_while_publishing():
        rename, left = Path.replace, iter(range(renames, -1, -1))

        def replace(source, target):
            if target.parent == job.prefix.parent and next(left) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(source, target)

        Path.replace = replace

    job.start(pause=0, prepare=die_while_publishing)
    assert job.end() == -signal.SIGKILL
    assert not Path(f"{job.prefix}_text_document.idx").exists()
    with pytest.raises(MegatokError, match="line 1"):  # any later run completes it, even this one
        preprocess(write(job.folder / "bad.jsonl", "?"), job.prefix, tokenizer("bytes"))
    assert pair(f"{job.prefix}_text_document") == job.expected


class StopError(Exception):
    pass


@pytest.fixture
def unfinished(tmp_path, small_pieces, monkeypatch):
    """The arguments of a run that was stopped half-way."""

    def stop(progress):
        if progress.records > 50:
            raise StopError

    save = workspace.Workspace.checkpoint
    monkeypatch.setattr(workspace.Workspace, "checkpoint", lambda *a: save(*a, now=True))
    corpus = write(tmp_path / "in.jsonl", jsonl(TEXTS[:100]))
    arguments = {"inputs": corpus, "output_prefix": tmp_path / "o", "tokenizer": tokenizer("bytes")}
    with pytest.raises(StopError):
        preprocess(**arguments, progress=stop)
    return arguments


def test_the_same_job_takes_up_its_work_with_any_number_of_workers(unfinished):
    summary = preprocess(**unfinished, workers=3)
    assert summary.resumed_records > 50
    assert byte_texts(summary.prefixes[0]) == TEXTS[:100]


@pytest.mark.parametrize("change", ["append_eod", "tokenizer", "engine", "input", "damage"])
def test_work_left_by_another_job_is_never_used(change, unfinished, tmp_path, caplog):
    parsing = {"tokenizer_type": "ByteLevelTokenizer", "special_tokens_in_text": "parse"}
    options = {"append_eod": True, "tokenizer": build_tokenizer(parsing), "engine": "reference"}
    if change in options:
        unfinished[change] = options[change]
    elif change == "input":  # the same size and modification time, as rsync would leave it
        corpus, before = unfinished["inputs"], unfinished["inputs"].stat()
        write(corpus, corpus.read_bytes().replace(b"river", b"rover"))
        os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        with (tmp_path / "o.partial/0.bin.part").open("r+b") as file:
            file.write(b"\xff")
    caplog.set_level("INFO", "megatok")
    assert preprocess(**unfinished).resumed_records == 0
    assert "Starting afresh" in caplog.text


def test_a_log_that_cannot_be_written_does_not_stop_the_run(tmp_path, monkeypatch):
    corpus = write(tmp_path / "in.jsonl", jsonl(["a"]))
    with io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True) as full:
        monkeypatch.setattr(sys, "stderr", full)
        with progress_display(log_interval=1) as progress:
            preprocess(corpus, tmp_path / "o", tokenizer("bytes"), progress=progress)
    assert byte_texts(tmp_path / "o_text_document") == ["a"]


def test_a_finished_output_survives_a_failed_run(tmp_path):
    tok = tokenizer("bytes")
    preprocess(write(tmp_path / "a.jsonl", jsonl(["good"])), tmp_path / "o", tok)
    with pytest.raises(MegatokError, match="line 2"):
        preprocess(write(tmp_path / "b.jsonl", jsonl(["new", None])), tmp_path / "o", tok)
    assert byte_texts(tmp_path / "o_text_document") == ["good"]


def test_an_input_that_grows_during_the_run_is_noticed(tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["a"]))
    with pytest.raises(MegatokError, match="changed during the run"):
        preprocess(
            corpus,
            tmp_path / "o",
            tokenizer("bytes"),
            progress=lambda _: write(corpus, jsonl("ab")),
        )
