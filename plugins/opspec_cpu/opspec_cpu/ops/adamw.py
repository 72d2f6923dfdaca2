"""One AdamW step on lists of arrays, in place and in one launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, data_address, memory_order
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.lists import Lists, Table, member, piece
from opspec_cpu.simd.memory import float_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import read, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, fma, splat, sqrt

_GRADS, _EXP_AVGS, _EXP_AVG_SQS, _PARAMS, _MASTER_PARAMS = range(5)


def adamw(
    host: Host,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    step: Tensor,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float | tuple[float, ...],
    master_params: Sequence[Tensor] | None,
    skip: Tensor | None,
) -> None:
    """Update the parameters, the moments and `step`, unless `skip` is true."""
    if skip is not None and skip:
        return
    lists = [
        list(arrays) for arrays in (grads, exp_avgs, exp_avg_sqs, params, master_params) if arrays
    ]
    table, copies = Table(host, lists, cycles=2), []
    if table.uneven:
        copies = _make_dense(host, lists, table.uneven)
        table = Table(host, lists, cycles=2)
    lr, kept = float(lr), np.empty(len(params), np.float32)
    kept[...] = 1 - lr * np.asarray(weight_decay)
    count = host.to_numpy(step)
    first, second = (1 - beta ** (int(count) + 1) for beta in betas)
    job = _Job(
        table.lists,
        _PARAMS if master_params is None else _MASTER_PARAMS,
        data_address(kept),
        _Average(betas[0], 1 - betas[0]),
        _Average(betas[1], 1 - betas[1]),
        step_size=lr / first,
        correction=1 / math.sqrt(second),
        eps=eps,
    )
    table.run(_kernel, job)
    for original, copy in copies:
        original[...] = copy
    count += 1
    host.mark_written([*params, *exp_avgs, *exp_avg_sqs, *(master_params or ()), step])


def _make_dense(
    host: Host, lists: list[list[Tensor]], indices: list[int]
) -> list[tuple[Array, Array]]:
    """Make these members contiguous. Return the updated arrays that took a copy, each with it."""
    copies = []
    for index in indices:
        # Channels-last weights then need no copy.
        order = memory_order(host.to_numpy(lists[_PARAMS][index]))
        for which, arrays in enumerate(lists):
            original = host.to_numpy(arrays[index]).transpose(order)
            arrays[index] = np.ascontiguousarray(original)
            if which != _GRADS and not original.flags.c_contiguous:
                copies.append((original, arrays[index]))
    return copies


@record
class _Average(NamedTuple):
    old: float
    new: float


@record
class _Job(NamedTuple):
    lists: Lists
    exact: int  # The list that holds the parameters' values.
    kept: int  # The address of what the weight decay leaves of each parameter.
    first: _Average
    second: _Average
    step_size: float
    correction: float
    eps: float


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    for index in range(job.lists.members):
        begin, end = piece(job.lists, task, index)
        if begin >= end:
            continue
        grads, kept = member(job.lists, _GRADS, index), float_at(job.kept + 4 * index)
        ms, vs = member(job.lists, _EXP_AVGS, index), member(job.lists, _EXP_AVG_SQS, index)
        params, exact = member(job.lists, _PARAMS, index), member(job.lists, job.exact, index)
        for j in range(begin, end, LANES):
            g = read(grads, j)
            m = fma(read(ms, j), splat(job.first.old), g * job.first.new)
            v = fma(read(vs, j), splat(job.second.old), g * g * job.second.new)
            p = read(exact, j) * kept - m * job.step_size / (sqrt(v) * job.correction + job.eps)
            write(ms, j, m)
            write(vs, j, v)
            write(params, j, p)
            if job.exact != _PARAMS:
                write(exact, j, p)
