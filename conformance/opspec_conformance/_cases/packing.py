"""Putting many values into few cases, with each case holding as few as it can."""

import math
from collections import Counter
from dataclasses import dataclass
from random import Random

from opspec_conformance._cases.factors import Choice
from opspec_conformance._cases.narrowed import Narrowed

_LOAD = 3
"""How many values a case should hold, where there may be cases enough."""
_BLINDING_LOAD = 4


@dataclass(frozen=True)
class Pack:
    choice: Choice
    chosen: set[str]
    """The factors that it is there to try, which must stay as they are."""
    load: int = 0


@dataclass(frozen=True)
class Packer:
    space: Narrowed
    dearest: int
    """The most that a case may cost."""

    def packed(self, empty: Pack, wanted: list[Choice], rng: Random, most: int = 0) -> list[Pack]:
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

    def _with(self, pack: Pack, value: Choice) -> Pack | None:
        if any(name in pack.chosen and pack.choice[name] != value[name] for name in value):
            return None
        choice = self.space.nearest(pack.choice, pack.chosen, **value)
        if choice is None or self.space.cost_of(choice) > self.dearest:
            return None
        changed = {name for name in choice if choice[name] != pack.choice[name]}
        return Pack(choice, pack.chosen | changed | value.keys(), pack.load + self._load(value))

    def _load(self, value: Choice) -> int:
        is_blinding = any(own in self.space.factors[name].blinding for name, own in value.items())
        return _BLINDING_LOAD if is_blinding else 1

    def _needs_another(self, value: Choice) -> bool:
        return any(self.space.factors[name].needs for name in value)

    def _lacks_need(self, pack: Pack, value: Choice) -> bool:
        needs = filter(None, (self.space.factors[name].needs for name in value))
        return any(pack.choice[name] == self.space.factors[name].baseline for name in needs)
