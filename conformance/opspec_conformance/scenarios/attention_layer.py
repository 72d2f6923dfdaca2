"""The multi-head attention layer, against an einsum implementation with the same weights.

"flat" values are those of Transformer Engine's test. Their scores are nearly equal, so that a
layer which ignores them would pass. "sharp" values have scores near 1, and change in magnitude from
step to step, which delayed scaling must follow.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from opspec import DelayedScaling
from opspec._training.engine import Training, Values
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios import _models
from opspec_conformance.scenarios._checks import Check, agree, only, run_of
from opspec_conformance.scenarios._einsum_attention import EinsumAttention
from opspec_conformance.scenarios._recipes import MAGNITUDES
from opspec_conformance.scenarios._scenario import RunConfig, Scenario, Variant
from opspec_conformance.scenarios._script import Call

_HEADS = 4
_LARGE, _SMALL = (32, 16, 64), (8, 4, 32)  # Length, batch and width.
_RECIPES = {
    "hybrid": DelayedScaling(history=3),
    "e4m3": DelayedScaling(format="e4m3", margin=1, interval=2, algorithm="most_recent"),
}
_WHAT = "the layer against einsum"


async def checks(variant: Variant, config: RunConfig) -> list[Check]:
    if variant["values"] == "sharp":
        return [await _sharp(variant, config)]
    rng = np.random.default_rng(0)  # Fixed, since some draws use up all of the tolerance.
    parts = (_LARGE, "output*"), (_SMALL, "d(*)")
    return [await _flat(variant, config, rng, shape, judged) for shape, judged in parts]


async def _flat(
    variant: Variant, config: RunConfig, rng: np.random.Generator, shape: Sequence[int], judged: str
) -> Check:
    """The reference is never quantised."""
    layer = _layer(variant, shape)
    weights = {
        name: _models.uniform(rng, *w.shape, high=0.1 if w.ndim == 2 else 0)
        for name, w in _models.unit_scale_weights(rng, [layer]).items()
    }
    arrays = [_models.uniform(rng, *shape, high=high) for high in (0.1, 0.1, 1.0)]
    calls = [_call(variant, rng, *arrays)] * 3
    got, expected = await _both(variant, config, layer, weights, calls, None)
    stated = {"output bias": 1e-6, "output": 0.01, "*_bias)": 0.2, "*": 0.1}
    close = stated if variant["fp8"] else {"output bias": 1e-6, "*": 2e-3}
    return agree(_WHAT, only(got, judged), only(expected, judged), close)


async def _sharp(variant: Variant, config: RunConfig) -> Check:
    rng, layer = variant.generator(), _layer(variant, _LARGE)
    calls = [
        _call(variant, rng, *(_models.normal(rng, *_LARGE, deviation=magnitude) for _ in range(3)))
        for magnitude in (MAGNITUDES if variant["fp8"] else MAGNITUDES[:2])
    ]
    weights = _models.unit_scale_weights(rng, [layer])
    recipe = _RECIPES.get(variant["fp8"])
    got, expected = await _both(variant, config, layer, weights, calls, recipe)
    # Rounding to the dtype first makes some roundings to fp8 fall the other way.
    plain, fp8, scales = (1e-5, 1.5e-2, 1e-3) if variant.dtype == "float32" else (5e-3, 4e-2, 2e-2)
    rms = {"*_scale": 0, "output bias": 0, "*": fp8 if variant["fp8"] else plain}
    judged = only(got, "output*", "d(*)", "*_scale")
    return agree(_WHAT, judged, expected, rms=rms, rtol={"*_scale": scales, "*": 0})


def _layer(variant: Variant, shape: Sequence[int]) -> dict[str, Any]:
    return {
        "name": "multi_head",
        "width": shape[2],
        "heads": _HEADS,
        "cross": variant["attention"] == "cross",
        "batch_first": False,
        "return_bias": True,
    }


def _call(variant: Variant, rng: np.random.Generator, *arrays: Any) -> Call:
    x, context, cotangent = (array.astype(variant.dtype) for array in arrays)
    inputs = {"x": x, "context": context} if variant["attention"] == "cross" else {"x": x}
    if variant["mask"]:
        mask = rng.random((len(x), len(x))) < 0.5
        inputs["attention_mask"] = mask | np.diag(~mask.any(axis=1))
    return Call(inputs, training=True, cotangent=cotangent)


async def _both(
    variant: Variant,
    config: RunConfig,
    layer: dict[str, Any],
    weights: Values,
    calls: Sequence[Call],
    reference_recipe: DelayedScaling | None,
) -> tuple[Run, Run]:
    """The layer's run, and the reference's."""
    # Whether a framework rounds the weights before or after it quantises them must not matter.
    weights = {name: w.astype(variant.dtype).astype(np.float32) for name, w in weights.items()}
    training = Training(
        layers=[layer],
        weights=weights,
        dtype=variant.dtype,
        fp8=_RECIPES.get(variant["fp8"]),
        mode="eager",
    )
    reference = EinsumAttention(weights, _HEADS, reference_recipe)
    expected = (reference.call(call.inputs, np.asarray(call.cotangent)) for call in calls)
    return await config.run(training, calls), run_of(dict(enumerate(expected, 1)))


def _choices() -> Iterator[dict[str, Any]]:
    kinds = (("float16", "flat"), ("float16", "sharp"), ("float32", "sharp"))
    for (dtype, values), fp8, attention, mask in product(
        kinds, (None, "hybrid"), ("self", "cross"), (False, True)
    ):
        yield {"dtype": dtype, "values": values, "attention": attention, "mask": mask, "fp8": fp8}
    yield {"values": "sharp", "attention": "self", "fp8": "e4m3"}


SCENARIO = Scenario(
    "attention-layer",
    "The multi-head attention layer against einsum, plain and in fp8.",
    list(_choices()),
    checks,
)
