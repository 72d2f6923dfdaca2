"""The named linear maps of an attention layer, and its heads."""

from collections.abc import Callable
from typing import Any, TypeAlias

from opspec._contracts import Array, Call, Namespace, check
from opspec.ops import linear

Shape: TypeAlias = Callable[[Array], tuple[Any, ...]]


def stored_linear(xp: Namespace, x: Array, weight: Array, bias: Array | None) -> Array:
    return xp.stored(linear.linear(xp, xp.stored(x), weight, bias))


class Maps:
    """Runs the maps in `weights`, which has `NAME` and `NAME_bias` for each."""

    def __init__(self, xp: Namespace, weights: Any) -> None:
        self.xp = xp
        self.weights = weights
        self.gradients: dict[str, Array] = {}

    def _parts(self, name: str) -> tuple[Array, Array | None]:
        return getattr(self.weights, name), getattr(self.weights, f"{name}_bias")

    def apply(self, name: str, x: Array) -> Array:
        return stored_linear(self.xp, x, *self._parts(name))

    def back(self, name: str, dy: Array, x: Array) -> Array:
        """The gradient of `x`. Those of the weight and the bias go into `gradients`."""
        found = linear.gradient(self.xp, self.xp.stored(dy), x, *self._parts(name))
        self.gradients[f"weights.{name}"] = found["weight"]
        if "bias" in found:
            self.gradients[f"weights.{name}_bias"] = found["bias"]
        return self.xp.stored(found["x"])


class MapChecks:
    """Validates the maps in `weights`. `width` is that of a map's input, and `source` names it."""

    def __init__(self, call: Call, kind: type) -> None:
        self.call = call
        if not isinstance(call["weights"], kind):
            got = check.describe(call["weights"])
            check.refuse(call, f"weights must be an opspec.{kind.__name__}, got {got}.", TypeError)

    def columns(self, name: str, width: int, source: str) -> int:
        weight = f"weights.{name}"
        return linear.validate_map(self.call, weight, f"{weight}_bias", width, source)

    def exactly(self, name: str, width: int, source: str, columns: int) -> None:
        self.columns(name, width, source)
        check.shape(self.call, f"weights.{name}", (width, columns), "to fit the other weights")

    def split(self, name: str, width: int, source: str, parts: int, what: str) -> int:
        """The width of each of the `parts` that the map's columns are cut into."""
        columns = self.columns(name, width, source)
        if columns == 0:
            problem = f"weights.{name} must have at least one column, got shape {(width, 0)}."
            check.refuse(self.call, problem)
        if columns % parts != 0:
            problem = f"{what} must divide the {columns} columns of weights.{name}, got {parts}."
            check.refuse(self.call, problem)
        return columns // parts


def split_heads(xp: Namespace, shape: Shape, x: Array, heads: int) -> Array:
    batch, length, width = shape(x)
    return xp.permute_dims(xp.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def join_heads(xp: Namespace, shape: Shape, x: Array) -> Array:
    batch, heads, length, depth = shape(x)
    return xp.reshape(xp.permute_dims(x, (0, 2, 1, 3)), (batch, length, heads * depth))
