"""Replicas must train as one device does, and stay equal to one another.

The first six cases are those of the correctness tests of Keras 2's distribution strategies.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._training.engine import Batch, Training
from opspec_conformance.scenarios import _checks, _models, _recipes
from opspec_conformance.scenarios._checks import Check, agree, only, run_of
from opspec_conformance.scenarios._models import batched, linear
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant
from opspec_conformance.scenarios._script import Call, Evaluate, Fit, Script

_BATCH, _RATE, _CLOSE = 64, 0.05, 4e-5
_FULL_BATCHES, _SHORT_BATCHES, _REMAINDER = 156, 12, 16
_VALIDATION_BATCHES = 5
_ACCURACIES = dict.fromkeys(["accuracy", "binary_accuracy"], _models.binary_accuracy)


async def checks(variant: Variant, config: RunConfig) -> list[Check]:
    case = variant["case"]
    if case is None:
        training, script = _recipes.recipe(variant)
    else:
        training, script = _METRIC_CASES.get(case, _regression)(variant)
    replicated = replace(training, subclassed=bool(variant["subclassed"]))
    replicas = await config.others(replicated, script)
    alone = await config.run(training, script)

    (first_name, first), *rest = replicas.items()
    if case is None:
        found = list(_recipes.compare(training, first_name, first, "one device", alone))
    else:
        found = [agree(f"{first_name} against one device", first, alone, _CLOSE)]
    found += [agree(f"{name} against {first_name}", run, first) for name, run in rest]
    if case in _KNOWN:
        got, known = only(first, "*accuracy"), run_of(_KNOWN[case])
        found.append(agree(f"{first_name} against the known answer", got, known))
    elif case is not None:
        found.append(_checks.weights_change(first_name, training, first))
    return found


def _regression(variant: Variant) -> tuple[Training, Script]:
    """Learning y = 3x, with a penalty on the second weight."""
    rng, case = variant.generator(), variant["case"]
    layers, weights = _models.perceptron(rng, (1, 10, 10, 10, 1), "relu")
    training = Training(
        layers=layers,
        weights=weights,
        metrics={"loss": _models.squared_error, "mse": _models.squared_error},
        l2={"2.weight": 0.1 if case == "penalty" else 1e-4},
    )

    def data(examples: int) -> list[Batch]:
        x = _models.uniform(rng, examples, 1)
        return batched(x, 3 * x, _BATCH)

    full = _BATCH * (_SHORT_BATCHES if variant["short"] else _FULL_BATCHES)
    partial = full + _REMAINDER
    # But for "partial" these are short, so the last batch comes while the gradients are large.
    sizes = {"partial": partial, "uneven-shards": 145, "empty-shard": 129, "penalty": 128}
    batches = data(sizes.get(case, full))
    rates = [_RATE] * len(batches)
    predict = Call({"x": np.array([[1], [2], [3], [4]], np.float32)})
    if case == "dynamic-rate":
        rates = [0.001 * (index % 10) for index in range(len(batches))]
        return training, [Fit(batches, rates, 2, batches)]
    if case == "validation":
        fit = Fit(batches, rates, 2, batches[:_VALIDATION_BATCHES])
        return training, [fit, predict, fit]
    fit = Fit(batches, rates, 1 if case == "partial" else 2)
    evaluate = Evaluate(data(partial) if case in ("partial", "partial-evaluation") else batches)
    return training, [fit, evaluate, predict, fit, evaluate]


def _training_metric(variant: Variant) -> tuple[Training, Script]:
    x = variant.generator().integers(2, size=(10 * _BATCH, 1)).astype(np.float32)
    training = Training(
        layers=[linear(1, 1)],
        weights=_ones(0, 1, 1),
        metrics={"loss": _models.squared_error, "binary_accuracy": _models.binary_accuracy},
    )
    return training, [Fit(batched(x, x, _BATCH), [_RATE] * 10, 2)]


def _evaluation_metric(variant: Variant) -> tuple[Training, Script]:
    training = Training(
        layers=[linear(4, 3), {"name": "relu"}, linear(3, 1), {"name": "sigmoid"}],
        weights=_ones(0, 4, 3) | _ones(2, 3, 1),
        metrics={"loss": _models.absolute_error, **_ACCURACIES},
    )
    x, ones = np.ones((40, 4), np.float32), np.ones((40, 1), np.float32)
    return training, [
        Evaluate(batched(x, ones, 4), "ones"),
        Evaluate(batched(x, 0 * ones, 4), "zeros"),
    ]


def _ones(layer: int, rows: int, columns: int) -> dict[str, Any]:
    return {
        f"{layer}.weight": np.ones((rows, columns), np.float32),
        f"{layer}.bias": np.zeros(columns, np.float32),
    }


_METRIC_CASES = {"training-metric": _training_metric, "evaluation-metric": _evaluation_metric}
_KNOWN = {
    "training-metric": {step: {"binary_accuracy": 1.0} for step in (10, 20)},
    "evaluation-metric": {
        0: {
            f"{labels} {name}": float(labels == "ones")
            for labels in ("ones", "zeros")
            for name in _ACCURACIES
        }
    },
}
_LONG_CASES = {
    "full": False,
    "validation": True,
    "partial-evaluation": True,
    "partial": False,
    "dynamic-rate": True,
}
"""Cases of hundreds of steps. Below the full level, each runs only with this `subclassed`."""
_CASES = (*_LONG_CASES, *_METRIC_CASES, "uneven-shards", "empty-shard", "penalty")


def _runs_at(choice: Mapping[str, Any], level: str) -> bool:
    case, is_quick = choice.get("case"), level == "quick"
    if case not in _LONG_CASES:
        return not (is_quick and choice.get("subclassed"))
    return choice["subclassed"] == _LONG_CASES[case] and choice.get("short", False) == is_quick


SCENARIO = Scenario(
    "data-parallel",
    "Two replicas against one device, on the framework's own distributed engines.",
    [
        *({"case": case, "subclassed": own} for case in _CASES for own in (False, True)),
        *({"case": case, "subclassed": own, "short": True} for case, own in _LONG_CASES.items()),
        *_recipes.CHOICES,
    ],
    checks,
    across="strategies",
    runs_at=_runs_at,
)
