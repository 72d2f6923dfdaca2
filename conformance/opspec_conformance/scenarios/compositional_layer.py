"""The compositional attention layer, in the 64 configurations of xFormers' test."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opspec
from opspec._training.engine import Training, Values
from opspec_conformance.scenarios import _models
from opspec_conformance.scenarios._checks import Check, agree, require, run_of
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant
from opspec_conformance.scenarios._script import Call

_BATCH, _LENGTH, _WIDTH, _CLOSE = 2, 16, 32, 2e-5
_FLAGS = ("causal", "q_compose", "qk_rule", "nonlinear")


async def checks(variant: Variant, config: RunConfig) -> list[Check]:
    rng = variant.generator()
    options = {
        "heads": 4,
        "rules": 2,
        "causal": variant["causal"],
        "q_compose": variant["q_compose"],
        "scorer": "qk" if variant["qk_rule"] else "nonlinear" if variant["nonlinear"] else "linear",
    }
    layer = {"name": "compositional", "width": _WIDTH, **options}
    layer |= {"dropout": variant["dropout"], "selection_width": variant["selection_width"]}
    weights = _models.unit_scale_weights(rng, [layer])

    calls: list[Call] = []
    orders = {}
    for length in (_LENGTH, _LENGTH // 2):
        x, order = _models.uniform(rng, _BATCH, length, _WIDTH), rng.permutation(length)
        orders[len(calls) + 1], shuffled = order, x[:, order]
        for inputs in ((x, x, x), (shuffled, shuffled, shuffled), (x, shuffled, x)):
            calls.append(Call(dict(zip(("query", "key", "value"), inputs, strict=True))))
    twice = [Call(calls[0].inputs, training=True)] * 2
    run = await config.run(Training(layers=[layer], weights=weights, mode="eager"), calls + twice)
    outputs = {step: tensors["output"] for step, tensors in run.items()}
    any_differ = (outputs[len(calls) + 1] != outputs[len(calls) + 2]).any()

    def outputs_agree(what: str, expected: dict[int, NDArray[Any]]) -> Check:
        wanted = run_of({step: {"output": output} for step, output in expected.items()})
        return agree(what, run_of({s: {"output": outputs[s]} for s in expected}), wanted, _CLOSE)

    expected = {n: _reference(call.inputs, weights, options) for n, call in enumerate(calls, 1)}
    found = [outputs_agree("the layer against the contract", expected)]
    if not variant["causal"]:
        permuted = {step + 1: outputs[step][:, order] for step, order in orders.items()}
        found.append(outputs_agree("shuffled inputs against shuffled outputs", permuted))
    if variant["dropout"]:
        found.append(require(any_differ, "two calls in training drop the same weights"))
    else:
        found.append(outputs_agree("training against evaluation", {len(calls) + 1: outputs[1]}))
    return found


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
