"""Sorting one kernel's failures into groups, by what their cases have in common."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from opspec._base.call import HALF_DTYPES
from opspec_conformance._cases.case import Case, as_text
from opspec_conformance._cases.factors import Factor
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._results import VALUE_RULES, Result, Rule

_MOST_GROUPS = 4
_MOST_TRAITS = 3
_MOST_VALUES = 8


class Trait(NamedTuple):
    """A true statement about a case, worded to follow "only"."""

    text: str
    varied: str | None = None
    """The option that it says is off its default, if it does not give the value."""


_WITH_GRADIENTS = Trait("with gradients")


class Group(NamedTuple):
    failures: list[Case]
    traits: tuple[Trait, ...]
    """What all of them have."""
    passing: int
    """How many passing cases have those traits too."""

    @property
    def description(self) -> str | None:
        failing = len(self.failures)
        if failing == 1:  # One case shares everything with itself.
            return None
        if not self.traits:
            return None if self.passing else "every case that ran"
        some = f"{failing} of the {failing + self.passing} such cases"
        traits = ", ".join(trait.text for trait in self.traits)
        return f"only {traits} ({some if self.passing else 'every such case'})"


class Grouper:
    def __init__(self, results: Mapping[Case, Result]) -> None:
        self.results = results
        self.passed = [case for case, result in results.items() if result.status == "passed"]
        self.traits = {case: dict.fromkeys(_traits(case)) for case in results}

    def whole(self, failures: list[Case]) -> Group:
        return self._describe(failures, keep_all=True)

    def split(self, failures: Iterable[Case]) -> list[Group]:
        by_symptom = defaultdict(list)
        for case in failures:
            rule = self.results[case].findings[0].rule
            by_symptom[Rule.ELEMENT if rule in VALUE_RULES else rule].append(case)
        return [group for alike in by_symptom.values() for group in self._partition(alike)]

    def _partition(self, failures: list[Case]) -> Iterator[Group]:
        """One group if a description fits it well; otherwise take off the clearest part."""
        for _ in range(_MOST_GROUPS - 1):
            if self.whole(failures).passing <= len(failures):
                break
            part = self._describe(failures, keep_all=False)
            if len(part.failures) < 2 or part.passing > len(part.failures):
                break
            yield part
            taken = set(part.failures)
            failures = [case for case in failures if case not in taken]
            if not failures:
                return
        yield self.whole(failures)

    def _describe(self, failures: list[Case], keep_all: bool) -> Group:
        """Add the trait that best tells failing cases from passing ones, a few times."""
        chosen: list[Trait] = []
        passing = self.passed
        # Gradients cannot explain a wrong result, even if all the failing cases have them.
        outputs = (self.results[case].findings[0].output for case in failures)
        irrelevant = _WITH_GRADIENTS if any(o and not is_gradient(o) for o in outputs) else None
        while len(chosen) < _MOST_TRAITS and len(passing) > len(failures) / 20:
            before = len(failures) / (len(failures) + len(passing))
            gains = {}
            among_passing = Counter(trait for case in passing for trait in self.traits[case])
            for trait, bad in Counter(t for case in failures for t in self.traits[case]).items():
                good = among_passing[trait]
                tells = trait != irrelevant and good < 0.8 * len(passing)
                if tells and (bad == len(failures) or not keep_all):
                    gains[trait] = bad * math.log(bad / (bad + good) / before)
            if not gains or max(gains.values()) <= 0:
                break
            chosen.append(max(gains, key=gains.__getitem__))
            failures, passing = (self._having(chosen[-1], some) for some in (failures, passing))
        return _with_values_listed(Group(failures, tuple(chosen), len(passing)), passing)

    def _having(self, trait: Trait, cases: list[Case]) -> list[Case]:
        return [case for case in cases if trait in self.traits[case]]


def _with_values_listed(group: Group, passing: list[Case]) -> Group:
    """Turn "values other than normal" into "values=high or low", where that says much more."""
    for trait in group.traits:
        if (name := trait.varied) is None:
            continue
        values = list(dict.fromkeys(case.choice[name] for case in group.failures))
        left = sum(case.choice[name] in values for case in passing)
        if len(values) <= _MOST_VALUES and left < group.passing / 2:
            listed = Trait(f"{name}={' or '.join(map(as_text, values))}")
            traits = tuple(listed if other == trait else other for other in group.traits)
            return Group(group.failures, traits, left)
    return group


def _traits(case: Case) -> Iterator[Trait]:
    """The statements that are true of this case, simplest first."""
    if case.dtype in HALF_DTYPES:
        yield Trait("16-bit dtypes")
    yield Trait(case.dtype)
    choice = case.space.resolved(case.choice)
    for name, factor in case.space.factors.items():
        if factor.is_size:
            yield from map(Trait, _size_traits(name, choice[name], factor, choice))
        elif name == "gradients" and choice[name] != "off":
            yield _WITH_GRADIENTS
        elif name in case.non_defaults:
            if factor.baseline in (None, False):
                yield Trait(f"with {name}")
            elif len(factor.values) > 2:
                yield Trait(f"{name} other than {as_text(factor.baseline)}", name)
            yield Trait(f"{name}={as_text(choice[name])}")
        elif factor.baseline in (None, False):
            yield Trait(f"without {name}")
    if 0 in (choice[name] for name, f in case.space.factors.items() if f.is_size and f.baseline):
        yield Trait("empty inputs")


def _size_traits(name: str, size: int, factor: Factor, choice: dict[str, Any]) -> Iterator[str]:
    if factor.follows and size != choice[factor.follows]:
        yield f"{name} other than {factor.follows}"
        yield f"{name} {'above' if size > choice[factor.follows] else 'below'} {factor.follows}"
    if name != "rank":
        for tile in (2, 4, 8, 16, 32, 64, 128):
            yield f"{name} that {tile} {'does not divide' if size % tile else 'divides'}"
    for power in range(17):
        yield f"{name} above {2**power}" if size > 2**power else f"{name} up to {2**power}"
    yield f"{name}={size}"
