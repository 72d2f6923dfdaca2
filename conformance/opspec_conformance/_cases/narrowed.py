"""An operator's factors, narrowed to the values that one kernel is meant for."""

import itertools
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opspec_conformance._cases.factors import SAME, Choice, Space, same_value

Constraints = Mapping[str, Sequence[Any]]
"""The only values that some factors may take."""


class Narrowed:
    def __init__(self, whole: Space, constraints: Constraints) -> None:
        self.whole, self.constraints = whole, constraints
        self.factors = whole.factors
        self._excused = () if whole.is_built_in else (Exception,)
        """A third party's `cost` and `valid` were promised only the values that it lists."""

    def cost_of(self, choice: Choice) -> int:
        with suppress(*self._excused):
            return self.whole.cost_of(choice)
        return sys.maxsize

    def _is_case(self, choice: Choice) -> bool:
        with suppress(*self._excused):
            return self.whole.allows(choice)
        return False

    def is_allowed(self, name: str, value: Any) -> bool:
        allowed = self.constraints.get(name, [value])
        return any(same_value(value, each) for each in allowed)

    def allows(self, choice: Choice) -> bool:
        fits = all(self.is_allowed(name, choice[name]) for name in self.constraints)
        return fits and self._is_case(choice)

    # Each factor's values

    def mixed(self, name: str) -> Sequence[Any]:
        return self.constraints.get(name, self.factors[name].mixed)

    def listed(self, name: str) -> Sequence[Any]:
        factor = self.factors[name]
        return self.constraints.get(name, factor.mixed + factor.alone)

    def non_default(self, name: str) -> list[Any]:
        baseline = self.factors[name].baseline
        return [value for value in self.mixed(name) if not same_value(value, baseline)]

    def crossed(self, name: str) -> list[Any]:
        """With the user's own values of an option, which the suite may not list."""
        factor = self.factors[name]
        if factor.is_size:
            return []
        own = [value for value in self.constraints.get(name, ())[1:] if value not in factor.values]
        return [value for value in factor.crossed if self.is_allowed(name, value)] + own

    def values(self) -> list[Choice]:
        """Each crossed value of each factor."""
        return [{name: value} for name in self.factors for value in self.crossed(name)]

    def is_mixed(self, values: Choice) -> bool:
        return all(value in self.mixed(name) for name, value in values.items())

    def suites_values(self, name: str) -> list[Any]:
        """Of a factor that the suite adds to some operators, all but the baseline."""
        if name not in self.whole.shared:
            return []
        return [value for value in self.listed(name) if value != self.factors[name].baseline]

    # Sizes

    def sizes(self) -> list[str]:
        return [name for name, f in self.factors.items() if f.is_size and name != "repeats"]

    def axes(self) -> list[str]:
        """The sizes that may take any value."""
        return [n for n in self.sizes() if self.factors[n].longest and n not in self.constraints]

    def smallest(self, name: str, least: int) -> int | None:
        numbers = (n for n in self.listed(name) if n != SAME and n >= least)
        return min(numbers, default=None)

    def larger(self, name: str, than: int) -> list[int]:
        return [n for n in self.mixed(name) if n != SAME and n > than]

    def typical(self) -> list[Choice]:
        """Every combination of sizes that real models have, if the operator names any."""
        own = {name: self.factors[name].typical for name in self.sizes()}
        own = {name: values for name, values in own.items() if name not in self.constraints}
        own = {name: values for name, values in own.items() if values}
        combinations = itertools.product(*own.values()) if own else ()
        return [dict(zip(own, values, strict=True)) for values in combinations]

    def longest_within(self, cost: int, choice: Choice, *axes: str) -> Choice | None:
        """With these axes just past the largest power of two that can be afforded."""
        reach = min(self.factors[axis].longest for axis in axes)
        for power in range(reach.bit_length() - 1, 6, -1):
            sizes = {axis: self.past(axis, 2**power, 1) for axis in axes}
            if self.cost_of(choice | sizes) <= cost:
                return self.nearest(choice, self.sizes(), **sizes)
        return None

    def suited(self, axis: str, size: int) -> int:
        """The least size from this one up that is like those listed, which may be all that an
        operator takes: a power of two if they all are, and a multiple of whatever divides them."""
        listed = [n for n in self.factors[axis].values if n != SAME and n]
        if max(listed, default=0) > 2 and all(n.bit_count() == 1 for n in listed):
            return 1 << (size - 1).bit_length()
        step = math.gcd(*listed) or 1
        return -(-size // step) * step

    def past(self, axis: str, size: int, by: int) -> int:
        return self.suited(axis, size + by)

    # Choices

    def plain(self) -> Choice | None:
        """The case that is nearest to the baseline."""
        choice = self.whole.baseline
        for name, values in self.constraints.items():
            choice[name] = choice[name] if self.is_allowed(name, choice[name]) else values[0]
        return self.nearest(choice)

    def nearest(
        self, choice: Choice, kept: Collection[str] = (), /, **values: Any
    ) -> Choice | None:
        """`choice` with `values`, and with one other factor changed if that makes it a case."""
        if not all(self.is_allowed(name, value) for name, value in values.items()):
            return None
        choice, kept = choice | values, {*kept, *values}
        for needed in filter(None, (self.factors[name].needs for name in values)):
            if same_value(choice[needed], self.factors[needed].baseline):
                if needed in kept or not self.non_default(needed):
                    return None
                choice[needed] = self.non_default(needed)[0]
        return next(filter(self._is_case, self._near(choice, kept)), None)

    def _near(self, choice: Choice, kept: Collection[str]) -> Iterator[Choice]:
        yield choice
        for name in sorted(self.factors, key=lambda name: self.factors[name].is_size):
            if name not in kept:
                yield from (choice | {name: value} for value in self.mixed(name))

    def tiny(self, choice: Choice, axis: str, size: int) -> Choice | None:
        """The cheapest case with this size in which no other axis is trivial, but for a batch."""
        small = {}
        for name in (name for name in self.sizes() if name != axis):
            least = 1 if name in self.whole.shrinkable else 2
            is_tied = SAME in self.listed(name) and self.factors[name].follows != axis
            small[name] = SAME if is_tied else self.smallest(name, least) or choice[name]
        choice = choice | small | {axis: size}
        for name in (
            n for n in small if self.factors[n].follows == axis and SAME in self.listed(n)
        ):
            if self.cost_of(choice | {name: SAME}) <= 3 * self.cost_of(choice):
                choice[name] = SAME
        return self.nearest(choice, **{axis: size})
