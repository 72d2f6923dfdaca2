"""One call to judge, as NumPy arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from opspec._adapters.numpy import NUMPY
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import ArrayInfo, Call
from opspec._base.formats import FLOAT_DTYPES
from opspec._base.trees import Arguments, arrays_of
from opspec._contracts.contract import Contract
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.repeats import Repeats

GRAPH_CALLS = ("traced", "compiled")


@dataclass(frozen=True, eq=False)
class Inputs:
    """Kernels get copies of these arrays, with the same strides."""

    contract: Contract
    arguments: Arguments
    needs: tuple[str, ...]
    """The paths of the arrays whose gradients are judged."""
    cotangents: dict[str, Values]
    """By the result's name. A result that is missing here is unused."""
    repeats: Repeats | None = None
    calls: str = "alone"
    """With "interleaved", another call comes between the two passes. With "refilled", an
    earlier one sees the same arrays while they hold other values. With "twice", another
    backward pass over the same graph comes first. With "traced" or "compiled", the call is in a
    graph."""
    result_dtypes: Mapping[str, str] = field(default_factory=dict)
    """The outputs that have another dtype than the contract's."""
    memory: str = "own"
    """With "first_two" or "last_two", arguments that are one object here are one for the kernel.
    With "packed" they lie side by side along their last axis, and with "flat" one after another."""
    choices: Mapping[str, Values] = field(default_factory=dict)
    """One kernel's answers where rounding may allow several, by their names in `xp.chosen`."""

    @cached_property
    def call(self) -> Call:
        return numpy_call(self.contract, self.arguments)

    @cached_property
    def storage_dtype(self) -> str:
        """What a kernel may round intermediates to. Beside quantised data, that of a result."""
        dtypes = (self.call.dtype, *(info.dtype for info in arrays_of(self.results).values()))
        return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), "float32")

    @property
    def copies(self) -> int:
        """The most times that a broadcast repeats an element of an argument."""
        data = (x for x in arrays_of(self.arguments).values() if x.size)
        steps = (zip(x.shape, x.strides, strict=True) for x in data)
        return max((math.prod(n for n, stride in each if stride == 0) for each in steps), default=1)

    @property
    def uses_generator(self) -> bool:
        """Whether the call is random and has no seed."""
        seed = self.contract.seed
        return bool(
            seed and self.contract.is_random(self.arguments) and self.arguments[seed] is None
        )

    @property
    def has_empty_array(self) -> bool:
        return any(info.size == 0 for info in self.call.arrays.values())

    @cached_property
    def results(self) -> dict[str, Any]:
        return self.contract.results(self.call)

    @cached_property
    def outputs(self) -> dict[str, ArrayInfo]:
        """Every array that is judged: the results, then the gradients."""
        gradients = {gradient_name(path): self.call.arrays[path] for path in self.needs}
        return {
            name: replace(info, dtype=self.result_dtypes.get(name, info.dtype))
            for name, info in (arrays_of(self.results) | gradients).items()
        }


def numpy_call(contract: Contract, arguments: Arguments) -> Call:
    return describe(contract.name, NUMPY, arguments)


def gradient_name(path: str) -> str:
    return f"d({path})"


def is_gradient(name: str) -> bool:
    return name.startswith("d(")
