"""Cases that cross sizes with options, since kernels switch algorithm by size.

Each axis in turn goes just past each size class while the others stay tiny. The values to try there
are packed into few cases, since each is dear.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opspec import Contract
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.factors import SAME, SIZE_CLASSES, Choice
from opspec_conformance._cases.narrowed import Narrowed
from opspec_conformance._cases.reach import can_be_made, longest
from opspec_conformance._cases.shared import POSITIONS
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._tolerances.formats import TESTED_DTYPES

_PAST = (1, 128, 3, 8)
"""How far past its class a size is, in turn: vector paths take only some multiples."""
_CHEAP = 12_000
"""Up to this cost, a case takes no longer than the least."""
_LOAD, _MOST_PACKS = 3, 14
"""How many values a case should hold, unless that takes more cases than this."""
_BLINDING_LOAD = 4
_BATCH_SHARE = 5


class Limits(NamedTuple):
    """On the cost of a size class's plainest case."""

    patterns: int
    """Within this a class meets every value. Beyond, it meets only the mixed values of options."""
    options: int
    """Beyond this it is left out."""
    unshared: int
    """The dtypes share out a class's cases if these cost more in all, unless it is a last one."""

    def divided(self, by: int) -> "Limits":
        return Limits(*(limit // by for limit in self))


@dataclass(frozen=True)
class _Pack:
    choice: Choice
    chosen: set[str]
    load: int = 0


class Crossing:
    def __init__(self, contract: Contract, dtype: str, space: Narrowed, limits: Limits) -> None:
        self._contract, self._dtype, self._space, self._limits = contract, dtype, space, limits
        self._factors, self._is_built_in = space.factors, suite_for(contract).is_built_in

    def choices(self) -> Iterator[Choice]:
        """Cheap ones first."""
        plain = self._space.plain()
        if plain is None or self._case(plain).cost_if_not_empty > self._limits.options:
            return
        found = [*self._one_array_apart(plain), *self._sharing_memory(plain)]
        found += self._share(list(self._degenerate(plain)), self._limits.options)
        found += self._share(list(self._degenerate_with_options(plain)), self._limits.options // 2)
        found += [*self._higher_ranks(plain), *self._unequal_to_typical(plain)]
        for sizes in self._space.typical()[:2]:
            found += self._with_each_option(plain, sizes)
        found += [*self._two_long_axes(plain), *self._as_in_models(plain)]
        values = [(value, self._is_placed(plain, value)) for value in self._values()]
        for axis in self._space.axes():
            found += self._along(axis, plain, values)
        found.sort(key=lambda choice: max(self._space.cost_of(choice), _CHEAP))
        yield from (
            choice for choice in found if can_be_made(self._case(choice), self._limits.options)
        )

    def _case(self, choice: Choice) -> Case:
        return Case(self._contract, self._dtype, self._space.whole.non_defaults(choice))

    # At ordinary sizes

    def _one_array_apart(self, plain: Choice) -> Iterator[Choice]:
        """A kernel that checks one array's strides may fall back, and so hide that it has
        forgotten another's."""
        for name in self._space.suites_values("only"):
            for layout in ("transposed", "stepped"):
                yield from filter(None, [self._space.nearest(plain, only=name, layout=layout)])

    def _sharing_memory(self, plain: Choice) -> Iterator[Choice]:
        # Autograd gives a kernel an alias of each array, so only without it are two one object.
        forward = plain | {"gradients": "off"} if "gradients" in plain else plain
        for choice in (forward, self._with_optional_arrays(plain)):
            for memory in self._space.suites_values("memory"):
                yield from filter(None, [self._space.nearest(choice, memory=memory)])

    def _degenerate(self, plain: Choice) -> Iterator[Choice]:
        """One row, or one query, often has a path of its own, which must mind strides too."""
        for axis in self._space.axes():
            if 1 in self._factors[axis].values:
                for layout in self._space.crossed("layout"):
                    yield from filter(
                        None, [self._space.nearest(plain, layout=layout, **{axis: 1})]
                    )

    def _degenerate_with_options(self, plain: Choice) -> Iterator[Choice]:
        """And such a path must mind the options, at each rank."""
        space, full = self._space, self._with_optional_arrays(plain)
        for axis in (axis for axis in space.axes() if 1 in self._factors[axis].values):
            yield from self._with_each_option(plain, {axis: 1})
            for rank in self._ranks():
                yield from filter(None, [space.nearest(full, rank=rank, **{axis: 1})])

    def _with_each_option(self, plain: Choice, sizes: Choice) -> Iterator[Choice]:
        if base := self._space.nearest(plain, **sizes):
            values = [value for value in self._values() if self._is_mixed(value)]
            rng = random.Random(f"{self._contract.name}/{sizes}")
            yield from (p.choice for p in self._packed(_Pack(base, {*sizes}), values, rng, 0))

    def _ranks(self) -> Sequence[int]:
        return self._space.mixed("rank") if "rank" in self._space.sizes() else ()

    def _higher_ranks(self, plain: Choice) -> Iterator[Choice]:
        """Some layouts need four axes to differ from the rest."""
        for layout in self._space.suites_values("layout") if 4 in self._ranks() else ():
            yield from filter(None, [self._space.nearest(plain, layout=layout, rank=4)])

    def _unequal_to_typical(self, plain: Choice) -> Iterator[Choice]:
        """Such as a model's depth of keys with each depth of values."""
        for name in (name for name in self._space.axes() if self._factors[name].follows):
            leader = self._factors[name].follows or name
            for typical in self._factors[leader].typical:
                for size in self._space.mixed(name):
                    yield from filter(
                        None, [self._space.nearest(plain, **{leader: typical, name: size})]
                    )

    # Where the other axes matter too

    def _with_optional_arrays(self, choice: Choice) -> Choice:
        for name in self._contract.differentiable:
            if choice.get(name, "") is None and (given := self._space.non_default(name)):
                choice = self._space.nearest(choice, **{name: given[0]}) or choice
        return choice

    def _two_long_axes(self, plain: Choice) -> list[Choice]:
        """A kernel may cut one axis into chunks by the length of another."""
        space, found = self._space, []
        axes = [a for a in space.axes() if self._factors[a].longest == SIZE_CLASSES[-1]]
        for pair in itertools.combinations(axes if self._is_built_in else (), 2):
            base = space.tiny(plain, pair[0], SIZE_CLASSES[0])
            choice = base and space.longest_within(self._limits.patterns, base, *pair)
            found += [self._with_optional_arrays(choice)] if choice else []
        return self._share(found, self._limits.options)

    def _as_in_models(self, plain: Choice) -> Iterator[Choice]:
        """Fast paths take only some head depths, or only some numbers of heads in a group."""
        space = self._space
        for axis in space.axes():
            if (
                self._factors[axis].longest == SIZE_CLASSES[-1]
                and axis not in space.whole.shrinkable
            ):
                others = [sizes | {axis: 1} for sizes in space.typical()]
                others = [sizes for n, sizes in enumerate(others) if sizes not in others[:n]]
                longest = (
                    space.longest_within(self._limits.options * 2 // 3, plain | s, axis)
                    for s in others
                )
                yield from self._share(list(filter(None, longest)))

    # Past each size class

    def _values(self) -> Iterator[Choice]:
        for name in self._factors:
            yield from ({name: value} for value in self._space.crossed(name))

    def _is_placed(self, plain: Choice, value: Choice) -> bool:
        choice = self._space.suites_values("position") and self._space.nearest(plain, **value)
        case = choice and self._case(choice)
        return bool(case and can_be_made(case, self._limits.options) and case.has_special_places())

    def _along(
        self, axis: str, plain: Choice, values: Sequence[tuple[Choice, bool]]
    ) -> Iterator[Choice]:
        bases = self._bases(axis, plain)
        last = max(bases, default=0)
        reaches_far = last == SIZE_CLASSES[-1] or not self._is_built_in
        # A batch's length seldom matters to what a row's values do.
        most = self._limits.patterns // (
            _BATCH_SHARE if axis in self._space.whole.shrinkable else 1
        )
        top = max((n for n, base in bases.items() if self._space.cost_of(base) <= most), default=0)
        for size, base in bases.items():
            # A fault that begins at some size shows in the last classes, so every dtype has all
            # their cases. With the same packs in each dtype, the others' shares add up.
            is_whole = size in (top, last) and (size > top or reaches_far)
            name = f"{self._contract.name}/{axis}/{size}"
            rng = random.Random(f"{name}/{self._dtype}" if is_whole else name)
            wanted = [*self._unequal_sizes(base, axis)]
            for value, is_placed in values:
                if size <= top or self._is_mixed(value):
                    positions = _positions(size, top, rng) if is_placed else ()
                    wanted += [value | {"position": each} for each in positions] or [value]
            packs = self._packed(
                _Pack(base, {axis}), wanted, rng, _MOST_PACKS if size <= top else 0
            )
            choices = [self._finished(pack, axis, size, n, rng) for n, pack in enumerate(packs)]
            yield base
            yield from choices if is_whole else self._share(choices, self._limits.unshared)
        for power in range(8, top.bit_length()):
            exact = bases[min(size for size in bases if size >= 2**power)] | {axis: 2**power}
            yield from filter(self._space.allows, [exact])

    def _is_mixed(self, value: Choice) -> bool:
        return all(own in self._space.mixed(name) for name, own in value.items())

    def _bases(self, axis: str, plain: Choice) -> dict[int, Choice]:
        """For each size class that can be afforded, its plainest case."""
        bases: dict[int, Choice] = {}
        reach = self._factors[axis].longest
        for size in (size for size in SIZE_CLASSES if size <= reach):
            base = self._space.tiny(plain, axis, self._space.past(axis, size, 1))
            if base is None or self._space.cost_of(base) > self._limits.options:
                break
            if not bases:
                reach = min(reach, longest(self._case(base), axis, self._limits.patterns))
            if size > reach:
                break
            bases[size] = base
        return bases

    def _unequal_sizes(self, base: Choice, axis: str) -> Iterator[Choice]:
        """As with fewer heads of keys than of queries."""
        for name, factor in self._factors.items():
            if not factor.follows or name == axis or base[name] != SAME:
                continue
            own = self._space.smallest(name, least=1 if factor.is_feature else 2)
            leader = factor.follows
            larger = own and self._space.smallest(leader, least=own + 1)
            if larger:
                yield {name: own} if leader == axis else {name: own, leader: larger}

    def _packed(
        self, empty: _Pack, wanted: list[Choice], rng: random.Random, most: int
    ) -> list[_Pack]:
        """Cases that have all the values between them: the fewest, or up to `most` light ones."""
        gradients = empty.choice.get("gradients")
        alone = [(value, self._with(empty, value)) for value in wanted]
        # A value that rules out gradients would cost its neighbours their backward pass.
        apart = [p for _, p in alone if p and p.choice.get("gradients") != gradients]
        rest = [value for value, pack in alone if pack and pack not in apart]
        rng.shuffle(rest)
        rest.sort(key=lambda value: (self._needs_another(value), -self._load(value)))
        rivals = max(Counter(next(iter(value)) for value in rest).values(), default=0)
        count = max(rivals, min(math.ceil(sum(map(self._load, rest)) / _LOAD), most))
        packs = [empty] * count
        for value in rest:
            packs.sort(key=lambda pack: (self._lacks_need(pack, value), pack.load))
            for index, pack in enumerate([*packs, empty]):
                fuller = self._with(pack, value)
                if fuller and fuller.choice.get("gradients") == gradients:
                    packs[index : index + 1] = [fuller]
                    break
        return [*(pack for pack in packs if pack is not empty), *apart]

    def _with(self, pack: _Pack, value: Choice) -> _Pack | None:
        if any(name in pack.chosen and pack.choice[name] != value[name] for name in value):
            return None
        choice = self._space.nearest(pack.choice, pack.chosen, **value)
        if choice is None or self._space.cost_of(choice) > self._limits.options:
            return None
        changed = {name for name in choice if choice[name] != pack.choice[name]}
        return _Pack(choice, pack.chosen | changed | value.keys(), pack.load + self._load(value))

    def _load(self, value: Choice) -> int:
        is_blinding = any(own in self._factors[name].blinding for name, own in value.items())
        return _BLINDING_LOAD if is_blinding else 1

    def _needs_another(self, value: Choice) -> bool:
        return any(self._factors[name].needs for name in value)

    def _lacks_need(self, pack: _Pack, value: Choice) -> bool:
        needs = filter(None, (self._factors[name].needs for name in value))
        return any(pack.choice[name] == self._factors[name].baseline for name in needs)

    def _finished(
        self, pack: _Pack, axis: str, size: int, number: int, rng: random.Random
    ) -> Choice:
        """With its own size in the class, and the other axes as ordinary as they come free."""
        choice, space = pack.choice, self._space
        changes = [{axis: space.past(axis, size, _PAST[number % len(_PAST)])}]
        others = [name for name in space.sizes() if name not in {axis, *pack.chosen}]
        for name in rng.sample(others, len(others)):
            if choice[name] != SAME and (larger := space.larger(name, choice[name])):
                changes.append({name: rng.choice(larger)})
        most = max(_CHEAP, space.cost_of(choice) * 3 // 2)
        for change in changes:
            if space.allows(choice | change) and space.cost_of(choice | change) <= most:
                choice = choice | change
        if choice["layout"] != "dense":  # An axis of 1 has no stride to get wrong.
            for name in reversed([n for n in space.whole.shrinkable if choice[n] == 1][-1:]):
                wider = choice | {name: space.smallest(name, least=2) or 1}
                if space.allows(wider) and space.cost_of(wider) <= self._limits.patterns:
                    choice = wider
        return choice

    def _share(self, packs: list[Choice], beyond: int = 0) -> list[Choice]:
        """This dtype's part of them, if they cost more than `beyond` in all."""
        if sum(max(self._space.cost_of(choice), _CHEAP) for choice in packs) <= beyond:
            return packs
        dtypes = [dtype for dtype in TESTED_DTYPES if dtype in self._space.dtypes] or [self._dtype]
        turn = dtypes.index(self._dtype) if self._dtype in dtypes else 0
        return packs[turn :: len(dtypes)]


def _positions(size: int, top: int, rng: random.Random) -> Sequence[str]:
    """Tails and whole first blocks are where long axes go wrong most."""
    if size == SIZE_CLASSES[0]:
        return POSITIONS
    return ("last", "leading") if size == top else [rng.choice(POSITIONS)]
