"""A chunk of steps as a few matrix products. With a (depth, width) state S, each step is:

    S = decay * S
    u = beta * (v - k @ S)     or beta * v, in a scan
    S = S + outer(k, u)
    y = q @ S

Decays are only ever multiplied: none is a quotient, or a difference of two sums. So strong ones
cost no accuracy, and each row of the state may have a decay of its own.
"""

from opspec_cpu.ops.recurrences.buffers import (
    BETA,
    Layout,
    keys_at,
    numbers_at,
    pairs_at,
    values_at,
)
from opspec_cpu.ops.recurrences.loading import Inputs
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.matrix import Matrix, corner, dot_rows, multiply, transposed
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, fill, first_lanes, padded, splat, splat_at, where


@inline
def _set_pairs(pairs: Matrix, keys: Matrix, x: Matrix, factors: Floats, t: int, depth: int) -> None:
    """Set step `t`'s products with the `keys` up to its own, times their `factors`."""
    for first in range(0, t + 1, LANES):
        products = dot_rows(corner(keys, first, 0), x[t], depth) * factors[first]
        pairs[t][first] = where(first_lanes(t + 1 - first), products, splat(0.0))


@routine
def apply_decays(scratch: Floats, at: Layout, inputs: Inputs, steps: int, with_q: bool) -> None:
    """Fill in all that depends only on the queries, the keys and the decays.

    A decay for each row shrinks the earlier keys at each step. One for all shrinks their products.
    """
    q, k = keys_at(scratch, at, at.q), keys_at(scratch, at, at.k)
    decay, between = keys_at(scratch, at, at.decay), scratch + at.between
    since, writing = keys_at(scratch, at, at.since), keys_at(scratch, at, at.writing)
    q_reading, k_reading = keys_at(scratch, at, at.q_reading), keys_at(scratch, at, at.k_reading)
    q_pairs, k_pairs = pairs_at(scratch, at.q_pairs), pairs_at(scratch, at.k_pairs)
    by_row = inputs.by_row or not at.keys
    earlier_keys = writing if by_row else k
    fill(earlier_keys[steps], (padded(steps) - steps) * at.keys, 0.0)  # Subnormals would be slow.
    fill(writing[0], steps * at.keys if by_row else 0, 0.0)
    fill(between, steps, 1.0)
    for t in range(steps):
        for j in range(0, at.keys, LANES):
            kept = decay[t][j]
            since[t][j] = product = since[t - 1][j] * kept if t else kept
            q_reading[t][j], k_reading[t][j] = q[t][j] * product, k[t][j] * product
            if by_row:
                for earlier in range(t):
                    writing[earlier][j] *= kept
                writing[t][j] = k[t][j]
        for first in range(0, 0 if by_row else t, LANES):
            between[first] *= where(first_lanes(t - first), decay[t][0], splat(1.0))
        fill(q_pairs[t], steps, 0.0)
        if with_q:
            _set_pairs(q_pairs, earlier_keys, q, between, t, at.keys)
        if not inputs.rates.storage:
            _set_pairs(k_pairs, earlier_keys, k, between, t, at.keys)
    for t in range(0 if by_row else steps):
        for j in range(0, at.keys, LANES):
            writing[t][j] = k[t][j] * splat_at(between, t)


@routine
def find_writes(scratch: Floats, at: Layout, inputs: Inputs, steps: int, state: Matrix) -> None:
    """Fill in `u`. In the delta rule, each step's depends on those before it."""
    v, u = values_at(scratch, at, at.v), values_at(scratch, at, at.u)
    recalled, k_pairs = values_at(scratch, at, at.recalled), pairs_at(scratch, at.k_pairs)
    corrects, width = not inputs.rates.storage, padded(inputs.v.length)
    if corrects:
        reading = keys_at(scratch, at, at.k_reading)
        multiply(recalled, reading, state, steps, inputs.k.length, width, False)
    for t in range(steps):
        if corrects and t:
            multiply(corner(recalled, t, 0), corner(k_pairs, t, 0), u, 1, t, width, True)
        beta = numbers_at(scratch, at)[t][BETA]
        for j in range(0, width, LANES):
            u[t][j] = (v[t][j] - (recalled[t][j] if corrects else splat(0.0))) * beta


@routine
def find_outputs(scratch: Floats, at: Layout, inputs: Inputs, steps: int, state: Matrix) -> None:
    y, u, width = (
        values_at(scratch, at, at.y),
        values_at(scratch, at, at.u),
        padded(inputs.v.length),
    )
    multiply(y, keys_at(scratch, at, at.q_reading), state, steps, inputs.k.length, width, False)
    multiply(y, pairs_at(scratch, at.q_pairs), u, steps, steps, width, True)


@routine
def decay_rows(target: Matrix, source: Matrix, decays: Floats, depth: int, width: int) -> None:
    for i in range(depth):
        kept = splat_at(decays, i)
        for j in range(0, width, LANES):
            target[i][j] = source[i][j] * kept


@routine
def pass_state(
    scratch: Floats, at: Layout, inputs: Inputs, steps: int, after: Matrix, before: Matrix
) -> None:
    """Set the state after the chunk, which may take the place of the one before it."""
    depth, width = inputs.k.length, padded(inputs.v.length)
    decay_rows(after, before, keys_at(scratch, at, at.since)[steps - 1], depth, width)
    writing = transposed(keys_at(scratch, at, at.writing))
    multiply(after, writing, values_at(scratch, at, at.u), depth, steps, width, True)
