"""Which of the example's arrays get other values, and within what range."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from opspec_conformance._against import draws
from opspec_conformance._against.call import Call, is_float
from opspec_conformance._against.options import Options
from opspec_conformance._against.reference import ReferenceFailed
from opspec_conformance._tolerances.formats import Values


class ValueSearch:
    """`takes` tells whether the reference is finite on a call. The kernel shares `state`."""

    def __init__(
        self,
        example: Call,
        options: Options,
        takes: Callable[[Call], bool],
        state: Sequence[str],
        trainable: Sequence[str],
    ) -> None:
        self._example, self._options, self._takes = example, options, takes
        self._state, self._trainable = state, trainable

    def varied(self, call: Call, kind: str, seed: int) -> Call:
        is_finite = kind not in draws.NON_FINITE
        inputs = call.inputs | self.drawn(call, kind if is_finite else "signed", seed)
        if not is_finite:
            free = [name for name in self._ranges if name not in self._options.ranges]
            if not free:
                raise ReferenceFailed("has no input that may be non-finite")
            inputs[free[0]] = draws.with_non_finite(inputs[free[0]], kind)
        return replace(call, inputs=inputs, state=self._shaken(self._constant_state, seed))

    def drawn(self, call: Call, kind: str, seed: int, *labels: str) -> dict[str, Values]:
        """New values for the inputs that may have them."""
        new = {}
        for name in (*self._ranges, *self._shuffled):
            x, rng = call.inputs[name], draws.generator(seed, kind, name, *labels)
            bounds = self._ranges.get(name)
            new[name] = draws.drawn(x, kind, bounds, rng) if bounds else draws.shuffled(x, rng)
        return new

    def untested(self) -> Iterator[str]:
        """What the search keeps though the user did not ask it to."""
        varied, inputs = {*self._ranges, *self._shuffled}, self._example.inputs
        if kept := [name for name in self._free if name not in varied and inputs[name].size]:
            yield f"other values of {', '.join(kept)}."
        if holed := [name for name in self._ranges if draws.has_many_zeros(inputs[name])]:
            yield f"other values where the example's {', '.join(holed)} is zero."

    @cached_property
    def _free(self) -> list[str]:
        return [name for name in self._example.inputs if name not in self._options.keep]

    @cached_property
    def _ranges(self) -> dict[str, draws.Range]:
        """For each input that is drawn anew, the widest range on which the reference is finite."""
        inputs, given = self._example.inputs, self._options.ranges
        names = [
            name
            for name in self._free
            if is_float(inputs[name]) and (name in given or not draws.is_mask(name, inputs[name]))
        ]

        def takes(ranges: dict[str, draws.Range]) -> bool:
            rng = draws.generator(0)
            new = {n: draws.drawn(inputs[n], "signed", bounds, rng) for n, bounds in ranges.items()}
            return self._takes(replace(self._example, inputs=inputs | new))

        widest = {name: given.get(name, draws.ANYWHERE) for name in names}
        if takes(widest):
            return widest
        ranges = {name: given[name] for name in names if name in given}
        for name in (name for name in names if name not in given):
            tried = (ranges | {name: bounds} for bounds in draws.ranges_to_try(inputs[name]))
            ranges = next(filter(takes, tried), ranges)
        return ranges

    @cached_property
    def _shuffled(self) -> list[str]:
        """Labels, lengths and masks keep their values, in another order."""
        inputs = self._example.inputs
        names = [n for n in self._free if not is_float(inputs[n]) and draws.can_shuffle(inputs[n])]
        new = {name: draws.shuffled(inputs[name], draws.generator(0)) for name in names}
        return names if names and self._takes(replace(self._example, inputs=inputs | new)) else []

    @cached_property
    def _constant_state(self) -> list[str]:
        """Weights of one and biases of zero hide mistakes."""
        state = self._example.state
        names = [
            name
            for name in self._state
            if is_float(x := state[name])
            and draws.is_constant(x)
            and name not in self._options.keep
            if name in self._trainable or (x.size > 1 and not draws.is_mask(name, x))
        ]
        takes_all = names and self._takes(replace(self._example, state=self._shaken(names, 0)))
        return names if takes_all else []

    def _shaken(self, names: Sequence[str], seed: int) -> dict[str, Values]:
        state = self._example.state
        return state | {n: draws.shaken(state[n], draws.generator(seed, n)) for n in names}
