"""A short convolution along the length. A task takes some channels of one sequence."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.activations import silu_and_slope
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import load_block, store_block
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.matrix import Matrix, corner, matrix
from opspec_cpu.simd.parts import sum_parts
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Given, View
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import thread_count
from opspec_cpu.simd.vector import Floats, Vector, fill, fma, splat

_STEPS, _CHANNELS = 32, 128  # Of a tile.
_PITCH = _CHANNELS + 16


def causal_conv1d(
    host: Host,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    state: Tensor | None,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    (batch, _, channels), taps = x.shape, weight.shape[0]
    y, last = host.empty(x, x.shape), host.empty(x, (batch, taps - 1, channels))
    inputs = _Inputs(x, weight, bias, state, activation is not None, _buffer_size(taps))
    _run(host, _forward, (inputs, y, last), x.shape, taps)
    return y, last


def causal_conv1d_backward(
    host: Host,
    cotangents: tuple[Array, Array | None],
    results: None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    needs: Collection[str],
    state: Tensor,
    activation: str | None,
) -> dict[str, Array]:
    (batch, _, channels), taps = x.shape, len(weight)
    dx, dstate = host.empty(x, x.shape), host.empty(x, (batch, taps - 1, channels))
    parts = empty((batch, taps + 1, channels), np.float32)
    inputs = _Inputs(x, weight, bias, state, activation is not None, _buffer_size(taps))
    _run(host, _backward, (inputs, *cotangents, dx, dstate, parts), x.shape, taps)
    found = {"x": dx, "state": dstate, "weight": sum_parts(host, weight, parts[:, :taps])}
    if "bias" in needs:
        found["bias"] = sum_parts(host, bias, parts[:, taps])
    return found


def _buffer_size(taps: int) -> int:
    return (_STEPS + 2 * taps + 2 * LANES) * _PITCH


def _run(
    host: Host, kernel: Tasks[Tensor], job: tuple[Tensor, ...], shape: tuple[int, ...], taps: int
) -> None:
    batch, length, channels = shape
    threads = thread_count(batch * (length + taps) * channels * (taps + 8) // LANES, host.threads)
    tasks, scratch = batch * -(-channels // _CHANNELS), 4 * _buffer_size(taps)
    kernel.run(job, tasks=tasks, threads=threads, scratch=scratch)


@record
class _Inputs(NamedTuple):
    x: Given
    weight: Given
    bias: Given
    state: Given
    is_silu: bool
    buffer_size: int


@inline
def _buffer(scratch: Floats, index: int, inputs: _Inputs) -> Matrix:
    return matrix(scratch + index * inputs.buffer_size, _PITCH)


@inline
def _begin(inputs: _Inputs, task: int, filters: Matrix) -> tuple[int, int, int]:
    """Load the taps and then the bias. Return the task's sequence, first channel and channels."""
    across, taps = (inputs.x.length + _CHANNELS - 1) // _CHANNELS, inputs.weight.size2
    left = task % across * _CHANNELS
    width = min(_CHANNELS, inputs.x.length - left)
    load_block(filters, inputs.weight, 0, taps, left, width)
    _load_steps(corner(filters, taps, 0), inputs.bias, 0, 0, 1, left, width)
    return task // across, left, width


@routine
def _load_steps(
    target: Matrix, array: View, item: int, begin: int, end: int, left: int, width: int
) -> None:
    """Copy `array[item, begin:end]`, with zeros for the steps that it does not have."""
    low = min(max(begin, 0), end)
    high = max(min(end, array.size2), low)
    fill(target[0], (low - begin) * _PITCH, 0.0)
    if high > low:
        top = item * array.size2 + low
        load_block(corner(target, low - begin, 0), array, top, high - low, left, width)
    fill(target[high - begin], (end - high) * _PITCH, 0.0)


