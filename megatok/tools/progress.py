"""Showing progress: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megatok.data.store.writer import Progress

_LINE_SECONDS, _BAR_SECONDS = 10, 0.1


@contextmanager
def progress_display(log_interval: int = 1000) -> Iterator[Callable[[Progress], None]]:
    """A log gets a line after `log_interval` records, but not more than one in ten seconds."""
    if sys.stderr.isatty():
        with _bar() as show:
            yield show
        return
    shown_at, shown_records = -float("inf"), 0

    def show_line(progress: Progress) -> None:
        nonlocal shown_at, shown_records
        is_due = time.monotonic() - shown_at >= _LINE_SECONDS
        if is_due and abs(progress.records - shown_records) >= log_interval:
            shown_at, shown_records = time.monotonic(), progress.records
            done, total, records = progress
            share = f" of {total / 1e6:,.1f} MB ({done / total:.0%})" if total else " MB"
            with suppress(OSError):  # a log that cannot be written must not end days of work
                print(f"megatok: {records:,} records, {done / 1e6:,.1f}{share}", file=sys.stderr)

    yield show_line


@contextmanager
def _bar() -> Iterator[Callable[[Progress], None]]:
    from rich import progress as columns
    from rich.console import Console

    bar = columns.Progress(
        columns.BarColumn(),
        columns.DownloadColumn(),
        columns.TransferSpeedColumn(),
        columns.TextColumn("{task.description}"),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # that is a thread, and workers are forked
        transient=True,
        redirect_stdout=False,
    )
    task, shown_at = bar.add_task("starting", total=None), 0.0

    def show(progress: Progress) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _BAR_SECONDS:
            shown_at = time.monotonic()
            done, total, records = progress
            label = f"{records:,} records"
            bar.update(task, completed=done, total=total, description=label, refresh=True)

    with bar:
        yield show
