"""Real processes, killed in every way, resume and end with the same bytes."""

import errno
import fcntl
import gzip
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import IndexedReader, MotionSamples, preprocess
from megatok.data.run import worker
from megatok.data.run.joining import Joiner
from megatok.data.store.merge import merge
from megatok.tools.cli import main
from megatok.tools.progress import progress_display
from tests.corpora import byte_texts, jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

TEXTS = sentences(2400)


class Command:
    """A run of the command in a child process, on a corpus of over 50 parts."""

    def __init__(self, folder, flag):
        self.folder, self.output, self.is_folder = folder, folder / "out/o", flag == "--output-dir"
        write(folder / "in/a.jsonl", jsonl([*TEXTS[:2000], None]))
        write(folder / "in/b.jsonl", jsonl(TEXTS[2000:]).encode("utf-16"))
        self.expected = megatron_pair(folder, tokenizer("bytes"), TEXTS, append_eod=True)
        self.flags = ["--input", f"{folder}/in", flag, str(self.output), "--append-eod"]
        self.flags += ["--tokenizer-type", "ByteLevelTokenizer", "--on-bad-record", "skip"]

    def start(self, *, pause=0.01, prepare=lambda: None):
        def child():
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.stdout = sys.stderr = (self.folder / "log").open("w", buffering=1)
            encode = worker.encode_batch
            worker.encode_batch = lambda *a: time.sleep(pause) or encode(*a)
            prepare()
            sys.exit(main(["preprocess", *self.flags, "--workers", "2"]))

        self.process = multiprocessing.get_context("fork").Process(target=child)
        self.process.start()

    def saved_parts(self):
        if self.is_folder:
            return len(list(self.output.glob("parts/*.idx")))
        finished = list(Path(f"{self.output}.partial").glob("parts/*.json"))
        return sum(not path.with_suffix(".bin").exists() for path in finished)

    def wait_for(self, parts):
        while self.saved_parts() < parts:
            assert self.process.is_alive(), self.log()
            time.sleep(0.005)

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
        merge([str(self.output)], str(self.folder / "whole"))
        assert pair(self.folder / "whole") == self.expected
        assert json.loads((self.folder / "whole.skipped").read_text())["line"] == 2001
        left = [*self.folder.glob("out/*.partial"), *self.folder.glob("out/o/parts/.*")]
        assert left == []


def command_for(flag, folder):
    command = Command(folder, flag)
    yield command
    command.process.kill()


@pytest.fixture(params=["--output-prefix", "--output-dir"])
def job(request, tmp_path, small_parts):
    yield from command_for(request.param, tmp_path)


@pytest.fixture
def one_file(tmp_path, small_parts):
    yield from command_for("--output-prefix", tmp_path)


def test_a_run_killed_at_twenty_random_moments(job):
    draw = random.Random(0)
    for parts in sorted(draw.sample(range(1, 35), 20)):
        job.start()
        job.wait_for(parts)
        time.sleep(draw.random() * 0.02)
        job.process.kill()
        assert job.end() == -signal.SIGKILL
        assert [*job.folder.glob("out/o_*"), *job.folder.glob("out/o/index.json")] == []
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
    job.wait_for(10)
    stop(job)
    assert job.end() == status
    assert "Traceback" not in job.log()
    saved = job.saved_parts()
    job.finish()
    if job.is_folder:
        assert f"this run made {job.saved_parts() - saved}\n" in job.log()
    else:  # a part holds at least ten of these texts
        assert (
            int(re.search(r"resumed +after (\d+) records", job.log().replace(",", ""))[1])
            > 10 * saved
        )


