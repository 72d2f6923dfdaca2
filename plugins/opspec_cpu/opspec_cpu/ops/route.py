"""The choice of experts, a token at a time. The backward pass makes the same choice again."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.activations import logistic
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import widen_row
from opspec_cpu.simd.functions import exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.memory import integer_at, set_integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Row, View, address_of, read, read_one, row_of, write, write_one
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import (
    Floats,
    every,
    fill,
    first,
    first_lanes,
    larger,
    max_across,
    padded,
    set_one,
    splat,
    splat_at,
    sum_across,
    where,
)

_TAKEN = math.nan  # In place of a merit. Unlike -inf, it is never the largest.


def route(host: Host, logits: Tensor, *, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    weights, experts = host.empty(logits, shape), host.empty(host.int64, shape)
    _kernel.run(host.threads, logits, None, weights, experts, *_form(**options))
    return weights, experts


def route_backward(
    host: Host,
    cotangents: tuple[Tensor, None],
    results: None,
    logits: Tensor,
    *,
    needs: Collection[str],
    k: int,
    **options: Any,
) -> dict[str, Tensor]:
    dweights = cotangents[0]
    dlogits, experts = host.empty(logits, logits.shape), host.empty(host.int64, dweights.shape)
    _kernel.run(host.threads, logits, dlogits, dweights, experts, *_form(**options))
    return {"logits": dlogits}


def _form(
    bias: Tensor | None, score: str, groups: int, keep_groups: int, normalize: bool, scale: float
) -> tuple[Any, ...]:
    return bias, score == "sigmoid", groups, keep_groups, normalize, scale


@record
class _Job(NamedTuple):
    tiling: Tiling
    logits: View
    dlogits: View  # Absent in the forward pass.
    weights: View  # What the forward pass writes, or their cotangents.
    experts: View
    bias: View
    is_sigmoid: bool
    groups: int
    keep_groups: int
    normalize: bool
    scale: float


@inline
def _set_probabilities(p: Floats, logits: Row, count: int, is_sigmoid: bool) -> None:
    peak = splat(-math.inf)
    for j in range(0, count, LANES):
        logit = where(first_lanes(count - j), read(logits, j), splat(-math.inf))
        p[j], peak = logistic(logit) if is_sigmoid else logit, larger(logit, peak)
    if is_sigmoid:
        return
    shift, total = shift_for(max_across(peak)), splat(0.0)
    for j in range(0, count, LANES):
        p[j] = power = exp(p[j] - shift)
        total += power
    factor = reciprocal_or_zero(sum_across(total))
    for j in range(0, count, LANES):
        p[j] *= factor


@routine
def _take_best(merits: Floats, count: int) -> int:
    """Mark the first of the largest as taken, and return its index. The padding is taken."""
    peak = splat(-math.inf)
    for j in range(0, count, LANES):
        peak = larger(merits[j], peak)
    peak = max_across(peak)
    for j in range(0, count, LANES):
        if not every(where(merits[j] == peak, splat(1.0), splat(0.0)) == 0.0):
            index = j
            while not every(splat_at(merits, index) == peak):
                index += 1
            set_one(merits, index, splat(_TAKEN))
            return index
    return 0  # A bias of NaN has left nothing.


@inline
def _exclude_groups(merits: Floats, ratings: Floats, count: int, groups: int, kept: int) -> None:
    size = count // groups
    fill(ratings, groups, _TAKEN)
    for group in range(groups):
        best = second = splat(-math.inf)
        for index in range(group * size, (group + 1) * size):
            merit = splat_at(merits, index)
            best, second = larger(merit, best), where(merit > best, best, larger(merit, second))
        set_one(ratings, group, best + second)
    for _ in range(kept):
        _take_best(ratings, groups)
    for group in range(groups):
        if not math.isnan(first(splat_at(ratings, group))):
            for index in range(group * size, (group + 1) * size):
                set_one(merits, index, splat(_TAKEN))


@inline
def _write_gradient(job: _Job, token: int, p: Floats, dp: Floats, total: float) -> None:
    count, chosen = job.logits.length, address_of(job.experts, 0, 0, token)
    dweights, dlogits = row_of(job.weights, 0, 0, token), row_of(job.dlogits, 0, 0, token)
    products = 0.0  # In float64, since there may be many.
    for slot in range(job.experts.length):
        share = splat_at(p, integer_at(chosen + 8 * slot)) / total
        products += first(read_one(dweights, slot) * job.scale * share)
    mean = splat(products if job.normalize else 0.0)
    common = splat(0.0 if job.normalize or job.is_sigmoid else products)
    fill(dp, count, 0.0)
    for slot in range(job.experts.length):
        set_one(dp, integer_at(chosen + 8 * slot), read_one(dweights, slot) * job.scale - mean)
    for j in range(0, count, LANES):
        gradient = p[j] * (dp[j] - common) / total
        write(dlogits, j, gradient * (splat(1.0) - p[j]) if job.is_sigmoid else gradient)


@tiled(4, whole_rows=True, scratch_rows=4)
def _kernel(job: _Job, task: int, bias: Floats) -> None:
    begin, end, _, count = tile(job.tiling, task)
    pitch = padded(count) + LANES
    p, merits, spare = bias + pitch, bias + 2 * pitch, bias + 3 * pitch
    widen_row(bias, job.bias, count, 0.0, 0.0)
    for token in range(begin, end):
        _set_probabilities(p, row_of(job.logits, 0, 0, token), count, job.is_sigmoid)
        for j in range(0, count, LANES):
            merit = where(p[j] == p[j], p[j] + bias[j], splat(math.inf))
            merits[j] = where(first_lanes(count - j), merit, splat(_TAKEN))
        if job.keep_groups < job.groups:
            _exclude_groups(merits, spare, count, job.groups, job.keep_groups)

        chosen, total = address_of(job.experts, 0, 0, token), 0.0
        for slot in range(job.experts.length):
            expert = _take_best(merits, count)
            set_integer_at(chosen + 8 * slot, expert)
            total += first(splat_at(p, expert))
        total = total if job.normalize and total != 0 else 1.0
        if job.dlogits.storage:
            _write_gradient(job, token, p, spare, total)
            continue
        for slot in range(job.experts.length):
            weight = splat_at(p, integer_at(chosen + 8 * slot)) / total * job.scale
            write_one(row_of(job.weights, 0, 0, token), slot, weight)
