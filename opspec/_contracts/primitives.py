"""The `xp` that a reference is written against."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opspec._adapters.array_api import ArrayNamespace
from opspec._adapters.framework import Framework
from opspec._adapters.operands import OnOperands
from opspec._adapters.symbolic_sizes import is_certain
from opspec._base.trees import Array
from opspec._contracts import dropout

Namespace: TypeAlias = Any

SUBSET = frozenset(
    {
        *("abs", "exp", "expm1", "log", "sqrt", "tanh", "isfinite", "where", "clip"),
        *("sum", "max", "any", "matmul"),
        *("reshape", "permute_dims", "matrix_transpose", "broadcast_to"),
        *("concat", "stack", "take_along_axis"),
        *("arange", "zeros_like", "astype", "bool", "int64"),
    }
)
"""The Array-API names that references use, besides operators and basic indexing."""

ADAPTER_SUBSET = SUBSET | {"asarray", "int32", "float32"}
"""What an adapter's namespace must have: `SUBSET`, and what `ReferenceNamespace` itself uses."""


class Fp8(NamedTuple):
    dtype: str
    largest: float


FP8_FORMATS = {"e4m3": Fp8("float8_e4m3fn", 448.0), "e5m2": Fp8("float8_e5m2", 57344.0)}


class ReferenceNamespace:
    """A framework's `SUBSET`, plus the functions that say what a kernel may do differently.

    Here `stored` and `slack` change nothing. The conformance suite has its own namespace, in
    which they widen the tolerance.
    """

    def __init__(self, framework: Framework) -> None:
        wraps = isinstance(framework.namespace(), ArrayNamespace)
        self._framework: Any = OnOperands(framework, ADAPTER_SUBSET) if wraps else framework
        self._xp = self._framework.namespace()
        self._kept = dropout.opaque_kept(self._framework)
        for name in SUBSET:
            setattr(self, name, getattr(self._xp, name))

    def run(self, reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a reference, or its gradient, on the framework's arrays."""
        if isinstance(self._framework, OnOperands):
            return self._framework.run(partial(reference, self), *args, **kwargs)
        return reference(self, *args, **kwargs)

    def stored(self, x: Array) -> Array:
        """Mark a value that a kernel may round to the storage dtype."""
        return x

    def slack(self, x: Array, roundings: Array) -> Array:
        """Mark a value that a kernel may miss by so many more float32 roundings."""
        return x

    def shift(self, x: Array, axis: int) -> Array:
        """The maximum along `axis`, or 0 where there is none. Any shift cancels in a softmax."""
        xp = self._xp
        x = self._framework.stop_gradient(x)
        if is_certain(x.shape[axis] == 0):
            return xp.sum(x, axis=axis, keepdims=True)
        peak = xp.max(x, axis=axis, keepdims=True)
        return xp.where(peak == -math.inf, 0.0, peak)

    def erf(self, x: Array) -> Array:
        return self._framework.erf(x)

    def fp8(self, x: Array, scale: float | Array, format: str) -> Array:
        """The values of `x * scale` in fp8, held in the dtype of `x`."""
        xp, (dtype, largest) = self._xp, FP8_FORMATS[format]
        product = xp.astype(self._framework.stop_gradient(x) * scale, xp.float32)
        # Native casts disagree about overflow, so none is left to them.
        rounded = self._framework.cast(xp.clip(product, -largest, largest), dtype)
        return xp.astype(self._framework.cast(rounded, "float32"), x.dtype)

    def quotient(self, number: float, x: Array) -> Array:
        """`number / x`, correctly rounded for a float32 `x`, which `/` need not be.

        Many devices divide by refining a reciprocal. In float64 they may miss by several units and
        still round rightly, since no quotient of two float32s comes that near a tie.
        """
        xp, wide = self._xp, self._framework.cast(x, "float64")
        # PyTorch divides a bare number by way of a reciprocal, and a Gaudi's float64 is float32.
        return xp.astype((xp.zeros_like(wide) + number) / wide, x.dtype)

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The sizes of `x`, which may be symbolic."""
        return self._framework.shape(x)

    def kept(self, x: Array, rate: float, seed: int | Array) -> Array:
        """Which elements of `x` dropout keeps."""
        x = self._framework.stop_gradient(x)
        return self._kept({"x": x, "rate": rate, "seed": dropout.signed(seed)})[0]
