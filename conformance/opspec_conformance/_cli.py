"""The `opspec` command."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opspec import _registry
from opspec_conformance import _runner, _tables, _text
from opspec_conformance._expectations import as_expect_file
from opspec_conformance._selection import Selection
from opspec_conformance._suite import NoCases
from opspec_conformance.scenarios import _driver

app = typer.Typer(
    help="Test kernels against the contracts of their operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

FAILED, WRONG_USAGE = 1, 2


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"opspec {version('opspec')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    logging.getLogger("opspec").disabled = True  # Each command reports broken plugins itself.


@contextmanager
def _usage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        typer.echo(_text.paragraph(f"Error: {error}"), err=True)
        raise typer.Exit(WRONG_USAGE) from None


@app.command()
def conform(
    backends: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BACKEND]...", help="By default, all that are installed."),
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this operator. Repeatable.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this dtype. Repeatable.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this kind of device.")
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case. Repeatable.")
    ] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|all", help="Compare whole runs, and no cases. Repeatable."),
    ] = None,
    level: Annotated[
        str, typer.Option(metavar="quick|standard|full", help="How many cases.")
    ] = "standard",
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="Changes the data of every case.")
    ] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=256, metavar="N", help="Workers. By default one a core, up to 8."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="For one case.")] = 60,
    expect: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Known failures and declines. Any change fails the run."),
    ] = None,
    write_expect: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="List this run's failures and declines here."),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report here.")
    ] = None,
) -> None:
    """Judge backends' kernels.

    Exits with 0 if all conform, 1 if something does not, and 2 for wrong usage or if nothing ran.
    """
    with _usage():
        selection = Selection(
            backends or [],
            op or [],
            dtype or [],
            device,
            case or [],
            level,
            seed,
            expect,
            scenario or [],
        )
        for flag, path in {"--json": json, "--write-expect": write_expect}.items():
            if path is not None:
                _check_writable(flag, path)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with _progress_bar() as progress:
        if selection.variants is None:
            workers = jobs or min(len(case or range(8)), 8, _cores())
            report, is_reporter = _runner.conform(selection, workers, timeout, progress), True
        else:
            report, is_reporter = _driver.conform(selection, timeout, progress)
    if not is_reporter:
        return  # A launcher would end rank 0 before its report, if another rank failed first.
    if json is not None:
        _write_whole(json, report.to_json())
    if write_expect is not None:
        _write_whole(write_expect, as_expect_file(report.results))
    console = Console()
    if details := report.details():
        typer.echo(details + "\n")
    if report.results:
        console.print(_tables.outcomes(report.results), "")
    console.print(
        report.summary(), style="bold green" if report.ok else "bold red", highlight=False
    )
    raise typer.Exit(0 if report.ok else FAILED if report.ran else WRONG_USAGE)


@app.command("list")
def list_() -> None:
    """List the operators, the scenarios and the installed backends."""
    Console().print(_tables.operators(), "", _tables.scenarios(), "", _tables.backends(), sep="\n")


@app.command()
def show(op: Annotated[str, typer.Argument(metavar="OP")]) -> None:
    """Print an operator's contract, and the factors of its cases."""
    with _usage():
        contract = _registry.contract(op)
    bare = [p.replace(annotation=p.empty) for p in contract.signature.parameters.values()]
    signature = contract.signature.replace(
        parameters=bare, return_annotation=contract.signature.empty
    )
    typer.echo(f"{_text.paragraph(f'{op}{signature}')}\n\n{_text.printable(contract.doc)}\n")
    with suppress(NoCases):
        Console().print(_tables.factors(contract))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _progress_bar() -> Iterator[_runner.Progress]:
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
            task, description=doing, completed=done, total=total
        )


def _check_writable(flag: str, path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{flag} {path} is a directory. Name a file.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(
            f"{flag} {path} cannot be written: {error.strerror}. Choose another folder."
        ) from None


def _write_whole(path: Path, text: str) -> None:
    """Leave the old file or the new one, never part of it."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
