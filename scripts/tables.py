"""The parts of the manual that copy code. Each stands in its page between two markers."""

import itertools
import re
import runpy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from opspec._base.formats import BLOCK_FORMATS, FORMATS
from opspec._contracts.primitives import FUNCTIONS
from opspec._dispatch import registry
from opspec_conformance._cases.generation import LEVELS
from opspec_conformance.scenarios import SCENARIOS

ROOT = Path(__file__).parent.parent
_MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in [heading, *rows])
    return "\n".join([first, "|---" * len(heading) + "|", *others])


def operators() -> str:
    rows = (
        (f"[`{name}`](../../opspec/ops/{name}.py)", contract.doc.partition("\n")[0])
        for name, contract in registry.contracts().items()
        if contract.cases is None
    )
    return table(["Operator", "Computes"], rows)


def primitives() -> str:
    rows = (
        (", ".join(f"`{name}`" for name in names), f"`{signature}`")
        for signature, names in itertools.groupby(FUNCTIONS, FUNCTIONS.get)
    )
    return table(["Functions", "Signature"], rows)


def formats() -> str:
    def limit(number: float) -> str:
        return f"{number:.5g}"

    rows = (
        (f"`{f.dtype}`", f.width, f.bits or "", limit(f.lowest), limit(f.largest))
        for f in FORMATS.values()
    )
    blocks = (
        (f"`{name}`", f.block, f"`{f.element.dtype}`", f"`{f.scale.dtype}`")
        for name, f in BLOCK_FORMATS.items()
    )
    return (
        f"{table(['Dtype', 'Bits', 'Significand bits', 'Lowest', 'Largest'], rows)}\n\n"
        f"{table(['Block format', 'Elements in a block', 'Element', 'Scale'], blocks)}"
    )


def levels() -> str:
    rows = ((f"`{name}`", level.rounds, *level.graphs) for name, level in LEVELS.items())
    return table(["Level", "Passes over all pairs of option values", "Traced", "Compiled"], rows)


def scenarios() -> str:
    folder = "../../conformance/opspec_conformance/scenarios"
    rows = (
        (f"[`{name}`]({folder}/{name.replace('-', '_')}.py)", scenario.summary)
        for name, scenario in SCENARIOS.items()
    )
    return table(["Scenario", "Compares"], rows)


def versions() -> str:
    projects = "".join(
        map(_read, [ROOT / "pyproject.toml", *ROOT.glob("plugins/*/pyproject.toml")])
    )
    oldest = dict(re.findall(r'"([\w-]+)>=(\d+\.\d+)', projects))
    requirements = runpy.run_path(str(ROOT / "tests/test_versions.py"))["NEWEST"]
    newest = dict(line.split("==") for line in requirements)
    rows = ((f"`{name}`", oldest[name], version) for name, version in newest.items())
    return table(["Package", "Oldest", "Newest tested"], rows)


PARTS: dict[str, Callable[[], str]] = {
    part.__name__: part for part in (operators, primitives, formats, levels, scenarios, versions)
}


def pages() -> list[Path]:
    """Those that have a marker."""
    return [page for page in sorted(ROOT.glob("docs/**/*.md")) if _MARKED.search(_read(page))]


def filled(page: Path) -> str:
    return _MARKED.sub(lambda found: f"{found[1]}{PARTS[found[2]]()}\n\n{found[3]}", _read(page))


def _read(page: Path) -> str:
    return page.read_text(encoding="utf-8")
