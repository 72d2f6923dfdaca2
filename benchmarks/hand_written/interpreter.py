"""Making Triton's interpreter compute as a compiled kernel does.

It has no libdevice, keeps Python floats in float64, truncates casts to bfloat16, and computes on
a bfloat16's bits as if they were an integer. Custom reductions in bfloat16 and `tl.dot`'s TF32
are not mended.
"""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

Method = Callable[..., Any]

_BFLOAT16 = ml_dtypes.bfloat16
_LIBDEVICE: dict[str, Method] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tanh", "floor", "ceil", "rint")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@functools.cache
def mend() -> None:
    """Call it before importing kernels, which may bind libdevice's functions."""
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_elementwise, function))
    arithmetic = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_dot")
    for owner, names, wrap in (
        (InterpreterBuilder, arithmetic, _in_float32),
        (InterpreterBuilder, ["cast_impl"], _rounding_to_nearest),
        (InterpreterBuilder, ["create_atomic_rmw"], _adding_one_by_one),
        (ReduceOps, ["sum"], _summing_in_pairs),
        (ScanOps, ["cumsum", "cumprod"], _scanning_in_float32),
        (interpreter, ["_implicit_cvt"], _with_float32_scalars),
    ):
        for name in names:
            setattr(owner, name, wrap(getattr(owner, name)))


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle(value.data.view(_BFLOAT16).astype(np.float32), tl.float32)


def _narrowed(values: NDArray[Any]) -> Any:
    return TensorHandle(values.astype(np.float32).astype(_BFLOAT16).view(np.uint16), tl.bfloat16)


def _elementwise(function: Method, x: Any) -> Any:
    values = function(_widened(x.handle).data)
    handle = _narrowed(values) if _is_bfloat16(x.handle) else TensorHandle(values, x.handle.dtype)
    return tl.tensor(handle, x.type)


def _in_float32(method: Method) -> Method:
    """The result has the dtype of the last array, which for a product is the accumulator."""

    def mended(builder: Any, *operands: Any) -> Any:
        result = method(builder, *map(_widened, operands))
        last = next(x for x in reversed(operands) if isinstance(x, TensorHandle))
        return (
            _narrowed(result.data) if _is_bfloat16(last) and result.data.dtype != bool else result
        )

    return mended


def _rounding_to_nearest(cast: Method) -> Method:
    def mended(builder: Any, source: Any, to: Any) -> Any:
        wide = _widened(source)
        return _narrowed(wide.data) if to.scalar == tl.bfloat16 else cast(builder, wide, to)

    return mended


def _adding_one_by_one(atomic: Method) -> Method:
    """Programs run in turn, but one program's pointers may repeat."""

    def mended(builder: Any, operation: Any, pointers: Any, x: Any, mask: Any, *rest: Any) -> Any:
        if not (_is_bfloat16(x) and operation.name == "FADD"):
            return atomic(builder, operation, pointers, x, mask, *rest)
        before = np.zeros_like(x.data)
        for index in np.ndindex(x.data.shape):
            at, term, is_on = (
                TensorHandle(h.data[index][None], h.dtype) for h in (pointers, x, mask)
            )
            old = builder.create_masked_load(at, is_on, None, None, False)
            builder.create_masked_store(at, builder.create_fadd(old, term), is_on, None)
            before[index] = old.data[0]
        return TensorHandle(before, tl.bfloat16)

    return mended


def _summing_in_pairs(total: Method) -> Method:
    """A compiled sum rounds every partial sum to its operand's dtype, and is a tree at best."""

    def mended(reduction: Any, x: Any) -> Any:
        if not _is_bfloat16(x.handle):
            return total(reduction, x)
        values = x.handle.data.view(_BFLOAT16)
        axes = tuple(range(values.ndim)) if reduction.axis is None else (reduction.axis,)
        for axis in axes:
            while values.shape[axis] > 1:  # Every size is a power of two.
                values = np.add(*np.split(values, 2, axis))
        bits = values.view(np.uint16)
        return reduction.to_tensor(bits if reduction.keep_dims else bits.squeeze(axes), tl.bfloat16)

    return mended


def _scanning_in_float32(scan: Method) -> Method:
    def mended(operation: Any, x: Any) -> Any:
        if not _is_bfloat16(x.handle):
            return scan(operation, x)
        (wide,) = scan(operation, operation.to_tensor(_widened(x.handle).data, tl.float32))
        return [operation.to_tensor(_narrowed(wide.handle.data).data, tl.bfloat16)]

    return mended


def _with_float32_scalars(convert: Method) -> Method:
    def mended(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    return mended
