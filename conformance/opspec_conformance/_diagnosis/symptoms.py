"""A case's findings, parted into the separate things that are wrong, and how grave each is."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from opspec_conformance._cases.case import Case
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._results import VALUE_RULES, Finding, Result, Rule
from opspec_conformance._tolerances.formats import FLOAT_FORMATS
from opspec_conformance._tolerances.rules import MARGIN

CHEAP = 40_000
_GROSS_RATIO = 1000
_GROSS_ERROR = 0.05
_MOST_WORDINGS = 4


class Grade(IntEnum):
    """Of a wrong value, gravest first."""

    WRONG = 0
    SPECIAL = 1
    """A NaN or an infinity is misplaced."""
    ROUNDING = 2
    RELAXED = 3
    """The `relaxed` class allows it. Only running the kernel again can tell."""


def grade(finding: Finding, dtype: str) -> Grade:
    if finding.rule == Rule.SPECIAL:
        return Grade.SPECIAL
    if finding.ratio is None or finding.ratio > _GROSS_RATIO or dtype not in FLOAT_FORMATS:
        return Grade.WRONG
    # In 16 bits, even a doubled value is only some tens of times its tolerance.
    error = finding.ratio * MARGIN * FLOAT_FORMATS[dtype].roundoff
    if finding.rule in (Rule.RMS, Rule.BIAS):  # Their tolerances are tighter than an element's.
        error /= MARGIN
    elif (at := finding.worst) and at.expected:
        error = min(error, abs(at.got / at.expected - 1))
    return Grade.WRONG if error > _GROSS_ERROR else Grade.ROUNDING


@dataclass(frozen=True, eq=False)
class Symptom:
    case: Case
    findings: tuple[Finding, ...]
    """The first is the one that it is about."""
    grade: Grade | None = None
    """`None` unless values are wrong."""

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def is_gross(self) -> bool:
        return self.grade in (Grade.WRONG, Grade.SPECIAL)

    @property
    def is_of_gradient(self) -> bool:
        return is_gradient(self.lead.output or "")


def cheapest(symptoms: Iterable[Symptom]) -> list[Symptom]:
    """Those of cheap cases, smallest first, or the three smallest if none is cheap."""
    ordered = sorted(symptoms, key=lambda symptom: (symptom.case.cost, symptom.case.id))
    ordered = [symptom for symptom in ordered if not symptom.case.is_huge]
    return [symptom for symptom in ordered if symptom.case.cost <= CHEAP] or ordered[:3]


def kind(finding: Finding) -> str:
    """What findings of one cause share: the rule, or an exception's type and place."""
    if finding.rule == Rule.RAISED:
        return finding.message.partition(": ")[0]
    return "values" if finding.rule in VALUE_RULES else finding.rule


def without_numbers(text: str) -> str:
    """Nor the names of float types, which libraries spell as `BFloat16`, `MLFloat16` or `Half`."""
    untyped = re.sub(r"\w*float\w*|half|double", "", text, flags=re.IGNORECASE)
    return re.sub(r"\.?-?\d[\d.,e+x -]*", "", untyped)


def by_wording(alike: list[Symptom]) -> list[list[Symptom]]:
    """A binding raises all of a library's errors from one line, so only their words part them."""
    worded = defaultdict(list)
    for symptom in alike:
        worded[without_numbers(symptom.lead.message.partition("\n")[0])].append(symptom)
    is_parted = alike[0].lead.rule == Rule.RAISED and len(worded) <= _MOST_WORDINGS
    return list(worded.values()) if is_parted else [alike]


def symptoms_of(case: Case, result: Result) -> Iterator[Symptom]:
    by_kind = defaultdict(list)
    for finding in result.findings:
        by_kind[kind(finding)].append(finding)
    if values := by_kind.pop("values", None):
        yield from value_symptoms(case, values)
    yield from (Symptom(case, tuple(findings)) for findings in by_kind.values())


def value_symptoms(case: Case, findings: list[Finding]) -> list[Symptom]:
    """Wrong gradients follow from a wrong result, unless they are much the graver."""
    gradients = [found for found in findings if is_gradient(found.output or "")]
    results = [found for found in findings if found not in gradients]
    parts = [_graded(case, some) for some in (results, gradients) if some]
    if len(parts) == 2 and (parts[0].is_gross or not parts[1].is_gross):
        return [Symptom(case, (*parts[0].findings, *gradients), parts[0].grade)]
    return parts


def _graded(case: Case, findings: list[Finding]) -> Symptom:
    # An invariant only restates what the elements show, if they show anything.
    lead = min(findings, key=lambda f: (f.rule == Rule.INVARIANT, grade(f, case.dtype)))
    return Symptom(case, (lead, *(f for f in findings if f is not lead)), grade(lead, case.dtype))
