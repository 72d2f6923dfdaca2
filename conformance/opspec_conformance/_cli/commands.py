"""The `opspec` command."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opspec._dispatch import registry
from opspec_conformance._bench import driver
from opspec_conformance._cases.suite import NoCases
from opspec_conformance._cli import listings, scaffold
from opspec_conformance._cli.against import AgainstFlags
from opspec_conformance._cli.terminal import (
    FAILED,
    File,
    Names,
    deliver,
    long_run,
    option,
    parse_seed,
    refuse,
    usage,
)
from opspec_conformance._inspection import as_npz, load_case, options_of
from opspec_conformance._report import files, text
from opspec_conformance._runner.case_runner import CaseRunner
from opspec_conformance._runner.kernel_runner import survey
from opspec_conformance._runner.processes import WorkerProcess, cores
from opspec_conformance._runner.scenario_runner import ScenarioRunner
from opspec_conformance._runner.selection import Selection
from opspec_conformance._runner.user_file import FileOptions
from opspec_conformance._search.driving import check_seconds

_DEFAULT_JOBS = min(8, cores())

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
        Names,
        typer.Argument(
            metavar="[BACKEND | FILE.py:NAME]...", help="By default, all installed backends."
        ),
    ] = None,
    op: Annotated[Names, option("NAME", "Only this operator. Repeatable.")] = None,
    dtype: Annotated[Names, option("NAME", "Only this dtype. Repeatable.")] = None,
    device: Annotated[str | None, option("NAME", "Only this kind of device.")] = None,
    case: Annotated[Names, option("ID", "Only this case. Repeatable.")] = None,
    scenario: Annotated[
        Names, option("NAME|all", "Compare whole runs, and no cases. Repeatable.")
    ] = None,
    framework: Annotated[
        str | None, option("NAME", "For FILE.py:NAME. By default, the one it imports.")
    ] = None,
    level: Annotated[str, option("quick|standard|full", "How many cases.")] = "standard",
    seed: Annotated[str, option("N|random", "Changes the data of every case.")] = "0",
    search: Annotated[
        float, option("SECONDS", "Then look for failing inputs, and shrink each failure.")
    ] = 0,
    found: Annotated[
        File, option("FILE", "Keep what a search finds here. Its cases are run first.")
    ] = None,
    jobs: Annotated[
        int | None, option("N", "Workers. By default one a core, up to 8.", min=1, max=256)
    ] = None,
    timeout: Annotated[float, option("SECONDS", "For one case.", min=0.1)] = 60,
    expect: Annotated[
        File, option("FILE", "Known failures and declines. Any change fails the run.")
    ] = None,
    write_expect: Annotated[
        File, option("FILE", "List this run's failures and declines here.")
    ] = None,
    json: Annotated[File, option("FILE", "Write the report here.")] = None,
    junit: Annotated[File, option("FILE", "The same, for CI.")] = None,
    html: Annotated[File, option("FILE", "The same, as one page.")] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Close with a row for every kernel, and every gap.")
    ] = False,
    interpret: Annotated[
        bool, typer.Option("--interpret", help="Run Triton kernels on the CPU, at small sizes.")
    ] = False,
    against: Annotated[
        str | None,
        option("FILE.py:NAME", "Judge by this PyTorch reference, or by a folder of them."),
    ] = None,
    set_: Annotated[
        Names, typer.Option("--set", metavar="NAME=VALUE", help="With --against: a constant.")
    ] = None,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="With --against: scale its sizes down.")
    ] = False,
    keep: Annotated[
        Names, option("WHAT", "With --against: values, shapes, strides, an input or INPUT:AXIS.")
    ] = None,
    range_: Annotated[
        Names,
        typer.Option(
            "--range", metavar="INPUT=LOW,HIGH", help="With --against: an input's values."
        ),
    ] = None,
    overwrites: Annotated[
        Names, option("INPUT|cotangent", "What a file's kernel may destroy. Repeatable.")
    ] = None,
    precision: Annotated[
        str | None,
        option(
            "CLASS",
            "For a file: strict or relaxed. With --against, also fused, float16 or bfloat16.",
        ),
    ] = None,
    no_gradients: Annotated[
        bool, typer.Option("--no-gradients", help="For a file: only the forward pass.")
    ] = False,
    unrepeatable: Annotated[
        bool, typer.Option("--unrepeatable", help="With --against: its last bits may vary.")
    ] = False,
    max_elements: Annotated[
        int | None, option("N", "With --against: the most that it may hold at once.", min=1)
    ] = None,
) -> None:
    """Judge backends' kernels by their contracts, or a kernel by a reference of your own.

    Exits with 0 if all conform, 1 if something does not, and 2 for wrong usage or if nothing was
    judged.
    """
    paths = {"--json": json, "--junit": junit, "--html": html, "--write-expect": write_expect}
    flags = AgainstFlags(
        set_, shrink, keep, range_, overwrites, precision, no_gradients, unrepeatable, max_elements
    )
    with usage():
        number = parse_seed(seed)
        check_seconds("--search", search)
        files.check_writable(paths | {"--found": found})
        if against is not None:
            refuse({"--op": op, "--scenario": scenario}, "does not go with --against")
            options = flags.options(dtype or [], device, case or [], level, number)
            options = replace(options, search=search, found=found)
            judging = flags.runner(
                backends or [], against, options, framework, timeout, expect, interpret
            )
            with long_run() as progress:
                outcome = judging.run(progress)
            raise typer.Exit(deliver(outcome, paths, verbose, judging.interruption))
        refuse(
            flags._replace(overwrites=None, precision=None, no_gradients=False).by_name(),
            "needs --against",
        )
        selection = Selection(
            backends or [],
            ops=op or [],
            dtypes=dtype or [],
            device=device,
            case_ids=case or [],
            scenario_names=scenario or [],
            level=level,
            seed=number,
            expect=expect,
            file_options=FileOptions(
                framework=framework,
                precision=precision,
                no_gradients=no_gradients,
                overwrites=tuple(overwrites or ()),
            ),
            interpret=interpret,
            search=search,
            found=found,
            may_thin=not (expect or write_expect or found),  # Their files list cases.
        )
    with long_run() as progress:
        runner: CaseRunner | ScenarioRunner
        if selection.variants is None:
            workers = jobs or (
                min(len(case), _DEFAULT_JOBS) if case and not search else _DEFAULT_JOBS
            )
            runner = CaseRunner(selection, timeout, progress, workers)
        else:
            runner = ScenarioRunner(selection, timeout, progress)
        outcome = runner.run()
    if runner.should_report:
        raise typer.Exit(deliver(outcome, paths, verbose, runner.interruption))


@app.command()
def bench(
    backends: Annotated[
        Names, typer.Argument(metavar="[BACKEND]...", help="By default, all that are installed.")
    ] = None,
    work: Annotated[Names, option("NAME", "A workload from `opspec list`. Repeatable.")] = None,
    op: Annotated[Names, option("NAME", "An operator's workloads. Repeatable.")] = None,
    size: Annotated[
        Names, option("NAME=N", "Change a size, such as length=509. Repeatable.")
    ] = None,
    dtype: Annotated[Names, option("NAME", "By default float32. Repeatable.")] = None,
    device: Annotated[str, option("NAME", "The kind of device.")] = "cpu",
    rounds: Annotated[int | None, option("N", "By default, 3 to 25.", min=2, max=10_000)] = None,
    compiles: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Also time the peer compiled.")
    ] = True,
    json: Annotated[File, option("FILE", "Write the timings here.")] = None,
    plot: Annotated[File, option("FILE.svg", "Draw the ratios here.")] = None,
) -> None:
    """Time backends' kernels beside their framework's own. Each is checked first.

    Exits with 1 if a kernel's result is wrong, and 2 for wrong usage or if nothing ran.
    """
    with usage():
        named, works, ops, sizes, dtypes = (
            list(dict.fromkeys(given or ())) for given in (backends, work, op, size, dtype)
        )
        config = driver.BenchConfig(named, works, ops, sizes, dtypes, device, rounds, compiles)
        if plot is not None and plot.suffix.lower() != ".svg":
            raise ValueError(f"--plot {plot}: the plot is an SVG. Name it {plot.stem}.svg.")
        paths = {"--json": json, "--plot": plot}
        files.check_writable(paths)
    with long_run() as progress:
        summary = driver.bench(config, progress)
    raise typer.Exit(deliver(summary, paths))


@app.command()
def report(
    device: Annotated[str, typer.Argument(metavar="DEVICE", help="A kind, such as cuda.")],
    backend: Annotated[Names, option("NAME", "Only this backend. Repeatable.")] = None,
    out: Annotated[File, option("FOLDER", "By default, opspec-report-DEVICE.")] = None,
    minutes: Annotated[
        float, option("N", "For the benchmarks. None starts later than this.", min=0)
    ] = 7,
) -> None:
    """Judge and time every kernel on a device, and write all the reports to a folder."""
    folder = out or Path(f"opspec-report-{device}")
    paths = {f"--{kind}": folder / f"conformance.{kind}" for kind in ("json", "html")}
    with usage():
        selection = Selection(backend or [], device=device, may_thin=True)
        files.make_folder("--out", folder)
        files.check_writable({f"--out ({flag[2:]})": path for flag, path in paths.items()})
    with long_run() as progress:
        runner = CaseRunner(selection, 60, progress, _DEFAULT_JOBS)
        found = runner.run()
    if runner.interruption:
        raise typer.Exit(deliver(found, paths, interruption=runner.interruption))
    if not found.ran:
        with suppress(OSError):
            folder.rmdir()
        raise typer.Exit(deliver(found, {}))
    status = deliver(found, paths)
    dtypes = ["float32"] if device == "cpu" else ["bfloat16", "float32"]
    config = driver.BenchConfig(backend or [], dtypes=dtypes, device=device)
    with long_run() as progress:
        summary = driver.bench(config, progress, time.monotonic() + 60 * minutes)
    paths = {"--json": folder / "bench.json", "--plot": folder / "bench.svg"}
    status = FAILED if deliver(summary, paths) == FAILED else status
    typer.echo(f"The reports are in {text.printable(str(folder))}.")
    raise typer.Exit(status)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call the backend.")],
    framework: Annotated[
        str, option("numpy|torch|tf|paddle", "Whose arrays its kernels take.")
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
    names = dict.fromkeys([*registry.backends(), *registry.failures()])
    with closing(WorkerProcess()) as worker:  # It keeps frameworks' noise and crashes to itself.
        backends = listings.backends({name: asyncio.run(survey(worker, name)) for name in names})
    for table in (listings.operators(), listings.scenarios(), listings.workloads()):
        Console().print(table, "")
    Console().print(backends)


@app.command()
def show(op: Annotated[str, typer.Argument(metavar="OP")]) -> None:
    """Print an operator's contract, the factors of its cases, and what a kernel may leave open."""
    with usage():
        contract = registry.contract(op)
    typer.echo(f"{text.signature(contract)}\n\n{text.printable(contract.doc)}\n")
    with suppress(NoCases):
        Console().print(listings.factors(contract), "", listings.input_kinds(contract))


@app.command("case")
def case_(
    case: Annotated[str, typer.Argument(metavar="ID")],
    save: Annotated[File, option("FILE.npz", "Write its arrays here.")] = None,
) -> None:
    """Describe a case's arguments, cotangents and expected values, or save them."""
    with usage():
        files.check_writable({"--save": save})
        data = load_case(case)
        if save is not None:
            files.write_whole("--save", save, as_npz(data))
    options = ", ".join(f"{name}={value!r}" for name, value in options_of(data).items())
    typer.echo(text.paragraph(f"{data.id}: {options}".removesuffix(": ")) + "\n")
    Console().print(listings.arrays(data))
