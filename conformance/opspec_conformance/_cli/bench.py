"""The command line of `opspec bench`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opspec_conformance._bench import driver
from opspec_conformance._bench.summary import Summary
from opspec_conformance._cli.terminal import FAILED, WRONG_USAGE, long_run, usage
from opspec_conformance._report import files


def bench(
    backends: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BACKEND]...", help="By default, all that are installed."),
    ] = None,
    work: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A workload from `opspec list`. Repeatable."),
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An operator's workloads. Repeatable.")
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Change a size, such as length=509. Repeatable."),
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="By default float32. Repeatable.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="The kind of device.")] = "cpu",
    rounds: Annotated[
        int | None, typer.Option(min=2, max=10_000, metavar="N", help="By default, 3 to 25.")
    ] = None,
    compiles: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Also time the peer compiled.")
    ] = True,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the timings here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Draw the ratios here.")
    ] = None,
) -> None:
    """Time backends' kernels beside their framework's own. Each is checked first.

    Exits with 1 if a kernel's result is wrong, and 2 for wrong usage or if nothing ran.
    """
    with usage():
        named, works, ops, sizes, dtypes = (
            list(dict.fromkeys(given or ())) for given in (backends, work, op, size, dtype)
        )
        programme = driver.Programme(named, works, ops, sizes, dtypes, device, rounds, compiles)
        if plot is not None and plot.suffix.lower() != ".svg":
            raise ValueError(f"--plot {plot}: the plot is an SVG. Name it {plot.stem}.svg.")
        files.check_writable({"--json": json, "--plot": plot})
    with long_run() as progress:
        summary = driver.bench(programme, progress)
    raise typer.Exit(deliver(summary, json, plot))


def deliver(summary: Summary, json: Path | None, plot: Path | None) -> int:
    """Print and write the timings, and return the exit status."""
    try:
        for part in summary.parts():
            Console().print(part)
    finally:  # Even if the pipe is closed.
        with usage():
            if json is not None:
                files.write_whole("--json", json, summary.to_json())
            if plot is not None:
                files.write_whole("--plot", plot, summary.to_svg())
    return 0 if summary.ok else FAILED if summary.ran else WRONG_USAGE