def test_a_run_that_cannot_write_resumes_once_there_is_room(one_file):
    one_file.start(prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    assert one_file.end() == 1
    assert "megatok: error: Cannot write" in one_file.log()
    one_file.finish()
    assert "resumed" in one_file.log()


def test_a_second_run_on_the_prefix_is_refused(one_file):
    one_file.start(pause=0.001)
    one_file.wait_for(1)
    os.kill(one_file.process.pid, signal.SIGSTOP)
    with pytest.raises(MegatokError, match="Another run is writing"):
        preprocess(one_file.folder / "in", one_file.output, tokenizer("bytes"))
    os.kill(one_file.process.pid, signal.SIGCONT)
    assert one_file.end() == 0
    assert pair(f"{one_file.output}_text_document") == one_file.expected


def test_a_killed_run_resumes_on_another_host_where_locks_do_not_work(one_file):
    def without_locks(host):
        def flock(*arguments):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

        fcntl.flock, socket.gethostname = flock, lambda: host

    one_file.start(prepare=lambda: without_locks("node1"))
    one_file.wait_for(5)
    one_file.process.kill()
    one_file.end()
    one_file.start(pause=0, prepare=lambda: without_locks("node2"))
    assert one_file.end() == 0, one_file.log()
    assert "resumed" in one_file.log()
    assert pair(f"{one_file.output}_text_document") == one_file.expected


@pytest.mark.parametrize("renames", [0, 1, 2, 3, 4])
def test_a_run_killed_while_publishing_leaves_no_mixed_dataset(renames, one_file):
    job = one_file
    job.flags += ["--part-bytes", "1M"]
    preprocess(write(job.folder / "old.jsonl", jsonl(["old"])), job.output, tokenizer("bytes"))

    def die_while_publishing():
        rename, left = Path.replace, iter(range(renames, -1, -1))

        def replace(source, target):
            if Path(target).parent == job.output.parent and next(left) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(source, target)

        Path.replace = replace

    job.start(pause=0, prepare=die_while_publishing)
    assert job.end() == -signal.SIGKILL
    assert not Path(f"{job.output}_text_document.idx").exists()
    with pytest.raises(MegatokError, match="line 1"):  # any later run completes it, even this one
        preprocess(write(job.folder / "bad.jsonl", "?"), job.output, tokenizer("bytes"))
    assert pair(f"{job.output}_text_document") == job.expected


class StopError(Exception):
    pass


def stop_after_two_parts(monkeypatch, **arguments):
    def stop(joiner, part):
        join(joiner, part)
        if next(count) == 2:
            deadline = time.monotonic() + 10
            while not any(arguments["output_prefix"].parent.glob("*.partial/parts/*.bin")):
                assert time.monotonic() < deadline, "no part is waiting"
                time.sleep(0.005)
            raise StopError

    join, count = Joiner.join, itertools.count(1)
    with monkeypatch.context() as patch, pytest.raises(StopError):
        patch.setattr(Joiner, "join", stop)
        preprocess(**arguments)
    return arguments


@pytest.fixture
def unfinished(tmp_path, small_parts, monkeypatch):
    """The arguments of a run that was stopped after two parts."""
    return stop_after_two_parts(
        monkeypatch,
        inputs=write(tmp_path / "in.jsonl", jsonl(TEXTS[:200])),
        output_prefix=tmp_path / "o",
        tokenizer=tokenizer("bytes"),
    )


def test_the_same_job_takes_up_its_work_with_any_number_of_workers(unfinished):
    summary = preprocess(**unfinished, workers=3)
    assert summary.resumed_records > 50
    assert byte_texts(summary.prefixes[0]) == TEXTS[:200]


def test_a_lone_archive_resumes_in_its_middle(tmp_path, small_parts, monkeypatch):
    corpus = write(tmp_path / "in.jsonl.gz", gzip.compress(jsonl(TEXTS[:600]).encode()))
    arguments = {"inputs": corpus, "output_prefix": tmp_path / "o", "tokenizer": tokenizer("bytes")}
    summary = preprocess(**stop_after_two_parts(monkeypatch, **arguments))
    assert 0 < summary.resumed_records < 600
    assert byte_texts(summary.prefixes[0]) == TEXTS[:600]


@pytest.mark.parametrize("change", ["append_eod", "tokenizer", "engine", "input"])
def test_work_left_by_another_job_is_never_used(change, unfinished, caplog):
    parsing = {"tokenizer_type": "ByteLevelTokenizer", "special_tokens_in_text": "parse"}
    options = {"append_eod": True, "tokenizer": build_tokenizer(parsing), "engine": "reference"}
    if change in options:
        unfinished[change] = options[change]
    else:  # the same size and modification time, as rsync would leave it
        corpus, before = unfinished["inputs"], unfinished["inputs"].stat()
        write(corpus, corpus.read_bytes().replace(b"river", b"rover"))
        os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))
    caplog.set_level("INFO", "megatok")
    assert preprocess(**unfinished).resumed_records == 0
    assert "Starting afresh" in caplog.text


