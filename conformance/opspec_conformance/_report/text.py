"""Failures in words, for 80 columns."""

import inspect
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from opspec import Contract
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._results import Element, Finding, Result, Rule, Timing
from opspec_conformance._tolerances.ensemble import COARSEST

_MOST_FINDINGS = 3
_MOST_OUTPUTS = 6


def printable(text: str) -> str:
    """Text from a plugin, with any control character spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def paragraph(text: str, indent: int = 0) -> str:
    return textwrap.fill(
        printable(text),
        80,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def signature(contract: Contract) -> str:
    bare = [p.replace(annotation=p.empty) for p in contract.signature.parameters.values()]
    return paragraph(f"{contract.name}{inspect.Signature(bare)}")


def cause(found: Cause, replay: str) -> str:
    result = found.smallest
    lines = [title(found), *(paragraph(line, 2) for line in diagnosis(found))]
    lines += [f"  Smallest: {result.case}", *evidence(result)]
    if found.worst:
        lines += [f"  Worst: {found.worst.case}", *finding(found.worst.findings[0])]
    return "\n".join([*lines, f"  Replay: {printable(replay)}"])


def declared(kernel: str, declaration: str = "") -> str:
    return f"{kernel} was judged as {declaration}"


def title(found: Cause) -> str:
    result, count = found.smallest, len(found.cases)
    where = "" if result.device == "cpu" else f" on {result.device}"
    is_named = result.backend.endswith(f".py:{result.kernel}")
    label = result.backend if is_named else f"{result.backend}/{result.kernel}"
    what = f"{result.status.upper()} {result.op}, {label}{where}"
    return printable(f"{what}: {count} case{'s' * (count != 1)}")


def diagnosis(found: Cause) -> list[str]:
    return [*mistake(found), *([f"Fails: {found.shared}"] if found.shared else []), *found.remarks]


def mistake(found: Cause) -> Iterator[str]:
    if suggestion := found.suggestion:
        what = "Differing convention" if suggestion.is_convention else "Likely mistake"
        yield f"{what} ({suggestion.fault}): {suggestion.mistake}"
    if found.within_relaxed:
        yield "These cases miss strict but meet relaxed."


def evidence(result: Result) -> Iterator[str]:
    # An invariant is the plainest statement of all, so it is never cut.
    first, later = result.findings[:_MOST_FINDINGS], result.findings[_MOST_FINDINGS:]
    shown = [*first, *(found for found in later if found.rule == Rule.INVARIANT)]
    for found in shown:
        yield from finding(found)
    if rest := [f.output or f.rule for f in result.findings if f not in shown]:
        yield paragraph(f"Also wrong: {', '.join(rest)}", 4)
    if result.printed:
        yield textwrap.indent(printable(result.printed), "    | ")


def finding(found: Finding) -> Iterator[str]:
    yield paragraph(f"{found.output}: {found.message}" if found.output else found.message, 4)
    if found.worst:
        yield from (paragraph(line, 6) for line in _worst(found.worst))
    if found.traceback:
        yield textwrap.indent(printable(found.traceback), "      ")


def _worst(worst: Element) -> Iterator[str]:
    index, error = ", ".join(map(str, worst.index)), abs(worst.got - worst.expected)
    exactly = " exactly" if worst.pass_mark == 0 and math.isfinite(error) else ""
    yield f"worst at [{index}]: got {worst.got:.8g}, expected {worst.expected:.8g}{exactly}"
    if worst.pass_mark > 0 and math.isfinite(error):
        yield f"{error / worst.pass_mark:.3g} times the tolerance of {worst.pass_mark:.2g}"


def resolutions(results: Sequence[Result]) -> Iterator[str]:
    """For each reference and dtype, the smallest error in each output that a usual case sees."""
    seen: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    passed = {(result.op, result.dtype) for result in results if result.status == "passed"}
    for result in results:
        for name, size in result.resolutions.items():
            seen[result.op, result.dtype][name] += [size] if size <= COARSEST else []
    for (op, dtype), outputs in seen.items():
        sizes = {name: median(found or [math.inf]) for name, found in outputs.items()}
        names = list(sizes)
        if len(names) > _MOST_OUTPUTS:
            names = [names[0], *sorted(names[1:], key=lambda name: -sizes[name])]
        coarse = "is held to zero" if (op, dtype) in passed else "unseen"
        shown = [f"{name} {_resolution(sizes[name], coarse)}" for name in names[:_MOST_OUTPUTS]]
        if rest := names[_MOST_OUTPUTS:]:
            shown.append(f"{len(rest)} more {_resolution(sizes[rest[0]], coarse)} or finer")
        yield f"The smallest relative error that would fail ({op}, {dtype}): {', '.join(shown)}."


def _resolution(size: float, coarse: str) -> str:
    return coarse if size > COARSEST else f"{size:.1e}" if size else "exact"


def timing(found: Timing) -> str:
    ratio = found.reference_ms / found.kernel_ms
    times = f"{found.kernel_ms:.3g} ms, and the reference {found.reference_ms:.3g} ms"
    return f"Time ({found.op}, {found.dtype}): the kernel takes {times}: {ratio:.2f} times as fast."
