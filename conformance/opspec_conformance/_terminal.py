"""What the commands share: exit statuses, usage errors and the progress bar."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opspec_conformance import _runner, _text

FAILED, WRONG_USAGE = 1, 2


@contextmanager
def usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        typer.echo(_text.paragraph(f"Error: {error}"), err=True)
        raise typer.Exit(WRONG_USAGE) from None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def long_run() -> Iterator[_runner.Progress]:
    """Show a progress bar on a terminal, and let SIGTERM unwind, so that workers are ended."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:<24}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
    )
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=_text.printable(doing), completed=done, total=total
        )
