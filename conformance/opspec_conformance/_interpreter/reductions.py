"""Reductions and scans as trees, as on a GPU, that round each step to the operand's dtype.

The interpreter reduces a bfloat16's bits, and calls a custom function once for each element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle

from opspec_conformance._interpreter.handles import Method, handle_of, tensor_of, values_of, wrap


class _Branches(BaseException):
    """The function has an `if` on its operands, so it cannot take whole blocks."""


def mend() -> None:
    ReduceOps.sum = _sum
    ReduceOps.min_max = _extreme
    wrap(ReduceOps, "generic_reduce", _trying_first(_reduce))
    wrap(ScanOps, "generic_scan", _trying_first(_scan))
    ScanOps.cumsum = ScanOps.cumprod = _cumulative


def _along_last(reduction: Any, values: NDArray[Any]) -> NDArray[Any]:
    return values.ravel() if reduction.axis is None else np.moveaxis(values, reduction.axis, -1)


def _reduced(reduction: Any, x: Any, handle: Any) -> Any:
    """`handle` has one element for each row of `x`."""
    shape = list(x.handle.data.shape)
    if reduction.axis is None:
        shape = [1] * len(shape) if reduction.keep_dims else []
    elif reduction.keep_dims:
        shape[reduction.axis] = 1
    else:
        del shape[reduction.axis]
    return tensor_of(TensorHandle(handle.data.reshape(shape or 1), handle.dtype), not shape)


def _sum(reduction: Any, x: Any) -> Any:
    total = TensorHandle(_along_last(reduction, x.handle.data), x.dtype)
    if not x.dtype.is_floating():
        return _reduced(reduction, x, handle_of(total.data.sum(-1, keepdims=True), x.dtype))
    while half := total.data.shape[-1] // 2:  # Every size is a power of two.
        values = values_of(total)
        total = handle_of(values[..., :half] + values[..., half:], x.dtype)
    return _reduced(reduction, x, total)


def _extreme(reduction: Any, x: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
    """NumPy's `nanmax` warns of a row that is all NaN, and its `nanargmax` raises."""
    values = _along_last(reduction, values_of(x.handle))
    choose = np.fmax if val_reduce_op in (np.max, np.nanmax) else np.fmin
    best = choose.reduce(values, -1, keepdims=True)
    extreme = _reduced(reduction, x, handle_of(best, x.dtype))
    if idx_reduce_op is None:
        return extreme
    index = np.argmax(values == best, -1, keepdims=True)
    return extreme, _reduced(reduction, x, handle_of(index, tl.int32))


def _reduce(reduction: Any, inputs: Sequence[Any]) -> list[Any]:
    rows = [_along_last(reduction, x.handle.data) for x in inputs]
    while rows[0].shape[-1] > 1:  # Neighbours, since the function need not commute.
        left, right = ([row[..., start::2] for row in rows] for start in (0, 1))
        rows = _combined(reduction.combine_fn, inputs, left, right)
    pairs = zip(inputs, rows, strict=True)
    return [_reduced(reduction, x, TensorHandle(row, x.dtype)) for x, row in pairs]


def _scan(scan: Any, inputs: Sequence[Any]) -> list[Any]:
    rows, step = [_along_last(scan, x.handle.data) for x in inputs], 1
    while step < (size := rows[0].shape[-1]):
        joined = _combined(scan.combine_fn, inputs, [np.roll(r, step, -1) for r in rows], rows)
        rows = [np.where(np.arange(size) < step, *pair) for pair in zip(rows, joined, strict=True)]
        step *= 2
    pairs = zip(inputs, rows, strict=True)
    return [tensor_of(TensorHandle(np.moveaxis(r, -1, scan.axis), x.dtype)) for x, r in pairs]


def _cumulative(scan: Any, x: Any) -> list[Any]:
    return _scan(scan, [x])


def _combined(
    function: Method, inputs: Sequence[Any], left: list[NDArray[Any]], right: list[NDArray[Any]]
) -> list[NDArray[Any]]:
    pairs = zip([*inputs, *inputs], left + right, strict=True)
    results = function(*(tensor_of(TensorHandle(data, x.dtype)) for x, data in pairs))
    results = results if isinstance(results, tuple | tl.tuple) else [results]
    return [
        np.broadcast_to(tl.cast(result, x.dtype).handle.data, left[0].shape)
        for x, result in zip(inputs, results, strict=True)
    ]


def _trying_first(on_blocks: Method) -> Callable[[Method], Method]:
    def wrapper(on_elements: Method) -> Method:
        def mended(operation: Any, inputs: Sequence[Any]) -> Any:
            truth = tl.tensor.__bool__

            def scalar_truth(x: Any) -> bool:
                if x.handle.data.size > 1:
                    raise _Branches
                return truth(x)

            tl.tensor.__bool__ = scalar_truth
            try:
                return on_blocks(operation, inputs)
            except _Branches:
                return on_elements(operation, inputs)
            finally:
                tl.tensor.__bool__ = truth

        return mended

    return wrapper
