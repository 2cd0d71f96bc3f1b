"""PREFIX.partial, where one-file output is written: locked, checkpointed, and published whole."""

import fcntl
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import xxhash

from megatok.data.store.folder import DatasetFolder
from megatok.data.store.names import PARTS_FOLDER, WORK_SUFFIX
from megatok.data.store.staging import SPOOL_SUFFIX, Files, Mark, Staging, in_order, writing_to
from megatok.errors import FileError, RunError
from megatok.io import storage
from megatok.io.urls import is_remote, without_secrets

logger = logging.getLogger("megatok")

T = TypeVar("T")

MARKER = "megatok.lock"
"""Locked by the run, and the proof that the folder is ours."""
_OWNER, _JOB, _CHECKPOINT, _MOVES = "owner.json", "job.json", "checkpoint.json", "moves.json"
_LOCK_SECONDS = 2  # the workers of a run that was killed may hold the lock a moment longer


class _Sealed(msgspec.Struct):
    """With a checksum, since a flipped bit in a count would lose documents in silence."""

    xxh3_128: str
    content: msgspec.Raw


class _Checkpoint(msgspec.Struct):
    job: str
    marks: dict[str, Mark]
    state: Any


class Workspace(Staging):
    """`parts` holds the parts that wait to be joined."""

    def __init__(self, folder: Path, prefix: str) -> None:
        super().__init__(folder)
        self.parts = DatasetFolder(str(folder), durable=False)
        self._destination = storage.split(prefix)[0]
        self._job = ""
        # Where locks fail, or reach only one node, the later of two runs takes the folder over.
        self._owner = secrets.token_hex(8)
        self._save(_OWNER, self._owner)

    def peek(self, job: str) -> Any:
        """The state that this same job left, or None."""
        checkpoint = self._load(_CHECKPOINT, _Checkpoint)
        return checkpoint.state if checkpoint and checkpoint.job == job else None

    def holds_work(self) -> bool:
        has_parts = not all(storage.entries(str(self.folder / PARTS_FOLDER)).values())
        return has_parts or (self.folder / _CHECKPOINT).exists()

    def resume(self) -> bool:
        """Take up the checkpoint's files, if they still hold what it says."""
        checkpoint = self._load(_CHECKPOINT, _Checkpoint)
        if checkpoint is None:
            return False
        self._job = checkpoint.job
        return all(self.spool(name, mark).mark() == mark for name, mark in checkpoint.marks.items())

    def start(self, job: str) -> None:
        """Begin the output afresh. Only parts that this same job left are kept."""
        self._clear(keep_parts=self._load(_JOB, str) == job)
        self._job = job
        self._save(_JOB, job)

    def checkpoint(self, state: object) -> None:
        """Note `state` and the spools' ends, once the disk has them."""
        self.check_owned()
        for spool in self._spools.values():
            spool.sync()
        marks = {name: spool.mark() for name, spool in self._spools.items()}
        self._save(_CHECKPOINT, _Checkpoint(self._job, marks, state))

    def publish(self, files: Files) -> None:
        """Replace the output.

        Several moves cannot be one step. So they are written down first, and if the process dies
        among them, the next run on this prefix completes them.
        """
        self._settle(files)
        self.check_owned()
        moves = {storage.split(at)[1]: spool and spool.path.name for at, spool in files.items()}
        self._save(_MOVES, moves)
        self.complete_moves()

    def complete_moves(self) -> None:
        moves = self._load(_MOVES, dict[str, str | None])
        if moves is None:
            (self.folder / _MOVES).unlink(missing_ok=True)  # if damaged, the work is redone
            return
        due = {
            storage.join(self._destination, name): spool
            for name, spool in moves.items()
            if spool is None or (self.folder / spool).exists()
        }
        # Without its .idx no pair looks finished, so old ones go first and new ones come last.
        for target in reversed(in_order(due)):
            if due[target] is None or target.endswith(".idx"):
                storage.remove(target)
        for target in in_order(due):
            if spool := due[target]:
                storage.move(self.folder / spool, target)
        self._clear(keep_parts=False)

    def check_owned(self) -> None:
        if not self._is_owned():
            raise RunError(
                f"Another run has written to {self.folder} since this one started, so this one "
                "stops. Wait for it, or choose another output prefix."
            )

    def leave(self) -> None:
        """Remove the folder, unless it holds work to resume or files that are not ours."""
        self.close()
        if not self._is_owned() or self.holds_work() or (self.folder / _MOVES).exists():
            return
        self._clear(keep_parts=False)
        (self.folder / _OWNER).unlink()
        if [path.name for path in self.folder.iterdir()] == [MARKER]:
            (self.folder / MARKER).unlink()
            with suppress(OSError):  # NFS keeps an open file under another name, or a run has come
                self.folder.rmdir()

    def _is_owned(self) -> bool:
        return self._load(_OWNER, str) == self._owner

    def _clear(self, *, keep_parts: bool) -> None:
        self.close()
        for name in (_CHECKPOINT, _MOVES):
            (self.folder / name).unlink(missing_ok=True)
        # The hidden ones are notes that a kill interrupted.
        for path in [*self.folder.glob(f"*{SPOOL_SUFFIX}"), *self.folder.glob(".*.json.*")]:
            path.unlink()
        if not keep_parts:
            (self.folder / _JOB).unlink(missing_ok=True)
            shutil.rmtree(self.folder / PARTS_FOLDER, ignore_errors=True)

    def _save(self, name: str, value: object) -> None:
        content = msgspec.json.encode(value)
        sealed = _Sealed(xxhash.xxh3_128_hexdigest(content), msgspec.Raw(content))
        storage.write(str(self.folder / name), msgspec.json.encode(sealed))

    def _load(self, name: str, shape: type[T]) -> T | None:
        """None if the note is absent or damaged."""
        with suppress(FileNotFoundError, ValueError):
            sealed = msgspec.json.decode((self.folder / name).read_bytes(), type=_Sealed)
            if xxhash.xxh3_128_hexdigest(sealed.content) == sealed.xxh3_128:
                return msgspec.json.decode(sealed.content, type=shape)
        return None


