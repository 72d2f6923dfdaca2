"""The `xp` that a reference is written against."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from opspec._adapters.array_api import ArrayNamespace
from opspec._adapters.framework import Framework
from opspec._adapters.operands import OnOperands
from opspec._adapters.symbolic_sizes import is_certain
from opspec._base.formats import FP8_FORMATS
from opspec._base.trees import Array, is_array
from opspec._contracts import dropout

Namespace: TypeAlias = Any

_BY_SIGNATURE = {
    "(x, /)": "abs negative sign square sqrt exp expm1 log log1p sin cos tanh floor ceil round "
    "isfinite isinf isnan logical_not matrix_transpose",
    "(x1, x2, /)": "add subtract multiply divide pow maximum minimum matmul equal not_equal less "
    "less_equal greater greater_equal logical_and logical_or logical_xor",
    "(condition, x1, x2, /)": "where",
    "(x, /, min=None, max=None)": "clip",
    "(x, /, *, axis=None, keepdims=False)": "sum mean max min any all",
    "(x, /, *, axis=None, correction=0, keepdims=False)": "var std",
    "(x, /, *, axis=None, include_initial=False)": "cumulative_sum",
    "(x, /, *, axis=-1, descending=False)": "argsort",
    "(x, /, shape)": "reshape broadcast_to",
    "(x, /, axes)": "permute_dims",
    "(x, /, axis)": "expand_dims squeeze",
    "(x, source, destination, /)": "moveaxis",
    "(arrays, /, *, axis=0)": "concat stack",
    "(x, indices, /, *, axis)": "take",
    "(x, indices, /, *, axis=-1)": "take_along_axis",
    "(x, /, *, k=0)": "tril triu",
    "(x, dtype, /, *, copy=True)": "astype",
    "(obj, /, *, dtype=None, device=None)": "asarray",
    "(start, /, stop=None, step=1, *, dtype=None, device=None)": "arange",
    "(shape, *, dtype=None, device=None)": "zeros ones",
    "(shape, fill_value, *, dtype=None, device=None)": "full",
    "(x, /, *, dtype=None)": "zeros_like ones_like",
    "(x, /, fill_value, *, dtype=None)": "full_like",
}
FUNCTIONS = {name: sign for sign, names in _BY_SIGNATURE.items() for name in names.split()}
"""The Array-API functions that a reference may call, each with the signature that it may use."""

DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32", "float64")

SUBSET = frozenset({*FUNCTIONS, *DTYPES})
"""What references take from an adapter's namespace."""

# Not every framework's own function takes a Python number on either side.
_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": operator.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Vocabulary:
    """The base of each `xp`: its constants, and its error for a name outside `SUBSET`."""

    e, inf, nan, newaxis, pi = math.e, math.inf, math.nan, None, math.pi

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # As tracers and `copy` ask.
            raise AttributeError(name)
        if name in SUBSET:
            raise AttributeError(
                f"This framework's namespace has no {name}. Add it to the adapter."
            )
        raise AttributeError(
            f"A reference cannot use xp.{name}, since the suite has no error bound for it. "
            f"Build it from: {', '.join(sorted(SUBSET))}."
        )


