"""Cross entropy. Each pass reads the logits from memory once, and none stores a softmax."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.functions import exp
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.memory import float_at, integer_at, set_integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    View,
    address_of,
    first_streamable,
    part,
    prefetch,
    read,
    read_one,
    row_of,
    store_fence,
    write,
    write_one,
    write_result,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import REFUSED, RESULT, TASKS, finishes_last, frame_of
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import (
    Floats,
    first,
    first_lanes,
    larger,
    max_across,
    splat,
    sum_across,
    where,
)


def cross_entropy(
    host: Host,
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    """Return each row's loss, their sum or their mean."""
    if reduction == "none":
        result = losses = host.empty(logits, labels.shape)
        total = None
    else:
        result = total = host.empty(logits, ())
        losses = np.empty(labels.shape, np.float32)
    if isinstance(labels, np.ndarray):
        logits, labels, losses = _for_the_kernel(logits, labels, losses)
    form = ignore_index, label_smoothing, reduction == "mean", host.checks_values
    if _kernel.run(host.threads, None, logits, labels, losses, total, *form) == REFUSED:
        raise ValueError("a label is out of range")
    return result


def cross_entropy_backward(
    host: Host,
    dloss: Tensor,
    loss: None,
    logits: Tensor,
    labels: Tensor,
    *,
    needs: Collection[str],
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> dict[str, Tensor]:
    """Return the gradient of `logits`."""
    target = dlogits = host.empty(logits, logits.shape)
    if isinstance(labels, np.ndarray):
        logits, labels, dloss = _for_the_kernel(logits, labels, dloss)
        target = dlogits.reshape(logits.shape)
    form = ignore_index, label_smoothing, reduction == "mean", host.checks_values
    if _kernel.run(host.threads, target, logits, labels, dloss, None, *form) == REFUSED:
        raise ValueError("a label is out of range")
    return {"logits": dlogits}


def _for_the_kernel(logits: Array, labels: Array, per_row: Array) -> tuple[Array, Array, Array]:
    """Return them with int64 labels, and at most four axes. Another host's already have both."""
    labels = labels.astype(np.int64, copy=False)
    if logits.ndim <= 4:
        return logits, labels, per_row
    rows = math.prod(labels.shape[:-2]), *labels.shape[-2:]
    per_row = per_row.reshape(rows) if per_row.ndim else per_row
    return logits.reshape(*rows, logits.shape[-1]), labels.reshape(rows), per_row


@record
class _Job(NamedTuple):
    tiling: Tiling
    dlogits: View  # Absent in the forward pass.
    logits: View
    labels: View
    per_row: View  # The losses that the forward pass writes, or their cotangents.
    total: View  # Their sum or their mean, if the forward pass is to reduce them.
    ignore_index: int
    smoothing: float
    is_mean: bool
    checks_labels: bool


@inline
def _label(labels: View, a: int, b: int, c: int) -> int:
    return integer_at(address_of(labels, 0, a, b) + c * labels.step)


def _prepare(job: _Job, frame: int) -> None:
    """Leave in `RESULT` what the tasks divide by. A stray label leaves `REFUSED` and no task."""
    labels, counted, strays = job.labels, 0, 0
    for a in range(labels.size1):
        for b in range(labels.size2):
            for c in range(labels.length):
                label = _label(labels, a, b, c)
                if label != job.ignore_index:
                    counted += 1
                    strays += label < 0 or label >= job.logits.length
    set_integer_at(frame + RESULT, max(counted, 1) if job.is_mean else 1)
    if strays and job.checks_labels:
        set_integer_at(frame + RESULT, REFUSED)
        set_integer_at(frame + TASKS, 0)
    if job.total.storage:  # With no rows, no task runs.
        write_one(row_of(job.total, 0, 0, 0), 0, splat(0.0))


@inline
def _sum(losses: View) -> float:
    total = 0.0  # In float64.
    for a in range(losses.size1):
        for b in range(losses.size2):
            for c in range(losses.length):
                total += float_at(address_of(losses, 0, a, b) + 4 * c)
    return total


@tiled(1.2, whole_rows=True, scratch_rows=1, planner=_prepare)
def _kernel(job: _Job, task: int, scores: Floats) -> None:
    begin, end, _, classes = tile(job.tiling, task)
    divisor = integer_at(frame_of(job) + RESULT)
    confidence, streaming = 1 - job.smoothing, job.tiling.streaming_rows
    for row in range(begin, end):
        a, b, c = position(job.tiling.grid, row)
        logits, dlogits = row_of(job.logits, a, b, c), row_of(job.dlogits, a, b, c)
        label, per_row = _label(job.labels, a, b, c), row_of(job.per_row, 0, a, b)

        if label == job.ignore_index or label < 0 or label >= classes:
            if job.dlogits.storage:
                for j in range(0, classes, LANES):
                    write(dlogits, j, splat(0.0))
            else:
                write_one(per_row, c, splat(0.0 if label == job.ignore_index else math.nan))
            continue

        peak = splat(-math.inf)
        for j in range(0, classes, LANES):
            score = read(logits, j)
            if classes - j < LANES:
                score = where(first_lanes(classes - j), score, splat(-math.inf))
            scores[j] = score
            peak = larger(score, peak)  # This skips a NaN, but the total will not.

        shift, next_logits = max_across(peak), row_of(job.logits, a, b, c + 1)
        target = scores[label] - shift
        if job.smoothing > 0 and not job.dlogits.storage:
            spread = splat(0.0)
            for j in range(0, classes, LANES):
                spread += where(first_lanes(classes - j), scores[j] - shift, splat(0.0))
            target = target * confidence + sum_across(spread) / classes * job.smoothing

        total = splat(0.0)
        for j in range(0, classes, LANES):
            prefetch(next_logits, j)
            power = scores[j] = exp(scores[j] - shift)
            total += power
        total = sum_across(total)

        if job.dlogits.storage:
            scores[label] -= where(first_lanes(1), total * confidence, splat(0.0))
            drow = read_one(per_row, c) / divisor
            scale, uniform = drow / total, drow * job.smoothing / classes
            head = first_streamable(dlogits) if streaming else 0
            for j in range(0, head, LANES):
                write(part(dlogits, 0, head), j, scores[j] * scale - uniform)
            for j in range(head, classes, LANES):
                write_result(dlogits, j, scores[j] * scale - uniform, streaming)
        else:
            write_one(per_row, c, splat(math.log(first(total))) - target)
    store_fence()
    if job.total.storage and finishes_last(frame_of(job)):
        write_one(row_of(job.total, 0, 0, 0), 0, splat(_sum(job.per_row) / divisor))
