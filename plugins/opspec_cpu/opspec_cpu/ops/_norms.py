"""The kernels of both norms: an RMS norm is a layer norm that takes the mean to be zero.

Each row crosses the memory bus once, for its sums, and is then read again from the cache. The
backward pass needs sums of its own, so it finds the mean and the variance again at no cost.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, data_address, empty, zeros
from opspec_cpu.simd.compiler import builder, primitive
from opspec_cpu.simd.grid import grids, position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    View,
    first_streamable,
    part,
    prefetch_far,
    read,
    row_of,
    store_fence,
    write_result,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks
from opspec_cpu.simd.tiling import Tiling, streams_rows, tile, tiled
from opspec_cpu.simd.vector import (
    Floats,
    Vector,
    every,
    first_lanes,
    floats_at,
    fma,
    pad,
    padded,
    splat,
    sqrt,
    sum_across,
    where,
)


def forward(
    x: Array,
    weight: Array | None,
    bias: Array | None = None,
    *,
    eps: float,
    centred: bool,
    offset: float = 0.0,
) -> Array:
    """Return the normalised rows of `x`, times `offset + weight`, plus `bias`."""
    y, width = empty(x.shape, x.dtype), x.shape[-1]
    affine = _affine(width, weight, offset, bias)
    for grid, (x_, y_) in grids([x, y], x.shape, range(x.ndim)):
        tiling = tiled(grid, y_, cycles=0.8, whole_rows=True)
        tiling.run(
            _forward, _Forward(tiling, x_, y_, data_address(affine), eps, centred, streams_rows(y))
        )
    return y


def backward(
    dy: Array,
    y: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None = None,
    *,
    needs: Collection[str],
    eps: float,
    centred: bool,
    offset: float = 0.0,
) -> dict[str, Array]:
    """Return the gradients named in `needs`."""
    dx, width = empty(x.shape, x.dtype) if "x" in needs else None, x.shape[-1]
    gradients = {} if dx is None else {"x": dx}
    affine, parts = _affine(width, weight, offset, None), []
    for grid, (dy_, x_, dx_) in grids([dy, x, dx], x.shape, range(x.ndim)):
        tiling = tiled(grid, x_ if dx is None else dx_, cycles=1.2, whole_rows=True)
        parts.append(empty((tiling.tasks, 2, pad(width) + LANES), np.float32))
        job = _Backward(
            tiling,
            dy_,
            x_,
            dx_,
            data_address(affine),
            data_address(parts[-1]),
            eps,
            centred,
            streams_rows(dx),
        )
        tiling.run(_backward, job)
    with np.errstate(all="ignore"):
        for index, (name, like) in enumerate([("weight", weight), ("bias", bias)]):
            if like is not None and name in needs:
                gradients[name] = empty(like.shape, like.dtype)
                gradients[name][...] = sum(each[:, index, :width].sum(0) for each in parts)
    return gradients


def _affine(width: int, weight: Array | None, offset: float, bias: Array | None) -> Array:
    """Return the gain and then the bias, in float32, each followed by a vector of zeros or more."""
    affine = zeros((2, pad(width) + LANES), np.float32)
    affine[0, :width] = 1 if weight is None else weight
    if offset != 0:
        affine[0, :width] += offset
    if bias is not None:
        affine[1, :width] = bias
    return affine


@primitive
def _cancels(mean: Vector, variance: Vector) -> bool:
    """Whether the mean is too large for `mean(x * x) - mean**2` to keep a variance's digits."""
    return builder().not_(every(mean * mean * 4.0 < variance))


@record
class _Forward(NamedTuple):
    tiling: Tiling
    x: View
    y: View
    affine: int
    eps: float
    centred: bool
    streaming: bool


@Tasks
def _forward(job: _Forward, task: int, scratch: Floats) -> None:
    first, last, _, width = tile(job.tiling, task)
    gain = floats_at(job.affine)
    bias = gain + padded(width) + LANES
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
        total = squares = mean = splat(0.0)
        for j in range(0, width, LANES):
            value = read(x, j)
            total, squares = total + value, fma(value, value, squares)
        if job.centred:
            mean = sum_across(total) / width
        variance = sum_across(squares) / width - mean * mean

        if _cancels(mean, variance):
            squares = splat(0.0)
            for j in range(0, width, LANES):
                value = where(first_lanes(width - j), read(x, j) - mean, splat(0.0))
                squares = fma(value, value, squares)
            variance = sum_across(squares) / width

        scale, next_x = splat(1.0) / sqrt(variance + job.eps), row_of(job.x, a, b, c + 1)
        head = first_streamable(y) if job.streaming else 0
        for is_body in range(2):
            begin, end = (head, width) if is_body else (0, head)
            target, streaming = part(y, 0, end), job.streaming and is_body == 1
            for j in range(begin, end, LANES):
                prefetch_far(next_x, j)
                value = (read(x, j) - mean) * scale * gain[j]
                if job.centred:
                    value += bias[j]
                write_result(target, j, value, streaming)
    store_fence()


@record
class _Backward(NamedTuple):
    tiling: Tiling
    dy: View
    x: View
    dx: View  # It may be absent.
    affine: int
    parts: int  # The address of each task's partial gradients of the gain and the bias.
    eps: float
    centred: bool
    streaming: bool


@Tasks
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    first, last, _, width = tile(job.tiling, task)
    pitch = padded(width) + LANES
    gain, dgain = floats_at(job.affine), floats_at(job.parts) + 2 * task * pitch
    dbias = dgain + pitch
    for j in range(0, 2 * pitch, LANES):
        dgain[j] = splat(0.0)

    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, dy, dx = row_of(job.x, a, b, c), row_of(job.dy, a, b, c), row_of(job.dx, a, b, c)
        total = squares = dtotal = products = mean = dmean = splat(0.0)
        next_x, next_dy = row_of(job.x, a, b, c + 1), row_of(job.dy, a, b, c + 1)
        for j in range(0, width, LANES):
            prefetch_far(next_x, j)
            value, dnormal = read(x, j), read(dy, j) * gain[j]
            total, squares = total + value, fma(value, value, squares)
            dtotal, products = dtotal + dnormal, fma(dnormal, value, products)
        if job.centred:
            mean, dmean = sum_across(total) / width, sum_across(dtotal) / width
        variance = sum_across(squares) / width - mean * mean
        covariance = sum_across(products) / width - mean * dmean

        if _cancels(mean, variance):
            squares = products = splat(0.0)
            for j in range(0, width, LANES):
                value = where(first_lanes(width - j), read(x, j) - mean, splat(0.0))
                squares = fma(value, value, squares)
                products = fma(read(dy, j) * gain[j], value, products)
            variance, covariance = sum_across(squares) / width, sum_across(products) / width

        scale = splat(1.0) / sqrt(variance + job.eps)
        head = first_streamable(dx) if job.streaming else 0
        for is_body in range(2):
            begin, end = (head, width) if is_body else (0, head)
            # Lanes past `end` read a cotangent of zero, and so add nothing.
            cotangents, target = part(dy, 0, end), part(dx, 0, end)
            for j in range(begin, end, LANES):
                prefetch_far(next_dy, j)
                normal, cotangent = (read(x, j) - mean) * scale, read(cotangents, j)
                dgain[j] = fma(cotangent, normal, dgain[j])
                if job.centred:
                    dbias[j] += cotangent
                if job.dx.storage:
                    value = cotangent * gain[j] - dmean - normal * (covariance * scale)
                    write_result(target, j, value * scale, job.streaming and is_body == 1)
    store_fence()
