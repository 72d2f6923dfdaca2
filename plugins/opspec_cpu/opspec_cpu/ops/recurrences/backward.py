"""The backward pass. A task runs its head forward again, and keeps the state before each chunk.

It then takes the chunks from the last to the first.
"""

from typing import NamedTuple

from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.recurrences.buffers import (
    BETA,
    BETA_SLOPE,
    K_NORM,
    Q_NORM,
    STEPS,
    Layout,
    keys_at,
    layout,
    numbers_at,
    values_at,
)
from opspec_cpu.ops.recurrences.chunk import apply_decays, find_outputs, find_writes, pass_state
from opspec_cpu.ops.recurrences.chunk_gradients import (
    GradientLayout,
    differentiate,
    gradient_layout,
)
from opspec_cpu.ops.recurrences.loading import (
    Inputs,
    load_chunk,
    load_element,
    load_log_decay,
    load_row,
    load_state,
)
from opspec_cpu.simd.activations import silu_and_slope
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import store_block, write_row
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.matrix import Matrix
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Given, View, read, row_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import offsets, thread_count
from opspec_cpu.simd.vector import (
    Floats,
    Vector,
    fill,
    first,
    first_lanes,
    fma,
    splat,
    sum_across,
    where,
)


@record
class Gradients(NamedTuple):
    """Each has the axes (batch, length, heads, ...), but for that of the state."""

    q: Given
    k: Given
    v: Given
    beta: Given
    log_decay: Given  # In a scan, each step's share of the rates' gradient.
    state: Given
    skip: Given
    gate: Given


