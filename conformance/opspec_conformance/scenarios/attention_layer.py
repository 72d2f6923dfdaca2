"""The multi-head attention layer, against an einsum implementation with the same weights.

"flat" values are those of Transformer Engine's test. All its scores are nearly equal, so that a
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
from opspec_conformance.scenarios._einsum_attention import EinsumAttention
from opspec_conformance.scenarios._recipes import MAGNITUDES
from opspec_conformance.scenarios._scenario import (
    Check,
    Rig,
    Scenario,
    Variant,
    agree,
    only,
    run_of,
)
from opspec_conformance.scenarios._script import Call

_HEADS = 4
_LARGE, _SMALL = (32, 16, 64), (8, 4, 32)  # Length, batch and width.
_RECIPES = {
    "hybrid": DelayedScaling(history=3),
    "e4m3": DelayedScaling(format="e4m3", margin=1, interval=2, algorithm="most_recent"),
}
_WHAT = "the layer against einsum"


def checks(variant: Variant, rig: Rig) -> Iterator[Check]:
    return (_flat if variant["values"] == "flat" else _sharp)(variant, rig)


def _flat(variant: Variant, rig: Rig) -> Iterator[Check]:
    """The reference is never quantised. Some draws take all of the tolerance, so this is fixed."""
    rng = np.random.default_rng(0)
    for shape, judged in ((_LARGE, "output*"), (_SMALL, "d(*)")):
        layer = _layer(variant, shape)
        weights = {
            name: _models.uniform(rng, *w.shape, high=0.1 if w.ndim == 2 else 0)
            for name, w in _models.lively_weights(rng, [layer]).items()
        }
        arrays = [_models.uniform(rng, *shape, high=high) for high in (0.1, 0.1, 1.0)]
        calls = [_call(variant, rng, *arrays)] * 3
        got, expected = _both(variant, rig, layer, weights, calls, None)
        stated = {"output bias": 1e-6, "output": 0.01, "*_bias)": 0.2, "*": 0.1}
        close = stated if variant["fp8"] else {"output bias": 1e-6, "*": 2e-3}
        yield agree(_WHAT, only(got, judged), only(expected, judged), close)


def _sharp(variant: Variant, rig: Rig) -> Iterator[Check]:
    rng, layer = variant.generator(), _layer(variant, _LARGE)
    calls = [
        _call(variant, rng, *(_models.normal(rng, *_LARGE, deviation=magnitude) for _ in range(3)))
        for magnitude in (MAGNITUDES if variant["fp8"] else MAGNITUDES[:2])
    ]
    weights = _models.lively_weights(rng, [layer])
    got, expected = _both(variant, rig, layer, weights, calls, _RECIPES.get(variant["fp8"]))
    # In fp8, the roundings of the dtype make some of those to fp8 fall the other way.
    plain, fp8, scales = (1e-5, 1.5e-2, 1e-3) if variant.dtype == "float32" else (5e-3, 4e-2, 2e-2)
    rms = {"*_scale": 0, "output bias": 0, "*": fp8 if variant["fp8"] else plain}
    judged = only(got, "output*", "d(*)", "*_scale")
    yield agree(_WHAT, judged, expected, rms=rms, rtol={"*_scale": scales, "*": 0})


def _layer(variant: Variant, shape: tuple[int, int, int]) -> dict[str, Any]:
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


def _both(
    variant: Variant,
    rig: Rig,
    layer: dict[str, Any],
    weights: Values,
    calls: Sequence[Call],
    reference_recipe: DelayedScaling | None,
) -> tuple[Run, Run]:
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
    return rig.run(training, calls), run_of(dict(enumerate(expected, 1)))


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
