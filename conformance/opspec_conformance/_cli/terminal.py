"""What the commands share: exit statuses, usage errors and the progress bar."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opspec_conformance._report import text
from opspec_conformance._runner import runner

FAILED, WRONG_USAGE = 1, 2


@contextmanager
def usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        typer.echo(text.paragraph(f"Error: {error}"), err=True)
        raise typer.Exit(WRONG_USAGE) from None


@contextmanager
def long_run() -> Iterator[runner.Progress]:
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
            task, description=text.printable(doing), completed=done, total=total
        )
