"""Arguments that share memory: one array passed twice, or views of one buffer."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from opspec import Framework
from opspec._base.trees import Array
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

_ALIGNMENT = 64
"""In elements, between the parts of a flat buffer."""


class Buffer(NamedTuple):
    values: Values
    parts: Mapping[str, slice | None]
    """By path: a slice of the last axis, or `None` for the buffer itself."""

    def view(self, path: str, array: Array, like: Values, framework: Framework) -> Array:
        """The argument at `path`, cut from the framework's `array` so that they share storage."""
        if (part := self.parts[path]) is None:
            return array
        view = array[..., part]
        return (
            view
            if like.ndim == self.values.ndim
            else framework.namespace().reshape(view, like.shape)
        )


def buffer_of(inputs: Inputs, arrays: Mapping[str, Values]) -> Buffer | None:
    """The memory that some of `arrays` share."""
    floats = {path: x for path, x in arrays.items() if x.dtype.name in FLOAT_FORMATS and x.size > 1}
    match inputs.memory:
        case "first_two" | "last_two" if group := largest_group(floats, id):
            return Buffer(next(iter(group.values())), dict.fromkeys(group))
        case "packed" if group := largest_group(floats, lambda x: (x.dtype, x.shape[:-1])):
            return _joined(group, list(group.values()))
        case "flat" if group := largest_group(floats, lambda x: x.dtype):
            padded = [np.pad(x.ravel(), (0, -x.size % _ALIGNMENT)) for x in group.values()]
            return _joined(group, padded, [x.size for x in group.values()])
    return None


def largest_group(
    arrays: Mapping[str, Values], key: Callable[[Values], Hashable]
) -> dict[str, Values]:
    """The most arrays that have one key, if at least two do."""
    groups: dict[Hashable, dict[str, Values]] = defaultdict(dict)
    for path, x in arrays.items():
        groups[key(x)][path] = x
    return max((group for group in groups.values() if len(group) > 1), key=len, default={})


def _joined(
    group: Mapping[str, Values], parts: list[Values], used: list[int] | None = None
) -> Buffer:
    widths = [x.shape[-1] for x in parts]
    starts = itertools.accumulate(widths, initial=0)
    slices = (slice(start, start + n) for start, n in zip(starts, used or widths, strict=False))
    return Buffer(np.concatenate(parts, axis=-1), dict(zip(group, slices, strict=True)))
