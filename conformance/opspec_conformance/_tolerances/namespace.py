"""The `xp` that the suite hands to a reference: the Array API's signatures on the error model."""

import builtins
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opspec_conformance._tolerances.error_model import ErrorModel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.rules import MARGIN
from opspec_conformance._tolerances.tracked import (
    CannotFollow,
    Move,
    Tracked,
    Undecided,
    between,
    limits_of,
    over_ranges,
    value_of,
)

Axes: TypeAlias = int | Sequence[int] | None
Flag: TypeAlias = builtins.bool
Function: TypeAlias = Callable[..., Any]


class TrackingNamespace(ErrorModel):
    """Every name of `SUBSET`. Integers and booleans are exact, unless a rounding decides them."""

    bool, uint8, int8, int16, int32, int64 = map(np.dtype, ["?", "u1", "i1", "i2", "i4", "i8"])
    float32, float64 = np.dtype(np.float32), np.dtype(np.float64)

    @abstractmethod
    def _decide(self, value: Values, low: Values, high: Values) -> tuple[Values, Values, Values]:
        """A step function's result and its limits, given what its operand's error allows."""

    @abstractmethod
    def _either(self, chosen: Tracked, other: Tracked, doubt: Values) -> Tracked:
        """`chosen`, where a kernel may also have `other` at the elements in `doubt`."""

    def _by_kind(self, discrete: Function, floating: Function, *operands: Any) -> Any:
        if builtins.any(map(_is_float, operands)):
            return floating(*map(self.lift, operands))
        return over_ranges(self, discrete, *operands)

    # Arithmetic

    def add(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.add, self._add, x1, x2)

    def subtract(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.subtract, lambda a, b: self._add(a, -b), x1, x2)

    def multiply(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.multiply, self._multiply, x1, x2)

    def square(self, x: Any, /) -> Any:
        return self.multiply(x, x)

    def pow(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.pow, self._pow, *_certain_if_discrete(x1, x2))

    def matmul(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.matmul, self._matmul, *_certain_if_discrete(x1, x2))

    def negative(self, x: Any, /) -> Any:
        return self._by_kind(np.negative, lambda x: _with_value(x, -x.value), x)

    def abs(self, x: Any, /) -> Any:
        if isinstance(x, Undecided):
            return self.maximum(x, -x)
        return self._by_kind(np.abs, lambda x: _with_value(x, np.abs(x.value)), x)

    def maximum(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.maximum, partial(self._extreme, np.maximum), x1, x2)

    def minimum(self, x1: Any, x2: Any, /) -> Any:
        return self._by_kind(np.minimum, partial(self._extreme, np.minimum), x1, x2)

    def clip(self, x: Any, /, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def _extreme(self, choose: np.ufunc, a: Tracked, b: Tracked) -> Tracked:
        value = choose(a.value, b.value)
        if a.is_exact and b.is_exact:
            return Tracked(self, value)
        # The loser counts only by as much as its error takes it past the winner.
        past = (np.where(x.error < np.inf, x.error - abs(value - x.value), np.inf) for x in (a, b))
        is_stored = builtins.all(x.is_stored or x.fits(self.storage) for x in (a, b))
        return Tracked(self, value, np.fmax(np.fmax(*past), 0), is_stored)

    # Steps, which an operand's error can sway

    def _comparison(self, function: np.ufunc, x1: Any, x2: Any) -> Any:
        if not (_is_float(x1) or _is_float(x2)):
            if function not in (np.equal, np.not_equal):
                return over_ranges(self, function, x1, x2)
            same = self.less_equal(x1, x2) & self.greater_equal(x1, x2)
            return same if function is np.equal else ~same
        a, b = self._compared(x1), self._compared(x2)
        value, reach = function(a.value, b.value), MARGIN * (a.error + b.error)
        doubt = (np.abs(a.value - b.value) < reach) | (reach == np.inf)
        return between(self, *self._decide(value, value & ~doubt, value | doubt))

    def _compared(self, x: Any) -> Tracked:
        is_storable_constant = self.precision.stores_anywhere and not isinstance(x, Tracked)
        return self.stored(x) if is_storable_constant else self.lift(x)

    def equal(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.equal, x1, x2)

    def not_equal(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.not_equal, x1, x2)

    def less(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.less, x1, x2)

    def less_equal(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.less_equal, x1, x2)

    def greater(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.greater, x1, x2)

    def greater_equal(self, x1: Any, x2: Any, /) -> Any:
        return self._comparison(np.greater_equal, x1, x2)

    def isfinite(self, x: Any, /) -> Any:
        return self._is_special(np.isfinite, x)

    def isinf(self, x: Any, /) -> Any:
        return self._is_special(np.isinf, x)

    def isnan(self, x: Any, /) -> Any:
        return self._is_special(np.isnan, x)

    def _is_special(self, test: np.ufunc, x: Any) -> Any:
        x = self.lift(x)
        value, doubt = test(x.value), x.error == np.inf
        return between(self, *self._decide(value, value & ~doubt, value | doubt))

    def _steps(self, function: np.ufunc, x: Tracked) -> tuple[Values, Values, Values]:
        reach = MARGIN * x.error
        # The next float, since a float64 error can vanish in the sum.
        low, high = (
            np.where(reach > 0, np.nextafter(x.value + side * reach, side * np.inf), x.value)
            for side in (-1, 1)
        )
        return self._decide(function(x.value), function(low), function(high))

    def _staircase(self, function: np.ufunc, x: Any) -> Any:
        if not _is_float(x):
            return over_ranges(self, np.sign, x) if function is np.sign else x
        x = self.lift(x)
        value, low, high = self._steps(function, x)
        error = np.where(x.error < np.inf, np.fmax(np.fmax(high - value, value - low), 0), np.inf)
        result = Tracked(self, value, error if error.any() else 0.0)
        return self.stored(result) if self.precision.stores_anywhere else result

    def floor(self, x: Any, /) -> Any:
        return self._staircase(np.floor, x)

    def ceil(self, x: Any, /) -> Any:
        return self._staircase(np.ceil, x)

    def round(self, x: Any, /) -> Any:
        return self._staircase(np.rint, x)

    def sign(self, x: Any, /) -> Any:
        return self._staircase(np.sign, x)

    # Choosing

    def logical_not(self, x: Any, /) -> Any:
        return over_ranges(self, np.logical_not, x)

    def logical_and(self, x1: Any, x2: Any, /) -> Any:
        return over_ranges(self, np.logical_and, x1, x2)

    def logical_or(self, x1: Any, x2: Any, /) -> Any:
        return over_ranges(self, np.logical_or, x1, x2)

    def logical_xor(self, x1: Any, x2: Any, /) -> Any:
        return over_ranges(self, np.logical_xor, x1, x2)

    def where(self, condition: Any, x1: Any, x2: Any, /) -> Any:
        if isinstance(condition, Tracked):
            raise TypeError("xp.where needs a boolean condition, got floats. Compare them with 0.")
        if not (_is_float(x1) or _is_float(x2)):
            return over_ranges(self, np.where, condition, x1, x2)
        a, b, holds = self.lift(x1), self.lift(x2), value_of(condition)
        chosen = self._chosen(holds, a, b)
        if not isinstance(condition, Undecided):
            return chosen
        return self._either(chosen, self._chosen(holds, b, a), condition.low != condition.high)

    def _chosen(self, condition: Values, a: Tracked, b: Tracked) -> Tracked:
        if np.ndim(condition) == 0 and a.shape == b.shape:
            return a if condition else b
        value = np.where(condition, a.value, b.value)
        if a.is_exact and b.is_exact:
            return Tracked(self, value)
        error = np.where(condition, a.error, b.error)
        return Tracked(self, value, np.broadcast_to(error, value.shape))

    # Reductions

    def sum(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        how: Any = {"axis": _axes(x, axis), "keepdims": keepdims}
        return self._by_kind(partial(np.sum, **how), lambda x: self._sum(x, *how.values()), x)

    def cumulative_sum(
        self, x: Any, /, *, axis: int | None = None, include_initial: Flag = False
    ) -> Any:
        running = partial(np.cumulative_sum, axis=axis, include_initial=include_initial)
        return self._by_kind(running, lambda x: self._cumulative_sum(x, running), x)

    def mean(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        return self.divide(self.sum(x, axis=axis, keepdims=keepdims), self._count(x, axis))

    def var(
        self, x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: Flag = False
    ) -> Any:
        squares = self.square(self.subtract(x, self.mean(x, axis=axis, keepdims=True)))
        count = builtins.max(self._count(x, axis) - correction, 0)
        return self.divide(self.sum(squares, axis=axis, keepdims=keepdims), count)

    def std(
        self, x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: Flag = False
    ) -> Any:
        return self.sqrt(self.var(x, axis=axis, correction=correction, keepdims=keepdims))

    def _count(self, x: Any, axis: Axes) -> int:
        return math.prod(self._terms(x.shape[each]) for each in _axes(x, axis))

    def max(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        return self._peak(np.max, x, axis=_axes(x, axis), keepdims=keepdims)

    def min(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        return self._peak(np.min, x, axis=_axes(x, axis), keepdims=keepdims)

    def _peak(self, reduce: Function, x: Any, **how: Any) -> Any:
        def of_floats(x: Tracked) -> Tracked:
            error = 0.0 if x.is_exact else np.max(x.error, **how)
            return Tracked(self, reduce(x.value, **how), error)

        return self._by_kind(partial(reduce, **how), of_floats, x)

    def argsort(self, x: Any, /, *, axis: int = -1, descending: Flag = False) -> Any:
        values = np.asarray(value_of(x)).astype(np.float64 if _is_float(x) else np.int64)
        order = np.argsort(-values if descending else values, axis, kind="stable")
        if isinstance(x, Undecided) or (isinstance(x, Tracked) and not x.is_exact):
            error = np.take_along_axis(MARGIN * self.lift(x).error, order, axis).swapaxes(axis, 0)
            gaps = np.diff(np.take_along_axis(values, order, axis), axis=axis).swapaxes(axis, 0)
            if np.any(np.abs(gaps) < error[1:] + error[:-1]):
                raise CannotFollow
        return order

    def any(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        reduce = partial(np.any, axis=_axes(x, axis), keepdims=keepdims)
        return over_ranges(self, reduce, self.astype(x, self.bool))

    def all(self, x: Any, /, *, axis: Axes = None, keepdims: Flag = False) -> Any:
        reduce = partial(np.all, axis=_axes(x, axis), keepdims=keepdims)
        return over_ranges(self, reduce, self.astype(x, self.bool))

    # Making arrays

    def astype(self, x: Any, dtype: Any, /, *, copy: Flag = True) -> Any:
        dtype = np.dtype(dtype)
        if dtype.name in FLOAT_FORMATS:
            x = self.lift(x)
            is_narrower = FLOAT_FORMATS[dtype.name].bits < FLOAT_FORMATS[x.dtype.name].bits
            return self.rounded(x, FLOAT_FORMATS[dtype.name]) if is_narrower else x
        if dtype == self.bool:
            return x if x.dtype == dtype else self.not_equal(x, 0)
        if not _is_float(x):
            return over_ranges(self, lambda values: np.asarray(values).astype(dtype), x)
        value, *limits = self._steps(np.trunc, self.lift(x))
        most = np.iinfo(dtype)
        low, high = (np.clip(end, most.min, builtins.min(most.max, 2**53)) for end in limits)
        is_sure = ~(low < high)
        cast = (np.where(is_sure, value, each).astype(dtype) for each in (value, low, high))
        return between(self, *cast)

    def asarray(self, obj: Any, /, *, dtype: Any = None, device: Any = None) -> Any:
        x = obj if isinstance(obj, Tracked | Undecided) else np.asarray(obj)
        if dtype is not None:
            return self.astype(x, dtype)
        return self.lift(x) if _is_float(x) else x

    def arange(
        self,
        start: Any,
        /,
        stop: Any = None,
        step: Any = 1,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> Any:
        steps = np.arange(start, stop, step)
        if _is_float(steps):  # Kernels multiply by the step, and then add the start.
            first = 0.0 if stop is None else start
            steps = self.add(first, self.multiply(np.arange(len(steps)), step))
        return self.asarray(steps, dtype=dtype)

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return self.broadcast_to(self.asarray(fill_value, dtype=dtype), shape)

    def zeros(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return self.full(shape, 0.0, dtype=dtype)

    def ones(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Any:
        return self.full(shape, 1.0, dtype=dtype)

    def full_like(self, x: Any, /, fill_value: Any, *, dtype: Any = None) -> Any:
        return self.full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)

    def zeros_like(self, x: Any, /, *, dtype: Any = None) -> Any:
        return self.full_like(x, 0, dtype=dtype)

    def ones_like(self, x: Any, /, *, dtype: Any = None) -> Any:
        return self.full_like(x, 1, dtype=dtype)

    # Rearranging

    def shape(self, x: Any) -> tuple[int, ...]:
        return x.shape

    def reshape(self, x: Any, /, shape: Any) -> Any:
        return _moved(x, lambda values: values.reshape(shape))

    def broadcast_to(self, x: Any, /, shape: Any) -> Any:
        return _moved(x, lambda values: np.broadcast_to(values, shape))

    def permute_dims(self, x: Any, /, axes: Sequence[int]) -> Any:
        return _moved(x, lambda values: values.transpose(axes))

    def matrix_transpose(self, x: Any, /) -> Any:
        return x.mT

    def moveaxis(self, x: Any, source: Any, destination: Any, /) -> Any:
        return _moved(x, lambda values: np.moveaxis(values, source, destination))

    def expand_dims(self, x: Any, /, axis: int) -> Any:
        return _moved(x, lambda values: np.expand_dims(values, axis))

    def squeeze(self, x: Any, /, axis: int | tuple[int, ...]) -> Any:
        return _moved(x, lambda values: np.squeeze(values, axis))

    def take(self, x: Any, indices: Any, /, *, axis: int) -> Any:
        return _moved(x, lambda values: np.take(values, np.asarray(indices), axis))

    def take_along_axis(self, x: Any, indices: Any, /, *, axis: int = -1) -> Any:
        return _moved(x, lambda values: np.take_along_axis(values, np.asarray(indices), axis))

    def rows(self, pool: Any, indices: Any, like: Any) -> Any:
        return self.take(pool, indices, axis=0)

    def largest(self, counts: Any, limit: int) -> int:
        return builtins.min(int(np.max(limits_of(counts)[1], initial=0)), limit)

    def cleared(self, x: Any, keep: Any) -> Any:
        return x

    def tril(self, x: Any, /, *, k: int = 0) -> Any:
        return _moved(x, lambda values: np.tril(values, k))

    def triu(self, x: Any, /, *, k: int = 0) -> Any:
        return _moved(x, lambda values: np.triu(values, k))

    def concat(self, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
        return self._joined(arrays, partial(np.concatenate, axis=axis))

    def stack(self, arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
        return self._joined(arrays, partial(np.stack, axis=axis))

    def _joined(self, arrays: Sequence[Any], join: Function) -> Any:
        if not builtins.any(map(_is_float, arrays)):
            lows, highs = zip(*map(limits_of, arrays), strict=True)
            return between(self, join(list(map(value_of, arrays))), join(lows), join(highs))
        parts = list(map(self.lift, arrays))
        error = join([np.broadcast_to(part.error, part.shape) for part in parts])
        is_stored = builtins.all(part.is_stored or part.fits(self.storage) for part in parts)
        return Tracked(self, join([part.value for part in parts]), error, is_stored)


def _is_float(x: Any) -> Flag:
    return isinstance(x, Tracked) or np.asarray(value_of(x)).dtype.kind not in "biu"


def _certain_if_discrete(*operands: Any) -> tuple[Any, ...]:
    """For a function that is not monotonic, so that a range's ends say nothing of its middle."""
    if any(isinstance(x, Undecided) for x in operands) and not any(map(_is_float, operands)):
        raise CannotFollow
    return operands


def _with_value(x: Tracked, value: Values) -> Tracked:
    return Tracked(x.xp, value, x.error, x.is_stored)


def _axes(x: Any, axis: Axes) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _moved(x: Any, move: Move) -> Any:
    return x.moved(move) if isinstance(x, Tracked | Undecided) else move(np.asarray(x))
