"""One step of AdamW over several groups of parameters, with dynamic loss scaling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from opspec._base.signals import uninterrupted
from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Array, is_array
from opspec._contracts import Call, check
from opspec._dispatch import registry
from opspec._dispatch.operators import get, validate
from opspec._training.recipes import LossScaling

Clip = Callable[[list[Array]], Sequence[Array]]


def check_adamw(loss_scaling: object = None, /, **numbers: Any) -> None:
    """Refuse an optimiser's options, under the names that its framework gives them."""
    if not isinstance(loss_scaling, LossScaling | None):
        raise TypeError(f"AdamW: loss_scaling must be an opspec.LossScaling, got {loss_scaling!r}.")
    call = Call("AdamW", numbers)
    for name in numbers:
        check.number(call, name, 0, 1 - 2.0**-24 if name.startswith("beta") else check.FLOAT32_MAX)


@unconverted
def step_adamw(
    groups: Sequence[Mapping[str, Any]],
    scaling: LossScaling | None = None,
    state: Sequence[Array] = (),
    *,
    clip: Clip | None = None,
) -> None:
    """Update every group, or none.

    Args:
        groups: For each, the arguments of the operator `adamw`, by name.
        scaling: If given, the gradients are those of a scaled loss. An overflow in any of them
            skips the whole step.
        state: With `scaling`: the scale, and the counts of good and bad steps, as for
            `update_loss_scale`. They are updated in place.
        clip: Maps the unscaled gradients of all groups to those that the step takes.
    """
    groups = [{**group, "lr": _as_array(group)} for group in groups]
    for later in groups[1:]:  # The first is validated before it writes, like any call.
        validate("adamw", later)
    uninterrupted(_step, groups, scaling, state, clip)


@unconverted
def _step(
    groups: Sequence[Mapping[str, Any]],
    scaling: LossScaling | None,
    state: Sequence[Array],
    clip: Clip | None,
) -> None:
    if scaling is None or not groups:
        for group in _clipped(groups, clip):
            get("adamw")(**group)
        return

    framework = registry.framework_of("AdamW", {"the loss scale": state[0]})
    xp, scale = framework.namespace(), framework.resolve(state[0])

    def beside(array: Array, other: Array) -> Array:
        return framework.to_device(array, framework.describe(other).device)

    unscaled = [get("unscale_gradients")(g["grads"], beside(scale, g["step"])) for g in groups]
    found_inf = xp.any(xp.stack([beside(found, scale) for _, found in unscaled]))
    groups = [{**group, "grads": grads} for group, (grads, _) in zip(groups, unscaled, strict=True)]
    for group in _clipped(groups, clip):
        get("adamw")(**group, skip=beside(found_inf, group["step"]))
    rule = {name: value for name, value in asdict(scaling).items() if name != "initial_scale"}
    updated = get("update_loss_scale")(*state, found_inf, **rule)
    for target, values in zip(state, updated, strict=True):
        framework.assign(target, values)


def _as_array(group: Mapping[str, Any]) -> Array:
    """The rate as an array: a number that changes at each step would miss the dispatch cache."""
    if is_array(group["lr"]) and not isinstance(group["lr"], np.generic):
        return group["lr"]
    lr = check.number(Call("adamw", {"lr": float(group["lr"])}), "lr", 0)
    like = group["exp_avgs"][0]
    framework = registry.framework_of("adamw", {"exp_avgs.0": like})
    xp, info = framework.namespace(), framework.describe(like)
    return xp.full((), lr, dtype=getattr(xp, info.dtype), device=info.device)


def _clipped(groups: Sequence[Mapping[str, Any]], clip: Clip | None) -> Sequence[Mapping[str, Any]]:
    if clip is None or not groups:
        return groups
    grads = iter(clip([grad for group in groups for grad in group["grads"]]))
    return [{**group, "grads": [next(grads) for _ in group["grads"]]} for group in groups]
