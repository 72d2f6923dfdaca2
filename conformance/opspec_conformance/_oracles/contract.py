"""The `Oracle` of a contract: its reference, run on the error model."""

from functools import partial
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.contract import name_results
from opspec._contracts.reference import Reference
from opspec_conformance._oracles.evaluation import ContractError, blamed_on_contract, evaluate
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._tolerances import rules
from opspec_conformance._tolerances.bounds import Bounds, Simulation
from opspec_conformance._tolerances.formats import FORMATS, PRECISIONS, Values
from opspec_conformance._tolerances.namespace import TrackingNamespace
from opspec_conformance._tolerances.rules import Expected, Outcome
from opspec_conformance._tolerances.tracked import CannotFollow, Tracked, Undecided, value_of


def _exact_results(inputs: Inputs) -> dict[str, Any]:
    contract, arguments = inputs.contract, map_arrays(lambda _, x: x.copy(), inputs.arguments)
    with blamed_on_contract(contract, contract.reference):
        returned = Reference(contract, NUMPY).forward(**arguments)
    if contract.in_place:
        return arrays_of({name: arguments[name] for name in inputs.results})
    return arrays_of(name_results(list(inputs.results), returned))


class ContractOracle:
    """`kept` is the kernel's dropout mask. With `is_exact`, every result is judged bit for bit."""

    def __init__(self, inputs: Inputs, precision: str, kept: Values | None, is_exact: bool) -> None:
        self._inputs = inputs
        self._setting = (inputs.call.dtype, PRECISIONS[precision], kept, inputs.repeats)
        self._simulations: dict[int, dict[str, Tracked]] = {}
        self._bounds = bounds = Bounds(*self._setting)
        self._exact = _exact_results(inputs) if is_exact else {}
        self.why_unjudged: str | None = None
        try:
            self._bounded = (
                self._run(bounds) if inputs.needs or not is_exact else {}
            ) | self._exact
        except CannotFollow:
            self.why_unjudged = "a rounding decides an index, a Python branch or integer arithmetic"
        if bounds.overflowed:
            self.why_unjudged = "an intermediate that it may store overflows"

    def compare(self, name: str, got: Values, left_open: Values | None = None) -> Outcome:
        got = self._settled(name, got)
        if (exact := self.exact(name)) is not None:
            return Outcome(0.0, rules.compare_bits(got, exact, name, left_open))
        return Outcome(*rules.compare(got, self.expected(name), left_open))

    def error_ratios(self, name: str, got: Values) -> Values:
        got = self._settled(name, got)
        if (exact := self.exact(name)) is not None:
            return np.where(rules.wrong_bits(got, exact), np.inf, 0.0)
        return rules.error_ratios(got.astype(np.float64), self.expected(name))

    def _settled(self, name: str, got: Values) -> Values:
        """`got`, with the right value wherever it has another that an undecided step allows."""
        found = self._bounded[name]
        if isinstance(found, Undecided):
            return np.where((found.low <= got) & (got <= found.high), found.value, got)
        if isinstance(found, Tracked) and self._bounds.is_unbounded:
            return np.where(found.error == np.inf, found.value, got.astype(np.float64))
        return got

    def exact(self, name: str) -> Values | None:
        found = self._bounded[name]
        return None if isinstance(found, Tracked) else np.asarray(value_of(found))

    def expected(self, name: str) -> Expected:
        tracked, dtype = self._bounded[name], self._inputs.outputs[name].dtype
        if np.isnan(tracked.error).any():
            raise ArithmeticError(f"The bound of {name} is NaN. This is a fault in the suite.")
        bound = np.broadcast_to(tracked.error, tracked.shape)
        return Expected(name, tracked.value, bound, FORMATS[dtype], partial(self._simulate, name))

    def _simulate(self, name: str, number: int) -> Values:
        if number not in self._simulations:
            simulation = Simulation(number, self._bounds.doubts, *self._setting)
            self._simulations[number] = self._run(simulation)
        return self._simulations[number][name].value

    @np.errstate(all="ignore")
    def _run(self, xp: TrackingNamespace) -> dict[str, Any]:
        outputs = evaluate(xp, self._inputs)
        return {n: self._as_output(xp, n, x) for n, x in outputs.items() if n not in self._exact}

    def _as_output(self, xp: TrackingNamespace, name: str, x: Any) -> Any:
        """`x` in the output's dtype. What `xp.stored` has rounded is not rounded again."""
        dtype = self._inputs.outputs[name].dtype
        if dtype in FORMATS:
            x = xp.lift(x)
            is_rounded = x.is_stored and FORMATS[dtype].bits >= xp.storage.bits
            return x if is_rounded else xp.rounded(x, FORMATS[dtype])
        if np.dtype(dtype).kind in "biu":
            return xp.astype(x, dtype)
        problem = f"{name} has dtype {dtype}, which has no tolerance. Say Cases(is_exact=True)."
        raise ContractError(self._inputs.contract, problem)