def run(host: Host, inputs: Inputs, dy: Tensor, dlast: Tensor, found: Gradients) -> None:
    """Fill the gradients."""
    (batch, length, heads, width), depth = dy.shape, inputs.k.shape[3]
    d = gradient_layout(at := layout(depth, width))
    states = (length // STEPS + 1) * at.keys * at.values
    _, spare, checkpoints, scratch = offsets(d.size, max(at.keys, at.values), states)
    threads = thread_count(batch * heads * (length + 1) * depth * (width + 16), host.threads)
    job = _Job(inputs, at, d, dy, dlast, found, spare, checkpoints)
    _kernel.run(job, tasks=batch * heads, threads=threads, scratch=scratch)


@record
class _Job(NamedTuple):
    inputs: Inputs
    at: Layout
    d: GradientLayout
    dy: View
    dlast: View
    found: Gradients
    spare: int  # Where one more row starts,
    checkpoints: int  # and the states.


@inline
def _checkpoint(job: _Job, scratch: Floats, chunk: int) -> Matrix:
    return values_at(scratch, job.at, job.checkpoints + chunk * job.at.keys * job.at.values)


@inline
def _dot(a: Floats, b: Floats, length: int) -> Vector:
    total = splat(0.0)
    for j in range(0, length, LANES):
        total += where(first_lanes(length - j), a[j] * b[j], splat(0.0))
    return sum_across(total)


@routine
def _write_key_gradients(
    job: _Job, scratch: Floats, t: int, item: int, step: int, head: int
) -> None:
    inputs, at, depth = job.inputs, job.at, job.inputs.k.length
    unit, numbers = scratch + job.spare, numbers_at(scratch, at)[t]
    for is_key in range(2):
        gradient = keys_at(scratch, at, job.d.k if is_key else job.d.q)[t]
        inverse = numbers[K_NORM if is_key else Q_NORM]
        if inputs.normalize:
            key_head = head // (inputs.v.size2 // inputs.k.size2)
            load_row(unit, inputs.k if is_key else inputs.q, item, step, key_head)
            for j in range(0, depth, LANES):
                unit[j] *= inverse
            along = _dot(gradient, unit, depth)
            for j in range(0, depth, LANES):
                gradient[j] -= unit[j] * along
        target, scale = (job.found.k, 1.0) if is_key else (job.found.q, inputs.scale)
        write_row(target, item, step, head, gradient, first(inverse * scale))


@routine
def _write_other_gradients(
    job: _Job, scratch: Floats, t: int, item: int, step: int, head: int, skip: float
) -> None:
    inputs, at, found, row = job.inputs, job.at, job.found, scratch + job.spare
    depth, width, is_scan = inputs.k.length, inputs.v.length, inputs.rates.storage
    v, du = values_at(scratch, at, at.v)[t], values_at(scratch, at, job.d.u)[t]
    dy, numbers = values_at(scratch, at, job.d.y)[t], numbers_at(scratch, at)[t]

    recalled, dbeta = values_at(scratch, at, at.recalled)[t], splat(0.0)
    for j in range(0, width, LANES):
        dbeta = fma(du[j], v[j] if is_scan else v[j] - recalled[j], dbeta)
        row[j] = fma(dy[j], splat(skip), du[j] * numbers[BETA])
    dbeta = sum_across(dbeta)
    write_row(found.v, item, step, head, row, 1.0)
    if inputs.skip.storage:
        row[0] = _dot(dy, v, width)
        write_row(found.skip, item, step, head, row, 1.0)
    if inputs.gate.storage:
        load_row(row, job.dy, item, step, head)
        gate, y = row_of(inputs.gate, item, step, head), values_at(scratch, at, at.y)[t]
        for j in range(0, width, LANES):
            row[j] *= fma(v[j], splat(skip), y[j]) * silu_and_slope(read(gate, j))[1]
        write_row(found.gate, item, step, head, row, 1.0)

    dlog = keys_at(scratch, at, job.d.log_decay)[t]
    if is_scan:
        load_log_decay(row, inputs, item, step, head)
        dbeta += _dot(dlog, row, depth)
    if not inputs.by_row:
        fill(row, depth, 1.0)
        dlog[0] = _dot(dlog, row, depth)
    write_row(found.log_decay, item, step, head, dlog, first(numbers[BETA]) if is_scan else 1.0)
    row[0] = dbeta * numbers[BETA_SLOPE]
    write_row(found.beta, item, step, head, row, 1.0)


@routine
def _load_cotangents(job: _Job, dy: Matrix, item: int, head: int, start: int, steps: int) -> None:
    """Load that of what the gate multiplies."""
    for t in range(steps):
        load_row(dy[t], job.dy, item, start + t, head)
        gate = row_of(job.inputs.gate, item, start + t, head)
        for j in range(0, job.inputs.gate.length, LANES):
            dy[t][j] *= silu_and_slope(read(gate, j))[0]


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    inputs, at, length = job.inputs, job.at, job.dy.size1
    item, head, chunks = task // job.dy.size2, task % job.dy.size2, (length + STEPS - 1) // STEPS
    load_element(scratch, inputs.skip, 0, 0, head)
    skip = first(scratch[0])

    load_state(_checkpoint(job, scratch, 0), at, inputs.state, task)
    for chunk in range(chunks - 1):
        state = _checkpoint(job, scratch, chunk)
        load_chunk(scratch, at, inputs, item, head, chunk * STEPS, STEPS)
        apply_decays(scratch, at, inputs, STEPS, False)
        find_writes(scratch, at, inputs, STEPS, state)
        pass_state(scratch, at, inputs, STEPS, _checkpoint(job, scratch, chunk + 1), state)

    dstate = values_at(scratch, at, at.state)
    load_state(dstate, at, job.dlast, task)
    for chunk in range(chunks - 1, -1, -1):
        start, state = chunk * STEPS, _checkpoint(job, scratch, chunk)
        steps = min(STEPS, length - start)
        load_chunk(scratch, at, inputs, item, head, start, steps)
        _load_cotangents(job, values_at(scratch, at, job.d.y), item, head, start, steps)
        apply_decays(scratch, at, inputs, steps, True)
        find_writes(scratch, at, inputs, steps, state)
        if inputs.gate.storage:
            find_outputs(scratch, at, inputs, steps, state)
        differentiate(scratch, at, job.d, inputs, steps, state)
        for t in range(steps):
            _write_key_gradients(job, scratch, t, item, start + t, head)
            _write_other_gradients(job, scratch, t, item, start + t, head, skip)
    depth = inputs.k.length
    store_block(job.found.state, task * depth, depth, 0, job.dy.length, dstate)
