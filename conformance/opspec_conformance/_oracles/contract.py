"""The `Oracle` of a contract: its reference, run on the error model."""

from functools import partial
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.contract import name_results, pack_results
from opspec._contracts.reference import Reference
from opspec_conformance._oracles.inputs import Inputs, gradient_name
from opspec_conformance._tolerances import rules
from opspec_conformance._tolerances.error_model import Arithmetic, Bounds, Simulation
from opspec_conformance._tolerances.formats import FORMATS, PRECISIONS, Values
from opspec_conformance._tolerances.rules import Expected, Outcome
from opspec_conformance._tolerances.tracked import Tracked


def _exact_results(inputs: Inputs) -> dict[str, Any]:
    returned = Reference(inputs.contract, NUMPY).forward(**inputs.arguments)
    return arrays_of(name_results(list(inputs.results), returned))


class ContractOracle:
    """`kept` is the kernel's dropout mask. With `is_exact`, every result is judged bit for bit."""

    def __init__(self, inputs: Inputs, precision: str, kept: Values | None, is_exact: bool) -> None:
        self._inputs = inputs
        self._setting = (inputs.call.dtype, PRECISIONS[precision], kept, inputs.repeats)
        self._simulations: dict[int, dict[str, Tracked]] = {}
        bounds = Bounds(*self._setting)
        self._bounded = _exact_results(inputs) if is_exact else self._run(bounds)
        overflows = "an intermediate that it may store overflows"
        self.why_unjudged = overflows if bounds.overflowed else None

    def compare(self, name: str, got: Values) -> Outcome:
        if (exact := self.exact(name)) is not None:
            return Outcome(0.0, rules.compare_bits(got, exact, name))
        return Outcome(*rules.compare(got, self.expected(name)))

    def error_ratios(self, name: str, got: Values) -> Values:
        if (exact := self.exact(name)) is not None:
            return np.where(rules.wrong_bits(got, exact), np.inf, 0.0)
        return rules.error_ratios(got.astype(np.float64), self.expected(name))

    def exact(self, name: str) -> Values | None:
        found = self._bounded[name]
        return None if isinstance(found, Tracked) else np.asarray(found)

    def expected(self, name: str) -> Expected:
        tracked, dtype = self._bounded[name], self._inputs.outputs[name].dtype
        if np.isnan(tracked.error).any():
            raise ArithmeticError(f"The bound of {name} is NaN. This is a fault in the suite.")
        bound = np.broadcast_to(tracked.error, tracked.shape)
        return Expected(name, tracked.value, bound, FORMATS[dtype], partial(self._simulate, name))

    def _simulate(self, name: str, number: int) -> Values:
        if number not in self._simulations:
            self._simulations[number] = self._run(Simulation(number, *self._setting))
        return self._simulations[number][name].value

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
    """`x` rounded to the output's dtype, unless `xp.stored` has rounded it already."""
    if not isinstance(x, Tracked) or (x.is_stored and FORMATS[dtype].bits >= x.xp.storage.bits):
        return x
    return x.xp.round(x, FORMATS[dtype])
