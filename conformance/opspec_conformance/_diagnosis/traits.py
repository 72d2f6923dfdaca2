"""What failing cases have in common, where that is too much for chance."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opspec._base.formats import HALF_DTYPES
from opspec_conformance._cases.case import Case, as_text
from opspec_conformance._cases.factors import Factor

_MOST_TRAITS = 3
_MOST_VALUES = 8
_CHANCE = 0.05
_TILES = (2, 4, 8, 16, 32, 64, 128)
# About how many traits of each sort there are to choose from, and so to hold by chance.
_DTYPE, _OPTION, _BOUND, _OBSCURE = 2, 10, 50, 200

Facts = dict[str, Any]


class Trait(NamedTuple):
    text: str
    """Worded to follow "only"."""
    factor: str
    test: Callable[[Any], bool]
    """Of that factor's entry in `facts`."""
    rivals: int

    def holds(self, case: Facts) -> bool:
        return self.test(case[self.factor])


def facts(case: Case) -> Facts:
    """The value of each factor, and what else a trait may be about."""
    choice, factors = case.space.resolved(case.choice), case.space.factors
    excess = {
        f"{n} - {f.follows}": choice[n] - choice[f.follows] for n, f in factors.items() if f.follows
    }
    whole = {":dtype": case.dtype, ":empty": is_empty(case), ":id": repr(case.non_defaults)}
    return choice | excess | whole


def is_empty(case: Case) -> bool:
    sizes = (n for n, f in case.space.factors.items() if f.is_size and f.baseline and n != "rank")
    return any(case.choice[name] == 0 for name in sizes)


def is_ordinary(case: Case) -> bool:
    """Whether it has none of the values that the suite tries only alone, as edge cases."""
    factors = case.space.factors
    usual = (factors[n].is_size or v in factors[n].mixed for n, v in case.non_defaults.items())
    return all(usual) and not (is_empty(case) or case.is_huge)


def shared_traits(
    factors: Mapping[str, Factor], failing: Sequence[Facts], passing: Sequence[Facts]
) -> list[Trait]:
    """A few traits of every failing case, each of which sets apart many of the passing ones."""
    candidates, chosen = list(traits_of(factors, failing)), list[Trait]()
    while len(chosen) < _MOST_TRAITS and len(passing) > len(failing) / 20:
        chances = [_log_chance(trait, failing, passing) for trait in candidates]
        if min(chances, default=0) > math.log(_CHANCE):
            break
        chosen.append(candidates[chances.index(min(chances))])
        passing = [case for case in passing if chosen[-1].holds(case)]
    return chosen


def _log_chance(trait: Trait, failing: Sequence[Facts], passing: Sequence[Facts]) -> float:
    """Of some such trait holding for all the failures, had they fallen on cases at random."""

    def count(cases: Sequence[Facts]) -> int:
        # One choice in three dtypes is one piece of evidence, except about dtypes.
        return len(cases) if trait.factor == ":dtype" else len({case[":id"] for case in cases})

    bad, good, alike = count(failing), count(passing), count(list(filter(trait.holds, passing)))
    if alike > 0.75 * good:
        return 0.0
    return math.log(trait.rivals * math.comb(bad + alike, bad)) - math.log(
        math.comb(bad + good, bad)
    )


def traits_of(factors: Mapping[str, Factor], cases: Sequence[Facts]) -> Iterator[Trait]:
    """The traits of all these cases. Of two that a sample cannot tell apart, the safer is first."""
    dtype = cases[0][":dtype"]
    possible = [
        Trait(dtype, ":dtype", lambda own: own == dtype, _DTYPE),
        Trait("16-bit dtypes", ":dtype", lambda own: own in HALF_DTYPES, _DTYPE),
        Trait("empty inputs", ":empty", bool, _DTYPE),
    ]
    for name, factor in factors.items():
        values = list(dict.fromkeys(case[name] for case in cases))
        possible += (_of_size if factor.is_size else _of_option)(name, factor, values)
    return (trait for trait in possible if all(map(trait.holds, cases)))


def _of_option(name: str, factor: Factor, values: list[Any]) -> Iterator[Trait]:
    def trait(text: str, test: Callable[[Any], bool], rivals: int = _OPTION) -> Trait:
        return Trait(text, name, test, rivals)

    usual = factor.baseline
    if name == "gradients":
        yield trait("with gradients", lambda own: own != "off")
        yield trait("without gradients", lambda own: own == "off", _OBSCURE)
        return
    if usual is None or usual is False:
        yield trait(f"with {name}", lambda own: own is not usual)
        yield trait(f"without {name}", lambda own: own is usual, _OBSCURE)
    listed = f"{name}={' or '.join(map(as_text, values))}"
    if values == [usual]:  # Most cases have the baseline, so failures often do by chance.
        yield trait(listed, lambda own: own == usual, _OBSCURE)
    elif usual not in values and len(values) <= _MOST_VALUES:
        yield trait(listed, lambda own: own in values, _OPTION * 4 ** (len(values) - 1))
    yield trait(f"{name} other than {as_text(usual)}", lambda own: own != usual)


def _of_size(name: str, factor: Factor, values: list[int]) -> Iterator[Trait]:
    def trait(text: str, test: Callable[[int], bool], rivals: int = _OBSCURE) -> Trait:
        return Trait(f"{name}{text}", name, test, rivals)

    def against(text: str, test: Callable[[int, int], bool], number: int, rivals: int) -> Trait:
        return trait(text.format(number), lambda size: test(size, number), rivals)

    if other := factor.follows:
        excess = f"{name} - {other}"
        yield Trait(f"{name} other than {other}", excess, bool, _OPTION)
        yield Trait(f"{name} above {other}", excess, lambda by: by > 0, _OPTION)
        yield Trait(f"{name} below {other}", excess, lambda by: by < 0, _OPTION)
    yield trait(f"={values[0]}", lambda size: size == values[0], _BOUND)
    powers = [2**power for power in range(17)]
    yield from (against(" above {}", lambda size, n: size > n, n, _BOUND) for n in powers)
    yield from (against(" up to {}", lambda size, n: size <= n, n, _OBSCURE) for n in powers[::-1])
    if name != "rank" and len(values) > 2:  # One or two sizes fit many a divisor.
        for tile in reversed(_TILES):
            yield against(" that {} does not divide", lambda size, n: size % n > 0, tile, _OBSCURE)
        for tile in _TILES:
            yield against(" that {} divides", lambda size, n: size % n == 0, tile, _OBSCURE)
