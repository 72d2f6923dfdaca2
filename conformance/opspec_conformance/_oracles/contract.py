"""The `Oracle` of a contract: its reference, run on the error model."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._base.formats import ALL_FLOAT_DTYPES, FORMATS
from opspec._base.trees import arrays_of, map_arrays
from opspec._contracts.contract import name_results
from opspec._contracts.reference import Reference
from opspec_conformance._oracles.evaluation import ContractError, blamed_on_contract, evaluate
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._results import Rule
from opspec_conformance._tolerances import rules
from opspec_conformance._tolerances.bounds import Bounds, Overflows, Simulation
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, PRECISIONS, Values
from opspec_conformance._tolerances.namespace import TrackingNamespace
from opspec_conformance._tolerances.rules import Expected, Outcome
from opspec_conformance._tolerances.tracked import (
    CannotFollow,
    Tracked,
    Undecided,
    over_ranges,
    value_of,
)

_OVERFLOWS = "an intermediate that the kernel may store overflows"
_UNBOUNDED = "a rounding chooses between a number and an infinity"
_LOST = "the roundings that the kernel may make are as large as the answer"


def _exact_results(inputs: Inputs) -> dict[str, Any]:
    contract, arguments = inputs.contract, map_arrays(lambda _, x: x.copy(), inputs.arguments)
    with blamed_on_contract(contract, contract.reference):
        returned = Reference(contract, NUMPY).forward(**arguments)
    if contract.in_place:
        return arrays_of({name: arguments[name] for name in inputs.results})
    return arrays_of(name_results(list(inputs.results), returned))


def _as_codes(x: Tracked, dtype: str) -> Any:
    """A step of so narrow a float is far above any error, so only a near tie may go either way."""
    reach, format = rules.MARGIN * x.error, FORMATS[dtype]
    if x.is_fp8 or (x.is_exact and x.fits(format)):  # Then the sign of a zero counts too.
        return x.value.astype(dtype)
    codes = [format.nearest(x.value + side * reach).astype(dtype) for side in (0, -1, 1)]
    return Undecided(x.xp, *codes)


class ContractOracle:
    """`kept` is the kernel's dropout mask. With `is_exact`, every result is judged bit for bit."""

    def __init__(self, inputs: Inputs, precision: str, kept: Values | None, is_exact: bool) -> None:
        self._inputs = inputs
        self._setting = (
            inputs.storage_dtype,
            PRECISIONS[precision],
            kept,
            inputs.repeats,
            inputs.copies,
        )
        self._simulations: dict[int, dict[str, Tracked]] = {}
        self._bounds = bounds = Bounds(*self._setting, choices=inputs.choices)
        self._exact = _exact_results(inputs) if is_exact else {}
        self.why_unjudged: str | None = None
        try:
            self._bounded = (
                self._run(bounds) if inputs.needs or not is_exact else {}
            ) | self._exact
        except CannotFollow:
            self.why_unjudged = "a rounding decides an index, a Python branch or integer arithmetic"

    def compare(self, name: str, got: Values, left_open: Values | None = None) -> Outcome:
        skipped = np.asarray(False if left_open is None else left_open)
        why = None
        if self._bounds.is_unbounded and isinstance(found := self._bounded[name], Tracked):
            unbounded = (found.error == np.inf) & ~skipped
            why = _UNBOUNDED if np.any(unbounded & rules.wrong_bits(got, found.value)) else None
            skipped = skipped | unbounded
        outcome = self._compare(name, got, skipped)
        # A kernel that is right in spite of an overflow has been judged in full.
        if outcome.finding and np.any((reached := self._reached_by_overflow(name)) & ~skipped):
            outcome, why = self._compare(name, got, skipped | reached), _OVERFLOWS
        return outcome._replace(why_unjudged=why or outcome.why_unjudged)

    def _compare(self, name: str, got: Values, skipped: Values) -> Outcome:
        got, left_open = self._settled(name, got), skipped if skipped.any() else None
        if (exact := self.exact(name)) is not None:
            return Outcome(0.0, rules.compare_bits(got, exact, name, left_open))
        expected, bounds = self.expected(name), self._bounds
        outcome = rules.compare(got, expected, left_open)
        if bounds.is_swamped and outcome.finding and outcome.finding.rule in (Rule.RMS, Rule.BIAS):
            # Whether two huge scores round apart is luck, which eight simulations cannot average.
            steady = rules.compare(got, expected, skipped | rules.chaotic(expected))
            return outcome if steady.finding else steady._replace(why_unjudged=_LOST)
        # Otherwise an answer can be lost only by cancelling, and its tolerance is still tight.
        may_be_blind = bounds.is_swamped or bounds.precision.stores_anywhere
        if may_be_blind and not outcome.finding and rules.is_lost(got, expected, skipped):
            return outcome._replace(why_unjudged=_LOST)
        return outcome

    def error_ratios(self, name: str, got: Values) -> Values:
        got = self._settled(name, got)
        if (exact := self.exact(name)) is not None:
            ratios = np.where(rules.wrong_bits(got, exact), np.inf, 0.0)
        else:
            expected = self.expected(name)
            ratios = rules.error_ratios(got.astype(np.float64), expected)
            ratios = np.where(expected.bound == np.inf, 0.0, ratios)
        return np.where(self._reached_by_overflow(name), 0.0, ratios)

    def _settled(self, name: str, got: Values) -> Values:
        """`got`, with the right value wherever it has another that an undecided step allows."""
        found = self._bounded[name]
        if isinstance(found, Undecided):
            return np.where((found.low <= got) & (got <= found.high), found.value, got)
        return got

    def _reached_by_overflow(self, name: str) -> Values:
        if not self._bounds.overflowed or name in self._exact:
            return np.asarray(False)
        if self._with_overflows is None:
            return np.asarray(True)
        found, right = self._with_overflows[name], value_of(self._bounded[name])
        changed = rules.wrong_bits(np.asarray(value_of(found)), np.asarray(right))
        if isinstance(found, Undecided):
            return changed | (found.low != found.high)
        return changed | ~np.isfinite(found.error) if isinstance(found, Tracked) else changed

    @cached_property
    def _with_overflows(self) -> dict[str, Any] | None:
        try:
            return self._run(Overflows(*self._setting, choices=self._bounds.choices))
        except CannotFollow:
            return None

    def exact(self, name: str) -> Values | None:
        found = self._bounded[name]
        return None if isinstance(found, Tracked) else np.asarray(value_of(found))

    def expected(self, name: str) -> Expected:
        tracked, dtype = self._bounded[name], self._inputs.outputs[name].dtype
        if np.isnan(tracked.error).any():
            raise ArithmeticError(f"The bound of {name} is NaN. This is a fault in the suite.")
        bound = np.broadcast_to(tracked.error, tracked.shape)
        return Expected(
            name, tracked.value, bound, FLOAT_FORMATS[dtype], partial(self._simulate, name)
        )

    def _simulate(self, name: str, number: int) -> Values:
        if number not in self._simulations:
            simulation = Simulation(number, self._bounds, *self._setting)
            self._simulations[number] = self._run(simulation)
        return self._simulations[number][name].value

    @np.errstate(all="ignore")
    def _run(self, xp: TrackingNamespace) -> dict[str, Any]:
        outputs = evaluate(xp, self._inputs)
        return {n: self._as_output(xp, n, x) for n, x in outputs.items() if n not in self._exact}

    def _as_output(self, xp: TrackingNamespace, name: str, x: Any) -> Any:
        """`x` in the output's dtype. What `xp.stored` has rounded is not rounded again."""
        dtype = self._inputs.outputs[name].dtype
        if dtype in FLOAT_FORMATS:
            x = xp.lift(x)
            is_rounded = x.is_stored and FLOAT_FORMATS[dtype].bits >= xp.storage.bits
            return x if is_rounded else xp.rounded(x, FLOAT_FORMATS[dtype])
        if dtype in ALL_FLOAT_DTYPES:
            return _as_codes(xp.lift(x), dtype)
        if dtype in FORMATS and np.dtype(dtype).kind not in "iu":  # Integers of 4 bits.
            return over_ranges(xp, lambda x: x.astype(dtype), xp.astype(x, "int8"))
        if np.dtype(dtype).kind in "biu":
            return xp.astype(x, dtype)
        problem = f"{name} has dtype {dtype}, which has no tolerance. Say Cases(is_exact=True)."
        raise ContractError(self._inputs.contract, problem)
