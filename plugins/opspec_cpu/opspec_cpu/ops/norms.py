"""`layer_norm`, `rms_norm`, which takes the mean to be zero, and `add_rms_norm`.

Each row crosses the memory bus once, for its sums, and is then read again from the cache. The
backward pass needs sums of its own, so it finds the mean and the variance again at no cost.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import data_address
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.compiler import builder, inline, primitive
from opspec_cpu.simd.copies import widen_row
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.parts import summed
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    Row,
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
from opspec_cpu.simd.tiling import Tiling, task_count, tile
from opspec_cpu.simd.vector import (
    Floats,
    Vector,
    every,
    fill,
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


def layer_norm(
    host: Host, x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float
) -> Tensor:
    y = host.empty(x, x.shape)
    _forward.run(host.threads, y, None, x, None, weight, bias, eps, 0.0, True)
    return y


def rms_norm(host: Host, x: Tensor, weight: Tensor | None, *, eps: float, offset: float) -> Tensor:
    y = host.empty(x, x.shape)
    _forward.run(host.threads, y, None, x, None, weight, None, eps, offset, False)
    return y


def add_rms_norm(
    host: Host, x: Tensor, residual: Tensor, weight: Tensor | None, *, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    y, total = host.empty(x, x.shape), host.empty(residual, x.shape)
    _forward_adding.run(host.threads, y, total, x, residual, weight, None, eps, offset, False)
    return y, total


def layer_norm_backward(
    host: Host,
    dy: Tensor,
    y: None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    needs: Collection[str],
    eps: float,
) -> dict[str, Tensor]:
    inputs = {"x": x, "weight": weight, "bias": bias}
    return _gradients(host, (dy, None), inputs, needs, eps, offset=0.0, centred=True)


def rms_norm_backward(
    host: Host,
    dy: Tensor,
    y: None,
    x: Tensor,
    weight: Tensor | None,
    *,
    needs: Collection[str],
    eps: float,
    offset: float,
) -> dict[str, Tensor]:
    return _gradients(host, (dy, None), {"x": x, "weight": weight}, needs, eps, offset)


def add_rms_norm_backward(
    host: Host,
    cotangents: tuple[Tensor, Tensor | None],
    results: None,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    needs: Collection[str],
    eps: float,
    offset: float,
) -> dict[str, Tensor]:
    inputs = {"x": x, "residual": residual, "weight": weight}
    return _gradients(host, cotangents, inputs, needs, eps, offset)


def _gradients(
    host: Host,
    cotangents: tuple[Tensor, Tensor | None],
    inputs: dict[str, Tensor],
    needs: Collection[str],
    eps: float,
    offset: float,
    centred: bool = False,
) -> dict[str, Tensor]:
    shape = inputs["x"].shape
    found = {name: host.empty(inputs[name], shape) for name in ("x", "residual") if name in needs}
    parts = np.empty((task_count(host.threads), 2, pad(shape[-1]) + LANES), np.float32)
    arrays = [found.get("x"), found.get("residual"), *cotangents]
    arrays += [inputs.get(name) for name in ("x", "residual", "weight")]
    kernel = _backward_adding if "residual" in inputs else _backward
    tasks = kernel.run(host.threads, *arrays, data_address(parts), eps, offset, centred)
    for index, name in enumerate(("weight", "bias")):
        if name in needs:
            found[name] = summed(host, inputs[name], shape[-1:], parts[:tasks, index])
    return found


@primitive
def _cancels(mean: Vector, variance: Vector) -> bool:
    """Whether the mean is too large for `mean(x * x) - mean**2` to keep a variance's digits."""
    return builder().not_(every(mean * mean * 4.0 < variance))


@inline
def _input(x: Row, residual: Row, has_residual: bool, j: int) -> Vector:
    value = read(x, j)
    return value + read(residual, j) if has_residual else value


@record
class _Forward(NamedTuple):
    tiling: Tiling
    y: View
    total: View
    x: View
    residual: View
    weight: View
    bias: View
    eps: float
    offset: float
    centred: bool


