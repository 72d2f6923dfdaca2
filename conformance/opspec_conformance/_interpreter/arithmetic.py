"""Arithmetic and casts. Left alone, the interpreter truncates, and adds the bits of bfloat16."""

from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from opspec_conformance._interpreter.handles import Method, handle_of, is_bits, values_of, wrap


def mend() -> None:
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        wrap(InterpreterBuilder, name, _on_values)
    wrap(InterpreterBuilder, "create_atomic_rmw", _adding_values)
    wrap(InterpreterBuilder, "create_fp_to_fp", _rounding_as_asked)
    InterpreterBuilder.cast_impl = lambda _, x, dtype: handle_of(values_of(x), dtype)
    InterpreterBuilder.create_select = _select
    InterpreterBuilder.create_dot = _dot
    # Older versions lack the first, and let NaN through the others.
    InterpreterBuilder.get_bf16 = lambda _, value: handle_of(np.array([value]), tl.bfloat16)
    InterpreterBuilder.create_minnumf = lambda builder, x, y: builder.binary_op(x, y, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda builder, x, y: builder.binary_op(x, y, np.fmax)
    InterpreterBuilder.create_clampf = _clamp


def _on_values(method: Method) -> Method:
    def mended(builder: Any, first: Any, *rest: Any) -> Any:
        if is_bits(first.dtype):
            result = method(builder, *map(_widened, (first, *rest)))
            if result.data.dtype != bool:
                return handle_of(result.data, first.dtype)
        else:
            result = method(builder, first, *rest)
        if result.data.dtype == bool:  # The interpreter gives a comparison its operands' dtype.
            result.dtype = tl.int1
        return result

    return mended


def _widened(operand: Any) -> Any:
    is_array = isinstance(operand, TensorHandle)
    return TensorHandle(values_of(operand), tl.float32) if is_array else operand


def _select(builder: Any, condition: Any, x: Any, y: Any) -> Any:
    return TensorHandle(np.where(condition.data, x.data, y.data), y.dtype.scalar)


def _clamp(builder: Any, x: Any, low: Any, high: Any, propagates_nan: Any) -> Any:
    if propagates_nan.name == "NONE":
        return builder.create_minnumf(builder.create_maxnumf(x, low), high)
    return builder.ternary_op(x, low, high, np.clip)


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    wide = np.promote_types(values_of(total).dtype, np.float32 if a.dtype.is_floating() else bool)
    product = np.matmul(values_of(a).astype(wide), values_of(b).astype(wide))
    return handle_of(product + values_of(total), total.dtype)


def _rounding_as_asked(convert: Method) -> Method:
    def mended(builder: Any, x: Any, dtype: Any, mode: Any) -> Any:
        if tl.float8e4b15 in (x.dtype.scalar, dtype.scalar):
            return convert(builder, x, dtype, mode)
        result = handle_of(values_of(x), dtype)
        if getattr(mode, "name", None) == "RTZ":
            bits = result.data.view(f"u{result.data.itemsize}")
            bits -= abs(values_of(result)) > abs(values_of(x))
        return result

    return mended


def _adding_values(atomic: Method) -> Method:
    """Programs run in turn, but one program's pointers may repeat."""

    def mended(builder: Any, operation: Any, pointers: Any, x: Any, mask: Any, *rest: Any) -> Any:
        if not (is_bits(x.dtype) and operation.name == "FADD"):
            return atomic(builder, operation, pointers, x, mask, *rest)
        before, waiting = np.zeros(x.data.shape, x.data.dtype), np.flatnonzero(mask.data)
        while waiting.size:
            _, firsts = np.unique(pointers.data.flat[waiting], return_index=True)
            now, waiting = waiting[firsts], np.delete(waiting, firsts)
            at, is_on = pointers.data.flat[now], np.ones(now.size, bool)
            before.flat[now] = old = memory.load(at, is_on, before.flat[now], before.dtype)
            operands = (TensorHandle(bits, x.dtype) for bits in (old, x.data.flat[now]))
            memory.store(at, builder.create_fadd(*operands).data, is_on)
        return TensorHandle(before, x.dtype.scalar)

    return mended
