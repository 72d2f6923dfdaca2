"""Division of a list of gradients by the loss scale, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, data_address, empty, empty_each
from opspec_cpu.host import Host
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.lists import Lists, Table, member, piece
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import read, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import STREAMING_SIZE
from opspec_cpu.simd.vector import Floats, floats_at, larger_magnitude, splat


def unscale_gradients(
    host: Host, grads: Sequence[Array], scale: float | Array
) -> tuple[tuple[Array, ...], Array]:
    """Return the gradients over `scale`, in float32, and whether any is not finite."""
    unscaled = empty_each([grad.shape for grad in grads], np.float32)
    dense = [np.asarray(grad, order="C") for grad in grads]
    table = Table(host, [dense, unscaled], cycles=0.6)
    peaks, found_inf = np.empty((table.tasks, LANES), np.float32), empty((), np.bool_)
    table.run(
        _kernel, _Job(table.lists, data_address(peaks), float(scale), table.size >= STREAMING_SIZE)
    )
    found_inf[...] = not np.isfinite(peaks).all()
    return tuple(unscaled), found_inf


@record
class _Job(NamedTuple):
    lists: Lists
    peaks: int  # The address of one vector for each task.
    scale: float
    streaming: bool


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    peak = splat(0.0)
    for index in range(job.lists.members):
        begin, end = piece(job.lists, task, index)
        if begin >= end:
            continue
        grads, unscaled = member(job.lists, 0, index), member(job.lists, 1, index)
        for j in range(begin, end, LANES):
            grad = read(grads, j)
            peak = larger_magnitude(peak, grad)
            write_result(unscaled, j, grad / job.scale, job.streaming)
    floats_at(job.peaks)[task * LANES] = peak
    store_fence()
