"""Where a task keeps one chunk of steps, in its scratch memory."""

import functools
from typing import NamedTuple

from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.matrix import TILE_ROWS, Matrix, matrix
from opspec_cpu.simd.record import record
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import offsets
from opspec_cpu.simd.vector import Floats, pad

STEPS = 4 * TILE_ROWS
PAIRS = pad(STEPS) + LANES  # The floats in a row that has a number for each step.
BETA, BETA_SLOPE, Q_NORM, K_NORM = range(0, 4 * LANES, LANES)  # A step's numbers: a vector each.


@record
class Layout(NamedTuple):
    """The floats in a row of keys and in a row of values, and then where each buffer starts."""

    keys: int
    values: int
    # A row of keys for each step:
    q: int
    k: int
    decay: int
    since: int  # The product of the chunk's decays, up to this step's.
    q_reading: int  # What reads the chunk's first state: `q * since`,
    k_reading: int  # and `k * since`.
    writing: int  # `k`, times the decays of the later steps.
    # A row of values for each step:
    v: int
    recalled: int  # What `k` reads from the decayed state.
    u: int  # What `k` writes.
    y: int
    # For each step, its product with each earlier one's `k`, decayed between the two:
    q_pairs: int
    k_pairs: int
    numbers: int
    between: int  # With one decay for all rows: its product since each earlier step.
    state: int
    size: int


@functools.lru_cache
def layout(depth: int, width: int) -> Layout:
    # A power of two would crowd the state's rows into few cache sets.
    keys, values = pad(depth), pad(width) + 16
    rows = [pad(STEPS) * size for size in (*[keys] * 7, *[values] * 4, PAIRS, PAIRS, 4 * LANES)]
    return Layout(keys, values, *offsets(*rows, PAIRS, keys * values))


@inline
def keys_at(scratch: Floats, at: Layout, start: int) -> Matrix:
    return matrix(scratch + start, at.keys)


@inline
def values_at(scratch: Floats, at: Layout, start: int) -> Matrix:
    return matrix(scratch + start, at.values)


@inline
def pairs_at(scratch: Floats, start: int) -> Matrix:
    return matrix(scratch + start, PAIRS)


@inline
def numbers_at(scratch: Floats, at: Layout) -> Matrix:
    return matrix(scratch + at.numbers, 4 * LANES)
