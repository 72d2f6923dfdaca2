"""The forward pass. A task takes one head of one sequence from its first step to its last."""

from typing import NamedTuple

from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.recurrences.buffers import STEPS, Layout, layout, values_at
from opspec_cpu.ops.recurrences.chunk import apply_decays, find_outputs, find_writes, pass_state
from opspec_cpu.ops.recurrences.loading import Inputs, load_chunk, load_element, load_state
from opspec_cpu.simd.activations import silu_and_slope
from opspec_cpu.simd.copies import store_block
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import thread_count
from opspec_cpu.simd.vector import Floats, fma


def run(host: Host, inputs: Inputs, y: Tensor, last: Tensor) -> None:
    """Fill `y` and the last state."""
    (batch, heads, depth, width), length = last.shape, y.shape[1]
    threads = thread_count(batch * heads * (length + 4) * depth * (width // 4 + 4), host.threads)
    at = layout(depth, width)
    _kernel.run(_Job(inputs, at, y, last), tasks=batch * heads, threads=threads, scratch=at.size)


@record
class _Job(NamedTuple):
    inputs: Inputs
    at: Layout
    y: View
    last: View


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    inputs, at, length, width = job.inputs, job.at, job.y.size1, job.y.length
    item, head, depth = task // job.y.size2, task % job.y.size2, inputs.k.length
    state, ys = values_at(scratch, at, at.state), values_at(scratch, at, at.y)
    load_state(state, at, inputs.state, task)
    load_element(scratch, inputs.skip, 0, 0, head)
    skip = scratch[0]
    for start in range(0, length, STEPS):
        steps = min(STEPS, length - start)
        load_chunk(scratch, at, inputs, item, head, start, steps)
        apply_decays(scratch, at, inputs, steps, True)
        find_writes(scratch, at, inputs, steps, state)
        find_outputs(scratch, at, inputs, steps, state)
        pass_state(scratch, at, inputs, steps, state, state)
        for t in range(steps):
            y, gate = (
                row_of(job.y, item, start + t, head),
                row_of(inputs.gate, item, start + t, head),
            )
            for j in range(0, width, LANES):
                value = ys[t][j]
                if inputs.skip.storage:
                    value = fma(skip, values_at(scratch, at, at.v)[t][j], value)
                if inputs.gate.storage:
                    value *= silu_and_slope(read(gate, j))[0]
                write(y, j, value)
    store_block(job.last, task * depth, depth, 0, width, state)
