"""The kinds of input that a kernel of any operator may leave open, and what each one decides."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec import Call
from opspec._adapters.numpy import NUMPY
from opspec._base.trees import arrays_of, map_arrays, root, with_arrays
from opspec._kernels.bound import BoundKernel
from opspec_conformance._judge.execution import Execution
from opspec_conformance._judge.prepared_case import InputKind
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.kernel import TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

HUGE = 1e4
_ALIGNMENT = 16


def reached_by(**changes: Any) -> Callable[[Inputs], dict[str, Values]]:
    """Finds the elements that differ when the reference runs as a `TestKernel` with `changes`."""
    return partial(_differing, TestKernel("changed", **changes))


def _differing(changed: TestKernel, inputs: Inputs) -> dict[str, Values]:
    inputs = replace(inputs, repeats=None, calls="alone", result_dtypes={})
    ours, plain = (_outputs(recipe, inputs) for recipe in (changed, TestKernel("plain")))
    return {
        name: (x != plain[name]) & ((x == x) | (plain[name] == plain[name]))
        for name, x in ours.items()
    }


@np.errstate(all="ignore")
def _outputs(recipe: TestKernel, inputs: Inputs) -> dict[str, Values]:
    # Whatever a kernel's dropout keeps may be reached.
    recipe = replace(recipe, xp={"kept": lambda xp, x, *_: np.ones(x.shape, bool), **recipe.xp})
    kernel = BoundKernel(recipe.kernel(inputs.contract), inputs.contract, NUMPY, "open")
    return Execution(kernel, inputs, "cpu").run(inputs.needs)


def _of_values(
    name: str, meaning: str, test: Callable[[Values], Values], other: float
) -> InputKind:
    """The inputs that pass `test` decide whatever changes when they are replaced by `other`."""

    def found(path: str, x: Values) -> Values:
        is_data = x.dtype.name in FLOAT_FORMATS and path != "mask"
        return test(x.astype(np.float64)) if is_data else np.asarray(False)

    def replaced(path: str, x: Values) -> Values:
        where = found(path, x)
        return np.where(where, x.dtype.type(other), x) if where.any() else x

    return InputKind(
        name,
        meaning,
        occurs=lambda inputs: any(found(*a).any() for a in arrays_of(inputs.arguments).items()),
        decides=reached_by(arguments=partial(map_arrays, replaced)),
    )


def _is_strided(x: Values) -> bool:
    return x.size > 0 and (not x.flags.c_contiguous or x.ctypes.data % _ALIGNMENT != 0)


def _has_mixed_dtypes(inputs: Inputs) -> bool:
    """A dtype that the contract demands, such as a recurrence's float32 state, is no choice."""
    call = inputs.call
    floats = {path for path, info in call.arrays.items() if info.dtype in FLOAT_FORMATS}

    def could_match(name: str) -> bool:
        own = (path for path in floats if root(path) == name)
        infos = {path: replace(call.arrays[path], dtype=call.dtype) for path in own}
        try:
            inputs.contract.validate(Call(call.op, with_arrays(call.arguments, infos)))
        except (TypeError, ValueError):
            return False
        return True

    others = {root(path) for path in floats if call.arrays[path].dtype != call.dtype}
    return any(map(could_match, others))


def _has_strided_argument(inputs: Inputs) -> bool:
    return inputs.memory == "packed" or any(map(_is_strided, arrays_of(inputs.arguments).values()))


KINDS_OF_GRADIENTS = (
    InputKind(
        "strided-cotangents",
        "A cotangent that is a view, as the broadcast one of a sum is.",
        occurs=lambda inputs: any(map(_is_strided, inputs.cotangents.values())),
    ),
    InputKind(
        "second-backward",
        "A second backward pass over one graph.",
        occurs=lambda inputs: inputs.calls == "twice",
    ),
)
GENERAL_KINDS = (
    InputKind(
        "empty",
        "An array with no elements.",
        occurs=lambda inputs: inputs.has_empty_array,
    ),
    _of_values("nan", "A NaN, and what it reaches.", np.isnan, other=0.0),
    _of_values("infinity", "An infinity outside a mask, and what it reaches.", np.isinf, np.nan),
    _of_values(
        "huge-values",
        "A finite value of 1e4 or more in magnitude, outside a mask, and what it reaches.",
        lambda x: np.isfinite(x) & (np.abs(x) >= HUGE),
        other=np.nan,
    ),
    InputKind(
        "mixed-dtypes",
        "Floats of two dtypes in one call, where the contract would take one.",
        occurs=_has_mixed_dtypes,
    ),
    InputKind(
        "strided",
        "An argument that is not contiguous, or not aligned to 16 bytes.",
        occurs=_has_strided_argument,
    ),
    InputKind(
        "shared-memory",
        "One array passed for two arguments, or arguments that are views of one buffer.",
        occurs=lambda inputs: inputs.memory != "own",
    ),
)
