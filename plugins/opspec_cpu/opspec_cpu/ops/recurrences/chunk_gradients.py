"""The gradients of one chunk, in scratch memory. They retrace `chunk.py` from its end."""

from typing import NamedTuple

from opspec_cpu.ops.recurrences.buffers import (
    BETA,
    PAIRS,
    STEPS,
    Layout,
    keys_at,
    numbers_at,
    pairs_at,
    values_at,
)
from opspec_cpu.ops.recurrences.chunk import decay_rows
from opspec_cpu.ops.recurrences.loading import Inputs
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.matrix import Matrix, corner, matrix, multiply, transpose_square, transposed
from opspec_cpu.simd.record import record
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import offsets
from opspec_cpu.simd.vector import (
    Floats,
    fill,
    fma,
    pad,
    padded,
    splat,
    splat_at,
    sum_across,
)


@record
class GradientLayout(NamedTuple):
    """Where each gradient starts. It is shaped like the buffer of the same name."""

    q: int  # These two hold the gradients of the readings first.
    k: int
    writing: int
    log_decay: int
    y: int
    u: int
    recalled: int
    q_pairs: int
    k_pairs: int
    whole: int  # One row of keys: of the product of all the chunk's decays.
    flipped: int  # Room for the transpose of the state, or of `u`.
    size: int


def gradient_layout(at: Layout) -> GradientLayout:
    """They follow the chunk's own buffers."""
    rows = [pad(STEPS) * size for size in (*[at.keys] * 4, *[at.values] * 3, PAIRS, PAIRS)]
    flipped = at.values * (max(at.keys, pad(STEPS)) + 16)
    return GradientLayout(*offsets(at.size, *rows, at.keys + LANES, flipped)[1:])


@inline
def _flipped(room: Floats, source: Matrix, rows: int, width: int) -> Matrix:
    """Return a transposed copy, with any padding that `source` has."""
    target = matrix(room, padded(rows) + 16)
    for i in range(0, rows, LANES):
        for j in range(0, width, LANES):
            transpose_square(corner(target, j, i), corner(source, i, j))
    return target


@routine
def _through_writes(
    scratch: Floats, at: Layout, d: GradientLayout, inputs: Inputs, steps: int, dstate: Matrix
) -> None:
    """Find the gradients of `u` and of `recalled`."""
    du, drecalled = values_at(scratch, at, d.u), values_at(scratch, at, d.recalled)
    q_pairs, k_pairs = pairs_at(scratch, at.q_pairs), pairs_at(scratch, at.k_pairs)
    depth, width = inputs.k.length, padded(inputs.v.length)
    multiply(du, keys_at(scratch, at, at.writing), dstate, steps, depth, width, False)
    multiply(du, transposed(q_pairs), values_at(scratch, at, d.y), steps, steps, width, True)
    if inputs.rates.storage:
        return
    for t in range(steps - 1, -1, -1):
        readers, later = transposed(corner(k_pairs, t + 1, t)), corner(drecalled, t + 1, 0)
        multiply(corner(du, t, 0), readers, later, 1, steps - 1 - t, width, True)
        for j in range(0, width, LANES):
            drecalled[t][j] = du[t][j] * numbers_at(scratch, at)[t][BETA] * -1.0


@routine
def _through_decays(
    scratch: Floats, at: Layout, d: GradientLayout, steps: int, corrects: bool
) -> None:
    """Find the gradients of `q`, of `k` and of the decays' logs, from those of what they made."""
    q, k = keys_at(scratch, at, at.q), keys_at(scratch, at, at.k)
    decay, since = keys_at(scratch, at, at.decay), keys_at(scratch, at, at.since)
    dqs, dks = keys_at(scratch, at, d.q), keys_at(scratch, at, d.k)
    dwriting, dlogs = keys_at(scratch, at, d.writing), keys_at(scratch, at, d.log_decay)
    dq_pairs, dk_pairs = pairs_at(scratch, d.q_pairs), pairs_at(scratch, d.k_pairs)
    for j in range(0, at.keys, LANES):
        dsince = (scratch + d.whole)[j] * since[steps - 1][j]  # Of the log of this and later ones.
        for t in range(steps - 1, -1, -1):
            query, key, kept = q[t][j], k[t][j], decay[t][j]
            dq, dk = dqs[t][j] * since[t][j], dks[t][j] * since[t][j] if corrects else splat(0.0)
            dlog = dsince = fma(query, dq, fma(key, dk, dsince))
            own, between = splat_at(dq_pairs[t], t), kept
            dq, dk = fma(own, key, dq), dk + fma(own, query, dwriting[t][j])
            for earlier in range(t - 1, -1, -1):
                written, dpair = k[earlier][j] * between, splat_at(dq_pairs[t], earlier)
                dq, dwritten = fma(dpair, written, dq), fma(dpair, query, dwriting[earlier][j])
                if corrects:
                    dpair = splat_at(dk_pairs[t], earlier)
                    dk, dwritten = fma(dpair, written, dk), fma(dpair, key, dwritten)
                dlog, dwriting[earlier][j] = fma(dwritten, written, dlog), dwritten * kept
                between *= decay[earlier][j]
            dqs[t][j], dks[t][j], dlogs[t][j] = dq, dk, dlog


@routine
def differentiate(
    scratch: Floats, at: Layout, d: GradientLayout, inputs: Inputs, steps: int, state: Matrix
) -> None:
    """Take the state's gradient back through the chunk, to `state`, and fill in the others."""
    depth, width, corrects = inputs.k.length, padded(inputs.v.length), not inputs.rates.storage
    dstate, u = values_at(scratch, at, at.state), values_at(scratch, at, at.u)
    dy, drecalled = values_at(scratch, at, d.y), values_at(scratch, at, d.recalled)
    _through_writes(scratch, at, d, inputs, steps, dstate)
    room, channels, pairs = scratch + d.flipped, inputs.v.length, padded(steps)
    right = _flipped(room, state, depth, width)
    multiply(keys_at(scratch, at, d.q), dy, right, steps, channels, at.keys, False)
    if corrects:
        multiply(keys_at(scratch, at, d.k), drecalled, right, steps, channels, at.keys, False)
    right = _flipped(room, u, steps, width)
    multiply(pairs_at(scratch, d.q_pairs), dy, right, steps, channels, pairs, False)
    if corrects:
        multiply(pairs_at(scratch, d.k_pairs), drecalled, right, steps, channels, pairs, False)
    right = _flipped(room, dstate, depth, width)
    multiply(keys_at(scratch, at, d.writing), u, right, steps, channels, at.keys, False)
    fill(scratch + d.whole, at.keys, 0.0)
    for i in range(depth):
        total = splat(0.0)
        for j in range(0, width, LANES):
            total = fma(dstate[i][j], state[i][j], total)
        (scratch + d.whole)[i] = sum_across(total)
    _through_decays(scratch, at, d, steps, corrects)

    decay_rows(dstate, dstate, keys_at(scratch, at, at.since)[steps - 1], depth, width)
    multiply(dstate, transposed(keys_at(scratch, at, at.q_reading)), dy, depth, steps, width, True)
    if corrects:
        reading = transposed(keys_at(scratch, at, at.k_reading))
        multiply(dstate, reading, drecalled, depth, steps, width, True)
