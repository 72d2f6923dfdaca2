"""A contract's cases as a search's terrain: any sizes, and any numbers between those listed."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from typing import Any

from opspec import Contract
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.factors import SAME, SIZE_CLASSES, Choice
from opspec_conformance._cases.narrowed import Constraints, Narrowed
from opspec_conformance._cases.reach import can_be_made, longest
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._results import Result
from opspec_conformance._search.search import Search
from opspec_conformance._search.terrain import drawn_budget, drawn_size, room

_LONGEST = 2**20
DEAREST = 2**22
_OPTION_COUNTS = {0: 3, 1: 6, 2: 5, 3: 3, 5: 1}
"""How often so many of an operator's options are set. Many at once hide each other's faults."""
_CHANCES = {"layout": 0.5, "position": 0.5, "gradients": 0.25, "only": 0.15, "upstream": 0.1}
"""Of each of the suite's own factors being set."""
_RARELY = 0.05
_AS_IN_A_MODEL = 0.03


class CaseTerrain:
    def __init__(
        self,
        contract: Contract,
        dtypes: Sequence[str],
        constraints: Constraints | None,
        seed: int,
        dearest: int = DEAREST,
    ) -> None:
        self._contract, self._suite, self._seed = contract, suite_for(contract), seed
        self._dtypes = [dtype for dtype in dtypes if dtype in self._suite.dtypes]
        self._space = space = Narrowed(self._suite.space, constraints or {})
        self._plain = space.plain()
        self._dearest = max(dearest, 2 * space.cost_of(self._plain) if self._plain else 0)
        self._options = [
            name for name, f in space.factors.items() if not f.is_size and space.listed(name)[1:]
        ]

    def search(self, results: Iterable[tuple[Case, Result]]) -> Search[Case]:
        """One that starts from these results. Graphs and huge cases are too slow to shrink."""
        failures = [
            (case, result)
            for case, result in results
            if result.findings and not (case.is_huge or case.choice["calls"] in GRAPH_CALLS)
        ]
        return Search(self, f"{self._contract.name}/{self._seed}", failures)

    # Exploring

    def drawn(self, rng: Random) -> Case | None:
        if self._plain is None or not self._dtypes:
            return None
        choice: Choice | None = self._plain
        (count,) = rng.choices(list(_OPTION_COUNTS), list(_OPTION_COUNTS.values()))
        chosen: list[str] = []
        shared = [name for name in self._options if name in self._space.whole.shared]
        names = [name for name in shared if rng.random() < _CHANCES.get(name, _RARELY)]
        for name in [*self._some_options(rng, count, without=shared), *names]:
            value = {name: self._value(name, rng)}
            choice = self._space.nearest(choice or {}, chosen, **value) or choice
            chosen.append(name)
        assert choice is not None
        if rng.random() < _AS_IN_A_MODEL and (typical := self._space.typical()):
            choice = self._as_in_a_model(choice | rng.choice(typical), rng)
        else:
            choice = self._with_sizes(choice, chosen, drawn_budget(rng) // self._suite.effort, rng)
        return self._case(rng.choice(self._dtypes), choice, self._seed)

    def nudged(self, point: Case, rng: Random) -> Case | None:
        sizes = self._space.sizes()
        names = [*self._some_options(rng, 1), *rng.sample(sizes, min(len(sizes), 1))]
        if not names or rng.random() < 0.1:
            return replace(point, seed=self._seed + rng.randrange(1000))
        name = rng.choice(names)
        if name in self._options:
            is_set = name in self.options(point) and rng.random() < 0.3
            value = self._space.listed(name)[0] if is_set else self._value(name, rng)
        else:
            value = self._size(name, 3 * max(self.sizes(point).get(name, 1), 1), rng)
        choice = self._space.nearest(point.choice, **{name: value})
        return (choice and self._case(point.dtype, choice, point.seed)) or None

    def _some_options(self, rng: Random, count: int, without: Sequence[str] = ()) -> list[str]:
        names = [name for name in self._options if name not in without]
        weights = [math.sqrt(len(self._space.listed(name))) for name in names]
        return rng.choices(names, weights, k=count) if names else []

    def _as_in_a_model(self, choice: Choice, rng: Random) -> Choice:
        for axis in rng.sample(list(self.axes), min(len(self.axes), 2)):
            most = self._room(choice, axis, self._dearest // rng.choice([4, 16, 64]))
            choice = choice | {axis: self._size(axis, most, rng)}
        return choice

    def _value(self, name: str, rng: Random) -> Any:
        listed = self._space.listed(name)
        if name not in (*self._space.constraints, *self._space.whole.shared):
            listed = self._space.factors[name].values  # With those of the full level.
        first, second = rng.choice(listed[1:]), rng.choice(listed)
        is_free = name not in self._space.constraints and rng.random() < 0.4
        # A third party's integers may be names, as a number of bits is.
        is_free &= self._space.whole.is_built_in or type(first) is type(second) is float
        return _between(first, second, rng) if is_free else first

    def _with_sizes(self, choice: Choice, kept: list[str], budget: int, rng: Random) -> Choice:
        """From the least, each axis in turn takes a share of what is left of the budget."""
        space, names = self._space, self._space.sizes()
        tied = [name for name in names if choice[name] == SAME and rng.random() < 0.5]
        for name in (name for name in names if name not in tied):
            least = {name: space.smallest(name, least=2) or choice[name]}
            choice = choice | least if space.allows(choice | least) else choice
        budget = max(budget, 2 * space.cost_of(choice))
        for name in rng.sample(names, len(names)):
            for _ in range(3 * (name not in tied)):
                size = self._size(name, self._room(choice, name, budget), rng)
                changed = space.nearest(choice, [*kept, *names], **{name: size})
                if changed and space.cost_of(changed) <= budget:
                    choice = changed
                    break
        return choice

    def _room(self, choice: Choice, name: str, budget: int) -> int:
        def fits(size: int) -> bool:
            return self._space.cost_of(choice | {name: size}) <= budget

        return room(fits, self.axes.get(name, 0))

    def _size(self, name: str, most: int, rng: Random) -> Any:
        if (typical := self._space.factors[name].typical) and rng.random() < 0.15:
            return rng.choice(typical)
        if name not in self.axes or rng.random() < 0.15:
            return rng.choice(self._space.listed(name))
        return self._space.suited(name, drawn_size(rng, min(most, self.axes[name])))

    @cached_property
    def axes(self) -> dict[str, int]:
        """The largest size of each axis that may take any."""
        reach = {axis: self._reach(axis) for axis in self._space.axes()}
        return {axis: size for axis, size in reach.items() if size}

    def _reach(self, axis: str) -> int:
        own = self._space.factors[axis].longest
        own = _LONGEST if own >= SIZE_CLASSES[-1] else 2 * own
        if self._space.whole.is_built_in:
            return own
        base = self._space.tiny(self._plain or {}, axis, self._space.past(axis, own // 4, 0))
        if base is None:
            return 0
        case = Case(self._contract, self._dtypes[0], self._space.whole.non_defaults(base))
        return min(own, longest(case, axis, self._dearest // 16))

    def _case(self, dtype: str, choice: Choice, seed: int) -> Case | None:
        for name, factor in self._space.factors.items():  # One case has one id.
            if factor.baseline == SAME and choice[name] == choice[factor.follows or name]:
                choice = choice | {name: SAME} if self._space.is_allowed(name, SAME) else choice
        choice = choice | {name: self._space.factors[name].baseline for name in self._idle(choice)}
        if not self._space.allows(choice):
            return None
        case = Case(self._contract, dtype, self._space.whole.non_defaults(choice), seed)
        fits = (
            self._space.cost_of(choice) <= self._dearest and case.cost_if_not_empty <= self._dearest
        )
        return case if fits and can_be_made(case, self._dearest // 8) else None

    def _idle(self, choice: Choice) -> list[str]:
        """The axes that it lacks, as one of rank 1 lacks rows. A third party's cost cannot tell."""
        cost = self._space.cost_of(choice)
        own = (name for name in self.axes if self._space.whole.is_built_in and choice[name] != SAME)
        return [n for n in own if 0 < cost == self._space.cost_of(choice | {n: choice[n] + 64})]

    # Shrinking

    def cost(self, point: Case) -> int:
        return point.cost * self._suite.effort

    def options(self, point: Case) -> Mapping[str, Any]:
        plain, factors = self._plain or {}, self._space.factors
        own = point.choice.items()
        return {n: value for n, value in own if not factors[n].is_size and value != plain.get(n)}

    def plainer(self, point: Case) -> Iterator[Case]:
        for name, value in self.options(point).items():
            mixed = self._space.mixed(name)
            # The earlier a value is listed, the plainer it is.
            simpler = [*mixed[: mixed.index(value)]] if value in mixed else [*mixed]
            for other in simpler[:2]:
                choice = point.choice | {name: other}
                yield from filter(None, [self._case(point.dtype, choice, point.seed)])

    def sizes(self, point: Case) -> Mapping[str, int]:
        choice = self._space.whole.resolved(point.choice)
        idle = self._idle(point.choice)
        return {name: choice[name] for name in self._space.sizes() if name not in idle}

    def resized(self, point: Case, name: str, size: int) -> Iterator[Case]:
        is_suited = name in self.axes and size == self._space.suited(name, size)
        if not (is_suited or size in self._space.listed(name)):
            return
        apart = {**point.choice, **self.sizes(point), name: size}
        choices = apart, point.choice | {name: size}
        cases = (self._case(point.dtype, choice, point.seed) for choice in choices)
        yield from dict.fromkeys(filter(None, cases))

    def reseeded(self, point: Case, step: int) -> Case:
        return replace(point, seed=self._seed + step)

    def retyped(self, point: Case) -> Iterator[Case]:
        return (replace(point, dtype=dtype) for dtype in self._dtypes if dtype != point.dtype)


def _between(first: Any, second: Any, rng: Random) -> Any:
    """A number between two, at any scale. Other values have nothing between them."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(_between(a, b, rng) for a, b in zip(first, second, strict=True))
    if {type(first), type(second)} not in ({int}, {float}, {int, float}):
        return first
    low, high = sorted((first, second))
    value = low * (high / low) ** rng.random() if low > 0 else rng.uniform(low, high)
    value = round(value) if type(low) is type(high) is int else float(f"{value:.3g}")
    return min(max(value, low), high)
