"""The `opspec` command."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opspec._dispatch import registry
from opspec_conformance._bench import driver
from opspec_conformance._cases.suite import NoCases
from opspec_conformance._cli import bench as _bench
from opspec_conformance._cli import listings, scaffold
from opspec_conformance._cli.terminal import FAILED, WRONG_USAGE, long_run, usage
from opspec_conformance._report import files, text
from opspec_conformance._report.report import Report
from opspec_conformance._runner import runner, scenario_runner
from opspec_conformance._runner.expectations import as_expect_file
from opspec_conformance._runner.processes import Lane, cores, lanes
from opspec_conformance._runner.selection import Selection
from opspec_conformance._runner.worker import Survey

app = typer.Typer(
    help="Test kernels against the contracts of their operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


@app.command()
def conform(
    backends: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BACKEND | FILE.py:NAME]...", help="By default, all installed backends."
        ),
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
    framework: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For FILE.py:NAME. By default, the one it imports."),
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
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="The same, for CI.")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, as one page.")
    ] = None,
) -> None:
    """Judge backends' kernels.

    Exits with 0 if all conform, 1 if something does not, and 2 for wrong usage or if nothing ran.
    """
    with usage():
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
            framework,
        )
        paths = {"json": json, "junit": junit, "html": html, "write-expect": write_expect}
        files.check_writable({f"--{flag}": path for flag, path in paths.items()})
    with long_run() as progress:
        if selection.variants is None:
            workers = jobs or min(len(case or range(8)), _default_jobs())
            found, is_reporter = runner.conform(selection, workers, timeout, progress), True
        else:
            found, is_reporter = scenario_runner.conform(selection, timeout, progress)
    if is_reporter:  # A launcher would end rank 0 before its report, if another rank failed first.
        raise typer.Exit(_deliver(found, paths))


def _default_jobs() -> int:
    return min(8, cores())


def _deliver(found: Report, paths: Mapping[str, Path | None]) -> int:
    """Print and write the report, and return the exit status."""
    formats: dict[str, Callable[[], str]] = {
        "json": found.to_json,
        "junit": found.to_junit,
        "html": found.to_html,
        "write-expect": lambda: as_expect_file(found.results),
    }
    try:
        _print(found)
    finally:  # A closed pipe must not cost the files, nor a full disk the printed report.
        with usage():
            for name, path in paths.items():
                if path is not None:
                    files.write_whole(f"--{name}", path, formats[name]())
    return 0 if found.ok else FAILED if found.ran else WRONG_USAGE


def _print(found: Report) -> None:
    console = Console()
    if details := found.details():
        typer.echo(details + "\n")
    if found.results:
        console.print(listings.outcomes(found.results), "")
    console.print(found.summary(), style="bold green" if found.ok else "bold red", highlight=False)


app.command()(_bench.bench)


@app.command()
def report(
    device: Annotated[str, typer.Argument(metavar="DEVICE", help="A kind, such as cuda.")],
    backend: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this backend. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="By default, opspec-report-DEVICE.")
    ] = None,
    minutes: Annotated[
        float,
        typer.Option(min=0, metavar="N", help="For the benchmarks. None starts later than this."),
    ] = 7,
) -> None:
    """Judge and time every kernel on a device, and write all the reports to a folder."""
    folder = out or Path(f"opspec-report-{device}")
    paths = {name: folder / f"conformance.{name}" for name in ("json", "html")}
    with usage():
        selection = Selection(backend or [], (), (), device, (), "standard", 0, None)
        files.make_folder("--out", folder)
        files.check_writable({f"--out ({name})": path for name, path in paths.items()})
    with long_run() as progress:
        found = runner.conform(selection, _default_jobs(), 60, progress)
    if not found.ran:
        with suppress(OSError):
            folder.rmdir()
        raise typer.Exit(_deliver(found, {}))
    status = _deliver(found, paths)
    deadline = time.monotonic() + 60 * minutes
    dtypes = ["float32"] if device == "cpu" else ["bfloat16", "float32"]
    with long_run() as progress:
        summary = driver.bench(
            driver.Programme(backend or [], dtypes=dtypes, device=device), progress, deadline
        )
    is_wrong = _bench.deliver(summary, folder / "bench.json", folder / "bench.svg") == FAILED
    status = FAILED if is_wrong else status
    typer.echo(f"The reports are in {text.printable(str(folder))}.")
    raise typer.Exit(status)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call the backend.")],
    framework: Annotated[
        str, typer.Option(metavar="numpy|torch|tf|paddle", help="Whose arrays its kernels take.")
    ] = "numpy",
) -> None:
    """Start a plugin in ./opspec-NAME."""
    with usage():
        folder = scaffold.create(name, framework, Path())
    typer.echo(
        f'Wrote {folder}. Next:\n\n  pip install -e "./{folder}[test]"\n  opspec conform {name}'
    )


@app.command("list")
def list_() -> None:
    """List the operators, scenarios, workloads and installed backends."""

    async def survey(lane: Lane) -> dict[str, Survey]:
        names = dict.fromkeys([*registry.backends(), *registry.failures()])
        return {name: await lane.survey(name) for name in names}

    with lanes(1) as (lane,):  # A worker keeps the frameworks' noise, and any crash, to itself.
        backends = listings.backends(asyncio.run(survey(lane)))
    for table in (listings.operators(), listings.scenarios(), listings.workloads()):
        Console().print(table, "")
    Console().print(backends)


@app.command()
def show(op: Annotated[str, typer.Argument(metavar="OP")]) -> None:
    """Print an operator's contract, and the factors of its cases."""
    with usage():
        contract = registry.contract(op)
    typer.echo(f"{text.signature(contract)}\n\n{text.printable(contract.doc)}\n")
    with suppress(NoCases):
        Console().print(listings.factors(contract))
