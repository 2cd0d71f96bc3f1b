"""PREFIX.partial, where one-file output is written: locked, and published whole."""

import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from megatok.data.store.folder import DatasetFolder
from megatok.data.store.names import PARTS_FOLDER, WORK_SUFFIX
from megatok.data.store.staging import SPOOL_SUFFIX, Files, Staging, in_order, writing_to
from megatok.errors import FileError, RunError
from megatok.io import storage
from megatok.io.urls import is_remote, without_secrets

logger = logging.getLogger("megatok")

T = TypeVar("T")

MARKER = "megatok.lock"
"""Locked by the run, and the proof that the folder is ours."""
_OWNER, _JOB, _MOVES = "owner.json", "job.json", "moves.json"
_LOCK_SECONDS = 2  # the workers of a run that was killed may hold the lock a moment longer


class Workspace(Staging):
    """`parts` holds the parts that wait to be joined, and the small files of those that are."""

    def __init__(self, folder: Path, prefix: str) -> None:
        super().__init__(folder)
        self.parts = DatasetFolder(str(folder.absolute()), durable=False)
        self._destination = storage.split(prefix)[0]
        # Where locks fail, or reach only one node, the later of two runs takes the folder over.
        self._owner = secrets.token_hex(8)
        self._save(_OWNER, self._owner)

    @property
    def job(self) -> str | None:
        """The one whose work lies here."""
        return self._load(_JOB, str)

    def holds_work(self) -> bool:
        return not all(storage.entries(str(self.folder / PARTS_FOLDER)).values())

    def start(self, job: str) -> None:
        """Only what this same job left is kept."""
        if self.job != job:
            self.clear()
            self._save(_JOB, job)

    def clear(self) -> None:
        self.close()
        # The hidden ones are notes that a kill interrupted. Release 0.1 kept checkpoints.
        for pattern in (_MOVES, _JOB, f"*{SPOOL_SUFFIX}", ".*.json.*", "checkpoint.json"):
            for path in self.folder.glob(pattern):
                path.unlink()
        shutil.rmtree(self.folder / PARTS_FOLDER, ignore_errors=True)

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
        if not moves:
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
        self.clear()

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
        self.clear()
        (self.folder / _OWNER).unlink()
        if [path.name for path in self.folder.iterdir()] == [MARKER]:
            (self.folder / MARKER).unlink()
            with suppress(OSError):  # NFS keeps an open file under another name, or a run has come
                self.folder.rmdir()

    def _is_owned(self) -> bool:
        return self._load(_OWNER, str) == self._owner

    def _save(self, name: str, value: object) -> None:
        storage.write(str(self.folder / name), msgspec.json.encode(value))

    def _load(self, name: str, shape: type[T]) -> T | None:
        """None if the note is absent or damaged."""
        with suppress(FileNotFoundError, ValueError):
            return msgspec.json.decode((self.folder / name).read_bytes(), type=shape)
        return None


@contextmanager
def workspace_for(prefix: str) -> Iterator[Workspace]:
    """The workspace of an output prefix. That of a URL lies in the local temporary folder."""
    folder = storage.upload_folder(prefix) if is_remote(prefix) else Path(prefix + WORK_SUFFIX)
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


@contextmanager
def _locked(folder: Path, prefix: str) -> Iterator[None]:
    from filelock import FileLock, Timeout  # which readers of datasets need not wait for

    names = storage.entries(str(folder))
    if folder.is_file() or (names and MARKER not in names):
        raise FileError(
            f"{folder} is where unfinished work would go, but this release of megatok did not "
            "make it. Move it away, or choose another output prefix."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    # The system drops this lock when its holder dies. The fallback's would outlive a kill.
    lock = FileLock(folder / MARKER, timeout=_LOCK_SECONDS, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(
            f"Another run is writing to {without_secrets(prefix)}. Wait for it, or choose another "
            "output prefix."
        ) from None
    except OSError as error:
        logger.warning(
            "This file system has no working locks (%s). Start only one run on this output: a "
            "second would stop the first.",
            error.strerror,
        )
    try:
        yield
    finally:
        lock.release()
