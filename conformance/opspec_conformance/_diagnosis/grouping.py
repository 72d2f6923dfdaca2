"""Sorting one kernel's symptoms into groups, by their kind and by what their cases share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opspec._base.trees import root
from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.symptoms import Grade, Symptom, by_wording, kind
from opspec_conformance._diagnosis.traits import Trait, facts, is_empty, shared_traits, traits_of
from opspec_conformance._results import Result, Rule

_MOST_PARTS = 3
_MOST_SEEDS = 12
_BESIDE_VALUES = {Rule.INPUT_CHANGED, Rule.STRAY_WRITE, Rule.SHARED_BUFFER, Rule.UNREPEATABLE}
"""A case that breaks only these rules has right values."""


class Group(NamedTuple):
    symptoms: Sequence[Symptom]
    traits: Sequence[Trait]
    """What all their cases have."""
    passing: Sequence[Case]
    """The cases with those traits that could have shown the symptom, and did not."""

    @property
    def cases(self) -> list[Case]:
        return list(dict.fromkeys(symptom.case for symptom in self.symptoms))


class Grouper:
    def __init__(self, results: Mapping[Case, Result]) -> None:
        self.results = {
            case: result
            for case, result in results.items()
            if result.status == "passed" or result.is_failure
        }
        self.facts = {case: facts(case) for case in self.results}

    def whole(self, symptoms: Sequence[Symptom], as_good: Iterable[Case] = ()) -> Group:
        passing = [*self.spared(symptoms), *as_good]
        failing = [self.facts[case] for case in dict.fromkeys(s.case for s in symptoms)]
        factors = symptoms[0].case.space.factors
        # One case shares everything with itself.
        others = [self.facts[case] for case in passing if len(failing) > 1]
        traits = shared_traits(factors, failing, others)
        return Group(symptoms, traits, self.having(traits, passing))

    def spared(self, symptoms: Sequence[Symptom]) -> list[Case]:
        """The cases that could have shown these symptoms, and did not."""
        first, possible = symptoms[0], {sort for s in symptoms for sort in _trivialities(s.case)}
        gradients = {root((f.output or "")[2:-1]) for s in symptoms for f in s.findings}
        needs_gradient = all(symptom.is_of_gradient for symptom in symptoms)

        def is_spared(case: Case, result: Result) -> bool:
            if needs_gradient and not (
                result.gradients and case.choice.get("gradients") in ("all", *gradients)
            ):
                return False
            if first.grade is not None:
                is_right = result.rules <= _BESIDE_VALUES and result.share is not None
                return is_right and _trivialities(case) <= possible
            has_answered = result.status == "passed" or result.share is not None
            is_possible = first.lead.rule == Rule.RAISED or _trivialities(case) <= possible
            return has_answered and is_possible and first.lead.rule not in result.rules

        return [case for case, result in self.results.items() if is_spared(case, result)]

    def description(self, group: Group, unexplained: Sequence[Symptom] = ()) -> str | None:
        """Its counts are of all the cases that ran, so that a reader can check them.

        An `unexplained` symptom like the group's, in a case without its traits, may have the same
        cause. The traits are then not the only ones.
        """
        if group.symptoms[0].lead.rule == Rule.NOT_RUN:  # They share only their place in the queue.
            return None
        failing = set(group.cases)
        ran = (case for case, result in self.results.items() if Rule.NOT_RUN not in result.rules)
        others = [case for case in self.having(group.traits, ran) if case not in failing]
        if group.traits:
            some = f"{len(failing)} of the {len(failing) + len(others)} such cases"
            traits = ", ".join(trait.text for trait in group.traits)
            said = f"{traits} ({some if others else 'every such case'})"
            first = group.symptoms[0]
            alike = [s.case for s in unexplained if s.is_gross and _sort(s) == _sort(first)]
            is_alone = len(self.having(group.traits, alike)) == len(alike)
            return f"only {said}" if is_alone else f"{said}, among others"
        if len(failing) == 1 or group.passing:
            return None
        if not others:
            return "every case that ran"
        if all(map(is_empty, others)):
            return "every case that is not empty"
        if all(map(_trivialities, others)):
            return "every case that is not empty or all zeros"
        return None

    def split(self, symptoms: Iterable[Symptom]) -> list[Group]:
        alike: dict[tuple[str, Grade | None, bool], list[Symptom]] = defaultdict(list)
        for each in symptoms:
            alike[_sort(each)].append(each)
        groups: list[Group] = []
        for key in sorted(alike, key=lambda key: (key[1] or 0, key[2])):
            if key[1] is None:
                groups += map(self.whole, by_wording(alike[key]))
            elif rest := self._absorb(groups, alike[key]):
                groups += self._partition(self.whole(rest), _MOST_PARTS)
        # Beside a gross error, a case that only rounds badly is as good as one that passes.
        gross = [g for g in groups if g.symptoms[0].is_gross]
        mild = [c for g in groups if g.symptoms[0].grade and g not in gross for c in g.cases]
        taken = {case for group in gross for case in group.cases}
        mild = [case for case in mild if case not in taken]
        return [
            self.whole(g.symptoms, mild) if mild and g in gross and not g.traits else g
            for g in groups
        ]

    def _absorb(self, groups: list[Group], milder: list[Symptom]) -> list[Symptom]:
        """One fault errs by more in some cases than in others. So a few milder symptoms join a
        group whose traits they have. Returns the rest."""
        for index, group in enumerate(groups):
            first = group.symptoms[0]
            is_described = group.traits or len(group.passing) <= len(group.cases)
            if first.grade in (None, Grade.SPECIAL) or not is_described:
                continue
            own = set(self.having(group.traits, (symptom.case for symptom in milder)))
            joining = [s for s in milder if s.case in own and _may_follow(s, group, milder)]
            if 0 < len(joining) < len(group.symptoms) and 2 * len(joining) >= len(milder):
                groups[index] = self.whole([*group.symptoms, *joining])
                milder = [symptom for symptom in milder if symptom not in joining]
        return milder

    def _partition(self, whole: Group, most: int) -> list[Group]:
        """One group, unless several are described far better."""
        # Which cases a small error fails is largely chance.
        if most == 1 or len(whole.passing) <= len(whole.symptoms) or not whole.symptoms[0].is_gross:
            return [whole]
        part = self._clearest_part(whole)
        rest = [symptom for symptom in whole.symptoms if symptom not in part]
        if part and rest:
            parts = [self.whole(part), *self._partition(self.whole(rest), most - 1)]
            is_better = 4 * sum(len(each.passing) for each in parts) < len(whole.passing)
            if is_better and all(each.traits for each in parts):
                return parts
        return [whole]

    def _clearest_part(self, whole: Group) -> list[Symptom]:
        """The symptoms with the trait that most failing cases have, and fewest passing ones."""
        factors, cases = whole.cases[0].space.factors, whole.cases
        seeds = cases[:: len(cases) // _MOST_SEEDS + 1]
        traits = {t.text: t for case in seeds for t in traits_of(factors, [self.facts[case]])}

        def lead(trait: Trait) -> int:
            return len(self.having([trait], cases)) - len(self.having([trait], whole.passing))

        best = max(traits.values(), key=lead)
        return [symptom for symptom in whole.symptoms if best.holds(self.facts[symptom.case])]

    def having(self, traits: Sequence[Trait], cases: Iterable[Case]) -> list[Case]:
        return [case for case in cases if all(t.holds(self.facts[case]) for t in traits)]


def _sort(symptom: Symptom) -> tuple[str, Grade | None, bool]:
    return kind(symptom.lead), symptom.grade, symptom.is_gross and symptom.is_of_gradient


def _may_follow(symptom: Symptom, group: Group, alike: Sequence[Symptom]) -> bool:
    """Whether the group's fault could be this symptom's too."""
    first = group.symptoms[0]
    if first.is_of_gradient and first.is_gross:  # It cannot spoil a result.
        return symptom.is_of_gradient
    if symptom.is_of_gradient and symptom.is_gross:
        # Now and then, a forward pass's fault shows only in a gradient that it often spoils.
        spoiled = (found.output for each in group.symptoms for found in each.findings)
        return 8 * len(alike) <= len(group.symptoms) and symptom.lead.output in spoiled
    return True


def _trivialities(case: Case) -> set[str]:
    """The ways in which it is too plain for most faults to show."""
    zeros = {name for name, value in case.non_defaults.items() if value == "zeros"}
    return zeros | {":empty"} if is_empty(case) else zeros
