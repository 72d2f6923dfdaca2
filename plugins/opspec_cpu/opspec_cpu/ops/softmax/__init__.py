"""Softmax with a scale, a bias and a mask, along any axis."""

import math
from collections.abc import Collection

import numpy as np

from opspec_cpu.arrays import Array, empty, zeros
from opspec_cpu.catalogue import SMALL_SOFTMAX
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.softmax import columns, rows
from opspec_cpu.ops.softmax.plan import BiasReuse
from opspec_cpu.simd.grid import grids
from opspec_cpu.simd.parts import sum_parts
from opspec_cpu.simd.storage import ABSENT
from opspec_cpu.simd.threads import thread_count

_SMALL_BIAS = 1 << 16  # It stays in cache, and a copy of its gradient costs a thread nothing.


def softmax(
    host: Host, x: Tensor, *, mask: Tensor, bias: Tensor, scale: float, axis: int
) -> Tensor:
    """Return the softmax of `x * scale + bias`, masked, along `axis`."""
    shape = x.shape
    y, rank = host.empty(x, shape), len(shape)
    if rank <= 4 and axis in (-1, rank - 1) and math.prod(shape) < SMALL_SOFTMAX:
        rows.forward_in_order.run(host.threads, x, mask, bias, y, scale, False)
        return y
    order, threads, bias_rows = _axis_last(x, axis), _threads(host, y, axis), y.size
    if bias is not None and bias.size >= _SMALL_BIAS and order[-1] == x.ndim - 1:
        order, bias_rows = _by_bias_rows(y, bias, axis)
    for grid, (x_, mask_, bias_, y_) in grids([x, mask, bias, y], x.shape, order):
        if columns.is_suitable(grid, y_):
            columns.forward(grid, x_, mask_, bias_, y_, scale, threads)
        else:
            reuse = BiasReuse(min(bias_rows, grid.rows))
            rows.forward(grid, x_, mask_, bias_, y_, reuse, scale, threads)
    return y


def softmax_backward(
    host: Host,
    dy: Array,
    y: Array,
    x: Array,
    *,
    needs: Collection[str],
    mask: Array | None,
    bias: Array | None,
    scale: float,
    axis: int,
) -> dict[str, Array]:
    """Return the gradients named in `needs`, from the output `y` and its cotangent."""
    dx = empty(x.shape, x.dtype) if "x" in needs else None
    gradients = {} if dx is None else {"x": dx}
    if bias is not None and "bias" in needs:
        return gradients | {"bias": _backward_with_bias(host, dy, y, dx, bias, scale, axis)}
    threads = _threads(host, y, axis)
    for grid, (dy_, y_, dx_) in grids([dy, y, dx], y.shape, _axis_last(y, axis)):
        if columns.is_suitable(grid, dx_):
            columns.backward(grid, dy_, y_, dx_, scale, threads)
        else:
            rows.backward(grid, dy_, y_, dx_, ABSENT, BiasReuse(grid.rows), scale, threads)
    return gradients


def _backward_with_bias(
    host: Host, dy: Array, y: Array, dx: Array | None, bias: Array, scale: float, axis: int
) -> Array:
    """Fill `dx`, and return the bias's gradient.

    Rows that share a row of the bias go to one task, so that no two threads add to one
    element. Only a bias with too few rows for that has its gradient summed in several parts.
    """
    if y.size == 0:
        return zeros(bias.shape, bias.dtype)
    order, bias_rows = _by_bias_rows(y, bias, axis)
    repeats = y.size // y.shape[axis] // bias_rows

    threads = _threads(host, y, axis)
    parts = min(threads, repeats) if bias.size < _SMALL_BIAS or bias_rows < threads else 1
    dbias = zeros((parts, *bias.shape), bias.dtype if bias.size == y.size else np.float32)
    arrays = [dy, y, dx, dbias[0, ...]]
    for grid, (dy_, y_, dx_, dbias_) in grids(arrays, y.shape, order):
        reuse = BiasReuse(min(bias_rows, grid.rows), parts, dbias.strides[0])
        rows.backward(grid, dy_, y_, dx_, dbias_, reuse, scale, threads)
    return sum_parts(host, bias, dbias)


def _by_bias_rows(y: Array, bias: Array, axis: int) -> tuple[list[int], int]:
    """Return an order of the axes in which the bias's rows cycle, and how many those are."""
    *leading, axis = _axis_last(y, axis)
    sizes = (1,) * (y.ndim - bias.ndim) + bias.shape
    shared = [other for other in leading if sizes[other] == 1]
    owned = [other for other in leading if sizes[other] != 1]
    return [*shared, *owned, axis], math.prod(y.shape[other] for other in owned)


def _axis_last(x: Array, axis: int) -> list[int]:
    axis %= x.ndim
    return [*range(axis), *range(axis + 1, x.ndim), axis]


def _threads(host: Host, y: Array, axis: int) -> int:
    return thread_count(y.size + 100 * y.size // max(y.shape[axis], 1), host.threads)
