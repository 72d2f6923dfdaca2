"""Checks on runs: that two agree, and invariants of one, since two runs can be wrong alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from opspec._training.engine import Training
from opspec_conformance._results import Finding, Rule
from opspec_conformance._runs.comparison import Tolerance, compare_runs
from opspec_conformance._runs.record import Run


class Check(NamedTuple):
    finding: Finding | None
    error_ratio: float = 0.0


def agree(what: str, got: Run, expected: Run, close: Tolerance = 0.0, **rest: Tolerance) -> Check:
    """`close` is both `rtol` and `atol`. With no tolerance at all, the runs must be equal."""
    comparison = compare_runs(got, expected, **{"rtol": close, "atol": close, **rest})
    if (finding := comparison._finding) is not None:
        finding = replace(finding, message=f"{what}: {finding.message}")
    return Check(finding, comparison.share)


def require(holds: object, message: str) -> Check:
    return Check(None if holds else Finding(Rule.INVARIANT, message))


def run_of(steps: Mapping[int, Mapping[str, Any]]) -> Run:
    run = Run()
    for step, tensors in steps.items():
        run.record(step, tensors)
    return run


def only(run: Run, *patterns: str, without: Sequence[str] = ()) -> Run:
    """The tensors whose names match."""

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    names = {name for tensors in run.values() for name in tensors}
    kept = {name for name in names if matches(name, patterns) and not matches(name, without)}
    return run_of({step: {n: x for n, x in run[step].items() if n in kept} for step in run})


def weights_change(who: str, training: Training, run: Run) -> Check:
    last = run[max(run)]
    if broken := [name for name in training.weights if not np.isfinite(last[name]).all()]:
        return require(False, f"{who} ends with {broken[0]} not finite")
    matrices = {name: first for name, first in training.weights.items() if first.ndim == 2}
    still = [n for n, first in matrices.items() if np.allclose(last[n], first, rtol=1e-3, atol=0)]
    return require(len(still) < len(matrices), f"{who} has not changed its weights")


def overflow_is_skipped(who: str, training: Training, run: Run, overflow: int) -> Iterator[Check]:
    """The step `overflow`, and no other, changes nothing but the loss scale."""
    state = only(run, "[0-9]*")  # The names of a layer's tensors start with its index.
    before, after = (run_of({overflow: state[step]}) for step in (overflow - 1, overflow))
    yield agree(f"{who} against the state before its overflow", after, before)

    rule = training.loss_scaling
    assert rule is not None
    scale, good, scales = rule.initial_scale, 0, {}
    for step in run:
        good = 0 if step == overflow else good + 1
        if step == overflow:
            scale *= rule.backoff_factor
        elif good % rule.growth_interval == 0:
            scale *= rule.growth_factor
        scales[step] = {"loss_scale": scale}
    yield agree(f"{who} against the rule of loss scaling", only(run, "loss_scale"), run_of(scales))


def fp8_scales_move(who: str, run: Run) -> Iterator[Check]:
    """The fp8 scales must move after the first step, as the data's magnitude changes."""
    scales = only(run, "*fp8_scale")
    first = scales[min(scales)]
    yield require(first, f"{who} has no fp8 scales")
    for name in first:
        moved = np.any([tensors[name] != first[name] for tensors in scales.values()], axis=0)
        for part, has_moved in zip(("input", "weight", "gradient"), moved, strict=True):
            if part != "weight":  # A weight's largest value may well stand still.
                yield require(
                    has_moved, f"{who} has a stale amax: {name} of the {part} never moves"
                )
