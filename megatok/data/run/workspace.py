"""The folder where unfinished output lives: locked, checkpointed, and published only when whole."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from megatok.data.reading.sources import WORK_SUFFIX
from megatok.data.store.indexed import IndexedWriter, Prefix, Spool, file_of
from megatok.errors import FileError, RunError
from megatok.files import write_atomically

CHECKPOINT_SECONDS = 0.5
_LOCK_SECONDS = 2  # the workers of a run that was killed may hold the lock a moment longer
_LOCK, _CHECKPOINT, _MOVES = "lock", "checkpoint.json", "moves.json"


class _Checkpoint(msgspec.Struct):
    job: str
    marks: dict[str, tuple[int, str]]
    state: Any


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._job = ""
        self._spools: dict[str, Spool] = {}
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._saved_at = 0.0

    def peek(self, job: str) -> Any:
        """The state that this same job left, or None."""
        checkpoint = self._read_checkpoint()
        return checkpoint.state if checkpoint and checkpoint.job == job else None

    def holds_work(self) -> bool:
        return (self.folder / _CHECKPOINT).exists()

    def resume(self) -> bool:
        """Take up the checkpoint's files, if they still hold what it says."""
        checkpoint = self._read_checkpoint()
        assert checkpoint
        self._job = checkpoint.job
        for name, mark in checkpoint.marks.items():
            self._spools[name] = Spool(self.folder / name, mark)
        return all(self._spools[name].mark() == mark for name, mark in checkpoint.marks.items())

    def start(self, job: str) -> None:
        """Begin afresh. Whatever another job left is removed."""
        self.close()
        self._job = job
        (self.folder / _CHECKPOINT).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                path.unlink()

    def spool(self, name: str) -> Spool:
        if name not in self._spools:
            self._spools[name] = Spool(self.folder / name)
        return self._spools[name]

    def writer(self, name: str, dtype: Any) -> IndexedWriter:
        spools = {part: self.spool(f"{name}.{part}.part") for part in IndexedWriter.SPOOLS}
        return IndexedWriter(dtype, spools)

    def checkpoint(self, state: object, *, now: bool = False) -> None:
        """Note `state` and the spools' ends. The disk catches up while the run goes on."""
        is_due = time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        if not now and not (is_due and (self._saving is None or self._saving.done())):
            return
        self._wait()
        marks = {name: spool.mark() for name, spool in self._spools.items()}
        content = msgspec.json.encode(_Checkpoint(self._job, marks, state))
        self._saving = self._saver.submit(self._save, _CHECKPOINT, content)
        self._saved_at = time.monotonic()

    def publish(self, files: Mapping[Path, Spool | None]) -> None:
        """Give the spools their names, and remove the files that map to None.

        Several renames cannot be one step. So they are written down first, and if the process
        dies among them, the next run on this prefix completes them.
        """
        self._wait()
        for spool in self._spools.values():
            spool.file.flush()
        moves = {path.name: spool and spool.path.name for path, spool in files.items()}
        self._save(_MOVES, msgspec.json.encode(moves))
        self.complete_moves()

    def complete_moves(self) -> None:
        if not (self.folder / _MOVES).exists():
            return
        moves: dict[str, str | None] = msgspec.json.decode((self.folder / _MOVES).read_bytes())
        due = {
            self.folder.parent / name: source and self.folder / source
            for name, source in moves.items()
            if source is None or (self.folder / source).exists()
        }
        # Without its .idx no dataset looks finished, so old ones go first and new ones come last.
        for target, source in due.items():
            if not source or target.suffix == ".idx":
                target.unlink(missing_ok=True)
        for target in sorted(due, key=lambda target: target.suffix == ".idx"):
            if source := due[target]:
                Path(source).replace(target)
        self.start("")

    def close(self) -> None:
        with suppress(OSError, FileError):  # if the disk is full, the error under way says so
            self._wait()
        for spool in self._spools.values():
            with suppress(OSError):
                spool.file.close()
        self._spools.clear()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(self, name: str, content: bytes) -> None:
        for spool in list(self._spools.values()):
            os.fsync(spool.file.fileno())
            if sys.platform == "linux":  # or terabytes of output would churn through the page cache
                os.posix_fadvise(spool.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with write_atomically(self.folder / name) as file:
            file.write(content)

    def _read_checkpoint(self) -> _Checkpoint | None:
        try:
            return msgspec.json.decode((self.folder / _CHECKPOINT).read_bytes(), type=_Checkpoint)
        except (FileNotFoundError, ValueError):
            return None


@contextmanager
def workspace_for(prefix: Prefix) -> Iterator[Workspace]:
    """The workspace of an output prefix. It stays behind only if it holds work to resume."""
    folder = file_of(prefix, WORK_SUFFIX)
    workspace = Workspace(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK, timeout=_LOCK_SECONDS):
            try:
                workspace.complete_moves()
                yield workspace
            finally:
                workspace.close()
                if not workspace.holds_work() and not (folder / _MOVES).exists():
                    shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        raise RunError(
            f"Another run is writing to {prefix}. Wait for it, or choose another output prefix."
        ) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(
            f"Cannot write under {prefix}: {error.strerror}. Once there is room and access, "
            "the same command goes on from where it got to."
        ) from error