@routine
def _load_padded(
    target: Matrix, inputs: _Inputs, item: int, begin: int, end: int, left: int, width: int
) -> None:
    """Copy steps `begin:end` of `x`, of which those before 0 are the state's."""
    history, split = inputs.weight.size2 - 1, min(max(begin, 0), end)
    _load_steps(target, inputs.state, item, begin + history, split + history, left, width)
    _load_steps(corner(target, split - begin, 0), inputs.x, item, split, end, left, width)


@inline
def _filtered(padded: Matrix, filters: Matrix, taps: int, step: int, j: int) -> Vector:
    total = padded[step][j] * filters[0][j]
    for tap in range(1, taps):
        total = fma(padded[step + tap][j], filters[tap][j], total)
    return total + filters[taps][j]


@record
class _Forward(NamedTuple):
    inputs: _Inputs
    y: View
    last: View


@Tasks
def _forward(job: _Forward, task: int, scratch: Floats) -> None:
    inputs, length, taps = job.inputs, job.y.size2, job.inputs.weight.size2
    filters, padded, y = (
        _buffer(scratch, 0, inputs),
        _buffer(scratch, 1, inputs),
        _buffer(scratch, 2, inputs),
    )
    item, left, width = _begin(inputs, task, filters)
    for start in range(0, length, _STEPS):
        steps = min(_STEPS, length - start)
        _load_padded(padded, inputs, item, start + 1 - taps, start + steps, left, width)
        for step in range(steps):
            for j in range(0, width, LANES):
                total = _filtered(padded, filters, taps, step, j)
                y[step][j] = silu_and_slope(total)[0] if inputs.is_silu else total
        store_block(job.y, item * length + start, steps, left, width, y)
    _load_padded(padded, inputs, item, length + 1 - taps, length, left, width)
    store_block(job.last, item * (taps - 1), taps - 1, left, width, padded)


@record
class _Backward(NamedTuple):
    inputs: _Inputs
    dy: View
    dlast: View
    dx: View
    dstate: View
    parts: View  # For each sequence, the gradients of the taps and then of the bias.


@Tasks
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    inputs, length, taps = job.inputs, job.dy.size2, job.inputs.weight.size2
    filters, padded = _buffer(scratch, 0, inputs), _buffer(scratch, 1, inputs)
    dsums, dpadded = _buffer(scratch, 2, inputs), _buffer(scratch, 3, inputs)
    item, left, width = _begin(inputs, task, filters)
    history, dfilters = taps - 1, corner(filters, taps + 1, 0)
    fill(dfilters[0], (taps + 1) * _PITCH, 0.0)

    # A tile of inputs, the state's first, reaches its own steps and the next `history`.
    start = -history
    while start < length:
        steps = min(_STEPS, -start if start < 0 else length - start)
        low, high = max(-start, 0), min(steps + history, length - start)
        _load_padded(padded, inputs, item, start - history, start + high, left, width)
        _load_steps(dsums, job.dy, item, start, start + steps + history, left, width)
        for step in range(low, high if inputs.is_silu else 0):
            for j in range(0, width, LANES):
                dsums[step][j] *= silu_and_slope(_filtered(padded, filters, taps, step, j))[1]

        after = start - length + history
        _load_steps(dpadded, job.dlast, item, after, after + steps, left, width)
        for step in range(steps):
            for j in range(0, width, LANES):
                total = splat(0.0)
                for later in range(max(low - step, 0), min(taps, high - step)):
                    total = fma(dsums[step + later][j], filters[history - later][j], total)
                dpadded[step][j] += total
        if start < 0:
            store_block(job.dstate, (item + 1) * history + start, steps, left, width, dpadded)
        else:
            store_block(job.dx, item * length + start, steps, left, width, dpadded)

        for tap in range(taps + 1):
            for j in range(0, width, LANES):
                total = splat(0.0)
                for step in range(low, steps):
                    met = padded[step + tap][j] if tap < taps else splat(1.0)
                    total = fma(dsums[step][j], met, total)
                dfilters[tap][j] += total
        start += steps
    store_block(job.parts, item * (taps + 1), taps + 1, left, width, dfilters)