@contextmanager
def workspace_for(prefix: str) -> Iterator[Workspace]:
    """The workspace of an output prefix. That of a URL lies in the local temporary folder."""
    folder = storage.local_stand_in(prefix) if is_remote(prefix) else Path(prefix + WORK_SUFFIX)
    with writing_to(prefix), _locked(folder, prefix):
        workspace = Workspace(folder, prefix)
        try:
            workspace.complete_moves()
            yield workspace
        except (FileError, OSError):
            workspace.check_owned()  # the likelier cause
            raise
        finally:
            workspace.leave()


def _locked(folder: Path, prefix: str) -> BinaryIO:
    """The marker, open. The system drops its lock when it is closed or its holder dies."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        names = storage.entries(str(folder))
        if folder.is_file() or (names and MARKER not in names):
            raise FileError(
                f"{folder} is where unfinished work would go, but this release of megatok did not "
                "make it. Move it away, or choose another output prefix."
            )
        folder.mkdir(parents=True, exist_ok=True)
        marker = (folder / MARKER).open("ab")
        # A run that was just leaving has deleted the file that we waited for.
        if _try_lock(marker) and os.fstat(marker.fileno()).st_nlink:
            return marker
        marker.close()
        time.sleep(0.05)
    raise RunError(
        f"Another run is writing to {without_secrets(prefix)}. Wait for it, or choose another "
        "output prefix."
    )


def _try_lock(file: BinaryIO) -> bool:
    """filelock would fall back on a lock file, which outlives a run that is killed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        logger.warning(
            "This file system has no working locks (%s). Start only one run on this output: a "
            "second would stop the first.",
            error.strerror,
        )
    return True