def test_motion_samples_made_with_another_chat_template_are_not_used(
    tmp_path, small_parts, monkeypatch
):
    def speaking(name):
        template = "{% for m in messages %}" + name + " {{ m.role }}: {{ m.content }}\n{% endfor %}"
        options = {"tokenizer_type": "MotionTokenizer", "motion_codebook_size": 4}
        return build_tokenizer(
            options | {"tokenizer_model": tmp_path / "base", "chat_template": template}
        )

    tokenizer("bytes").save_pretrained(tmp_path / "base")
    arguments = {
        "inputs": write(tmp_path / "in.jsonl", '{"word": "wave", "motion_tokens": [1, 2]}\n' * 300),
        "output_prefix": tmp_path / "o",
        "samples": MotionSamples(tasks=["t2m"]),
    }
    stop_after_two_parts(monkeypatch, tokenizer=speaking("A"), **arguments)
    summary = preprocess(tokenizer=speaking("B"), **arguments)
    assert summary.resumed_records == 0
    assert len({tuple(row) for row in IndexedReader(summary.prefixes[0])}) == 1


@pytest.mark.parametrize(
    "pattern",
    [
        "job.json",
        *(f"*.{kind}.spool" for kind in ("bin", "lengths", "boundaries", "sources", "table")),
        *(f"parts/*.{kind}" for kind in ("bin", "idx", "json", "sources")),
    ],
)
def test_work_with_a_flipped_bit_is_redone(pattern, unfinished, tmp_path):
    damaged = list((tmp_path / "o.partial").glob(pattern))
    assert damaged
    for path in damaged:
        content = bytearray(path.read_bytes())
        content[-4] ^= 1
        write(path, bytes(content))
    (prefix,) = preprocess(**unfinished).prefixes
    assert byte_texts(prefix) == TEXTS[:200]
    assert [IndexedReader(prefix).source(at).number for at in range(200)] == list(range(1, 201))


def test_a_joined_part_takes_no_room_twice(unfinished, tmp_path):
    joined = min(tmp_path.glob("o.partial/parts/*.json"))
    assert list(joined.parent.glob(f"{joined.stem}.*")) == [joined]


@pytest.mark.parametrize("count", ["records", "written", "documents", "sequences", "tokens"])
def test_a_wrong_count_in_a_joined_part_is_not_believed(count, unfinished, tmp_path):
    path = min(tmp_path.glob("o.partial/parts/*.json"))
    manifest = json.loads(path.read_text())
    manifest["counts"][count] += 1
    write(path, json.dumps(manifest))
    counts = preprocess(**unfinished).manifests[0].counts
    assert (counts.records, counts.written, counts.documents, counts.sequences) == (200,) * 4


@pytest.mark.parametrize("kind", ["bin", "lengths", "boundaries", "sources", "table"])
def test_a_power_cut_costs_only_the_parts_that_the_disk_had_not_got(kind, unfinished, tmp_path):
    (joined,) = tmp_path.glob(f"o.partial/*.{kind}.spool")
    write(joined, joined.read_bytes()[:-10])
    summary = preprocess(**unfinished)
    assert summary.resumed_records > 10
    assert byte_texts(summary.prefixes[0]) == TEXTS[:200]


def test_an_empty_list_of_moves_is_no_obstacle(unfinished, tmp_path):
    write(tmp_path / "o.partial/moves.json", "")
    assert byte_texts(preprocess(**unfinished).prefixes[0]) == TEXTS[:200]


def test_a_users_folder_with_the_name_of_the_workspace_is_left_alone(tmp_path):
    corpus = write(tmp_path / "web.partial/in.jsonl", jsonl(["mine"]))
    with pytest.raises(MegatokError, match=r"web\.partial .* Move it away"):
        preprocess(corpus, tmp_path / "web", tokenizer("bytes"))
    assert list(corpus.parent.iterdir()) == [corpus]


def test_work_that_cannot_be_resumed_is_not_left_behind(tmp_path, small_parts, monkeypatch):
    piped = io.BytesIO(jsonl([*TEXTS[:100], None]).encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    with pytest.raises(MegatokError, match="standard input, line 101"):
        preprocess("-", tmp_path / "o", tokenizer("bytes"))
    assert list(tmp_path.iterdir()) == []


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
