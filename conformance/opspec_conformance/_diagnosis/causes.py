"""A kernel's failures, one entry for each cause."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import spread
from opspec_conformance._diagnosis.fault_search import FaultSearch
from opspec_conformance._diagnosis.grouping import Group, Grouper
from opspec_conformance._diagnosis.heat_map import HeatMap
from opspec_conformance._diagnosis.rerun import Rerun
from opspec_conformance._diagnosis.symptoms import (
    Grade,
    Symptom,
    cheapest,
    grade,
    symptoms_of,
    without_numbers,
)
from opspec_conformance._diagnosis.traits import is_ordinary
from opspec_conformance._judge.errors import cut
from opspec_conformance._results import LOST, UNJUDGED_RULES, VALUE_RULES, Result, Rule

_MOST_LISTED = 4
_WRONG, _CRASH, _ROUNDING, _UNSUPPORTED, _UNJUDGED = range(5)
_HARMS = {
    **dict.fromkeys((*LOST, Rule.NOT_RUN, Rule.STRAY_WRITE, Rule.INPUT_CHANGED), _CRASH),
    **dict.fromkeys((Rule.RAISED, Rule.TYPE, Rule.DTYPE, Rule.DEVICE), _UNSUPPORTED),
    **dict.fromkeys(UNJUDGED_RULES - {Rule.CONTRACT}, _UNJUDGED),
}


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
    """The simplest case that shows it. The first finding is the one that the cause is about."""
    cases: tuple[str, ...]
    """A case with several things wrong is among those of several causes."""
    shared: str | None
    """What the failing cases have in common."""
    suggestion: Suggestion | None = None
    within_relaxed: bool = False
    """Whether these cases pass in the `relaxed` class."""
    heat: HeatMap | None = None
    """Where the errors lie in the smallest case."""
    remarks: tuple[str, ...] = ()
    """Sentences about the errors, about precision, or about how to leave such cases out."""
    worst: Result | None = None
    """The case whose error is the most times its tolerance, unless that is the smallest."""
    on_ordinary_input: bool = True
    """False if only edge cases show it at its gravest."""


_CONTRACT_AT_FAULT = Suggestion(
    "contract-at-fault",
    "The contract's gradient is not the derivative of its reference, so it cannot judge a "
    "kernel's. Mend the contract. If that is meant, say Cases(surrogate_gradient=True).",
    is_convention=False,
)


def harm(cause: Cause) -> tuple[int, bool, bool, int]:
    """A sort key: wrong values, then crashes, then rounding, then unsupported input."""
    rule = cause.smallest.findings[0].rule if cause.smallest.findings else Rule.SUITE_ERROR
    level = _HARMS.get(rule, _WRONG)
    if rule in VALUE_RULES:
        shown = filter(None, (cause.smallest, cause.worst))
        is_mild = all(grade(each.findings[0], each.dtype) == Grade.ROUNDING for each in shown)
        level = _ROUNDING if is_mild or cause.within_relaxed else _WRONG
    # A process that is lost heads a write to an input, however rare it is.
    is_minor = rule in (Rule.INPUT_CHANGED, Rule.NOT_RUN)
    is_rare = not cause.on_ordinary_input and level != _CRASH
    is_convention = bool(cause.suggestion and cause.suggestion.is_convention)
    return level, is_minor or is_rare, is_convention, -len(cause.cases)


def causes_by_failure(causes: Sequence[Cause]) -> dict[tuple[tuple[str, ...], str], list[int]]:
    """The indices of each failure's causes, by the failure's subject and case."""
    indices: dict[tuple[tuple[str, ...], str], list[int]] = defaultdict(list)
    for index, cause in enumerate(causes):
        for case in cause.cases:
            indices[cause.smallest.subject, case].append(index)
    return dict(indices)


def find_causes(results: Mapping[Case, Result]) -> list[Cause]:
    """Group the failures among one kernel's results by their findings alone. This runs nothing."""
    grouper = Grouper(results)
    causes, symptoms = _owed_to_contract(grouper)
    causes += [_cause(group, grouper, symptoms) for group in grouper.split(symptoms)]
    return sorted(causes, key=harm)


def can_be_diagnosed(result: Result) -> bool:
    return result.status == "failed" and not result.rules <= UNJUDGED_RULES


