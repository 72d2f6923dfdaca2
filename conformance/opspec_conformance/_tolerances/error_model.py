"""The error model: what each operation of a reference may cost a kernel.

Every operation gives its float64 value, the rounding that it may make itself, and the error that
it inherits from its operands. `Bounds` adds the two up. A `Simulation` makes the rounding.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._base.formats import Format
from opspec._contracts.primitives import ReferenceNamespace, Vocabulary
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, PrecisionClass, Values
from opspec_conformance._tolerances.repeats import Repeats
from opspec_conformance._tolerances.rules import MARGIN
from opspec_conformance._tolerances.tracked import Tracked, Undecided, value_of

Inherited = Callable[[], Any]
"""Gives the error inherited from the operands. Only `Bounds` pays for working it out."""

_USELESS = 1e30
"""A bound ignores cancellation, so in a loop it may grow without end. This keeps it finite."""
_DRIFT = 0.1
"""The share of a rounding that each of many equal terms may add to a sum's error."""


class ErrorModel(Vocabulary, ABC):
    """The operations that round. `TrackingNamespace` adds those that do not.

    Args:
        dtype: The storage dtype.
        kept: The dropout mask that the kernel was seen to use.
        repeats: If given, reductions count each repeated row as often as it occurs.
        copies: How many equal terms a sum may have, because an input is a broadcast.
    """

    def __init__(
        self,
        dtype: str,
        precision: PrecisionClass,
        kept: Values | None = None,
        repeats: Repeats | None = None,
        copies: int = 1,
    ) -> None:
        self.storage = FLOAT_FORMATS[dtype]
        self.precision = precision
        self.roundoff = min(2.0**-precision.accumulator_bits, self.storage.roundoff)
        self.tiny = min(FLOAT_FORMATS["float32"].tiny, self.storage.tiny)
        self.is_swamped = False
        """Whether some error is too large for what it enters, as in the softmax of huge scores.
        The bounds that follow from it may be as large as the values."""
        self._kept = kept
        self._repeats, self._copies = repeats, copies

    @abstractmethod
    def with_error(
        self, value: Values, own: Any, inherited: Inherited, *operands: Tracked
    ) -> Tracked:
        """The result of an operation whose own rounding error is at most `own`.

        An elementwise one names its `operands` if an infinite value could make `inherited` NaN.
        """

    @abstractmethod
    def _round(self, x: Tracked, to: Format) -> Tracked: ...

    def rounded(self, x: Tracked, to: Format) -> Tracked:
        """`x`, rounded to nearest in the format `to`."""
        return x if x.fits(to) else self._round(x, to)

    def _result(self, value: Values, own: Any, inherited: Inherited, *operands: Tracked) -> Tracked:
        result = self.with_error(value, own, inherited, *operands)
        return self.stored(result) if self.precision.stores_anywhere else result

    def lift(self, x: Any) -> Tracked:
        """An operand as a `Tracked`. A constant that float32 cannot hold is rounded."""
        if isinstance(x, Tracked):
            return x
        if isinstance(x, Undecided):
            value = x.value.astype(np.float64)
            return Tracked(self, value, np.maximum(x.high - value, value - x.low))
        value = np.asarray(x, np.float64)
        inexact = value.astype(np.float32) != value
        if not inexact.any():
            return Tracked(self, value)
        return self.with_error(value, self.roundoff * np.abs(value) * inexact, lambda: 0.0)

    # What a contract allows

    def stored(self, x: Any) -> Tracked:
        x = self.lift(x)
        if x.is_stored:
            return x
        rounded = self.rounded(x, self.storage)
        return Tracked(self, rounded.value, rounded.error, is_stored=True)

    def slack(self, x: Any, roundings: Any, terms: Any = 1) -> Tracked:
        x = self.lift(x)
        own = self.roundoff * value_of(roundings) * max(terms**0.5 / 2, 1) * np.abs(x.value)
        return self.with_error(x.value, own, lambda: x.error)

    def exponents(self, x: Any, axis: int, span: int) -> Tracked:
        x = self.lift(x)
        sums = np.moveaxis(np.cumsum(np.abs(x.value), axis), axis, 0)
        sums[span:] = sums[span:] - sums[:-span]
        # Beside the running sum's rounding, two in a factor's exponential and one in its product.
        own = self.roundoff * (np.moveaxis(sums, 0, axis) + 3)
        return self.with_error(x.value, own, lambda: x.error)

    def exact(self, x: Any) -> Any:
        return Tracked(self, x.value, 0.0, x.is_stored) if isinstance(x, Tracked) else value_of(x)

    def shift(self, x: Any, axis: int) -> Tracked:
        peak = np.max(self.lift(x).value, axis=axis, keepdims=True, initial=-np.inf)
        return Tracked(self, np.where(peak == -np.inf, 0.0, peak))

    def kept(self, x: Tracked, rate: float, seed: Any) -> Values:
        if self._kept is None:
            raise ValueError(
                "xp.kept needs a call that drops something. Declare the contract's `seed` and "
                "`dropout_rate`, and leave xp.kept out when the rate is 0."
            )
        return self._kept.reshape(x.shape)

    @abstractmethod
    def chosen(self, name: str, right: Any, allows: Callable[[Any], Any] | None = None) -> Any:
        """The kernel's own choice where rounding allows it, and `right` elsewhere."""

    def fp8(self, x: Tracked, scale: Any, format: str) -> Tracked:
        """Kernels must give these very codes, so `x` must be an input, which has no error."""
        plain = ReferenceNamespace(NUMPY)
        values = x.value.astype(np.float32 if self.storage.bits <= 24 else np.float64)
        codes = plain.fp8(values, values.dtype.type(value_of(scale)), format)
        result = Tracked(self, codes.astype(np.float64), is_stored=True)
        result.is_fp8 = True
        return result

    # Arithmetic

    def _add(self, a: Tracked, b: Tracked) -> Tracked:
        value = a.value + b.value
        # A sum can lose no more than its smaller term, so adding zero is exact.
        smaller = np.minimum(np.abs(a.value) + a.error, np.abs(b.value) + b.error)
        own = np.minimum(self.roundoff * np.abs(value), smaller)
        return self._result(value, own, lambda: a.error + b.error)

    def _multiply(self, a: Tracked, b: Tracked) -> Tracked:
        value = a.value * b.value
        return self._result(
            value,
            self._rounding(value, 1),
            lambda: a.error * (np.abs(b.value) + b.error) + b.error * np.abs(a.value),
            a,
            b,
        )

    def divide(self, x1: Any, x2: Any, /) -> Tracked:
        a, b = self.lift(x1), self.lift(x2)
        value = a.value / b.value
        # Two roundings, since kernels multiply by a reciprocal.
        own = self._rounding(value, 2)

        def inherited() -> Values:
            error = (a.error + b.error * np.abs(value)) / self._smallest(b)
            # If rounding can take a softmax's largest term away, any other may take its place.
            may_vanish = (b.error > np.abs(b.value)) & (a.value != 0)
            return np.where(may_vanish, np.maximum(error, 1.0), error)

        return self._result(value, own, inherited, a, b)

    def quotient(self, number: float, x: Any) -> Tracked:
        return self.divide(number, x)

    def _pow(self, x: Tracked, power: Tracked) -> Tracked:
        value, size, p = x.value**power.value, np.abs(x.value), power.value
        logs = np.where((size > 0) & (size < np.inf), np.abs(np.log(size)), 0.0)
        if power.ndim == 0 and power.is_exact and p == np.floor(p):
            count = np.maximum(np.abs(p) - 1, 0) + 2 * (p < 0)  # Products, and then a division.
        else:  # Kernels compute exp2(p * log2(x)), and round both the logarithm and the product.
            count = 2 + 2 * np.fmin(np.abs(p) * logs, 1e3)

        def inherited() -> Values:
            share = np.where(x.error > 0, np.minimum(x.error / size, 1 - 2.0**-40), 0.0)
            growth = -np.log1p(-share) * (np.abs(p) + power.error) + power.error * logs
            near = np.abs(value) * np.expm1(np.fmin(growth, 90))
            # Near zero a relative error says nothing, and the sign may be either.
            reach = np.maximum(*((size + x.error) ** (p + e) for e in (power.error, -power.error)))
            return np.where((share > 0.5) & (p > 0), reach + np.abs(value), near)

        return self._result(value, self._rounding(value, count), inherited, x, power)

    def exp(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = np.exp(x.value)
        # |x| more roundings, since kernels compute exp2(x * log2(e)).
        own = self._rounding(value, 2 + np.minimum(np.abs(x.value), 1e3))

        def inherited() -> Values:
            # The slope understates an error above 1. The cap keeps a useless bound finite.
            far = np.exp(np.minimum(x.value + x.error, 90))
            return np.where(x.error < 1, value * np.expm1(np.minimum(x.error, 1)), far)

        return self._result(value, own, inherited, x)

    def log(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = np.log(x.value)
        return self._result(
            value, self._rounding(value, 2) + self.roundoff, lambda: x.error / self._smallest(x), x
        )

    def log1p(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value, argument = np.log1p(x.value), Tracked(self, 1 + x.value, x.error)
        return self._result(
            value, self._rounding(value, 2), lambda: x.error / self._smallest(argument), x
        )

    def sin(self, x: Any, /) -> Tracked:
        return self._wave(self.lift(x), np.sin, np.cos)

    def cos(self, x: Any, /) -> Tracked:
        return self._wave(self.lift(x), np.cos, np.sin)

    def _wave(self, x: Tracked, function: np.ufunc, slope: np.ufunc) -> Tracked:
        value = function(x.value)
        # The argument is rounded once more when it is reduced to one period.
        own = self._rounding(value, 2) + self.roundoff * np.minimum(np.abs(x.value), np.pi)
        return self._result(
            value, own, lambda: np.minimum((np.abs(slope(x.value)) + x.error / 2) * x.error, 2), x
        )

    def tanh(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = np.tanh(x.value)
        # An absolute rounding too, since kernels compute 1 - 2 / (exp(2x) + 1).
        own = self._rounding(value, 2) + self.roundoff

        def inherited() -> Values:
            self.is_swamped |= bool(np.any(MARGIN * x.error > 1))
            steepest = 1 - np.tanh(np.maximum(np.abs(x.value) - x.error, 0)) ** 2
            return np.minimum(steepest * x.error, 2)

        return self._result(value, own, inherited, x)

    def expm1(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = np.expm1(x.value)
        return self._result(
            value, self._rounding(value, 2), lambda: (value + 1) * np.expm1(x.error), x
        )

    def sqrt(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = np.sqrt(x.value)
        lowest = np.sqrt(np.maximum(x.value - x.error, 0))

        def inherited() -> Values:
            return np.maximum(value - lowest, np.sqrt(x.value + x.error) - value)

        return self._result(value, self._rounding(value, 2), inherited, x)

    def erf(self, x: Any, /) -> Tracked:
        x = self.lift(x)
        value = NUMPY.erf(x.value)
        # Vector libraries use Abramowitz and Stegun's formula 7.1.26, which is off by 1.5e-7.
        own = self._rounding(value, 2) + 2.5 * self.roundoff
        return self._result(value, own, lambda: 1.13 * np.exp(-(x.value**2)) * x.error, x)

    def _rounding(self, value: Values, count: Any) -> Values:
        """`count` relative roundings, and a flush to zero."""
        size = np.abs(value)
        return self.roundoff * count * size + np.minimum(size, self.tiny)

    # Reductions

    def _sum(self, x: Tracked, axes: tuple[int, ...], keepdims: bool) -> Tracked:
        counts: Any = math.prod(self._counts(x, a) for a in axes)
        terms = math.prod(self._terms(x.shape[a]) for a in axes)

        def total(values: Values) -> Values:
            return np.sum(_times(values, counts), axis=axes, keepdims=keepdims)

        value = total(x.value)
        own = self._summation(value, total(x.value**2), terms)
        return self._result(value, own, lambda: 0.0 if x.is_exact else total(x.error))

    def _cumulative_sum(self, x: Tracked, running: Callable[[Values], Values]) -> Tracked:
        value = running(x.value)
        own = self._summation(value, running(x.value**2), running(np.ones(x.shape)))
        return self._result(value, own, lambda: 0.0 if x.is_exact else running(x.error))

    def _matmul(self, a: Tracked, b: Tracked) -> Tracked:
        a, b = self._operand(a), self._operand(b)
        counts = self._counts(a, -1)
        value = _times(a.value, counts) @ b.value
        squares = _times(a.value**2, counts) @ b.value**2

        def inherited() -> Any:
            from_a = 0.0 if a.is_exact else _times(a.error, counts) @ (np.abs(b.value) + b.error)
            return from_a if b.is_exact else from_a + _times(np.abs(a.value), counts) @ b.error

        own = self._summation(value, squares, self._terms(a.shape[-1]))
        if a.is_fp8 and b.is_fp8:
            own = own * 2.0 ** (
                self.precision.accumulator_bits - self.precision.fp8_accumulator_bits
            )
        return self._result(value, own, inherited)

    def unit_inverse(self, x: Any) -> Tracked:
        x = self._operand(self.lift(x))
        size = x.shape[-1]
        value = np.broadcast_to(np.eye(size), x.shape).copy()
        for row in range(1, size):
            value[..., row, None, :row] = -x.value[..., row, None, :row] @ value[..., :row, :row]
        squares = value**2
        # Each row is a sum over the rows before it, and passes its rounding on to those after.
        local = self._summation(value, x.value**2 @ squares, size)
        return self._result(
            value,
            np.sqrt(squares @ local**2),
            lambda: 0.0 if x.is_exact else np.abs(value) @ x.error @ np.abs(value),
        )

    def recur(
        self, first: Any, factors: Any, terms: Any, *, matrices: bool = False, reverse: bool = False
    ) -> Tracked:
        """The loops are over plain arrays, for speed. A step's error enters as its term does."""
        first, factors, terms = map(self.lift, (first, factors, terms))
        factors = self._operand(factors) if matrices else factors
        times: Any = np.matmul if matrices else np.multiply
        run = partial(_states, times, reverse)
        states = run(first.value, factors.value, terms.value)
        products = times(factors.value, states)
        if matrices:
            own = self._summation(products, factors.value**2 @ states**2, factors.shape[-1])
        else:
            own = self._rounding(products, 1)
        roundoff = self.storage.roundoff if self.precision.stores_anywhere else self.roundoff
        own += roundoff * np.abs(products + terms.value)

        def inherited() -> Any:
            return terms.error + (0.0 if factors.is_exact else times(factors.error, abs(states)))

        entering = self.with_error(terms.value, own, inherited)
        if entering.is_exact:
            return Tracked(self, run(first.value, factors.value, entering.value))
        sizes = np.abs(factors.value) + factors.error
        return Tracked(self, states, run(first.error, sizes, entering.error, _USELESS))

    def _operand(self, x: Tracked) -> Tracked:
        bits = self.precision.operand_bits
        if self.storage is not FLOAT_FORMATS["float32"] or bits >= self.storage.bits:
            return x
        return self.rounded(x, replace(self.storage, bits=bits))

    def _summation(self, total: Values, squares: Values, terms: Any) -> Values:
        """The rounding of a sum in any order.

        It grows as the root of the count while errors are independent, and as the count when
        equal terms round the same way each time, as they do in a plain loop over padding. That
        can reach 3/8 of a rounding for each term, which `MARGIN` must cover.
        """
        spread = np.sqrt(terms / 2 * squares)
        error = np.abs(total)  # In place from here on, for speed.
        error *= np.maximum(np.sqrt(terms / 3), terms * self._drift(total, squares, terms))
        # The copies of a term pile up and round the same way, even where the total cancels.
        copies = np.clip(terms, 1, self._copies)
        alike = np.sqrt(copies) - 1 + _DRIFT * (copies - 1)
        error += spread * (self._unlucky_order(terms) + alike)
        error *= self.roundoff
        spread *= 2
        error += np.minimum(spread, terms * self.tiny)
        return error

    def _drift(self, total: Values, squares: Values, terms: Any) -> Any:
        """How much of a rounding each term may add to a sum's error, all in one direction."""
        return _DRIFT

    def _unlucky_order(self, terms: Any) -> Any:
        """How many times the usual spread a sum's error may have."""
        return 1.0

    def _counts(self, x: Tracked, axis: int) -> Any:
        return 1 if self._repeats is None else self._repeats.counts(x.shape, axis)

    def _terms(self, size: int) -> int:
        return size if self._repeats is None else self._repeats.full_size(size)

    def _smallest(self, x: Tracked) -> Values:
        """The smallest magnitude that a kernel may have for `x`, kept above zero."""
        size = np.abs(x.value)
        self.is_swamped |= bool(np.any(MARGIN * x.error > size))
        return np.maximum(size - x.error, size * 2.0**-40)


def _states(
    times: Any, reverse: bool, state: Values, factors: Values, terms: Values, most: float = np.inf
) -> Values:
    """Those of `xp.recur`. A finite one is held to `most`."""
    states = np.empty(terms.shape)
    order = range(len(terms))[:: -1 if reverse else 1]
    states[order[0]] = state
    for step, following in itertools.pairwise(order):
        state = np.add(times(factors[step], states[step]), terms[step], out=states[following, ...])
        if most < np.inf:
            np.minimum(state, most, out=state, where=state < np.inf)
    return states


def _times(values: Values, counts: Any) -> Values:
    return values if isinstance(counts, int) and counts == 1 else values * counts
