"""Which cases a level runs. The list depends on the level, and the seed changes only their data."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from opspec import Contract
from opspec._base.suggestions import nearest
from opspec_conformance._cases.allotment import Allotment, Limits
from opspec_conformance._cases.case import LARGEST_COST, Case, check_cost
from opspec_conformance._cases.crossing import Crossing
from opspec_conformance._cases.factors import Choice, same_value
from opspec_conformance._cases.narrowed import Constraints, Narrowed
from opspec_conformance._cases.shared import CROSSED_ONLY
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._tolerances.formats import TESTED_DTYPES

_T = TypeVar("_T")


@dataclass(frozen=True)
class Level:
    sweeps: bool
    """Whether to try each value alone, and each two arguments together."""
    rounds: int
    """How many times every pair of values is covered; with 0, a few mixes are run."""
    mix_cost: int
    """The most that one mix may cost."""
    total_cost: int
    """Sizes that the user sets thin the list out to about this, for each dtype."""
    graphs: tuple[int, int] = (0, 0)
    """How many cases of each dtype are traced, and how many compiled."""
    crossing: Limits | None = None
    is_full: bool = False


LEVELS = {
    "quick": Level(sweeps=False, rounds=0, mix_cost=10_000, total_cost=2**22),
    "standard": Level(
        sweeps=True,
        rounds=1,
        mix_cost=30_000,
        total_cost=2**25,
        graphs=(1, 1),
        crossing=Limits(patterns=270_000, options=1_100_000, unshared=250_000),
    ),
    "full": Level(
        sweeps=True,
        rounds=6,
        mix_cost=200_000,
        total_cost=2**29,
        graphs=(12, 4),
        crossing=Limits(patterns=2**22, options=2**23, unshared=2**30),
        is_full=True,
    ),
}
_QUICK_MIXES = 6
_UNSHARED_WHEN_ALONE = 6
_FEWEST_CASES = 12
_AFFORDABLE = 2**23


def generate(
    contract: Contract,
    dtype: str,
    level: str,
    seed: int = 0,
    constraints: Constraints | None = None,
    beside: Sequence[str] = TESTED_DTYPES,
) -> list[Case]:
    """`beside` has all the dtypes of the run, which share out the dearer cases."""
    if level not in LEVELS:
        raise ValueError(nearest("level", level, LEVELS))
    suite = suite_for(contract)
    if dtype not in suite.dtypes:
        return []
    space = suite.space
    narrowed = Narrowed(space, constraints or {})
    planner = _Planner(narrowed, LEVELS[level], random.Random(f"{contract.name}/{dtype}"))
    choices = list(planner.choices(contract.parameters))
    if limits := LEVELS[level].crossing:
        if not set(beside) >= set(TESTED_DTYPES) & set(suite.cases.dtypes):
            limits = limits._replace(unshared=limits.unshared * _UNSHARED_WHEN_ALONE)
        allotment = Allotment(contract, dtype, narrowed, limits.divided(suite.effort))
        choices += Crossing(allotment).choices()
    if LEVELS[level].is_full:
        extra = [space.baseline | c for c in space.full if dtype == "float32" or "repeats" not in c]
        choices += filter(narrowed.allows, extra)
    if "calls" not in (constraints or {}):
        choices = [choice for choice in choices if choice["calls"] not in GRAPH_CALLS]
    cases = [Case(contract, dtype, space.non_defaults(choice), seed) for choice in choices]
    cases = list(dict.fromkeys(cases))
    sizes = {n: values for n, values in (constraints or {}).items() if space.factors[n].is_size}
    cases = _affordable(cases, sizes) if sizes else cases
    for case in cases:
        check_cost(case)
    return _thinned(cases, LEVELS[level].total_cost) if sizes else cases


def _affordable(cases: list[Case], sizes: Constraints) -> list[Case]:
    """Without the cases in which the user's sizes meet a long axis of the suite's own."""
    cheapest = (
        min((case.cost for case in cases if same_value(case.choice[name], value)), default=0)
        for name, values in sizes.items()
        for value in values
    )
    needed = max(cheapest)
    limit = max(_AFFORDABLE, needed, min(16 * needed, LARGEST_COST))
    return [case for case in cases if case.cost <= limit]


def in_graphs(cases: Sequence[Case], level: str) -> list[Case]:
    """A sample of one operator's `cases`, to run again as graphs. It favours many options."""
    suited = [
        case
        for case in cases
        if not case.is_huge and case.cost <= LEVELS[level].mix_cost
        if case.choice.get("gradients", "all") == "all"
        if case.space.allows(case.choice | {"calls": GRAPH_CALLS[0]})
    ]
    if not suited:
        return []
    rng, sample = random.Random(f"{suited[0].contract.name}/{suited[0].dtype}"), []
    weights = [(1 + len(case.non_defaults)) ** 2 for case in suited]
    for calls, count in zip(GRAPH_CALLS, LEVELS[level].graphs, strict=True):
        for case in rng.choices(suited, weights, k=count):
            choice = case.choice | {"calls": calls, "layout": "dense"}
            sample.append(replace(case, non_defaults=case.space.non_defaults(choice)))
    return list(dict.fromkeys(sample))


