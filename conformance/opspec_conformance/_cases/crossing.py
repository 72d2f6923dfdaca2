"""Cases that cross sizes with options and layouts, since kernels switch algorithm by size."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random

from opspec_conformance._cases.allotment import Allotment
from opspec_conformance._cases.case import OVERHEAD
from opspec_conformance._cases.factors import SIZE_CLASSES, Choice
from opspec_conformance._cases.long_axes import LongAxes
from opspec_conformance._cases.packing import Pack, Packer

_GROUP_SIZES = (5, 7, 12, 17, 24, 33, 72)
_FULL_GRID = 2**20
"""A launch may have only 65,535 blocks, and a block seldom takes more than 16 rows."""


class Crossing:
    def __init__(self, allotment: Allotment) -> None:
        self._allotment, self._share = allotment, allotment.share
        self._contract, self._space = allotment.contract, allotment.space
        self._factors, self._limits = self._space.factors, allotment.limits
        self._packer = Packer(self._space, self._limits.options)

    def choices(self) -> Iterator[Choice]:
        """Cheap ones first."""
        plain = self._space.plain()
        if plain is None or self._allotment.case(plain).cost_if_not_empty > self._limits.options:
            return
        found = [*self._one_array_apart(plain), *self._sharing_memory(plain)]
        found += self._share(list(self._degenerate(plain)), self._limits.options)
        found += self._share(list(self._degenerate_with_options(plain)), self._limits.options // 2)
        found += [*self._higher_ranks(plain), *self._unequal_to_typical(plain)]
        for sizes in self._space.typical()[:2]:
            found += self._with_each_option(plain, sizes)
        found += [*self._two_long_axes(plain), *self._as_in_models(plain)]
        found += self._share(list(self._wide_groups(plain)), self._limits.unshared)
        found += self._past_a_full_grid(plain)
        long_axes = LongAxes(self._allotment, plain)
        for axis in self._space.axes():
            found += long_axes.along(axis)
        found.sort(key=lambda choice: max(self._space.cost_of(choice), OVERHEAD))
        yield from filter(self._allotment.can_make, found)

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
            values = list(filter(self._space.is_mixed, self._space.values()))
            rng = Random(f"{self._contract.name}/{sizes}")
            yield from (p.choice for p in self._packer.packed(Pack(base, {*sizes}), values, rng))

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
        for pair in itertools.combinations(axes if space.whole.is_built_in else (), 2):
            base = space.tiny(plain, pair[0], SIZE_CLASSES[0])
            choice = base and space.longest_within(self._limits.patterns, base, *pair)
            found += [self._with_optional_arrays(choice)] if choice else []
        return self._share(found, self._limits.options)

    def _past_a_full_grid(self, plain: Choice) -> list[Choice]:
        """One case, in float32 alone, since it is the dearest."""
        space = self._space
        if not ("rows" in space.axes() and space.whole.is_built_in):
            return []
        choice = space.tiny(plain, "rows", space.past("rows", _FULL_GRID, 1))
        is_affordable = choice and space.cost_of(choice) <= 5 * _FULL_GRID
        return [choice] if choice and is_affordable and self._allotment.dtype == "float32" else []

    def _wide_groups(self, plain: Choice) -> Iterator[Choice]:
        """A kernel may tile the heads that share a key head, so a group has tile edges too."""
        space = self._space
        pairs = [(n, f.follows) for n, f in self._factors.items() if f.is_feature and f.follows]
        for (name, leader), group in itertools.product(pairs, _GROUP_SIZES):
            heads = {name: 2, leader: 2 * group}
            if base := space.tiny(plain, leader, 2 * group):
                for sizes in ({}, *space.typical()[:1]):
                    yield from filter(None, [space.nearest(base, **sizes | heads)])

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
