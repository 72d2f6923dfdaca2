"""A fused AdamW step must equal the framework's own steps, a tensor at a time.

The model, the data and the losses' tolerance are those of Paddle's test of its `fuse_adamw` pass.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from opspec import LossScaling
from opspec._training.engine import Training
from opspec_conformance._runs.record import Run, Tensors
from opspec_conformance.scenarios import _checks, _models
from opspec_conformance.scenarios._checks import Check, agree, only, require, run_of
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant
from opspec_conformance.scenarios._script import Script, WatchUpdate, stepwise

_STEPS, _RATE, _OVERFLOW_STEP = 5, 1e-3, 3
# Some frameworks take 1 - beta2**t in float32, which moves an update by up to 2e-5 of itself. The
# weights are far larger than their updates, so that they still show one step's decay of 1e-5.
_RMS = {"loss": 0, "*.weight": 5e-6, "*.weight.master_param": 5e-6, "*": 1e-4}
_FLOAT16_NEIGHBOURS = 2.0**-9, 2.0**-23  # As rtol and atol.
_COUNTERS = ("adamw_calls", "update_operators")


async def checks(variant: Variant, config: RunConfig) -> list[Check]:
    """The seed is fixed, since float32 powers of beta use up most of the losses' tolerance."""
    rng, is_mixed = np.random.default_rng(0), variant.dtype != "float32"
    layers, weights = _models.perceptron(rng, (30, 50, 50, 50, 20), None)
    scaling = LossScaling(initial_scale=128 if is_mixed else 2.0**15, growth_interval=1000)
    if variant["overflow"]:
        scaling = replace(scaling, growth_interval=2)
    training = Training(
        layers=layers,
        weights={name: w.astype(variant.dtype).astype(np.float32) for name, w in weights.items()},
        metrics={"loss": _models.weighted_output},
        optimizer="adamw",
        optimizer_options={"betas": _models.BETAS, "eps": 1e-8, "weight_decay": 0.01},
        dtype=variant.dtype,
        parameter_dtype=variant.dtype,
        loss_scaling=scaling if is_mixed or variant["overflow"] else None,
        mode="program" if variant["fusion"] == "pass" else "eager",
    )
    batches = [
        (_models.uniform(rng, 10, 30).astype(variant.dtype), np.ones((10, 20), np.float32))
        for _ in range(_STEPS + 1)
    ]
    if variant["overflow"]:
        batches[_OVERFLOW_STEP - 1][1][-1, -1] = 1e7 if is_mixed else 1e37
    script: Script = [*stepwise(batches[:-1], _RATE), WatchUpdate(batches[-1], _RATE)]
    fused = await config.run(replace(training, optimizer="fused_adamw"), script)
    unfused = await config.run(training, script)

    found = list(_equal_steps(training, fused, unfused, variant["overflow"]))
    found += _fusion(training, fused[_STEPS + 1], unfused[_STEPS + 1])
    found.append(_checks.weights_change("the fused run", training, fused))
    if variant["overflow"]:
        found += _checks.overflow_is_skipped("the fused run", training, fused, _OVERFLOW_STEP)
    return found


def _equal_steps(training: Training, fused: Run, unfused: Run, overflows: bool) -> Iterator[Check]:
    """Compare tightly, until master weights that agree round to different 16-bit neighbours."""
    what, is_mixed, weights_differ = "fused against unfused", training.dtype != "float32", False
    fused, unfused = (only(run, "*", without=_COUNTERS) for run in (fused, unfused))
    for step in fused:
        # The loss that overflows is one output, however near to zero, times a huge number.
        left_out = ["loss"] if overflows and step == _OVERFLOW_STEP else []
        ours, theirs = (
            only(run_of({step: r[step]}), "*", without=left_out) for r in (fused, unfused)
        )
        if weights_differ:
            check = agree(what, ours, theirs, {"loss": 1e-4, "*": 0}, rms=1e-2)
        else:
            rtol, atol = (
                {"loss": 1e-6, **dict.fromkeys(training.weights, unit * is_mixed), "*": 0}
                for unit in _FLOAT16_NEIGHBOURS
            )
            check = agree(what, ours, theirs, rtol=rtol, atol=atol, rms=_RMS)
        yield check
        if check.finding:
            return
        differ = (fused[step][name] != unfused[step][name] for name in training.weights)
        weights_differ |= is_mixed and any(elements.any() for elements in differ)


def _fusion(training: Training, fused: Tensors, unfused: Tensors) -> Iterator[Check]:
    count = len(training.weights)
    if training.mode == "program":
        found = [int(side["update_operators"]) for side in (unfused, fused)]
        problem = f"the pass turns {found[0]} updates into {found[1]}, expected {count} into 1"
        yield require(found == [count, 1], problem)
        return
    calls = fused["adamw_calls"].tolist()
    problem = f"expected one call of adamw, on {count} tensors; got calls on {calls}"
    yield require(calls == [count], problem)
    yield require(not unfused["adamw_calls"].size, "the unfused run calls opspec's adamw too")


SCENARIO = Scenario(
    "fused-adamw",
    "The fused AdamW, against the framework's own, a tensor at a time.",
    [
        {"dtype": dtype, "fusion": fusion, "overflow": overflow}
        for fusion, dtype, overflow in product(
            ("optimizer", "pass"), ("float32", "float16"), (False, True)
        )
    ],
    checks,
)