def _thinned(cases: list[Case], budget: int) -> list[Case]:
    total = sum(case.cost for case in cases)
    if total <= budget:
        return cases
    return spread(cases, max(len(cases) * budget // total, _FEWEST_CASES))


def spread(items: Sequence[_T], count: int) -> list[_T]:
    """At most `count` of `items`, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


class _Planner:
    """Completes partial choices, which set only some factors, into the choices of a level."""

    def __init__(self, narrowed: Narrowed, level: Level, rng: random.Random) -> None:
        self.narrowed, self.level, self.rng = narrowed, level, rng
        self.space = space = narrowed.whole
        self.constraints = narrowed.constraints
        self.mixed = {name: narrowed.mixed(name) for name in space.factors}
        self.options = [name for name, factor in space.factors.items() if not factor.is_size]
        self.sizes = [name for name, factor in space.factors.items() if factor.is_size]

    def choices(self, parameters: Sequence[str]) -> Iterator[Choice]:
        partials = [{}, *({name: v} for name, values in self.constraints.items() for v in values)]
        partials += self.space.edges
        if self.level.sweeps:
            partials += [*self.space.large, *self._sweeps(), *self._argument_pairs(parameters)]
        for partial in partials:
            if choice := self._completed(partial):
                yield self._shrunk(choice, partial)
        if self.level.rounds == 0:
            yield from itertools.islice(self._mixes(), _QUICK_MIXES)
        for _ in range(self.level.rounds):
            yield from self._mixes()

    def _sweeps(self) -> Iterator[Choice]:
        for name, factor in self.space.factors.items():
            if name in self.space.shared and name in CROSSED_ONLY:
                continue
            values = factor.values if self.level.is_full else factor.mixed + factor.alone
            yield from (self._switched_on({name: value}) for value in values[1:])

    def _argument_pairs(self, parameters: Sequence[str]) -> Iterator[Choice]:
        """Each pair of arguments alone, so that no third one can hide a fault in the pair."""
        names = [
            name for name in self.options if name in parameters and self.narrowed.non_default(name)
        ]
        for pair in itertools.combinations(names, 2):
            yield self._switched_on(
                {name: self.rng.choice(self.narrowed.non_default(name)) for name in pair}
            )

    def _switched_on(self, partial: Choice) -> Choice:
        """`partial`, with the factors that it needs to have any effect."""
        partial = dict(partial)
        for name in list(partial):
            needed = self.space.factors[name].needs
            if needed and needed not in partial and self.narrowed.non_default(needed):
                partial[needed] = self.rng.choice(self.narrowed.non_default(needed))
        return partial

    def _completed(self, partial: Choice) -> Choice | None:
        """The valid choice nearest to `partial` that meets the constraints."""
        choice = self.space.baseline | partial
        for name, values in self.constraints.items():
            if name not in partial or not self.narrowed.is_allowed(name, partial[name]):
                choice[name] = self.rng.choice(values)
        if self.space.allows(choice):
            return choice
        for name in sorted(choice, key=lambda name: name in partial):
            for value in self.mixed[name]:
                if self.space.allows(choice | {name: value}):
                    return choice | {name: value}
        return None

    def _mixes(self) -> Iterator[Choice]:
        """Cover every pair of options' values, greedily, on random sizes."""
        names = [name for name in self.options if len(self.mixed[name]) > 1]
        uncovered = {
            frozenset(pair): dict(pair)
            for two in itertools.combinations(names, 2)
            for pair in itertools.product(*([(n, v) for v in self.mixed[n]] for n in two))
        }
        order = self.rng.sample(list(uncovered), len(uncovered))
        for key in order:
            if key not in uncovered:
                continue
            partial = self._switched_on(uncovered.pop(key))
            choice = self._completed(partial)
            if choice is None:
                continue
            for name in self.rng.sample(names, len(names)):
                if name not in partial:
                    choice = self._best_for(name, choice, uncovered)
            for pair in itertools.combinations(self._effective(choice), 2):
                uncovered.pop(frozenset(pair), None)
            yield self._with_random_sizes(choice)
        if not order:
            plain = self._completed({})
            yield from (self._with_random_sizes(plain) for _ in range(_QUICK_MIXES) if plain)

    def _effective(self, choice: Choice) -> list[tuple[str, Any]]:
        effective = self.space.baseline | self.space.non_defaults(choice)
        return [(name, effective[name]) for name in self.options]

    def _best_for(self, name: str, choice: Choice, uncovered: Mapping[Any, Choice]) -> Choice:
        others = [(other, choice[other]) for other in self.options if other != name]

        def gain(value: Any) -> int:
            return sum(frozenset([(name, value), other]) in uncovered for other in others)

        for value in sorted(self.mixed[name], key=gain, reverse=True):
            if self.space.allows(choice | {name: value}):
                return choice | {name: value}
        return choice

    def _shrunk(self, choice: Choice, partial: Choice) -> Choice:
        for name in self.space.shrinkable:
            smaller = {n for n in self.mixed[name] if name not in partial and 0 < n < choice[name]}
            for value in sorted(smaller, reverse=True):
                too_costly = self.space.cost_of(choice) > self.level.mix_cost
                if too_costly and self.space.allows(choice | {name: value}):
                    choice = choice | {name: value}
        return choice

    def _with_random_sizes(self, choice: Choice) -> Choice:
        choice = self._shrunk(choice, {})
        budget = max(self.level.mix_cost, self.space.cost_of(choice))
        for name in self.rng.sample(self.sizes, len(self.sizes)) * 2:
            changed = choice | {name: self.rng.choice(self.mixed[name])}
            if self.space.cost_of(changed) <= budget and self.space.allows(changed):
                choice = changed
        return choice
