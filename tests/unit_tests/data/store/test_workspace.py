"""PREFIX.partial: what it resumes, what it deletes, and how it keeps two runs apart."""

import errno
import fcntl
from pathlib import Path

import numpy as np
import pytest

from megatok.data import IndexedReader
from megatok.data.store import workspace
from megatok.data.store.indexed import Documents
from megatok.data.store.workspace import workspace_for
from megatok.data.store.writer import PairWriter
from megatok.errors import FileError, RunError
from megatok.io import storage
from tests.corpora import write
from tests.stored_data import overwrite, rows

DTYPE = np.dtype(np.uint16)


def add(work, *ids):
    writer = PairWriter(work, "text", DTYPE)
    lengths, sizes = np.array([len(ids)], np.int32), np.ones(1, np.int64)
    writer.add(Documents(np.array(ids, DTYPE), lengths, sizes), None)
    return writer


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "web")


@pytest.fixture
def interrupted(prefix):
    """The folder of a run that had made a part."""
    with workspace_for(prefix) as work:
        work.start("job")
        add(work, 1, 2)
        write(work.folder / "parts/part-00000_text.bin", "")
    return Path(f"{prefix}.partial")


def test_a_run_keeps_only_its_own_jobs_work_and_leaves_nothing_behind(prefix, interrupted):
    write(interrupted / "checkpoint.json", "of release 0.1")
    with workspace_for(prefix) as work:
        work.start("job")
        assert work.holds_work()
        work.start("another job")
        assert not work.holds_work()
        work.publish(add(work, 4).finish(prefix, None))
    assert rows(IndexedReader(prefix)) == [[4]]
    assert not interrupted.exists()


def test_no_flipped_bit_in_a_note_is_believed(prefix, interrupted):
    file = interrupted / "job.json"
    content = file.read_bytes()
    with workspace_for(prefix) as work:
        assert work.job == "job"
        for position in range(len(content)):
            damaged = bytearray(content)
            damaged[position] ^= 1 << position % 8
            overwrite(file, 0, damaged)
            assert work.job != "job"


@pytest.mark.parametrize("content", [b"", b"{}", b"[1]", b"\xff"])
def test_a_damaged_list_of_moves_is_dropped(content, prefix, interrupted):
    write(interrupted / "moves.json", content)
    with workspace_for(prefix) as work:
        work.start("job")
        work.publish(add(work, 5).finish(prefix, None))
    assert rows(IndexedReader(prefix)) == [[5]]


def test_a_users_folder_of_that_name_is_refused_and_kept(prefix):
    own = write(Path(f"{prefix}.partial/data.jsonl"), "mine")
    with pytest.raises(FileError, match="did not make it"), workspace_for(prefix):
        pass
    assert list(own.parent.iterdir()) == [own]


def test_a_users_file_in_our_folder_is_kept(prefix, interrupted):
    own = write(interrupted / "notes.txt", "mine")
    for _ in range(2):
        with workspace_for(prefix) as work:
            work.start("job")
            work.publish(add(work, 5).finish(prefix, None))
    assert own.read_text() == "mine"


def test_a_second_run_is_refused(prefix, monkeypatch):
    monkeypatch.setattr(workspace, "_LOCK_SECONDS", 0.01)
    with workspace_for(prefix), pytest.raises(RunError, match="Another run is writing"):
        workspace_for(prefix).__enter__()


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)


def test_without_locks_a_run_resumes(no_locks, prefix, interrupted, caplog):
    with workspace_for(prefix) as work:
        assert (work.job, work.holds_work()) == ("job", True)
    assert "no working locks" in caplog.text


@pytest.mark.parametrize("rival", ["job", "other"])
def test_without_locks_two_runs_never_publish_a_mixture(rival, no_locks, prefix, interrupted):
    with pytest.raises(RunError, match="Another run has written"), workspace_for(prefix) as first:
        first.start("job")
        with workspace_for(prefix) as second:
            second.start(rival)
        first.publish(add(first, 4).finish(prefix, None))
    assert not Path(f"{prefix}.idx").exists()


def test_without_locks_the_later_run_notices_what_the_first_wrote(no_locks, prefix, interrupted):
    with workspace_for(prefix) as first, workspace_for(prefix) as second:
        later = add(second, 4)
        add(first, 8, 9)
        first.close()
        with pytest.raises(RunError, match="Another run has written"):
            second.publish(later.finish(prefix, None))


@pytest.mark.parametrize("moved", [0, 1])
@pytest.mark.parametrize("place", ["{}", "memory:/{}"])
def test_moves_that_were_cut_short_are_completed(place, moved, prefix, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    prefix, move, left = place.format(prefix), storage.move, iter(range(moved, -1, -1))
    with workspace_for(prefix) as work:
        work.publish(add(work, 1).finish(prefix, None))

    def move_or_fail(local, location):
        if next(left) == 0:
            raise FileError("The line went dead.")
        move(local, location)

    with monkeypatch.context() as patch, pytest.raises(FileError), workspace_for(prefix) as work:
        patch.setattr(storage, "move", move_or_fail)
        work.publish(add(work, 2).finish(prefix, None))
    assert not storage.exists(f"{prefix}.idx")
    with workspace_for(prefix):
        assert rows(IndexedReader(prefix)) == [[2]]
