"""Cases in which one axis goes just past each size class, while the others stay tiny."""

from collections.abc import Iterator, Sequence
from random import Random

from opspec_conformance._cases.allotment import Allotment
from opspec_conformance._cases.case import OVERHEAD
from opspec_conformance._cases.factors import SAME, SIZE_CLASSES, Choice
from opspec_conformance._cases.packing import Pack, Packer
from opspec_conformance._cases.reach import longest
from opspec_conformance._cases.shared import POSITIONS

_PAST = (1, 128, 3, 8)
"""How far past its class a size is, in turn: vector paths take only some multiples."""
_MOST_PACKS = 14
_BATCH_SHARE = 5
"""A batch's length seldom matters to what a row's values do, so its patterns get a fifth."""


class LongAxes:
    def __init__(self, allotment: Allotment, plain: Choice) -> None:
        self._allotment, self._plain = allotment, plain
        self._space, self._limits = allotment.space, allotment.limits
        self._factors = self._space.factors
        self._packer = Packer(self._space, self._limits.options)
        self._values = [(value, self._is_placed(value)) for value in self._space.values()]

    def _is_placed(self, value: Choice) -> bool:
        space, allotment = self._space, self._allotment
        choice = space.suites_values("position") and space.nearest(self._plain, **value)
        return bool(
            choice and allotment.can_make(choice) and allotment.case(choice).has_special_places()
        )

    def along(self, axis: str) -> Iterator[Choice]:
        bases = self._bases(axis, self._plain)
        most = self._limits.patterns
        most //= _BATCH_SHARE if axis in self._space.whole.shrinkable else 1
        affordable = (size for size, base in bases.items() if self._space.cost_of(base) <= most)
        last, last_with_patterns = max(bases, default=0), max(affordable, default=0)
        # A fault that begins at some size shows in the last classes, so every dtype has all their
        # cases. An axis that stops short, such as a head's depth, is seldom as long as that.
        stops_short = last < SIZE_CLASSES[-1] and self._space.whole.is_built_in
        whole = {last} - {last_with_patterns} if stops_short else {last, last_with_patterns}
        for size, base in bases.items():
            yield base
            yield from self._in_class(axis, size, base, last_with_patterns, size in whole)
        for power in range(8, last_with_patterns.bit_length()):
            exact = bases[min(size for size in bases if size >= 2**power)] | {axis: 2**power}
            yield from filter(self._space.allows, [exact])

    def _in_class(
        self, axis: str, size: int, base: Choice, last_with_patterns: int, is_whole: bool
    ) -> list[Choice]:
        allotment, has_patterns = self._allotment, size <= last_with_patterns
        # With the same packs in each dtype, their shares add up to all of them.
        name = f"{allotment.contract.name}/{axis}/{size}"
        rng = Random(f"{name}/{allotment.dtype}" if is_whole else name)
        wanted = [*self._unequal_sizes(base, axis)]
        for value, is_placed in self._values:
            if has_patterns or self._space.is_mixed(value):
                positions = _positions(size, last_with_patterns, rng) if is_placed else ()
                wanted += [value | {"position": each} for each in positions] or [value]
        packs = self._packer.packed(Pack(base, {axis}), wanted, rng, _MOST_PACKS * has_patterns)
        choices = [self._finished(pack, axis, size, n, rng) for n, pack in enumerate(packs)]
        return choices if is_whole else allotment.share(choices, self._limits.unshared)

    def _bases(self, axis: str, plain: Choice) -> dict[int, Choice]:
        """For each size class that can be afforded, its plainest case."""
        bases: dict[int, Choice] = {}
        reach = self._factors[axis].longest
        for size in (size for size in SIZE_CLASSES if size <= reach):
            base = self._space.tiny(plain, axis, self._space.past(axis, size, 1))
            if base is None or self._space.cost_of(base) > self._limits.options:
                break
            if not bases:
                reach = min(reach, longest(self._allotment.case(base), axis, self._limits.patterns))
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

    def _finished(self, pack: Pack, axis: str, size: int, number: int, rng: Random) -> Choice:
        """With its own size in the class, and the other axes as ordinary as they come free."""
        choice, space = pack.choice, self._space
        changes = [{axis: space.past(axis, size, _PAST[number % len(_PAST)])}]
        others = [name for name in space.sizes() if name not in {axis, *pack.chosen}]
        for name in rng.sample(others, len(others)):
            if choice[name] != SAME and (larger := space.larger(name, choice[name])):
                changes.append({name: rng.choice(larger)})
        most = max(OVERHEAD, space.cost_of(choice) * 3 // 2)
        for change in changes:
            if space.allows(choice | change) and space.cost_of(choice | change) <= most:
                choice = choice | change
        if choice["layout"] != "dense":  # An axis of 1 has no stride to get wrong.
            for name in reversed([n for n in space.whole.shrinkable if choice[n] == 1][-1:]):
                wider = choice | {name: space.smallest(name, least=2) or 1}
                if space.allows(wider) and space.cost_of(wider) <= self._limits.patterns:
                    choice = wider
        return choice


def _positions(size: int, last: int, rng: Random) -> Sequence[str]:
    """Tails and whole first blocks are where long axes go wrong most."""
    if size == SIZE_CLASSES[0]:
        return POSITIONS
    return ("last", "leading") if size == last else [rng.choice(POSITIONS)]
