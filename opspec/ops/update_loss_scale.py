import math

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check


def update_loss_scale(
    xp: Namespace,
    scale: Array,
    good_steps: Array,
    bad_steps: Array,
    found_inf: Array,
    *,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    backoff_interval: int = 1,
    min_scale: float = 0.0,
) -> tuple[Array, Array, Array]:
    """One update of dynamic loss scaling: return the new scale and the two new counters.

        if found_inf: good_steps = 0, bad_steps += 1
        else:         bad_steps = 0, good_steps += 1
        if bad_steps >= backoff_interval:  scale = max(scale * backoff_factor, min_scale)
        if good_steps >= growth_interval:  scale = scale * growth_factor, if that is finite

    A counter that reaches its interval returns to 0. All four arrays are 0-d: `scale` is float32,
    the counters are integers that start at 0, and `found_inf` is boolean. The defaults are those
    of PyTorch's `GradScaler`.

    All results are judged bit for bit. The factors and `min_scale` are taken as float32.

    Left open: a subnormal scale.
    """
    good = xp.where(found_inf, xp.zeros_like(good_steps), good_steps + 1)
    bad = xp.where(found_inf, bad_steps + 1, xp.zeros_like(bad_steps))
    grows, shrinks = good >= growth_interval, bad >= backoff_interval
    grown = scale * growth_factor
    scale = xp.where(grows & (grown < math.inf), grown, scale)
    scale = xp.where(shrinks, xp.clip(scale * backoff_factor, float(min_scale), None), scale)
    return scale, xp.where(grows, 0, good), xp.where(shrinks, 0, bad)


def validate(call: Call) -> None:
    check.scalar(call, "scale", ("float32",))
    check.counter(call, "good_steps")
    check.counter(call, "bad_steps")
    check.scalar(call, "found_inf", ("bool",))
    validate_options(call)


def validate_options(call: Call) -> None:
    check.number(call, "growth_factor", 1)
    check.number(call, "backoff_factor", 1e-30, 1)
    check.integer(call, "growth_interval", 1, 2**31 - 1)
    check.integer(call, "backoff_interval", 1, 2**31 - 1)
    check.number(call, "min_scale", 0)


def results(call: Call) -> dict[str, ArrayInfo]:
    return {name: ArrayInfo((), call[name].dtype) for name in ("scale", "good_steps", "bad_steps")}


CONTRACT = Contract(update_loss_scale, validate=validate, results=results)
