"""The user's example arguments as a `Call`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from opspec import Framework
from opspec._base.trees import Array, is_array
from opspec_conformance._against.call import Call, Slot, is_float, like, map_nested
from opspec_conformance._against.callee import Callee
from opspec_conformance._tolerances.formats import FLOAT_FORMATS


def arrays_and_slots(
    reference: object, args: Sequence[Any], kwargs: Mapping[str, Any], framework: Framework
) -> tuple[dict[str, Array], tuple[Any, ...], dict[str, Any]]:
    """The arrays by name, and the arguments with a `Slot` for each. One passed twice has two."""
    arrays: dict[str, Array] = {}

    def slot(path: str, leaf: Any) -> Any:
        if not framework.owns(leaf):
            if is_array(leaf) and leaf.shape:
                raise TypeError(
                    f"args: {path} is a {type(leaf).__name__}. The examples are the reference's, "
                    f"so make it a {framework.name} array."
                )
            return leaf
        arrays[path] = leaf
        return Slot(path)

    names = _positional_names(reference)
    slots = tuple(map_nested(slot, arg, name) for arg, name in zip(args, names, strict=False))
    return arrays, slots, {name: map_nested(slot, arg, name) for name, arg in kwargs.items()}


def _positional_names(function: Any) -> "chain[str]":
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):  # A built-in function.
        return chain(f"arg{index}" for index in count())
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return chain(names, (f"arg{index}" for index in count(len(names))))


def example_call(
    reference: Callee, arrays: Mapping[str, Array], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    inputs = {}
    for name, array in arrays.items():
        if "complex" in reference.framework.describe(array).dtype:
            raise ValueError(f"args: {name} is complex. Pass its two parts, as view_as_real does.")
        values = reference.framework.to_numpy(array)
        inputs[name] = like(values, values)
    return Call(args, kwargs, inputs, reference.state)


def storage_dtype(call: Call) -> str:
    """The dtype that names the call's cases: the narrowest of its inputs, or else of its state."""
    for arrays in (call.inputs, call.state):
        if dtypes := {x.dtype.name for x in arrays.values() if is_float(x)}:
            return min(dtypes, key=lambda name: FLOAT_FORMATS[name].bits)
    return "float32"


def in_dtype(call: Call, dtype: str) -> Call:
    own = storage_dtype(call)
    if dtype == own:
        return call
    inputs, state = (
        {name: like(x, x, dtype) if x.dtype.name == own else x for name, x in arrays.items()}
        for arrays in (call.inputs, call.state)
    )
    return replace(call, inputs=inputs, state=state, cast=(own, dtype))
