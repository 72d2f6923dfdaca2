"""Cross entropy. Each pass reads the logits from memory once, and none stores a softmax."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host
from opspec_cpu.simd.functions import exp
from opspec_cpu.simd.grid import grids, position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.memory import float_at, integer_at, set_float_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    View,
    address_of,
    first_streamable,
    part,
    prefetch,
    read,
    row_of,
    store_fence,
    write,
    write_result,
)
from opspec_cpu.simd.target import LANES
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
    logits: Array,
    labels: Array,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Array:
    """Return each row's loss, their sum or their mean."""
    labels = labels.astype(np.int64, copy=False)
    losses = empty(labels.shape, np.float32)
    _run(host, logits, labels, losses, None, ignore_index, label_smoothing)
    result = empty(labels.shape if reduction == "none" else (), logits.dtype)
    with np.errstate(all="ignore"):
        total = losses if reduction == "none" else losses.sum(dtype=np.float64)
        result[...] = total / _divisor(labels, ignore_index, reduction)
    return result


def cross_entropy_backward(
    host: Host,
    dloss: Array,
    loss: None,
    logits: Array,
    labels: Array,
    *,
    needs: Collection[str],
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> dict[str, Array]:
    """Return the gradient of `logits`."""
    labels = labels.astype(np.int64, copy=False)
    dlogits = empty(logits.shape, logits.dtype)
    drows = np.asarray(dloss.astype(np.float32) / _divisor(labels, ignore_index, reduction))
    _run(host, logits, labels, drows, dlogits, ignore_index, label_smoothing)
    return {"logits": dlogits}


def _divisor(labels: Array, ignore_index: int, reduction: str) -> int:
    return max(int(np.count_nonzero(labels != ignore_index)), 1) if reduction == "mean" else 1


def _run(
    host: Host,
    logits: Array,
    labels: Array,
    per_row: Array,
    dlogits: Array | None,
    ignore_index: int,
    smoothing: float,
) -> None:
    arrays = [dlogits, logits, labels[..., None], per_row[..., None]]
    for _, views in grids(arrays, logits.shape, range(logits.ndim)):
        _kernel.run(host.threads, *views, ignore_index, smoothing)


@record
class _Job(NamedTuple):
    tiling: Tiling
    dlogits: View  # Absent in the forward pass.
    logits: View
    labels: View
    per_row: View  # The losses that the forward pass writes, or their cotangents.
    ignore_index: int
    smoothing: float


@tiled(1.2, whole_rows=True, scratch_rows=1)
def _kernel(job: _Job, task: int, scores: Floats) -> None:
    begin, end, _, classes = tile(job.tiling, task)
    confidence, streaming = 1 - job.smoothing, job.tiling.streaming_rows
    for row in range(begin, end):
        a, b, c = position(job.tiling.grid, row)
        logits, dlogits = row_of(job.logits, a, b, c), row_of(job.dlogits, a, b, c)
        label, per_row = (
            integer_at(address_of(job.labels, a, b, c)),
            address_of(job.per_row, a, b, c),
        )

        if label == job.ignore_index or label < 0 or label >= classes:
            if job.dlogits.storage:
                for j in range(0, classes, LANES):
                    write(dlogits, j, splat(0.0))
            else:
                set_float_at(per_row, 0.0 if label == job.ignore_index else math.nan)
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
            drow = splat(float_at(per_row))
            scale, uniform = drow / total, drow * job.smoothing / classes
            head = first_streamable(dlogits) if streaming else 0
            for j in range(0, head, LANES):
                write(part(dlogits, 0, head), j, scores[j] * scale - uniform)
            for j in range(head, classes, LANES):
                write_result(dlogits, j, scores[j] * scale - uniform, streaming)
        else:
            set_float_at(per_row, math.log(first(total)) - first(target))
    store_fence()
