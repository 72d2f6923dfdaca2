"""Copies a chunk of one head's steps into scratch memory, where both recurrences look alike."""

import math
from typing import NamedTuple

from opspec_cpu.ops.recurrences.buffers import (
    BETA,
    BETA_SLOPE,
    K_NORM,
    Q_NORM,
    STEPS,
    Layout,
    keys_at,
    numbers_at,
    values_at,
)
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import load_block
from opspec_cpu.simd.functions import exp
from opspec_cpu.simd.matrix import Matrix
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Given, View, prefetch_far, read, read_one, row_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, Vector, fill, first, fma, splat, sqrt, sum_across

_EPS = 1e-6


@record
class Inputs(NamedTuple):
    """A scan has `c`, `b`, `x` and `dt` for the first four, and `rates` in place of `log_decay`."""

    q: Given
    k: Given
    v: Given
    beta: Given
    state: Given  # (batch, heads, depth, width)
    by_row: bool  # Whether each row of the state has a decay of its own.
    log_decay: Given = None
    scale: float = 1.0
    normalize: bool = False
    rates: Given = None
    beta_bias: Given = None
    softplus: bool = False
    skip: Given = None
    gate: Given = None


@routine
def load_element(target: Floats, array: View, j: int, k: int, index: int) -> None:
    """Set a vector to `array[j, k, index]`, or to zero if the array is absent."""
    target[0] = splat(0.0)
    if array.storage:
        target[0] = read_one(row_of(array, 0, j, k), index)


@routine
def load_row(target: Floats, array: View, item: int, step: int, head: int) -> None:
    """Copy a row, and prefetch the next chunk's: each step's is on another page."""
    row, upcoming = row_of(array, item, step, head), row_of(array, item, step + STEPS, head)
    for j in range(0, array.length, LANES):
        prefetch_far(upcoming, j)
        target[j] = read(row, j)


@inline
def _scale(row: Floats, depth: int, normalize: bool, scale: float) -> Vector:
    """Return the reciprocal of the norm that was divided out."""
    squares = splat(0.0)
    for j in range(0, depth if normalize else 0, LANES):
        squares = fma(row[j], row[j], squares)
    inverse = splat(1.0) / sqrt(sum_across(squares) + _EPS) if normalize else splat(1.0)
    for j in range(0, depth if normalize or scale != 1 else 0, LANES):
        row[j] *= inverse * scale
    return inverse


@inline
def _load_beta(numbers: Floats, inputs: Inputs, item: int, step: int, head: int) -> None:
    load_element(numbers + BETA, inputs.beta, item, step, head)
    load_element(numbers + BETA_SLOPE, inputs.beta_bias, 0, 0, head)
    beta, slope = first(numbers[BETA] + numbers[BETA_SLOPE]), 1.0
    if inputs.softplus:
        small = math.exp(-abs(beta))
        slope = (small if beta < 0 else 1) / (1 + small)
        beta = (0 if beta < 0 else beta) + math.log1p(small)
    numbers[BETA], numbers[BETA_SLOPE] = splat(beta), splat(slope)


@routine
def load_log_decay(target: Floats, inputs: Inputs, item: int, step: int, head: int) -> None:
    """Set a row of keys to the log decays, or to a scan's rates."""
    if inputs.by_row:
        if inputs.rates.storage:
            load_row(target, inputs.rates, 0, 0, head)
        else:
            load_row(target, inputs.log_decay, item, step, head)
        return
    if inputs.rates.storage:
        load_element(target, inputs.rates, 0, 0, head)
    else:
        load_element(target, inputs.log_decay, item, step, head)
    fill(target, inputs.k.length, first(target[0]))


@routine
def load_state(target: Matrix, at: Layout, state: View, task: int) -> None:
    """Copy a task's state or its cotangent, or zeros if that is absent."""
    if not state.storage or state.size2 < at.keys:
        fill(target[0], at.keys * at.values, 0.0)
    if state.storage:
        load_block(target, state, task * state.size2, state.size2, 0, state.length)


@routine
def load_chunk(
    scratch: Floats, at: Layout, inputs: Inputs, item: int, head: int, start: int, steps: int
) -> None:
    depth, key_head = inputs.k.length, head // (inputs.v.size2 // inputs.k.size2)
    for t in range(steps):
        q, k = keys_at(scratch, at, at.q)[t], keys_at(scratch, at, at.k)[t]
        decay, numbers, step = (
            keys_at(scratch, at, at.decay)[t],
            numbers_at(scratch, at)[t],
            start + t,
        )
        load_row(q, inputs.q, item, step, key_head)
        load_row(k, inputs.k, item, step, key_head)
        load_row(values_at(scratch, at, at.v)[t], inputs.v, item, step, head)
        numbers[Q_NORM] = _scale(q, depth, inputs.normalize, inputs.scale)
        numbers[K_NORM] = _scale(k, depth, inputs.normalize, 1.0)
        _load_beta(numbers, inputs, item, step, head)
        load_log_decay(decay, inputs, item, step, head)
        factor, kept = numbers[BETA] if inputs.rates.storage else splat(1.0), splat(0.0)
        for j in range(0, depth, LANES):
            if inputs.by_row or j == 0:
                kept = exp(decay[j] * factor)
            decay[j] = kept
