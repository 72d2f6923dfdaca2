"""A kernel's failures, one entry for each cause."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.fault_search import FaultSearch
from opspec_conformance._diagnosis.grouping import Group, Grouper
from opspec_conformance._diagnosis.heat_map import HeatMap, heat_map
from opspec_conformance._results import UNJUDGED_RULES, VALUE_RULES, Result, Rule
from opspec_conformance._test_kernels.kernel import Fault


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
    """Where the errors lie in the smallest case."""
    remarks: tuple[str, ...] = ()
    """Sentences about precision, or about how to leave such cases out."""


_CONTRACT_AT_FAULT = Suggestion(
    "contract-at-fault",
    "The contract's gradient is not the derivative of its reference, so it cannot judge a "
    "kernel's. Mend the contract. If that is meant, say Cases(surrogate_gradient=True).",
    is_convention=False,
)


def causes_by_failure(causes: Sequence[Cause]) -> dict[tuple[tuple[str, ...], str], int]:
    """The index of each failure's cause, by the failure's subject and case."""
    return {
        (cause.smallest.subject, case): index
        for index, cause in enumerate(causes)
        for case in cause.cases
    }


def find_causes(results: Mapping[Case, Result]) -> list[Cause]:
    """Group the failures among one kernel's results by their cases alone. This runs nothing."""
    grouper = Grouper(results)
    causes, failures = _owed_to_contract(grouper, results)
    return _largest_first(causes + [_cause(group, results) for group in grouper.split(failures)])


def can_be_diagnosed(result: Result) -> bool:
    return result.status == "failed" and result.findings[0].rule not in UNJUDGED_RULES


def diagnose(kernel: BoundKernel, device: str, results: Mapping[Case, Result]) -> list[Cause]:
    """Group the failures by their mistakes, where running the kernel again reveals those."""
    grouper = Grouper(results)
    search = FaultSearch(kernel, device, grouper.passed)

    def diagnosed(group: Group, suggestion: Suggestion | None, within_relaxed: bool) -> Cause:
        smallest = _smallest(group, results)
        heat = heat_map(kernel, smallest, results[smallest])
        cause = _cause(group, results)
        return replace(cause, suggestion=suggestion, within_relaxed=within_relaxed, heat=heat)

    causes, failures = _owed_to_contract(grouper, results)
    lost = (case for case in failures if not can_be_diagnosed(results[case]))
    causes += [_cause(group, results) for group in grouper.split(lost)]
    named: dict[Suggestion | None, list[Case]] = {}
    failed = [case for case in failures if can_be_diagnosed(results[case])]
    for fault, cases in _attributions(search, grouper, failed):
        named.setdefault(_suggestion(fault), []).extend(cases)
    unnamed = named.pop(None, [])
    groups = [(grouper.whole(cases), suggestion) for suggestion, cases in named.items()]
    if unnamed and search.within_relaxed(unnamed):
        causes.append(diagnosed(grouper.whole(unnamed), None, True))
    else:
        groups += [(group, None) for group in grouper.split(unnamed)]
    causes += [
        diagnosed(group, name, search.within_relaxed(group.failures)) for group, name in groups
    ]
    return _largest_first(causes)


def _owed_to_contract(
    grouper: Grouper, results: Mapping[Case, Result]
) -> tuple[list[Cause], list[Case]]:
    """A cause for the gradients that the contract has wrong in any case, and the other failures."""
    first = {case: result.findings[0] for case, result in results.items() if result.is_failure}
    proofs = [case for case, found in first.items() if found.rule == Rule.CONTRACT]
    if not proofs:
        return [], list(first)
    wrong, rules = {first[case].output for case in proofs}, {Rule.CONTRACT, *VALUE_RULES}
    owed = {c: c.id for c, found in first.items() if found.output in wrong and found.rule in rules}
    smallest = results[_smallest(grouper.whole(proofs), results)]
    cause = Cause(smallest, tuple(owed.values()), None, _CONTRACT_AT_FAULT)
    return [cause], [case for case in first if case not in owed]


def _attributions(
    search: FaultSearch, grouper: Grouper, failed: list[Case]
) -> Iterator[tuple[Fault | None, list[Case]]]:
    """Each failing case, once, with the fault that best accounts for it."""
    left = dict.fromkeys(failed)
    known = []

    def taken(fault: Fault, cases: list[Case]) -> tuple[Fault, list[Case]]:
        known.append(fault)
        for case in cases:
            del left[case]
        return fault, cases

    yield from (taken(*found) for found in search.reproduced(failed))
    if fault := search.resembling(list(left)):
        yield taken(fault, list(left))
    for group in grouper.split(left):
        if len(group.failures) < len(failed) and (fault := search.resembling(group.failures)):
            yield taken(fault, group.failures)
    # What a known mistake would fail anyway is no evidence of another.
    for fault in list(known):
        yield taken(fault, search.showing(fault, list(left)))
    yield None, list(left)


def _suggestion(fault: Fault | None) -> Suggestion | None:
    if fault is None:
        return None
    return Suggestion(fault.name.partition(":")[0], fault.mistake, fault.is_convention)


def _cause(group: Group, results: Mapping[Case, Result]) -> Cause:
    cases = tuple(case.id for case in group.failures)
    return Cause(results[_smallest(group, results)], cases, group.description)


def _smallest(group: Group, results: Mapping[Case, Result]) -> Case:
    def complexity(case: Case) -> tuple[bool, int, int]:
        options = sum(not case.space.factors[name].is_size for name in case.non_defaults)
        return results[case].findings[0].rule == Rule.NOT_RUN, options, case.cost or 2**20

    return min(group.failures, key=complexity)


def _largest_first(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: -len(cause.cases))
