"""The right answers to a call, and how far an honest kernel strays from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec import _registry
from opspec._contract import name_results, pack_results
from opspec._fallback import Fallback
from opspec._trees import arrays_of, map_arrays
from opspec_conformance._arithmetic import Arithmetic, Bounds, Replay
from opspec_conformance._inputs import Inputs, gradient_name
from opspec_conformance._precision import FORMATS, Format, PrecisionClass
from opspec_conformance._tracked import Tracked, Values

REPLAYS = 8


@dataclass(frozen=True)
class Expected:
    """One output's right value, and a bound on each element's error."""

    name: str
    value: Values
    bound: Values
    format: Format
    oracle: "Oracle"

    def replays(self) -> Iterator[Values]:
        """The output as each replay computes it. A replay runs only when it is first needed."""
        return (self.oracle.replay(number)[self.name].value for number in range(REPLAYS))


def _exact_results(inputs: Inputs) -> dict[str, Any]:
    returned = Fallback(inputs.contract, _registry.framework("numpy")).forward(**inputs.arguments)
    return arrays_of(name_results(list(inputs.results), returned))


class Oracle:
    def __init__(
        self, inputs: Inputs, precision: PrecisionClass, kept: Values | None, is_exact: bool
    ):
        self._inputs = inputs
        self._setting = (inputs.call.dtype, precision, kept, inputs.repeats)
        self._replays: dict[int, dict[str, Tracked]] = {}
        bounds = Bounds(*self._setting)
        self._bounded = _exact_results(inputs) if is_exact else self._run(bounds)
        self.overflowed = bounds.overflowed

    def exact(self, name: str) -> Values | None:
        """The output, if it is discrete and so is judged bit for bit."""
        found = self._bounded[name]
        return None if isinstance(found, Tracked) else np.asarray(found)

    def __getitem__(self, name: str) -> Expected:
        tracked = self._bounded[name]
        if np.isnan(tracked.error).any():
            raise ArithmeticError(f"The bound of {name} is NaN. This is a fault in the suite.")
        bound = np.broadcast_to(tracked.error, tracked.shape)
        return Expected(name, tracked.value, bound, FORMATS[self._inputs.outputs[name].dtype], self)

    def replay(self, number: int) -> dict[str, Tracked]:
        if number not in self._replays:
            self._replays[number] = self._run(Replay(number, *self._setting))
        return self._replays[number]

    @np.errstate(all="ignore")
    def _run(self, xp: Arithmetic) -> dict[str, Any]:
        inputs, contract = self._inputs, self._inputs.contract

        def track(_: str, array: Values) -> Any:
            if array.dtype.name not in FORMATS:
                return array
            is_stored = array.dtype.name == inputs.call.dtype
            return Tracked(xp, array.astype(np.float64, order="C"), is_stored=is_stored)

        arguments = map_arrays(track, inputs.arguments)
        outputs = arrays_of(name_results(list(inputs.results), contract.reference(xp, **arguments)))
        if inputs.needs:
            assert contract.gradient is not None
            cotangents = dict.fromkeys(inputs.results) | map_arrays(track, inputs.cotangents)
            gradients = contract.gradient(xp, pack_results(cotangents), **arguments)
            outputs |= {gradient_name(path): gradients[path] for path in inputs.needs}
        return {name: _as_output(x, inputs.outputs[name].dtype) for name, x in outputs.items()}


def _as_output(x: Any, dtype: str) -> Any:
    """`x` with its last rounding, unless it has had that as a store."""
    if not isinstance(x, Tracked) or (x.is_stored and FORMATS[dtype].bits >= x.xp.storage.bits):
        return x
    return x.xp.round(x, FORMATS[dtype])
