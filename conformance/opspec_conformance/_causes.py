"""A kernel's failures, one entry for each cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opspec._bound import BoundKernel
from opspec_conformance._case import Case
from opspec_conformance._diagnosis import Detective
from opspec_conformance._findings import UNJUDGED_RULES
from opspec_conformance._grouping import Group, Grouper
from opspec_conformance._heat import HeatMap, heat_map
from opspec_conformance._results import Result
from opspec_conformance._specimens import Fault


@dataclass(frozen=True)
class Suggestion:
    fault: str
    """The kind of fault, such as "masked-row-nan"."""
    mistake: str
    is_convention: bool
    """Whether some framework does this on purpose."""


@dataclass(frozen=True)
class Cause:
    smallest: Result
    """The simplest case that shows it."""
    cases: tuple[str, ...]
    shared: str | None
    """What the failing cases have in common."""
    suggestion: Suggestion | None = None
    within_relaxed: bool = False
    """Whether these cases pass in the `relaxed` class."""
    heat: HeatMap | None = None
    """Of the smallest case."""


def causes_by_failure(causes: Sequence[Cause]) -> dict[tuple[tuple[str, ...], str], int]:
    """The index of each failure's cause, by the failure's subject and case."""
    return {
        (cause.smallest.subject, case): index
        for index, cause in enumerate(causes)
        for case in cause.cases
    }


def find_causes(results: Sequence[Result]) -> list[Cause]:
    """Group the failures among one kernel's results by their cases alone. This runs nothing."""
    grouper = Grouper(results)
    return _largest_first([_cause(g) for g in grouper.split([r for r in results if r.is_failure])])


def can_be_diagnosed(result: Result) -> bool:
    return result.status == "failed" and result.findings[0].rule not in UNJUDGED_RULES


def diagnose(kernel: BoundKernel, results: Sequence[Result]) -> list[Cause]:
    """Group the failures by their mistakes, where running the kernel again reveals those."""
    grouper = Grouper(results)
    failed = {result.case: result for result in results if can_be_diagnosed(result)}
    passed = [result.case for result in results if result.status == "passed"]
    detective = Detective(kernel, results[0].device, passed)
    lost = [result for result in results if result.is_failure and result.case not in failed]
    causes = [_cause(group) for group in grouper.split(lost)]

    named: dict[Suggestion | None, list[Result]] = {}
    for fault, cases in _attributions(detective, grouper, failed):
        named.setdefault(_suggestion(fault), []).extend(failed[case] for case in cases)
    unnamed = named.pop(None, [])
    found = [_cause(grouper.whole(failures), name) for name, failures in named.items()]
    if unnamed and detective.within_relaxed([result.case for result in unnamed]):
        causes.append(replace(_cause(grouper.whole(unnamed)), within_relaxed=True))
    else:
        found += map(_cause, grouper.split(unnamed))
    causes += [replace(c, within_relaxed=detective.within_relaxed(c.cases)) for c in found]
    return _largest_first(
        [
            replace(c, heat=heat_map(kernel, c.smallest)) if can_be_diagnosed(c.smallest) else c
            for c in causes
        ]
    )


def _attributions(
    detective: Detective, grouper: Grouper, failed: dict[str, Result]
) -> Iterator[tuple[Fault | None, list[str]]]:
    """Each failing case, once, with the fault that best accounts for it."""
    left = dict(failed)
    known = []

    def taken(fault: Fault, cases: list[str]) -> tuple[Fault, list[str]]:
        known.append(fault)
        return fault, [left.pop(case).case for case in cases]

    yield from (taken(*found) for found in detective.reproduced(list(failed)))
    if fault := detective.resembling(list(left)):
        yield taken(fault, list(left))
    for group in grouper.split(list(left.values())):
        cases = [result.case for result in group.failures]
        if len(cases) < len(failed) and (fault := detective.resembling(cases)):
            yield taken(fault, cases)
    # What a known mistake would fail anyway is no evidence of another.
    for fault in list(known):
        yield taken(fault, detective.showing(fault, list(left)))
    yield None, list(left)


def _suggestion(fault: Fault | None) -> Suggestion | None:
    if fault is None:
        return None
    return Suggestion(fault.name.partition(":")[0], fault.mistake, fault.is_convention)


def _cause(group: Group, suggestion: Suggestion | None = None) -> Cause:
    cases = tuple(result.case for result in group.failures)
    return Cause(min(group.failures, key=_simplicity), cases, group.description, suggestion)


def _simplicity(result: Result) -> tuple[bool, int, int]:
    case = Case.parse(result.case)
    options = sum(not case.space.factors[name].is_size for name in case.departures)
    return result.findings[0].rule == "not run", options, case.cost or 2**20


def _largest_first(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: -len(cause.cases))
