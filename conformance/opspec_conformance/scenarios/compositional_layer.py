"""The compositional attention layer, in the 64 configurations of xFormers' test."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opspec
from opspec._training.engine import Training, Values
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios import _models
from opspec_conformance.scenarios._scenario import (
    Check,
    Rig,
    Scenario,
    Variant,
    agree,
    require,
    run_of,
)
from opspec_conformance.scenarios._script import Call

_BATCH, _LENGTH, _WIDTH, _CLOSE = 2, 16, 32, 2e-5
_FLAGS = ("causal", "q_compose", "qk_rule", "nonlinear")


def checks(variant: Variant, rig: Rig) -> Iterator[Check]:
    rng = variant.generator()
    options = {
        "heads": 4,
        "rules": 2,
        "causal": variant["causal"],
        "q_compose": variant["q_compose"],
        "scorer": "qk" if variant["qk_rule"] else "nonlinear" if variant["nonlinear"] else "linear",
    }
    config = {"name": "compositional", "width": _WIDTH, **options}
    config |= {"dropout": variant["dropout"], "selection_width": variant["selection_width"]}
    weights = _models.lively_weights(rng, [config])

    calls: list[Call] = []
    orders = {}
    for length in (_LENGTH, _LENGTH // 2):
        x, order = _models.uniform(rng, _BATCH, length, _WIDTH), rng.permutation(length)
        orders[len(calls) + 1], shuffled = order, x[:, order]
        for inputs in ((x, x, x), (shuffled, shuffled, shuffled), (x, shuffled, x)):
            calls.append(Call(dict(zip(("query", "key", "value"), inputs, strict=True))))
    twice = [Call(calls[0].inputs, training=True)] * 2
    played = rig.run(Training(layers=[config], weights=weights, mode="eager"), calls + twice)
    *outputs, first, second = (tensors["output"] for tensors in played.values())

    def run(outputs: dict[int, NDArray[Any]]) -> Run:
        return run_of({step: {"output": output} for step, output in outputs.items()})

    expected = [_reference(call.inputs, weights, options) for call in calls]
    got, wanted = (run(dict(enumerate(found, 1))) for found in (outputs, expected))
    yield agree("the layer against the contract", got, wanted, _CLOSE)
    if not variant["causal"]:
        of_shuffled = run({step + 1: outputs[step] for step in orders})
        permuted = run({step + 1: outputs[step - 1][:, order] for step, order in orders.items()})
        yield agree("shuffled inputs against shuffled outputs", of_shuffled, permuted, _CLOSE)
    if variant["dropout"]:
        yield require((first != second).any(), "two calls in training drop the same weights")
    else:
        trained = run({len(calls) + 1: first})
        yield agree(
            "training against evaluation", trained, run({len(calls) + 1: outputs[0]}), _CLOSE
        )


def _reference(inputs: Values, weights: Values, options: dict[str, Any]) -> NDArray[Any]:
    maps = {
        name.removeprefix("0.").removesuffix("_weight"): values.astype(np.float64)
        for name, values in weights.items()
    }
    for shared in ("key", "value"):
        maps |= {shared: maps["query"], f"{shared}_bias": maps["query_bias"]}
    query, key, value = (x.astype(np.float64) for x in inputs.values())
    reference = opspec.get("compositional_attention", backend="reference")
    return reference(query, key, value, opspec.CompositionalWeights(**maps), **options)


SCENARIO = Scenario(
    "compositional-layer",
    "The compositional attention layer, built by name in 64 configurations.",
    [
        dict(zip(("dropout", "selection_width", *_FLAGS), values, strict=True))
        for values in product((0.0, 0.3), (None, _WIDTH // 2), *[(False, True)] * len(_FLAGS))
    ],
    checks,
)
