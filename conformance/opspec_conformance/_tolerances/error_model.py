"""The error model: what each operation of a reference may cost a kernel.

Every operation gives its float64 value, the rounding that it may make itself, and the error that
it inherits from its operands. `Bounds` adds the two up. A `Simulation` makes the rounding.
"""

import builtins
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._contracts.primitives import ReferenceNamespace
from opspec_conformance._tolerances.formats import FORMATS, Format, PrecisionClass, Values
from opspec_conformance._tolerances.repeats import Repeats
from opspec_conformance._tolerances.tracked import Tracked, value_of

Inherited = Callable[[], Any]
"""Gives the error inherited from the operands. Only `Bounds` pays for working it out."""


class Arithmetic(ABC):
    """The `xp` that the suite hands to a reference.

    Args:
        dtype: The storage dtype.
        kept: The dropout mask that the kernel was seen to use.
        repeats: If given, reductions count each repeated row as often as it occurs.
    """

    def __init__(
        self,
        dtype: str,
        precision: PrecisionClass,
        kept: Values | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        self.storage = FORMATS[dtype]
        self.precision = precision
        self.roundoff = min(2.0**-precision.accumulator_bits, self.storage.roundoff)
        self.tiny = min(FORMATS["float32"].tiny, self.storage.tiny)
        self.overflowed = False
        """Whether an intermediate that only a relaxed kernel may store is too large for that."""
        self._kept = kept
        self._repeats = repeats

    @abstractmethod
    def with_error(self, value: Values, own: Any, inherited: Inherited) -> Tracked:
        """The result of an operation whose own rounding error is at most `own`."""

    @abstractmethod
    def _round(self, x: Tracked, to: Format) -> Tracked: ...

    def round(self, x: Tracked, to: Format) -> Tracked:
        """`x`, rounded to nearest in the format `to`."""
        fits = x.is_exact and np.array_equal(to.nearest(x.value), x.value)
        return x if fits else self._round(x, to)

    def _result(self, value: Values, own: Any, inherited: Inherited) -> Tracked:
        result = self.with_error(value, own, inherited)
        if not self.precision.stores_anywhere:
            return result
        size = np.abs(value)
        self.overflowed |= builtins.bool(np.any((size > self.storage.largest) & (size < np.inf)))
        return self.stored(result)

    def lift(self, x: Any) -> Tracked:
        """An operand as a `Tracked`. A constant that float32 cannot hold is rounded."""
        if isinstance(x, Tracked):
            return x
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
        rounded = self.round(x, self.storage)
        return Tracked(self, rounded.value, rounded.error, is_stored=True)

    def slack(self, x: Tracked, roundings: Any) -> Tracked:
        own = self.roundoff * value_of(roundings) * np.abs(x.value)
        return self.with_error(x.value, own, lambda: x.error)

    def shift(self, x: Tracked, axis: int) -> Tracked:
        peak = np.max(x.value, axis=axis, keepdims=True, initial=-np.inf)
        return Tracked(self, np.where(peak == -np.inf, 0.0, peak))

    def kept(self, x: Tracked, rate: float, seed: Any) -> Values:
        assert self._kept is not None
        return self._kept.reshape(x.shape)

    def fp8(self, x: Tracked, scale: Any, format: str) -> Tracked:
        """Kernels must give these very codes, so `x` must be an input, which has no error."""
        plain = ReferenceNamespace(NUMPY)
        values = x.value.astype(np.float32 if self.storage.bits <= 24 else np.float64)
        codes = plain.fp8(values, values.dtype.type(value_of(scale)), format)
        result = Tracked(self, codes.astype(np.float64), is_stored=True)
        result.is_fp8 = True
        return result

    # Arithmetic

    def add(self, a: Tracked, b: Tracked) -> Tracked:
        value = a.value + b.value
        # A sum can lose no more than its smaller term, so adding zero is exact.
        smaller = np.minimum(np.abs(a.value) + a.error, np.abs(b.value) + b.error)
        own = np.minimum(self.roundoff * np.abs(value), smaller)
        return self._result(value, own, lambda: a.error + b.error)

    def multiply(self, a: Tracked, b: Tracked) -> Tracked:
        value = a.value * b.value
        return self._result(
            value,
            self._rounding(value, 1),
            lambda: a.error * (np.abs(b.value) + b.error) + b.error * np.abs(a.value),
        )

    def divide(self, a: Tracked, b: Tracked) -> Tracked:
        value = a.value / b.value
        # Two roundings, since kernels multiply by a reciprocal.
        own = self._rounding(value, 2)
        return self._result(value, own, lambda: (a.error + b.error * np.abs(value)) / _smallest(b))

    def exp(self, x: Tracked) -> Tracked:
        value = np.exp(x.value)
        # |x| more roundings, since kernels compute exp2(x * log2(e)).
        own = self._rounding(value, 2 + np.minimum(np.abs(x.value), 1e3))

        def inherited() -> Values:
            # The slope understates an error above 1. The cap keeps a useless bound finite.
            far = np.exp(np.minimum(x.value + x.error, 90))
            return np.where(x.error < 1, value * np.expm1(np.minimum(x.error, 1)), far)

        return self._result(value, own, inherited)

    def log(self, x: Tracked) -> Tracked:
        value = np.log(x.value)
        return self._result(
            value, self._rounding(value, 2) + self.roundoff, lambda: x.error / _smallest(x)
        )

    def tanh(self, x: Tracked) -> Tracked:
        value = np.tanh(x.value)
        # An absolute rounding too, since kernels compute 1 - 2 / (exp(2x) + 1).
        own = self._rounding(value, 2) + self.roundoff

        def inherited() -> Values:
            steepest = 1 - np.tanh(np.maximum(np.abs(x.value) - x.error, 0)) ** 2
            return np.minimum(steepest * x.error, 2)

        return self._result(value, own, inherited)

    def expm1(self, x: Any) -> Tracked:
        x = self.lift(x)
        value = np.expm1(x.value)
        return self._result(
            value, self._rounding(value, 2), lambda: (value + 1) * np.expm1(x.error)
        )

    def sqrt(self, x: Tracked) -> Tracked:
        value = np.sqrt(x.value)
        lowest = np.sqrt(np.maximum(x.value - x.error, 0))

        def inherited() -> Values:
            return np.maximum(value - lowest, np.sqrt(x.value + x.error) - value)

        return self._result(value, self._rounding(value, 2), inherited)

    def erf(self, x: Tracked) -> Tracked:
        value = NUMPY.erf(x.value)
        # Vector libraries use Abramowitz and Stegun's formula 7.1.26, which is off by 1.5e-7.
        own = self._rounding(value, 2) + 2.5 * self.roundoff
        return self._result(value, own, lambda: 1.13 * np.exp(-(x.value**2)) * x.error)

    def _rounding(self, value: Values, count: Any) -> Values:
        """`count` relative roundings, and a flush to zero."""
        size = np.abs(value)
        return self.roundoff * count * size + np.minimum(size, self.tiny)

    # Reductions

    def sum(self, x: Any, *, axis: Any = None, keepdims: builtins.bool = False) -> Any:
        if not isinstance(x, Tracked):
            return np.sum(x, axis, keepdims=keepdims)
        axes = tuple(range(x.ndim)) if axis is None else (axis,) if isinstance(axis, int) else axis
        counts: Any = math.prod(self._counts(x, a) for a in axes)
        terms = math.prod(self._terms(x.shape[a]) for a in axes)

        def total(values: Values) -> Values:
            return np.sum(values * counts, axis=axes, keepdims=keepdims)

        value = total(x.value)
        own = self._summation(value, total(x.value**2), terms)
        return self._result(value, own, lambda: 0.0 if x.is_exact else total(x.error))

    def matmul(self, a: Tracked, b: Tracked) -> Tracked:
        a, b = self._operand(a), self._operand(b)
        counts = self._counts(a, -1)
        value = (a.value * counts) @ b.value
        squares = (a.value**2 * counts) @ b.value**2

        def inherited() -> Any:
            from_a = 0.0 if a.is_exact else (a.error * counts) @ (np.abs(b.value) + b.error)
            return from_a if b.is_exact else from_a + (np.abs(a.value) * counts) @ b.error

        own = self._summation(value, squares, self._terms(a.shape[-1]))
        if a.is_fp8 and b.is_fp8:
            own = own * 2.0 ** (
                self.precision.accumulator_bits - self.precision.fp8_accumulator_bits
            )
        return self._result(value, own, inherited)

    def _operand(self, x: Tracked) -> Tracked:
        bits = self.precision.operand_bits
        if self.storage is not FORMATS["float32"] or bits >= self.storage.bits:
            return x
        return self.round(x, Format(bits, self.storage.tiny, self.storage.largest))

    def _summation(self, total: Values, squares: Values, terms: int) -> Values:
        """The rounding of a sum in any order.

        It grows as the root of the count while errors are independent, and as the count when
        equal terms round the same way each time, as they do in a plain loop over padding.
        """
        drift = max(math.sqrt(terms / 3), terms / 16) * np.abs(total)
        spread = np.sqrt(terms / 2 * squares)
        return self.roundoff * (spread + drift) + np.minimum(2 * spread, terms * self.tiny)

    def _counts(self, x: Tracked, axis: int) -> Any:
        return 1 if self._repeats is None else self._repeats.counts(x.shape, axis)

    def _terms(self, size: int) -> int:
        return size if self._repeats is None else self._repeats.full_size(size)

    # Exact operations

    bool = np.dtype(np.bool_)
    arange = staticmethod(np.arange)
    int64 = np.dtype(np.int64)
    any = staticmethod(np.any)

    def astype(self, x: Values, dtype: Any) -> Values:
        return np.asarray(x, dtype)

    def isfinite(self, x: Tracked) -> Values:
        return np.isfinite(x.value)

    def max(self, x: Tracked, *, axis: int | None = None) -> Tracked:
        return Tracked(self, x.value.max(axis), np.broadcast_to(x.error, x.shape).max(axis))

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        if not isinstance(x, Tracked):
            return np.clip(x, low, high)
        value = np.clip(x.value, low, high)
        if x.is_exact:
            return Tracked(self, value)
        return Tracked(self, value, np.fmax(x.error - np.abs(value - x.value), 0), x.is_stored)

    def shape(self, x: Any) -> tuple[int, ...]:
        return x.shape

    def abs(self, x: Tracked) -> Tracked:
        return Tracked(self, np.abs(x.value), x.error, x.is_stored)

    def zeros_like(self, x: Tracked) -> Tracked:
        return Tracked(self, np.zeros(x.shape), is_stored=True)

    def where(self, condition: Values, a: Any, b: Any) -> Tracked:
        a, b = self.lift(a), self.lift(b)
        if np.ndim(condition) == 0 and a.shape == b.shape:
            return a if condition else b
        value = np.where(condition, a.value, b.value)
        if a.is_exact and b.is_exact:
            return Tracked(self, value)
        error = np.where(condition, a.error, b.error)
        return Tracked(self, value, np.broadcast_to(error, value.shape))

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return _moved(x, lambda values: values.reshape(shape))

    def permute_dims(self, x: Any, axes: tuple[int, ...]) -> Any:
        return _moved(x, lambda values: values.transpose(axes))

    def matrix_transpose(self, x: Any) -> Any:
        return _moved(x, lambda values: values.mT)

    def broadcast_to(self, x: Any, shape: tuple[int, ...]) -> Any:
        return _moved(x, lambda values: np.broadcast_to(values, shape))

    def take_along_axis(self, x: Any, indices: Values, *, axis: int) -> Any:
        return _moved(x, lambda values: np.take_along_axis(values, indices, axis))

    def concat(self, parts: list[Any], *, axis: int = 0) -> Any:
        return self._joined(parts, lambda arrays: np.concatenate(arrays, axis))

    def stack(self, parts: list[Any], *, axis: int = 0) -> Any:
        return self._joined(parts, lambda arrays: np.stack(arrays, axis))

    def _joined(self, parts: list[Any], join: Callable[[list[Values]], Values]) -> Any:
        if not isinstance(parts[0], Tracked):
            return join(parts)
        error = join([np.broadcast_to(part.error, part.shape) for part in parts])
        return Tracked(self, join([p.value for p in parts]), error, all(p.is_stored for p in parts))


def _moved(x: Any, move: Callable[[Values], Values]) -> Any:
    return x.moved(move) if isinstance(x, Tracked) else move(x)


def _smallest(x: Tracked) -> Values:
    """The smallest magnitude that a kernel may have for `x`, kept above zero."""
    size = np.abs(x.value)
    return np.maximum(size - x.error, size * 2.0**-40)


class Bounds(Arithmetic):
    """Carries a bound on each element's error beside its right value."""

    def with_error(self, value: Values, own: Any, inherited: Inherited) -> Tracked:
        # An infinity or a NaN must be matched, so it has no error.
        return Tracked(self, value, np.where(np.isfinite(value), own + inherited(), 0.0))

    def _round(self, x: Tracked, to: Format) -> Tracked:
        size = np.abs(x.value) + x.error
        return self.with_error(
            x.value, np.minimum(to.roundoff * size + to.tiny, size), lambda: x.error
        )


class Simulation(Arithmetic):
    """Makes every allowed rounding. Each is a function of the value, so equal inputs err alike."""

    def __init__(self, number: int, *args: Any) -> None:
        super().__init__(*args)
        self._rng = np.random.default_rng(number)

    def add(self, a: Tracked, b: Tracked) -> Tracked:
        # A term far below the other, as a score beside a mask of -1e9, is always lost whole.
        total = super().add(a, b).value
        for large, small in ((a.value, b.value), (b.value, a.value)):
            total = np.where(np.abs(small) < self.roundoff / 2 * np.abs(large), large, total)
        return Tracked(self, total)

    def with_error(self, value: Values, own: Any, inherited: Inherited) -> Tracked:
        odd = np.uint32(2 * self._rng.integers(2**31) + 1)
        hashed = np.asarray(value, np.float32).view(np.uint32) * odd
        nudged = value + np.copysign(own, hashed.view(np.int32))
        return Tracked(self, np.where(np.isfinite(value), nudged, value))

    def _round(self, x: Tracked, to: Format) -> Tracked:
        # The grid is stretched at random, or all simulations would round alike.
        return Tracked(self, to.nearest(x.value, grid=2 ** self._rng.random()))
