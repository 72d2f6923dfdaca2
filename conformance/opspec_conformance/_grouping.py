"""Sorting one kernel's failures into groups, by what their cases have in common."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opspec_conformance._case import Case, as_text
from opspec_conformance._findings import VALUE_RULES
from opspec_conformance._results import Result
from opspec_conformance._space import Factor

_MOST_GROUPS = 4
_MOST_TRAITS = 3
_MOST_VALUES = 8
_WITH_GRADIENTS = "with gradients"


class Group(NamedTuple):
    failures: list[Result]
    traits: tuple[str, ...]
    """What all of their cases have."""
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
        return f"only {', '.join(self.traits)} ({some if self.passing else 'every such case'})"


class Grouper:
    def __init__(self, results: Sequence[Result]) -> None:
        self.passed = [result for result in results if result.status == "passed"]
        self.traits = {result.case: _traits_of(result.case) for result in results}

    def whole(self, failures: list[Result]) -> Group:
        return self._describe(failures, keep_all=True)

    def split(self, failures: Sequence[Result]) -> list[Group]:
        by_symptom = defaultdict(list)
        for result in failures:
            rule = result.findings[0].rule
            by_symptom["values" if rule in VALUE_RULES else rule].append(result)
        return [group for alike in by_symptom.values() for group in self._peel(alike)]

    def _peel(self, failures: list[Result]) -> Iterator[Group]:
        """One group if a description fits it well; otherwise take off the clearest part."""
        for _ in range(_MOST_GROUPS - 1):
            if self.whole(failures).passing <= len(failures):
                break
            part = self._describe(failures, keep_all=False)
            if len(part.failures) < 2 or part.passing > len(part.failures):
                break
            yield part
            taken = {result.case for result in part.failures}
            failures = [result for result in failures if result.case not in taken]
            if not failures:
                return
        yield self.whole(failures)

    def _describe(self, failures: list[Result], keep_all: bool) -> Group:
        """Add the trait that best tells failing cases from passing ones, a few times."""
        chosen: list[str] = []
        passing = self.passed
        # A wrong result is no matter of gradients, however the cases happen to fall.
        outputs = (result.findings[0].output for result in failures)
        beside_the_point = _WITH_GRADIENTS if any(o and o[:2] != "d(" for o in outputs) else None
        while len(chosen) < _MOST_TRAITS and len(passing) > len(failures) / 20:
            before = len(failures) / (len(failures) + len(passing))
            gains = {}
            among_passing = Counter(t for result in passing for t in self.traits[result.case])
            for trait, bad in Counter(t for r in failures for t in self.traits[r.case]).items():
                good = among_passing[trait]
                tells = trait != beside_the_point and good < 0.8 * len(passing)
                if tells and (bad == len(failures) or not keep_all):
                    gains[trait] = bad * math.log(bad / (bad + good) / before)
            if not gains or max(gains.values()) <= 0:
                break
            chosen.append(max(gains, key=gains.__getitem__))
            failures, passing = (self._having(chosen[-1], some) for some in (failures, passing))
        return _with_values_listed(Group(failures, tuple(chosen), len(passing)), passing)

    def _having(self, trait: str, results: list[Result]) -> list[Result]:
        return [result for result in results if trait in self.traits[result.case]]


def _with_values_listed(group: Group, passing: list[Result]) -> Group:
    """Turn "values other than normal" into "values=high or low", where that says much more."""
    for trait in group.traits:
        name = trait.partition(" other than ")[0]
        cases = [Case.parse(result.case) for result in group.failures]
        if name not in cases[0].choice or cases[0].space.factors[name].is_size:
            continue
        values = list(dict.fromkeys(case.choice[name] for case in cases))
        left = sum(Case.parse(result.case).choice[name] in values for result in passing)
        if len(values) <= _MOST_VALUES and left < group.passing / 2:
            listed = f"{name}={' or '.join(map(as_text, values))}"
            traits = tuple(listed if other == trait else other for other in group.traits)
            return Group(group.failures, traits, left)
    return group


@lru_cache(4096)
def _traits_of(case_id: str) -> dict[str, None]:
    return dict.fromkeys(_traits(Case.parse(case_id)))


def _traits(case: Case) -> Iterator[str]:
    """True statements about a case, each to follow "only". The plainest come first."""
    if case.dtype in ("bfloat16", "float16"):
        yield "16-bit dtypes"
    yield case.dtype
    choice = case.space.resolved(case.choice)
    for name, factor in case.space.factors.items():
        if factor.is_size:
            yield from _size_traits(name, choice[name], factor, choice)
        elif name == "gradients" and choice[name] != "off":
            yield _WITH_GRADIENTS
        elif name in case.departures:
            if factor.baseline in (None, False):
                yield f"with {name}"
            elif len(factor.values) > 2:
                yield f"{name} other than {as_text(factor.baseline)}"
            yield f"{name}={as_text(choice[name])}"
        elif factor.baseline in (None, False):
            yield f"without {name}"
    if 0 in (choice[name] for name, f in case.space.factors.items() if f.is_size and f.baseline):
        yield "empty inputs"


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