class ReferenceNamespace(Vocabulary):
    """A framework's `SUBSET`, plus the functions that say what a kernel may do differently.

    Here `stored`, `slack`, `exponents`, `exact` and `chosen` change nothing. The conformance suite
    has its own namespace, in which they set the tolerance.
    """

    def __init__(self, framework: Framework) -> None:
        wraps = isinstance(framework.namespace(), ArrayNamespace)
        # An adapter that was written when the subset was smaller still runs what it ran then.
        names = [name for name in SUBSET if hasattr(framework.namespace(), name)]
        self._framework: Any = OnOperands(framework, names) if wraps else framework
        self._xp, self._own = self._framework.namespace(), framework.namespace()
        self._kept = dropout.opaque_kept(self._framework)
        for name in names:
            if not hasattr(type(self), name):
                setattr(self, name, _OPERATORS.get(name) or getattr(self._xp, name))

    def run(self, reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a reference, or its gradient, on the framework's arrays."""
        if isinstance(self._framework, OnOperands):
            return self._framework.run(partial(reference, self), *args, **kwargs)
        return reference(self, *args, **kwargs)

    def maximum(self, x1: Any, x2: Any, /) -> Array:
        return self._xp.maximum(self._as_array(x1, x2), self._as_array(x2, x1))

    def minimum(self, x1: Any, x2: Any, /) -> Array:
        return self._xp.minimum(self._as_array(x1, x2), self._as_array(x2, x1))

    def _as_array(self, x: Any, like: Any) -> Array:
        if is_array(x) or not is_array(like):
            return x
        return self._xp.full((), x, dtype=like.dtype, device=getattr(like, "device", None))

    def stored(self, x: Array) -> Array:
        """Mark a value that a kernel may round to the storage dtype."""
        return x

    def slack(self, x: Array, roundings: Array, terms: Any = 1) -> Array:
        """Mark a value that a kernel may miss by so many more float32 roundings.

        With `terms`, each is the error of adding that many terms to it, one by one.
        """
        return x

    def exponents(self, x: Array, axis: int, span: int) -> Array:
        """Mark the logarithms of factors that are multiplied along `axis`.

        A kernel may apply the factors one by one, or subtract running sums of `span` logarithms.
        """
        return x

    def exact(self, x: Array) -> Array:
        """Mark a value to be taken as free of error, as where no rounding can sway a comparison."""
        return x

    def shift(self, x: Array, axis: int) -> Array:
        """The maximum along `axis`, or 0 where there is none. Any shift cancels in a softmax."""
        xp = self._xp
        x = self._framework.stop_gradient(x)
        if is_certain(x.shape[axis] == 0):
            return xp.sum(x, axis=axis, keepdims=True)
        peak = xp.max(x, axis=axis, keepdims=True)
        return xp.where(peak == -math.inf, 0.0, peak)

    def square(self, x: Array) -> Array:
        """An adapter of the first release may lack it, and the losses' later options use it."""
        return x * x

    def erf(self, x: Array) -> Array:
        return self._framework.erf(x)

    def recur(
        self,
        first: Array,
        factors: Array,
        terms: Array,
        *,
        matrices: bool = False,
        reverse: bool = False,
    ) -> Array:
        """The state that enters each step t of `state = factors[t] * state + terms[t]`, stacked.

        There is at least one step, and each term has the shape of `first`. With `matrices` the
        product is `@`. With `reverse` the steps are taken from the last to the first.
        """
        own = self._own

        def step(state: Array, factor: Array, term: Array) -> Array:
            return own.add((own.matmul if matrices else own.multiply)(factor, state), term)

        return self._framework.scan(step, first, (factors, terms), reverse)

    def unit_inverse(self, x: Array) -> Array:
        """The inverse of the identity plus `x`, which is zero on and above its diagonal.

        Blocks double in size, as inv([[A, 0], [B, C]]) has -inv(C) @ B @ inv(A) below.
        """
        xp, size = self._xp, x.shape[-1]
        index = xp.arange(size, device=x.device)
        inverse = xp.astype(index[:, None] == index[None, :], x.dtype)
        for level in range(max((size - 1).bit_length(), 1)):
            block = index // 2**level
            is_below = (block[:, None] == block[None, :] + 1) & (block[:, None] % 2 == 1)
            below = x * xp.astype(is_below, x.dtype)
            inverse = inverse - (inverse @ below @ inverse if level else below)
        return inverse

    def chosen(
        self, name: str, right: Array, allows: Callable[[Array], Array] | None = None
    ) -> Array:
        """Mark a choice that rounding may sway, such as which experts win. `right` is one answer.

        The suite goes on from the kernel's own answer, which `Cases.choices` gives under `name`,
        wherever `allows(answer)` may be true. By default, wherever `right` may round to it.
        """
        return right

    def fp8(self, x: Array, scale: float | Array, format: str) -> Array:
        """The values of `x * scale` in fp8, held in the dtype of `x`."""
        xp, to = self._xp, FP8_FORMATS[format]
        product = xp.astype(self._framework.stop_gradient(x) * scale, xp.float32)
        # Native casts disagree about overflow, so none is left to them.
        rounded = self._framework.cast(xp.clip(product, to.lowest, to.largest), to.dtype)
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

    def rows(self, pool: Array, indices: Array, like: Array) -> Array:
        """`pool[indices]` for a vector of int64, widened only then to the dtype of `like`."""
        dtype = "float64" if like.dtype == self._xp.float64 else "float32"
        return self._framework.cast(self._framework.take_rows(pool, indices), dtype)

    def largest(self, counts: Array, limit: Any) -> Any:
        """A size that is enough for each of `counts`, which are at most `limit`.

        It is their maximum where that can be read at no cost, and otherwise `limit`.
        """
        values = None if self._framework.in_graph() else self._framework.peek(counts)
        return limit if values is None else min(int(values.max(initial=0)), limit)

    def cleared(self, x: Array, keep: Array) -> Array:
        """`x` with zeros outside `keep`, where it should not matter, but a NaN or a rounding may.

        So the fallback promises more than its contract. The suite takes `x` as it is.
        """
        return self._xp.where(keep, x, 0.0)

    def kept(self, x: Array, rate: float, seed: int | Array) -> Array:
        """Which elements of `x` dropout keeps."""
        x = self._framework.stop_gradient(x)
        return self._kept({"x": x, "rate": rate, "seed": dropout.signed(seed)})[0]
