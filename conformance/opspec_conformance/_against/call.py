"""One call of the user's function, as NumPy arrays. It holds nothing that was expected of it."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Self

import numpy as np

from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

RESULT, STATE, COTANGENT = "result", "self.", "the cotangent of "


@dataclass(frozen=True)
class Slot:
    """Stands for an array among the arguments."""

    name: str


@dataclass(frozen=True)
class Match:
    """The kernel's counterpart of one of the reference's parameters or buffers."""

    name: str
    is_transposed: bool = False
    """Whether it has the first two axes last and swapped, as TensorFlow's weights do."""

    def axes(self, rank: int) -> tuple[int, ...]:
        return (*range(2, rank), 1, 0) if self.is_transposed else tuple(range(rank))

    def to_kernel(self, values: Values, shape: tuple[int, ...]) -> Values:
        if values.shape == shape and not self.is_transposed:
            return values
        return values.transpose(self.axes(values.ndim)).copy().reshape(shape)

    def to_reference(self, values: Values, shape: tuple[int, ...]) -> Values:
        axes = self.axes(len(shape))
        return values.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)).copy()


Matches = Mapping[str, Match]
"""By the reference's name, for each array of its state that the kernel has too."""


@dataclass(frozen=True, eq=False)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: dict[str, Values]
    state: dict[str, Values]
    """The module's parameters and buffers, by the reference's names, such as "self.weight"."""
    on_host: frozenset[str] = frozenset()
    """The inputs that stay on the CPU, though others are on an accelerator."""
    cast: tuple[str, str] | None = None
    """If the example's dtype was changed: from which, and to which."""
    results: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    """The arrays that the reference overwrites. They are outputs too."""
    needs: tuple[str, ...] = ()
    """The arrays whose gradients are judged."""
    cotangents: dict[str, Values] = field(default_factory=dict)
    """By output. One that is missing here is unused."""
    decoy: dict[str, Values] = field(default_factory=dict)
    """Other values for some inputs, for an earlier call on the same buffers."""
    interleaves: bool = False
    """Whether to take the gradients again, with another call between the two passes."""

    @property
    def arrays(self) -> dict[str, Values]:
        return self.inputs | self.state | {COTANGENT + n: x for n, x in self.cotangents.items()}

    def with_each(self, change: Callable[[Any], Any]) -> Self:
        """With `change` applied to the arrays that a kernel is passed."""
        groups = {name: getattr(self, name) for name in ("inputs", "cotangents", "decoy")}
        changed: dict[str, Any] = {
            group: {name: change(x) for name, x in arrays.items()}
            for group, arrays in groups.items()
        }
        return replace(self, **changed)


def map_nested(function: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    """Like `map_leaves`, but for a user's arguments, whose lists and dicts must stay so."""
    if isinstance(tree, Mapping):
        return {key: map_nested(function, item, f"{path}.{key}") for key, item in tree.items()}
    if is_dataclass(tree) and hasattr(tree, "__dict__") and not isinstance(tree, type | Slot):
        mapped = shallow_copy(tree)
        vars(mapped).update(map_nested(function, vars(tree), path))
        return mapped
    if not isinstance(tree, tuple | list):
        return function(path, tree)
    items = [map_nested(function, item, f"{path}.{index}") for index, item in enumerate(tree)]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves_of(tree: Any, path: str) -> dict[str, Any]:
    """By path, without those that are `None`."""
    found: dict[str, Any] = {}
    map_nested(found.setdefault, tree, path)
    return {name: leaf for name, leaf in found.items() if leaf is not None}


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def is_float(values: Values) -> bool:
    return values.dtype.name in FLOAT_FORMATS


def with_strides(values: Values, strides: tuple[int, ...], offset: int = 0) -> Values:
    """A copy whose strides and offset, in elements, are these."""
    if values.size == 0:
        return values.copy()
    reaches = [stride * (n - 1) for stride, n in zip(strides, values.shape, strict=True)]
    first = offset - sum(reach for reach in reaches if reach < 0)
    memory = np.zeros((offset + sum(map(abs, reaches)) + 1) * values.itemsize, np.uint8)
    in_bytes = [stride * values.itemsize for stride in strides]
    copy: Values = np.ndarray(values.shape, values.dtype, memory, first * values.itemsize, in_bytes)
    copy[...] = values
    return copy


def strides_of(values: Values) -> tuple[int, ...]:
    return tuple(stride // values.itemsize for stride in values.strides)


def like(template: Values, values: Values, dtype: Any = None) -> Values:
    """`values`, with the strides of `template`, and by default its dtype."""
    with np.errstate(over="ignore"):
        return with_strides(
            np.asarray(values).astype(dtype or template.dtype), strides_of(template)
        )
