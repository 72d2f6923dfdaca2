"""The arrays that a reference computes with while the suite derives a tolerance.

Floats are `Tracked`. Integers and booleans stay plain NumPy arrays, unless they are `Undecided`.
"""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from opspec._base.formats import Format
from opspec._contracts.primitives import FUNCTIONS, Namespace
from opspec_conformance._tolerances.formats import Values

Move = Callable[[Values], Values]


class CannotFollow(Exception):
    """A reference needs one value where rounding allows several, as for an index."""


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "_Array", *others: Any) -> Any:
        return getattr(self.xp, name)(*((*others, self) if reflected else (self, *others)))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


def _refusal(what: str, remedy: str) -> Callable[..., Any]:
    def method(self: "_Array", *_: Any, **__: Any) -> NoReturn:
        self.refuse(what, remedy)

    return method


class _Array:
    __array_ufunc__ = None  # So that `ndarray * Tracked` comes here.
    __slots__ = ("value", "xp")
    device = "cpu"
    value: Values
    xp: Namespace

    def moved(self, move: Move) -> Self:
        """The same elements, rearranged."""
        raise NotImplementedError

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise TypeError(f"A reference cannot {what}. {remedy}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def mT(self) -> Self:
        return self.moved(lambda values: values.mT)

    T = mT  # The standard defines it only for matrices.

    def __getitem__(self, index: Any) -> Self:
        return self.moved(lambda values: values[index])

    def __pos__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        remedy = (
            f"Call xp.{name}(x, ...)."
            if name in FUNCTIONS
            else "Arrays have only shape, ndim, dtype, device, T and mT."
        )
        raise AttributeError(f"A reference cannot use x.{name}. {remedy}")

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __abs__ = _operator("negative"), _operator("abs")

    __floordiv__ = __rfloordiv__ = _refusal("use // on floats", "Write xp.floor(x / y).")
    __mod__ = __rmod__ = _refusal("use % on floats", "Write x - xp.floor(x / y) * y.")
    __rshift__ = _refusal("shift the bits of floats", "Multiply by a power of two.")
    __setitem__ = _refusal("assign to an array", "Build a new one with xp.where or xp.concat.")
    __array__ = _refusal("hand an array to another library", "Use the functions of xp.")
    __bool__ = __float__ = __int__ = __index__ = _refusal(
        "take a Python value from an array", "Keep it an array, and choose with xp.where."
    )


class Tracked(_Array):
    """Float64 values, and a bound on how far a kernel's may be from them."""

    __slots__ = ("error", "is_fp8", "is_stored")

    def __init__(self, xp: Namespace, value: Any, error: Any = 0.0, is_stored: bool = False):
        self.xp = xp
        self.value = np.asarray(value)
        self.error: Values = np.asarray(error)
        """The bound, in the shape of `value`, or a 0-d zero if the values are exact."""
        self.is_stored = is_stored
        """Whether the storage dtype holds the kernel's values, so that storing them is free."""
        self.is_fp8 = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """What it is when the reference runs as a kernel."""
        return np.dtype(np.float64 if self.xp.storage.bits > 24 else np.float32)

    @property
    def is_exact(self) -> bool:
        return self.error.ndim == 0 and self.error == 0

    def fits(self, format: Format) -> bool:
        parts = self.value.flat[:8], self.value  # The first few nearly always settle it.
        return self.is_exact and all(np.array_equal(format.nearest(x), x) for x in parts)

    def moved(self, move: Move) -> Self:
        error = self.error if self.is_exact else move(self.error)
        moved = type(self)(self.xp, move(self.value), error, self.is_stored)
        moved.is_fp8 = self.is_fp8
        return moved


class Undecided(_Array):
    """Integers or booleans that rounding may put anywhere from `low` to `high`."""

    __slots__ = ("high", "low")

    def __init__(self, xp: Namespace, value: Any, low: Any, high: Any) -> None:
        self.xp = xp
        self.value, self.low, self.high = map(np.asarray, (value, low, high))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    def moved(self, move: Move) -> Self:
        return type(self)(self.xp, move(self.value), move(self.low), move(self.high))

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise CannotFollow

    def _bitwise(self, function: np.ufunc, *others: Any) -> Any:
        if any(np.asarray(value_of(x)).dtype != np.bool_ for x in (self, *others)):
            raise CannotFollow
        return over_ranges(self.xp, function, self, *others)

    def __and__(self, other: Any) -> Any:
        return self._bitwise(np.logical_and, other)

    def __or__(self, other: Any) -> Any:
        return self._bitwise(np.logical_or, other)

    def __xor__(self, other: Any) -> Any:
        return self._bitwise(np.logical_xor, other)

    def __invert__(self) -> Any:
        return self._bitwise(np.logical_not)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, _Array) else x


def limits_of(x: Any) -> tuple[Any, Any]:
    """The lowest and highest that integers or booleans may be."""
    return (x.low, x.high) if isinstance(x, Undecided) else (x, x)


def between(xp: Namespace, value: Any, low: Any, high: Any) -> Any:
    """An `Undecided`, or a plain array if the limits leave no doubt."""
    return value if np.array_equal(low, high) else Undecided(xp, value, low, high)


def over_ranges(xp: Namespace, function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of integers or booleans. It must be monotonic in each, with the others fixed."""
    value = function(*map(value_of, operands))
    if not any(isinstance(x, Undecided) for x in operands):
        return value
    corners = [function(*corner) for corner in itertools.product(*map(limits_of, operands))]
    return between(xp, value, np.min(corners, axis=0), np.max(corners, axis=0))