def diagnose(kernel: BoundKernel, device: str, results: Mapping[Case, Result]) -> list[Cause]:
    """Group the failures by their mistakes, where running the kernel again reveals those."""
    grouper, rerun = Grouper(results), Rerun(kernel, device)
    causes, symptoms = _owed_to_contract(grouper)
    lost = [
        s for s in symptoms if s.lead.rule in UNJUDGED_RULES or results[s.case].status != "failed"
    ]
    causes += [_cause(group, grouper) for group in grouper.split(lost)]
    named, unnamed = FaultSearch(rerun, grouper).explain([s for s in symptoms if s not in lost])
    for fault, own, remarks in named:
        cause = _cause(grouper.whole(own), grouper, unnamed, is_named=True)
        cause = replace(
            cause,
            suggestion=Suggestion(fault.name.partition(":")[0], fault.mistake, fault.is_convention),
            within_relaxed=all(map(rerun.meets_relaxed, own)),
            heat=rerun.heat_map(_smallest(own, is_named=True)),
            remarks=(*remarks, *cause.remarks),
        )
        causes.append(cause)
    for group in grouper.split(rerun.regraded(unnamed)):
        cause, smallest = _cause(group, grouper, unnamed), _smallest(group.symptoms)
        alike = [s for s in group.symptoms if s.grade == smallest.grade and s is not smallest]
        sample = [smallest, *spread(cheapest(alike), _MOST_LISTED)] if smallest.is_gross else []
        cause = replace(
            cause,
            within_relaxed=all(symptom.grade == Grade.RELAXED for symptom in group.symptoms),
            heat=rerun.heat_map(smallest),
            remarks=(*rerun.whereabouts(sample), *cause.remarks),
        )
        causes.append(cause)
    return sorted(causes, key=harm)


def _owed_to_contract(grouper: Grouper) -> tuple[list[Cause], list[Symptom]]:
    """A cause for the gradients that the contract has wrong in any case, and the other symptoms."""
    failures = ((case, result) for case, result in grouper.results.items() if result.is_failure)
    symptoms = [symptom for failure in failures for symptom in symptoms_of(*failure)]
    proofs = [symptom for symptom in symptoms if symptom.lead.rule == Rule.CONTRACT]
    if not proofs:
        return [], symptoms
    wrong = {finding.output for proof in proofs for finding in proof.findings}
    owed = [s for s in symptoms if s in proofs or (s.grade is not None and s.lead.output in wrong)]
    cases = tuple(dict.fromkeys(symptom.case.id for symptom in owed))
    cause = Cause(_result(_smallest(proofs), grouper), cases, None, _CONTRACT_AT_FAULT)
    return [cause], [symptom for symptom in symptoms if symptom not in owed]


def _cause(
    group: Group, grouper: Grouper, unexplained: Sequence[Symptom] = (), is_named: bool = False
) -> Cause:
    smallest = _smallest(group.symptoms, is_named)
    worst = _worst(group.symptoms, smallest)
    gravest = [symptom for symptom in group.symptoms if symptom.is_gross] or group.symptoms
    own, is_explained = set(group.cases), is_named and smallest.grade is not None
    return Cause(
        _result(smallest, grouper),
        tuple(case.id for case in grouper.results if case in own),
        grouper.description(group, unexplained),
        remarks=() if is_explained else tuple(_not_shown(group.symptoms, smallest, worst)),
        worst=None if worst.case == smallest.case else _result(worst, grouper),
        on_ordinary_input=any(is_ordinary(symptom.case) for symptom in gravest),
    )


def _result(symptom: Symptom, grouper: Grouper) -> Result:
    result = grouper.results[symptom.case]
    others = (finding for finding in result.findings if finding not in symptom.findings)
    return replace(result, findings=(*symptom.findings, *others))


def _complexity(case: Case) -> tuple[int, int, int]:
    factors, choice = case.space.factors, case.space.resolved(case.choice)
    sizes = sum(choice[name] for name in factors if factors[name].is_size)
    return case.option_count, case.cost or 2**20, sizes


def _smallest(symptoms: Sequence[Symptom], is_named: bool = False) -> Symptom:
    """Unless one mistake is known to explain them all, it is one of the gravest."""
    return min(symptoms, key=lambda s: (0 if is_named else s.grade or 0, _complexity(s.case)))


def _worst(symptoms: Sequence[Symptom], smallest: Symptom) -> Symptom:
    def size(symptom: Symptom) -> tuple[bool, bool, float]:
        # Every misplaced NaN is infinitely wrong, so a number says more.
        return symptom.is_gross, symptom.grade != Grade.SPECIAL, symptom.lead.ratio or 0

    # Of equals, the first wins.
    return max([smallest, *sorted(symptoms, key=lambda s: _complexity(s.case))], key=size)


def _not_shown(symptoms: Sequence[Symptom], smallest: Symptom, worst: Symptom) -> Iterator[str]:
    """What the group holds that its two examples do not reveal."""
    if smallest.grade is not None:
        shown = {without_numbers(each.lead.output or "") for each in (smallest, worst)}
        outputs = Counter(without_numbers(symptom.lead.output or "") for symptom in symptoms)
        if others := [f"{name} ({n})" for name, n in outputs.most_common() if name not in shown]:
            yield f"In other cases the error starts in {', '.join(others[:_MOST_LISTED])}."
        return
    messages: dict[str, str] = {}
    for finding in (f for symptom in (smallest, *symptoms) for f in symptom.findings):
        said = finding.message.partition("\n")[0]
        said = said.partition(": ")[2] if finding.rule == Rule.RAISED else said
        messages.setdefault(without_numbers(said), said)
    for said in list(messages.values())[len(smallest.findings) : _MOST_LISTED]:
        yield f"In other cases: {cut(said, 300)}"
