"""Small training runs with opspec's layers, for the scenarios that run them in two ways."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opspec import DelayedScaling, LossScaling
from opspec._training.engine import Training
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios import _checks, _models
from opspec_conformance.scenarios._checks import Check, agree, only
from opspec_conformance.scenarios._models import linear, normal
from opspec_conformance.scenarios._scenario import Variant
from opspec_conformance.scenarios._script import Script, stepwise

MAGNITUDES = (1.0, 3.0, 0.5, 0.25, 0.25, 0.25)
"""The size of each step's data in fp8. Step 2 saturates, and a history of 3 then forgets it."""

CHOICES: list[dict[str, Any]] = [
    {"model": "transformer"},
    {"model": "perceptron", "overflow": True},
    {"model": "attention", "fp8": True},
]

_OVERFLOW_STEP = 3
_ATTENTION = {"name": "multi_head", "width": 16, "heads": 2, "causal": True}
_COMPOSITIONAL = {"name": "compositional", "width": 16, "heads": 2, "scorer": "qk"}
_LAYERS: dict[str, list[dict[str, Any]]] = {
    "perceptron": [linear(16, 32), {"name": "relu"}, linear(32, 16)],
    "attention": [_ATTENTION],
    "transformer": [_ATTENTION | {"input_norm": True}, {"name": "sigmoid"}, _COMPOSITIONAL],
}


def recipe(variant: Variant) -> tuple[Training, Script]:
    """Six steps of the variant's "model", with fp8 or a loss overflow if the variant has one."""
    rng = variant.generator()
    layers = _LAYERS[variant["model"]]
    training = Training(
        layers=layers,
        weights=_models.unit_scale_weights(rng, layers),
        metrics={"loss": _models.squared_error},
        optimizer="sgd" if variant["fp8"] else "fused_adamw",
        # A key's bias has only rounding for a gradient, which a small eps would magnify.
        optimizer_options={} if variant["fp8"] else {"betas": _models.BETAS, "eps": 1e-3},
        loss_scaling=LossScaling(growth_interval=2) if variant["overflow"] else None,
        fp8=DelayedScaling(history=3) if variant["fp8"] else None,
    )
    shape = (16, 16, 16)
    batches = [(normal(rng, *shape), normal(rng, *shape)) for _ in MAGNITUDES]
    if variant["fp8"]:
        for (inputs, targets), magnitude in zip(batches, MAGNITUDES, strict=True):
            # The last example is the largest by far, and only one replica sees it.
            for array in (inputs, targets):
                array *= magnitude
                array[-1] *= 2
    if variant["overflow"]:
        batches[_OVERFLOW_STEP - 1][1][-1, -1, -1] = np.float32(3e38)
    return training, stepwise(batches, 0.01)


def compare(training: Training, who: str, run: Run, other: str, expected: Run) -> Iterator[Check]:
    """Check two runs of one recipe against each other, and the invariants of the first."""
    what = f"{who} against {other}"
    if training.fp8:
        # Where a rounding to fp8 falls the other way, that element moves by up to a quarter.
        amaxes = ("*fp8_scale", "*fp8_history")
        yield agree(what, only(run, *amaxes), only(expected, *amaxes), rtol=0.05)
        ours, theirs = (only(each, "*", without=amaxes) for each in (run, expected))
        yield agree(what, ours, theirs, rms=2e-3)
        yield from _checks.fp8_scales_move(who, run)
    else:
        yield agree(what, run, expected, rtol=1e-5, atol={"*.exp_avg_sq": 1e-10, "*": 1e-6})
    if training.loss_scaling:
        yield from _checks.overflow_is_skipped(who, training, run, _OVERFLOW_STEP)
    yield _checks.weights_change(who, training, run)
