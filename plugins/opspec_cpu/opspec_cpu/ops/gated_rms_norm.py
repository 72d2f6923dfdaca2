"""An RMS norm of groups of channels, with a gate. A group stays in scratch between its passes."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import data_address
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.activations import logistic, logistic_slope, silu_and_slope
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.copies import widen_row
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.parts import summed
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, part, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, task_count, tile
from opspec_cpu.simd.vector import (
    Floats,
    Vector,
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


def gated_rms_norm(
    host: Host,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    *,
    eps: float,
    group_size: int | None,
    gate_first: bool,
    activation: str,
) -> Tensor:
    shape = x.shape
    y, form = host.empty(x, shape), (eps, group_size or shape[-1], gate_first, activation == "silu")
    _forward.run(host.threads, y, x, gate, weight, form)
    return y


def gated_rms_norm_backward(
    host: Host,
    dy: Tensor,
    y: None,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    *,
    needs: Collection[str],
    eps: float,
    group_size: int | None,
    gate_first: bool,
    activation: str,
) -> dict[str, Tensor]:
    width = x.shape[-1]
    form = _Form(eps, group_size or width, gate_first, activation == "silu")
    found = {name: host.empty(x, x.shape) for name in ("x", "gate") if name in needs}
    parts = np.empty((task_count(host.threads), pad(width) + LANES), np.float32)
    arrays = found.get("x"), found.get("gate"), dy, x, gate, weight
    tasks = _backward.run(host.threads, *arrays, form, data_address(parts))
    if weight is not None and "weight" in needs:
        found["weight"] = summed(host, weight, (width,), parts[:tasks])
    return found


@record
class _Form(NamedTuple):
    eps: float
    group_size: int
    gate_first: bool
    is_silu: bool


@inline
def _opened(gate: Vector, form: _Form) -> tuple[Vector, Vector]:
    """Return the activation and its derivative."""
    return silu_and_slope(gate) if form.is_silu else (logistic(gate), logistic_slope(gate))


@record
class _Forward(NamedTuple):
    tiling: Tiling
    y: View
    x: View
    gate: View
    weight: View
    form: _Form


@tiled(1.8, whole_rows=True, scratch_rows=3)
def _forward(job: _Forward, task: int, gain: Floats) -> None:
    first, last, _, width = tile(job.tiling, task)
    form, size, pitch = job.form, job.form.group_size, padded(width) + LANES
    inner, outer = gain + pitch, gain + 2 * pitch
    streaming = job.tiling.streaming and size % 16 == 0
    widen_row(gain, job.weight, width, 1.0, 0.0)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        for start in range(0, width, size):
            xs = part(row_of(job.x, a, b, c), start, start + size)
            gates = part(row_of(job.gate, a, b, c), start, start + size)
            squares = splat(0.0)
            for j in range(0, size, LANES):
                x, opened = read(xs, j), _opened(read(gates, j), form)[0]
                if form.gate_first:
                    x, opened = x * opened, splat(1.0)
                inner[j], outer[j], squares = x, gain[start + j] * opened, fma(x, x, squares)
            scale = splat(1.0) / sqrt(sum_across(squares) / size + form.eps)
            y = part(row_of(job.y, a, b, c), start, start + size)
            for j in range(0, size, LANES):
                write_result(y, j, inner[j] * scale * outer[j], streaming)
    store_fence()


@record
class _Backward(NamedTuple):
    tiling: Tiling
    dx: View  # Either gradient may be absent.
    dgate: View
    dy: View
    x: View
    gate: View
    weight: View
    form: _Form
    parts: int  # The address of each task's partial gradient of the weight.


@tiled(3, whole_rows=True, scratch_rows=5)
def _backward(job: _Backward, task: int, gain: Floats) -> None:
    first, last, _, width = tile(job.tiling, task)
    form, size, pitch = job.form, job.form.group_size, padded(width) + LANES
    xs, dys, openings, slopes = gain + pitch, gain + 2 * pitch, gain + 3 * pitch, gain + 4 * pitch
    dgain, streaming = floats_at(job.parts) + task * pitch, job.tiling.streaming and size % 16 == 0
    widen_row(gain, job.weight, width, 1.0, 0.0)
    fill(dgain, pitch, 0.0)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        for start in range(0, width, size):
            end = start + size
            inputs, gates = row_of(job.x, a, b, c), row_of(job.gate, a, b, c)
            cotangents, squares, products = row_of(job.dy, a, b, c), splat(0.0), splat(0.0)
            for j in range(0, size, LANES):
                x, dy = read(part(inputs, start, end), j), read(part(cotangents, start, end), j)
                opened, slopes[j] = _opened(read(part(gates, start, end), j), form)
                xs[j], dys[j], openings[j] = x, dy, opened
                x, dy = (x * opened, dy) if form.gate_first else (x, dy * opened)
                # The next group's weights lie past the end, and may be infinite.
                dnormal = where(first_lanes(size - j), dy * gain[start + j], splat(0.0))
                squares, products = fma(x, x, squares), fma(dnormal, x, products)
            scale = splat(1.0) / sqrt(sum_across(squares) / size + form.eps)
            slant = sum_across(products) / size * scale

            dx = part(row_of(job.dx, a, b, c), start, end)
            dgate = part(row_of(job.dgate, a, b, c), start, end)
            for j in range(0, size, LANES):
                x, dy, opened, weight = xs[j], dys[j], openings[j], gain[start + j]
                inner, dweighted = (x * opened, dy) if form.gate_first else (x, dy * opened)
                normal = inner * scale
                dgain[start + j] += where(first_lanes(size - j), dweighted * normal, splat(0.0))
                dinner = (dweighted * weight - normal * slant) * scale
                if job.dx.storage:
                    write_result(dx, j, dinner * opened if form.gate_first else dinner, streaming)
                if job.dgate.storage:
                    dopened = dinner * x if form.gate_first else dy * (normal * weight)
                    write_result(dgate, j, dopened * slopes[j], streaming)
    store_fence()
