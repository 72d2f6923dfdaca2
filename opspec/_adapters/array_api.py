"""An Array-API namespace for a framework that has none, built from its primitive operations."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opspec._adapters.framework import Framework
from opspec._base.formats import FLOAT_DTYPES, HALF_DTYPES, wide_dtype
from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Array, is_array

Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = int | Sequence[Any]

_DISCRETE = ("bool", "int8", "int16", "int32", "int64", "uint8")
_DTYPES = (*_DISCRETE, *FLOAT_DTYPES)
_ELEMENTWISE = (
    *("abs", "negative", "floor", "ceil", "isfinite", "isinf", "isnan", "logical_not"),
    *("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow"),
    *("maximum", "minimum", "equal", "not_equal", "less", "less_equal", "greater"),
    *("greater_equal", "logical_and", "logical_or", "logical_xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_right_shift"),
)
_REDUCTIONS = ("sum", "max", "min", "any", "all")
_OTHERS = (
    *("asarray", "full", "arange", "where", "matmul", "argmax"),
    *("reshape", "permute_dims", "broadcast_to", "concat", "take", "take_along_axis"),
)


class ArrayNamespace:
    """The common part of the Array API, with `erf` and the 16-bit dtypes.

    It promotes dtypes, takes Python scalars, computes 16-bit arithmetic in float32, and passes
    on sizes that a graph does not know yet.

    Args:
        framework: An adapter that defines `cast`.
        primitives: A module with the dtypes and functions that this class cannot derive; a
            `TypeError` lists any that are missing. Each function has the standard's name, and
            gets all its arguments by position: arrays of one dtype, dtypes by name, and axes
            counted from the front. A reduction gets `(x, axes, keepdims)`, with at least one
            axis. There is no `device`, and `arange` gets `(start, stop, step, dtype)`. If there
            is a `scalar(value, dtype)`, it makes the operand for a Python number, and may reuse it.
            `cumulative_sum(x, axis)` and `unstack(x, axis)` are optional too, and so is
            `argsort(x)`, which is stable, ascending, and along the last axis.
    """

    e, inf, nan, newaxis, pi = math.e, math.inf, math.nan, None, math.pi

    def __init__(self, framework: Framework, primitives: Any) -> None:
        needed = (*_DTYPES, *_ELEMENTWISE, *_REDUCTIONS, *_OTHERS)
        if missing := [name for name in needed if not hasattr(primitives, name)]:
            raise TypeError(f"The primitives of {framework.name} lack: {', '.join(missing)}.")
        self._framework, self._primitives = framework, primitives
        self._names: Mapping[Any, str] = {getattr(primitives, name): name for name in _DTYPES}
        self._scalar = getattr(primitives, "scalar", functools.partial(primitives.full, ()))
        for dtype, name in self._names.items():
            setattr(self, name, dtype)
        for name in _ELEMENTWISE:
            setattr(self, name, self._elementwise(name))
        for name in _REDUCTIONS:
            setattr(self, name, self._reduction(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # As tracers and `copy` ask, perhaps before `__init__`.
            raise AttributeError(name)
        raise AttributeError(
            f"opspec's namespace for {self._framework.name} has no {name!r}. It holds the common "
            "part of the Array API: use the framework's own function for the rest."
        )

    # Dtypes

    def astype(self, x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
        x = self._framework.resolve(x)
        name = self._name(dtype)
        # Paddle would pass a gradient back through the integers.
        loses_slope = name in _DISCRETE and self._names.get(x.dtype) in FLOAT_DTYPES
        converted = self._framework.cast(
            self._framework.stop_gradient(x) if loses_slope else x, name
        )
        return self._on(
            device, self._primitives.asarray(x) if copy and converted is x else converted
        )

    def result_type(self, *operands: Any) -> Any:
        names = [self._name(getattr(operand, "dtype", operand)) for operand in operands]
        return getattr(self, _promoted(*names))

    def _name(self, dtype: Any) -> str:
        if name := dtype if isinstance(dtype, str) else self._names.get(dtype):
            return name
        raise TypeError(f"opspec's namespace has no arithmetic on {dtype}. Use one of {_DTYPES}.")

    def _compute(self, function: Callable[..., Array], *operands: Any) -> Array:
        """Call `function` on `operands` as arrays of one dtype that has arithmetic."""
        arrays, kinds = list(operands), list[str | type]()
        for index, operand in enumerate(operands):
            if isinstance(operand, (int, float)):
                kinds.append(type(operand))
            else:
                arrays[index] = self._framework.resolve(operand)
                kinds.append(self._name(arrays[index].dtype))
        dtype = _common_dtype(*kinds)
        wide = wide_dtype(dtype)
        for index, kind in enumerate(kinds):
            if kind != wide:
                convert = self._framework.cast if isinstance(kind, str) else self._scalar
                arrays[index] = convert(arrays[index], wide)
        result = function(*arrays)
        is_widened = dtype in HALF_DTYPES and self._name(result.dtype) == "float32"
        return self._framework.cast(result, dtype) if is_widened else result

    # Arithmetic

    def _elementwise(self, name: str) -> Callable[..., Array]:
        primitive = getattr(self._primitives, name)
        logical = getattr(self._primitives, name.replace("bitwise", "logical"), primitive)

        def by_dtype(*arrays: Array) -> Array:
            return (logical if self._name(arrays[0].dtype) == "bool" else primitive)(*arrays)

        @unconverted
        def function(*operands: Any) -> Array:
            return self._compute(primitive if logical is primitive else by_dtype, *operands)

        function.__name__ = name
        return function

    def _reduction(self, name: str) -> Callable[..., Array]:
        primitive = getattr(self._primitives, name)

        @unconverted
        def function(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
            if name in ("any", "all"):
                x = self.astype(x, "bool", copy=False)
            elif name == "sum" and self._name(x.dtype) not in FLOAT_DTYPES:
                x = self.astype(x, "int64", copy=False)
            axes = _axes(axis, len(x.shape))
            return self._compute(lambda x: primitive(x, axes, keepdims) if axes else x, x)

        function.__name__ = name
        return function

    def square(self, x: Array, /) -> Array:
        return self.multiply(x, x)

    def sign(self, x: Array, /) -> Array:
        # Zero and NaN are their own signs, and `floor` keeps them without a slope.
        rest = self.floor(x) if self._name(x.dtype) in FLOAT_DTYPES else x
        return self.where(self.greater(x, 0), 1, self.where(self.less(x, 0), -1, rest))

    def round(self, x: Array, /) -> Array:
        """To the nearest integer, and from a tie to the even one, on which frameworks differ."""
        if self._name(x.dtype) not in FLOAT_DTYPES:
            return x
        below = self.floor(x)
        excess, half = self.subtract(x, below), self.multiply(below, 0.5)
        is_odd_tie = self.logical_and(self.equal(excess, 0.5), self.less(self.floor(half), half))
        goes_up = self.logical_or(self.greater(excess, 0.5), is_odd_tie)
        return self.where(goes_up, self.ceil(x), below)

    def where(self, condition: Array, x1: Any, x2: Any, /) -> Array:
        choose = functools.partial(self._primitives.where, self._framework.resolve(condition))
        return self._compute(choose, x1, x2)

    def clip(self, x: Array, /, min: Any = None, max: Any = None) -> Array:
        # The frameworks' own versions lose a NaN.
        x = x if min is None else self.where(self.less(x, min), min, x)
        return x if max is None else self.where(self.greater(x, max), max, x)

    def matmul(self, x1: Array, x2: Array, /) -> Array:
        return self._compute(self._primitives.matmul, x1, x2)

    def mean(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
        def mean(x: Array) -> Array:
            return self.divide(self.sum(x, axis=axis, keepdims=keepdims), self._count(x, axis))

        return self._compute(mean, x)

    def var(
        self, x: Array, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False
    ) -> Array:
        def var(x: Array) -> Array:
            squares = self.square(self.subtract(x, self.mean(x, axis=axis, keepdims=True)))
            count = self.subtract(self._count(x, axis), correction)
            return self.divide(self.sum(squares, axis=axis, keepdims=keepdims), count)

        return self._compute(var, x)

    def std(self, x: Array, /, **options: Any) -> Array:
        return self._compute(lambda x: self.sqrt(self.var(x, **options)), x)

    def cumulative_sum(
        self, x: Array, /, *, axis: int | None = None, include_initial: bool = False
    ) -> Array:
        running = self._optional("cumulative_sum")
        if axis is None and len(x.shape) != 1:
            raise ValueError(f"cumulative_sum needs an axis for shape {tuple(x.shape)}. Pass one.")
        along = _axis(axis or 0, len(x.shape))
        if self._name(x.dtype) not in FLOAT_DTYPES:
            x = self.astype(x, "int64", copy=False)
        if include_initial:
            x = self.concat(
                [self.zeros_like(self.sum(x, axis=along, keepdims=True)), x], axis=along
            )
        return self._compute(lambda x: running(x, along), x)

    def argsort(self, x: Array, /, *, axis: int = -1, descending: bool = False) -> Array:
        """Equal elements keep their order. The place of a NaN is not fixed."""
        x = self._framework.stop_gradient(self.moveaxis(x, axis, -1))
        if self._name(x.dtype) not in FLOAT_DTYPES:
            x = self.astype(x, "int64", copy=False)
        order = self._compute(self._optional("argsort"), self.negative(x) if descending else x)
        return self.moveaxis(self.astype(order, "int64", copy=False), -1, axis)

    def _lacks(self, name: str) -> bool:
        return name in ("argsort", "cumulative_sum") and not hasattr(self._primitives, name)

    def _optional(self, name: str) -> Callable[..., Array]:
        if self._lacks(name):
            raise TypeError(f"The primitives of {self._framework.name} lack: {name}.")
        return getattr(self._primitives, name)

    def _count(self, x: Array, axis: Axes) -> Any:
        shape = self._framework.shape(x)
        return math.prod(shape[axis] for axis in _axes(axis, len(shape)))

    def argmax(self, x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
        if axis is None:
            found = self.argmax(self.reshape(x, (-1,)), axis=0)
            return self.reshape(found, (1,) * len(x.shape)) if keepdims else found
        found = self._compute(lambda x: self._primitives.argmax(x, _axis(axis, len(x.shape))), x)
        return self.expand_dims(found, axis=axis) if keepdims else found

    # Making arrays

    def asarray(self, obj: Any, /, *, dtype: Any = None, device: Any = None) -> Array:
        if self._framework.owns(obj):
            return self.astype(
                obj, obj.dtype if dtype is None else dtype, copy=False, device=device
            )
        values = np.asarray(obj)
        if dtype is None:
            dtype = values.dtype.name if is_array(obj) else _default_dtype(values.dtype.type(0))
        wide = self._primitives.asarray(values.astype(wide_dtype(self._name(dtype))))
        return self.astype(wide, dtype, copy=False, device=device)

    def full(
        self, shape: Shape, fill_value: Any, *, dtype: Any = None, device: Any = None
    ) -> Array:
        name = _default_dtype(fill_value) if dtype is None else self._name(dtype)
        return self._on(device, self._primitives.full(_sizes(shape), fill_value, name))

    def zeros(self, shape: Shape, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 0, dtype="float32" if dtype is None else dtype, device=device)

    def ones(self, shape: Shape, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 1, dtype="float32" if dtype is None else dtype, device=device)

    def full_like(self, x: Array, /, fill_value: Any, *, dtype: Any = None) -> Array:
        shape, device = self._framework.shape(x), self._framework.describe(x).device
        return self.full(
            shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device
        )

    def zeros_like(self, x: Array, /, *, dtype: Any = None) -> Array:
        return self.full_like(x, 0, dtype=dtype)

    def ones_like(self, x: Array, /, *, dtype: Any = None) -> Array:
        return self.full_like(x, 1, dtype=dtype)

    def arange(
        self,
        start: Any,
        /,
        stop: Any = None,
        step: Any = 1,
        *,
        dtype: Any = None,
        device: Any = None,
    ) -> Array:
        limits = (0, start, step) if stop is None else (start, stop, step)
        has_fractions = any(isinstance(limit, float) for limit in limits)
        steps = self._primitives.arange(*limits, "float64" if has_fractions else "int64")
        if dtype is None:
            dtype = "float32" if has_fractions else "int64"
        return self.astype(steps, dtype, copy=False, device=device)

    def tril(self, x: Array, /, *, k: int = 0) -> Array:
        return self.where(self.less_equal(self._diagonals(x), k), x, False)

    def triu(self, x: Array, /, *, k: int = 0) -> Array:
        return self.where(self.greater_equal(self._diagonals(x), k), x, False)

    def _diagonals(self, x: Array) -> Array:
        rows, columns = map(self.arange, self._framework.shape(x)[-2:])
        return self.subtract(columns, self.expand_dims(rows, axis=1))

    def _on(self, device: Any, x: Array) -> Array:
        return x if device is None else self._framework.to_device(x, device)

    # Rearranging

    def reshape(self, x: Array, /, shape: Shape) -> Array:
        x, sizes = self._framework.resolve(x), _sizes(shape)
        if all(type(size) is int for size in sizes) and sizes == tuple(x.shape):
            return x
        return self._primitives.reshape(x, sizes)

    def broadcast_to(self, x: Array, /, shape: Shape) -> Array:
        return self._primitives.broadcast_to(self._framework.resolve(x), _sizes(shape))

    def permute_dims(self, x: Array, /, axes: Sequence[int]) -> Array:
        return self._primitives.permute_dims(self._framework.resolve(x), _axes(axes, len(x.shape)))

    def matrix_transpose(self, x: Array, /) -> Array:
        return self.moveaxis(x, -1, -2)

    def moveaxis(self, x: Array, source: Axes, destination: Axes, /) -> Array:
        sources, targets = (_axes(axes, len(x.shape)) for axes in (source, destination))
        order = [axis for axis in range(len(x.shape)) if axis not in sources]
        for target, axis in sorted(zip(targets, sources, strict=True)):
            order.insert(target, axis)
        return self.permute_dims(x, order)

    def expand_dims(self, x: Array, /, axis: int = 0) -> Array:
        shape = list(self._framework.shape(x))
        shape.insert(_axis(axis, len(shape) + 1), 1)
        return self.reshape(x, shape)

    def squeeze(self, x: Array, /, axis: int | Sequence[int]) -> Array:
        shape = self._framework.shape(x)
        gone = _axes(axis, len(shape))
        return self.reshape(x, [size for index, size in enumerate(shape) if index not in gone])

    def concat(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
        axis = _axis(axis, len(arrays[0].shape))
        return self._compute(lambda *parts: self._primitives.concat(parts, axis), *arrays)

    def stack(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
        return self.concat([self.expand_dims(x, axis=axis) for x in arrays], axis=axis)

    def unstack(self, x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
        axis = _axis(axis, len(x.shape))
        if hasattr(self._primitives, "unstack"):
            return tuple(self._primitives.unstack(self._framework.resolve(x), axis))
        before = (slice(None),) * axis
        return tuple(x[(*before, index)] for index in range(x.shape[axis]))

    def take(self, x: Array, indices: Array, /, *, axis: int = 0) -> Array:
        return self._gather(self._primitives.take, x, indices, axis)

    def take_along_axis(self, x: Array, indices: Array, /, *, axis: int = -1) -> Array:
        return self._gather(self._primitives.take_along_axis, x, indices, axis)

    def _gather(self, gather: Callable[..., Array], x: Array, indices: Array, axis: int) -> Array:
        axis, indices = _axis(axis, len(x.shape)), self.astype(indices, "int64", copy=False)
        from_end = self.add(indices, self._framework.shape(x)[axis])
        indices = self.where(self.less(indices, 0), from_end, indices)
        return self._compute(lambda x: gather(x, indices, axis), x)


for _, _method in inspect.getmembers(ArrayNamespace, inspect.isfunction):
    unconverted(_method)


@functools.cache
def _promoted(*names: str) -> str:
    floats = {name for name in names if name in FLOAT_DTYPES}
    if not floats:
        return np.result_type(*names).name
    return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"


@functools.cache
def _common_dtype(*kinds: str | type) -> str:
    """Of arrays, given by the names of their dtypes, and Python numbers, given by their types."""
    names = [kind for kind in kinds if isinstance(kind, str)]
    dtype = _promoted(*names) if names else "bool"
    for number in (kind for kind in kinds if isinstance(kind, type)):
        if dtype not in FLOAT_DTYPES and (dtype == "bool" or issubclass(number, float)):
            dtype = _default_dtype(number())
    return dtype


def _default_dtype(scalar: Any) -> str:
    return {"b": "bool", "f": "float32"}.get(np.asarray(scalar).dtype.kind, "int64")


def _sizes(shape: Shape) -> tuple[Any, ...]:
    return (shape,) if isinstance(shape, int) else tuple(shape)


def has_function(xp: Any, name: str) -> bool:
    """Whether a namespace has it. An `ArrayNamespace` may have a method but not its primitive."""
    return hasattr(xp, name) and not (isinstance(xp, ArrayNamespace) and xp._lacks(name))


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1}, got {axis}.")
    return axis % rank


def _axes(axes: Axes, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    return tuple(_axis(axis, rank) for axis in ((axes,) if isinstance(axes, int) else axes))
