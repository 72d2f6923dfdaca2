"""What one run must show by itself, since two runs can be wrong alike."""

from collections.abc import Iterator

import numpy as np

from opspec._training.engine import Training
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._scenario import Check, agree, only, require, run_of

_STATE = "[0-9]*"
"""Whatever belongs to a layer."""


def learns(who: str, training: Training, run: Run) -> Check:
    last = run[max(run)]
    if broken := [name for name in training.weights if not np.isfinite(last[name]).all()]:
        return require(False, f"{who} ends with {broken[0]} not finite")
    matrices = {name: first for name, first in training.weights.items() if first.ndim == 2}
    still = [n for n, first in matrices.items() if np.allclose(last[n], first, rtol=1e-3, atol=0)]
    return require(len(still) < len(matrices), f"{who} has not changed its weights")


def skips(who: str, training: Training, run: Run, overflow: int) -> Iterator[Check]:
    """The step `overflow`, and no other, changes nothing but the loss scale."""
    state = only(run, _STATE)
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


def rescales(who: str, run: Run) -> Iterator[Check]:
    """For data whose magnitude changes: no fp8 scale stays where the first step has put it."""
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
