"""What every command uses: option types, usage errors, the progress bar and the output."""

import secrets
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opspec_conformance._bench.summary import Summary
from opspec_conformance._cli import outcomes
from opspec_conformance._report import files, text
from opspec_conformance._report.report import Report
from opspec_conformance._results import by_subject
from opspec_conformance._runner import runner
from opspec_conformance._runner.expectations import as_expect_file

Names: TypeAlias = list[str] | None
File: TypeAlias = Path | None

FAILED, WRONG_USAGE = 1, 2
_MOST_UNTESTED = 4
"""With more kernels than this, no more gaps than this are listed."""
_WRITERS: dict[str, Callable[[Any], str]] = {
    "--json": lambda outcome: outcome.to_json(),
    "--junit": Report.to_junit,
    "--html": Report.to_html,
    "--write-expect": lambda report: as_expect_file(report.results),
    "--plot": Summary.to_svg,
}


def option(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **limits)


def parse_seed(seed: str) -> int:
    if seed == "random":
        return secrets.randbelow(2**31)
    if not seed.isdecimal():
        raise ValueError(f"--seed {seed}: give an integer from 0 up, or random.")
    return int(seed)


def refuse(flags: Mapping[str, Any], why: str) -> None:
    """Raise if any of these flags was given."""
    if given := [flag for flag, value in flags.items() if value]:
        raise ValueError(f"{given[0]} {why}. Leave it out.")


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
    label = TextColumn("{task.description:<24}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=text.printable(doing), completed=done, total=total
        )


def deliver(
    outcome: Report | Summary,
    paths: Mapping[str, File],
    verbose: bool = False,
    interruption: BaseException | None = None,
) -> int:
    """Print the outcome, write each flag's file, and return the exit status."""
    try:
        _print(outcome, verbose)
    finally:  # A closed pipe must not cost the files, nor a full disk the printed report.
        with usage():
            for flag, path in paths.items():
                # A part of the known failures must not replace them all.
                if path is not None and not (outcome.errors and flag == "--write-expect"):
                    files.write_whole(flag, path, _WRITERS[flag](outcome))
    if interruption:
        return 128 + (signal.SIGTERM if isinstance(interruption, SystemExit) else signal.SIGINT)
    return 0 if outcome.ok else FAILED if outcome.ran else WRONG_USAGE


def _print(outcome: Report | Summary, verbose: bool) -> None:
    console = Console()
    if isinstance(outcome, Summary):
        for part in outcome.parts():
            console.print(part)
        return
    kernels = 1 if verbose else len(by_subject(outcome.results))
    is_brief = kernels > outcomes.MOST_ROWS
    if details := outcome.details(_MOST_UNTESTED if kernels > _MOST_UNTESTED else None):
        typer.echo(details + "\n")
    if outcome.results:
        table = outcomes.by_backend if is_brief else outcomes.by_kernel
        console.print(table(outcome.results), "")
    style = "bold green" if outcome.ok else "bold red"
    console.print(outcome.summary(), style=style, highlight=False)
