"""Linear maps in fp8, whose scales advance in the backward pass.

The forward pass only reads the state. So evaluation leaves it alone, and a checkpointed forward
pass that is run again sees the same scales.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.framework import Arrays, Framework
from opspec._base.trees import Array
from opspec._dispatch.operators import get
from opspec._training.recipes import LONGEST_HISTORY, Fp8Setting


class Scales(NamedTuple):
    """The state of one map. Each last axis is: the input, the weight, the gradient."""

    scale: Array
    history: Array
    steps: Array

    @staticmethod
    def names(map_name: str) -> list[str]:
        return [f"{map_name}fp8_{field}" for field in Scales._fields]


def initial_scales() -> Sequence[NDArray[Any]]:
    # The history has one length under every recipe, so that any checkpoint loads.
    history = np.zeros((LONGEST_HISTORY, 3), np.float32)
    return Scales(np.ones(3, np.float32), history, np.zeros((), np.int64))


def linear_in_fp8(
    framework: Framework,
    setting: Fp8Setting,
    state: Scales,
    training: bool,
    x: Array,
    weight: Array,
    bias: Array | None,
) -> Array:
    xp = framework.namespace()
    # A copy, because the state is overwritten before this call's gradients are taken.
    scale = xp.astype(framework.resolve(state.scale), xp.float32, copy=True)
    scales = {"x_scale": scale[0], "weight_scale": scale[1], "gradient_scale": scale[2]}
    y = get("fp8_linear")(x, weight, bias, format=setting.recipe.format, **scales)
    if not training or not framework.describe(y).needs_gradient:
        return y

    def forward(arrays: Arrays) -> Arrays:
        return (xp.astype(arrays[0], arrays[0].dtype, copy=True),)

    def backward(arrays: Arrays, outputs: Arrays, cotangents: Arrays, *_: Any) -> Arrays:
        (dy,) = cotangents
        if dy is not None:
            amaxes = xp.stack([*arrays[1:], _amax(framework, dy)])
            advance(framework, setting, state, amaxes)
        return dy, None, None

    arrays = (y, _amax(framework, x), _amax(framework, weight))
    return framework.custom_gradient(forward, backward, arrays, False)[0]


def _amax(framework: Framework, x: Array) -> Array:
    return get("quantize_fp8")(framework.stop_gradient(framework.resolve(x)), 1.0)[1]


def advance(framework: Framework, setting: Fp8Setting, state: Scales, amaxes: Array) -> None:
    """Record one step's three maxima, and update the scales if that is due."""
    xp, recipe = framework.namespace(), setting.recipe
    # An overflow, such as loss scaling provokes, would freeze the scale while the history held it.
    amaxes = xp.where(xp.isfinite(amaxes), amaxes, xp.zeros_like(amaxes))
    if recipe.reduce_amax:
        amaxes = framework.replica_max(amaxes, setting.group)
    scale, history, steps = map(framework.resolve, state)
    steps = xp.add(steps, xp.ones_like(steps))
    newest = xp.maximum(history[:1], xp.reshape(amaxes, (1, 3)))
    recent = xp.concat([newest, history[1 : recipe.history]], axis=0)

    gradient_format = "e5m2" if recipe.format == "hybrid" else "e4m3"
    operands, gradient = (
        get("update_fp8_scale")(
            scale[part],
            recent[:, part],
            format=format,
            margin=recipe.margin,
            algorithm=recipe.algorithm,
            power_of_two=recipe.power_of_two,
            interval=recipe.interval,
            step=steps,
        )
        for part, format in ((slice(0, 2), "e4m3"), (slice(2, 3), gradient_format))
    )
    scale = xp.concat([operands[0], gradient[0]], axis=0)
    recent = xp.concat([operands[1], gradient[1]], axis=1)
    history = xp.concat([recent, xp.zeros_like(history[recipe.history :])], axis=0)
    for target, values in zip(state, (scale, history, steps), strict=True):
        framework.assign(target, values)
