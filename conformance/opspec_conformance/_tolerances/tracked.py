"""The array that a reference computes with while the suite derives a tolerance."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._contracts.primitives import Namespace
from opspec_conformance._tolerances.formats import Values


class Tracked:
    """Float64 values, and a bound on how far a kernel's may be from them.

    Integers and booleans stay plain NumPy arrays.
    """

    __array_ufunc__ = None  # So that `ndarray * Tracked` comes here.
    __slots__ = ("error", "is_fp8", "is_stored", "value", "xp")
    device = "cpu"
    dtype = np.dtype(np.float64)

    def __init__(self, xp: Namespace, value: Any, error: Any = 0.0, is_stored: bool = False):
        self.xp = xp
        self.value: Values = np.asarray(value)
        self.error: Values = np.asarray(error)
        """The bound, in the shape of `value`, or a 0-d zero if the values are exact."""
        self.is_stored = is_stored
        """Whether the storage dtype holds the kernel's values, so that storing them is free."""
        self.is_fp8 = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def is_exact(self) -> bool:
        return self.error.ndim == 0 and self.error == 0

    def moved(self, move: Callable[[Values], Values]) -> "Tracked":
        """The same elements, rearranged."""
        error = self.error if self.is_exact else move(self.error)
        moved = Tracked(self.xp, move(self.value), error, self.is_stored)
        moved.is_fp8 = self.is_fp8
        return moved

    def __getitem__(self, index: Any) -> "Tracked":
        return self.moved(lambda values: values[index])

    def __neg__(self) -> "Tracked":
        return Tracked(self.xp, -self.value, self.error, self.is_stored)

    def __add__(self, other: Any) -> "Tracked":
        return self.xp.add(self, self.xp.lift(other))

    def __sub__(self, other: Any) -> "Tracked":
        return self + -self.xp.lift(other)

    def __rsub__(self, other: Any) -> "Tracked":
        return -self + other

    def __mul__(self, other: Any) -> "Tracked":
        return self.xp.multiply(self, self.xp.lift(other))

    def __truediv__(self, other: Any) -> "Tracked":
        return self.xp.divide(self, self.xp.lift(other))

    def __rtruediv__(self, other: Any) -> "Tracked":
        return self.xp.divide(self.xp.lift(other), self)

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: Any) -> Any:
        return self.value == value_of(other)

    def __ne__(self, other: Any) -> Any:
        return self.value != value_of(other)

    def __lt__(self, other: Any) -> Any:
        return self.value < value_of(other)

    def __le__(self, other: Any) -> Any:
        return self.value <= value_of(other)

    def __gt__(self, other: Any) -> Any:
        return self.value > value_of(other)

    def __ge__(self, other: Any) -> Any:
        return self.value >= value_of(other)


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Tracked) else x