@inline
def _forward_rows(job: _Forward, task: int, gain: Floats, adds: bool) -> None:
    first, last, _, width = tile(job.tiling, task)
    bias = gain + padded(width) + LANES
    widen_row(gain, job.weight, width, 1.0, job.offset)
    if job.centred:
        widen_row(bias, job.bias, width, 0.0, 0.0)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, residual = row_of(job.x, a, b, c), row_of(job.residual, a, b, c)
        total = squares = mean = splat(0.0)
        for j in range(0, width, LANES):
            value = _input(x, residual, adds, j)
            total, squares = total + value, fma(value, value, squares)
        if job.centred:
            mean = sum_across(total) / width
        variance = sum_across(squares) / width - mean * mean

        if job.centred and _cancels(mean, variance):
            squares = splat(0.0)
            for j in range(0, width, LANES):
                value = where(first_lanes(width - j), read(x, j) - mean, splat(0.0))
                squares = fma(value, value, squares)
            variance = sum_across(squares) / width

        scale, y = splat(1.0) / sqrt(variance + job.eps), row_of(job.y, a, b, c)
        next_x, next_residual = row_of(job.x, a, b, c + 1), row_of(job.residual, a, b, c + 1)
        head = first_streamable(y) if job.tiling.streaming_rows else 0
        for is_body in range(2):
            begin, end = (head, width) if is_body else (0, head)
            target, sums = part(y, 0, end), part(row_of(job.total, a, b, c), 0, end)
            streaming = job.tiling.streaming_rows and is_body == 1
            for j in range(begin, end, LANES):
                prefetch_far(next_x, j)
                value = _input(x, residual, adds, j)
                if adds:
                    prefetch_far(next_residual, j)
                    write_result(sums, j, value, streaming)
                value = (value - mean) * scale * gain[j]
                if job.centred:
                    value += bias[j]
                write_result(target, j, value, streaming)
    store_fence()


# Apart, since a residual's rows would take the registers of the loops that have none.
@tiled(0.8, whole_rows=True, scratch_rows=2)
def _forward(job: _Forward, task: int, scratch: Floats) -> None:
    _forward_rows(job, task, scratch, False)


@tiled(1.2, whole_rows=True, scratch_rows=2)
def _forward_adding(job: _Forward, task: int, scratch: Floats) -> None:
    _forward_rows(job, task, scratch, True)


@record
class _Backward(NamedTuple):
    tiling: Tiling
    dx: View  # Any of these may be absent, but for `dy` and `x`.
    dresidual: View
    dy: View
    dtotal: View
    x: View
    residual: View
    weight: View
    parts: int  # The address of each task's partial gradients of the gain and the bias.
    eps: float
    offset: float
    centred: bool


@inline
def _backward_rows(job: _Backward, task: int, gain: Floats, adds: bool) -> None:
    first, last, _, width = tile(job.tiling, task)
    pitch = padded(width) + LANES
    dgain = floats_at(job.parts) + 2 * task * pitch
    dbias = dgain + pitch
    widen_row(gain, job.weight, width, 1.0, job.offset)
    fill(dgain, 2 * pitch, 0.0)

    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, residual = row_of(job.x, a, b, c), row_of(job.residual, a, b, c)
        dy, next_x = row_of(job.dy, a, b, c), row_of(job.x, a, b, c + 1)
        total = squares = dnormals = products = mean = dmean = splat(0.0)
        for j in range(0, width, LANES):
            prefetch_far(next_x, j)
            value, dnormal = _input(x, residual, adds, j), read(dy, j) * gain[j]
            total, squares = total + value, fma(value, value, squares)
            dnormals, products = dnormals + dnormal, fma(dnormal, value, products)
        if job.centred:
            mean, dmean = sum_across(total) / width, sum_across(dnormals) / width
        variance = sum_across(squares) / width - mean * mean
        covariance = sum_across(products) / width - mean * dmean

        if job.centred and _cancels(mean, variance):
            squares = products = splat(0.0)
            for j in range(0, width, LANES):
                value = where(first_lanes(width - j), read(x, j) - mean, splat(0.0))
                squares = fma(value, value, squares)
                products = fma(read(dy, j) * gain[j], value, products)
            variance, covariance = sum_across(squares) / width, sum_across(products) / width

        scale, next_dy = splat(1.0) / sqrt(variance + job.eps), row_of(job.dy, a, b, c + 1)
        dx, dresidual = row_of(job.dx, a, b, c), row_of(job.dresidual, a, b, c)
        head = 0
        if job.tiling.streaming_rows:
            head = first_streamable(dx if job.dx.storage else dresidual)
        for is_body in range(2):
            begin, end = (head, width) if is_body else (0, head)
            streaming = job.tiling.streaming_rows and is_body == 1
            # Lanes past `end` read a cotangent of zero, and so add nothing.
            cotangents, dtotal = part(dy, 0, end), row_of(job.dtotal, a, b, c)
            for j in range(begin, end, LANES):
                prefetch_far(next_dy, j)
                normal = (_input(x, residual, adds, j) - mean) * scale
                cotangent = read(cotangents, j)
                dgain[j] = fma(cotangent, normal, dgain[j])
                if job.centred:
                    dbias[j] += cotangent
                value = (cotangent * gain[j] - dmean - normal * (covariance * scale)) * scale
                if adds and job.dtotal.storage:
                    value += read(dtotal, j)
                if job.dx.storage:
                    write_result(part(dx, 0, end), j, value, streaming)
                if adds and job.dresidual.storage:
                    write_result(part(dresidual, 0, end), j, value, streaming)
    store_fence()


@tiled(1.2, whole_rows=True, scratch_rows=1)
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    _backward_rows(job, task, scratch, False)


@tiled(1.8, whole_rows=True, scratch_rows=1)
def _backward_adding(job: _Backward, task: int, scratch: Floats) -> None:
    _backward_rows(job, task, scratch, True)
