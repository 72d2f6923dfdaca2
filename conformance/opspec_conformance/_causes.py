"""A kernel's failures, one entry for each cause."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opspec._bound import BoundKernel
from opspec_conformance._case import Case
from opspec_conformance._diagnosis import Detective, Suggestion
from opspec_conformance._grouping import group
from opspec_conformance._results import Result


@dataclass(frozen=True)
class Cause:
    smallest: Result
    """The simplest case that shows it."""
    cases: tuple[str, ...]
    shared: tuple[str, ...]
    """What the failing cases have in common."""
    suggestion: Suggestion | None = None
    meets_relaxed: bool = False
    """Whether the kernel passes every case in the `relaxed` class."""


def find_causes(results: Sequence[Result]) -> list[Cause]:
    """Group the failures among one kernel's results. This runs nothing."""
    failures = [result for result in results if result.is_failure]
    passed = [result for result in results if result.status == "passed"]
    return [
        Cause(
            min(found.failures, key=_simplicity),
            tuple(result.case for result in found.failures),
            _sentence(found.traits, len(found.failures), found.passing, len(passed)),
        )
        for found in group(failures, passed)
    ]


def _sentence(
    traits: Sequence[str], failing: int, passing: int, all_passing: int
) -> tuple[str, ...]:
    if not traits:
        return () if all_passing or failing == 1 else ("every case that ran",)
    which = f"{failing} of the {failing + passing} such cases" if passing else "every such case"
    return (f"only {', '.join(traits)} ({which})",)


def _simplicity(result: Result) -> tuple[bool, int, int]:
    case = Case.parse(result.case)
    options = sum(not case.space.factors[name].is_size for name in case.departures)
    return result.findings[0].rule == "not run", options, case.cost or 2**20


def diagnose(
    kernel: BoundKernel, results: Sequence[Result], causes: Sequence[Cause]
) -> list[Cause]:
    """Name the mistakes, by running the kernel again, and join the causes that share one."""
    failed = [result.case for result in results if result.status == "failed"]
    passed = [result.case for result in results if result.status == "passed"]
    detective = Detective(kernel, results[0].device, failed, passed)
    meets_relaxed = all(c.smallest.status == "failed" for c in causes) and detective.meets_relaxed()
    joined: dict[object, Cause] = {}
    for cause in causes:
        suggestion = detective.suggest(cause.cases) if cause.smallest.status == "failed" else None
        key = suggestion or meets_relaxed or cause.cases
        if earlier := joined.get(key):
            smallest = min(earlier.smallest, cause.smallest, key=_simplicity)
            cause = Cause(smallest, earlier.cases + cause.cases, earlier.shared + cause.shared)
        joined[key] = replace(cause, suggestion=suggestion, meets_relaxed=meets_relaxed)
    return sorted(joined.values(), key=lambda cause: -len(cause.cases))
