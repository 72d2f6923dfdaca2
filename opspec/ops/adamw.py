import math
from collections.abc import Sequence
from typing import Any

from opspec._base.formats import HALF_DTYPES, wide_dtype
from opspec._contracts import Array, Call, Contract, Namespace, check

STATE = ("params", "exp_avgs", "exp_avg_sqs", "step", "master_params")


def adamw(
    xp: Namespace,
    params: Sequence[Array],
    grads: Sequence[Array],
    exp_avgs: Sequence[Array],
    exp_avg_sqs: Sequence[Array],
    step: Array,
    *,
    lr: float | Array = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float | Sequence[float] = 0.01,
    master_params: Sequence[Array] | None = None,
    skip: Array | None = None,
) -> Any:
    """One AdamW step on a list of tensors, in place. It returns nothing.

        t = step + 1
        m = beta1 * m + (1 - beta1) * g                 m is in exp_avgs
        v = beta2 * v + (1 - beta2) * g * g             v is in exp_avg_sqs
        p = p * (1 - lr * weight_decay) - lr * (m / c1) / (sqrt(v / c2) + eps)

    where c1 = 1 - beta1**t and c2 = 1 - beta2**t. `eps` is added after the bias correction, as in
    PyTorch and Paddle. `step`, a 0-d integer array, counts the updates made so far, and becomes t.

    The parameters have any shapes and one dtype. Gradients have that dtype or float32. The
    moments have that dtype too, but float32 beside 16-bit parameters. `lr` is a number, or a 0-d
    array of float32 or the moments' dtype. `weight_decay` is one number or one for each tensor.

    `master_params` are float32 copies of 16-bit parameters. The step then reads and updates the
    copies, and sets each parameter to its copy, rounded.

    If `skip`, a 0-d boolean array, is true, nothing changes, not even `step`, whatever the
    gradients hold. Nor does anything change if the call is refused.

    Updated in place: `params`, `exp_avgs`, `exp_avg_sqs`, `step` and `master_params`. Each
    hyperparameter may carry one float32 rounding, and so may each 1 - beta.

    Left open: a gradient that is infinite or whose square overflows float32, unless skipped;
    a zero `v` with `eps` = 0; a negative `step` or `v`; an updated array that overlaps another
    argument.
    """
    t = xp.astype(step, exp_avgs[0].dtype) + 1
    first, second = (_correction(xp, beta, t) for beta in betas)
    decays = weight_decay if isinstance(weight_decay, Sequence) else [weight_decay] * len(params)
    old = params if master_params is None else master_params
    ms = [_average(xp, m, g, betas[0]) for m, g in zip(exp_avgs, grads, strict=True)]
    vs = [_average(xp, v, g * g, betas[1]) for v, g in zip(exp_avg_sqs, grads, strict=True)]
    ps = [
        p * (1 - lr * decay) - m / first * lr / (xp.sqrt(v / second) + eps)
        for p, m, v, decay in zip(old, ms, vs, decays, strict=True)
    ]

    def unless_skipped(new: list[Array], old: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(new, old, strict=True)
        return tuple(n if skip is None else xp.where(skip, o, n) for n, o in pairs)

    updated = (
        unless_skipped(ps, params),
        unless_skipped(ms, exp_avgs),
        unless_skipped(vs, exp_avg_sqs),
        step + 1 if skip is None else step + xp.astype(~skip, step.dtype),
    )
    return updated if master_params is None else (*updated, unless_skipped(ps, master_params))


def _average(xp: Namespace, old: Array, new: Array, beta: float) -> Array:
    # Taking 1 - beta from a rounded beta magnifies the rounding. A `lerp` takes beta from 1 - beta.
    kept = old * beta if beta >= 0.5 or beta == 0 else xp.slack(old * beta, (1 - beta) / beta)
    return kept + xp.slack(new * (1 - beta), beta / (1 - beta))


def _correction(xp: Namespace, beta: float, t: Array) -> Array:
    """1 - beta**t, with room for kernels that raise a rounded beta to the power and subtract."""
    correction = -xp.expm1(t * (math.log(beta) if beta > 0 else -math.inf))
    return xp.slack(correction, (1 - correction) * (t + 2) / correction)


def validate(call: Call) -> None:
    count = check.sequence(call, "params")
    dtype = check.floating(call, "params.0").dtype
    dtypes = {
        "params": (dtype,),
        "grads": (dtype, "float32"),
        "exp_avgs": (wide_dtype(dtype),),
        "exp_avg_sqs": (wide_dtype(dtype),),
    }
    if call["master_params"] is not None:
        check.sequence(call, "master_params", count, "params")
        if dtype not in HALF_DTYPES:
            problem = f"master_params go with 16-bit params, got {dtype} ones. Leave them out."
            check.refuse(call, problem, TypeError)
        dtypes["master_params"] = ("float32",)
    for name, allowed in dtypes.items():
        check.sequence(call, name, count, "params")
        for index in range(count):
            path = f"{name}.{index}"
            check.of_dtype(call, path, allowed)
            check.shape(call, path, call["params"][index].shape, f"like params.{index}")
    check.counter(call, "step")
    _validate_hyperparameters(call, count)
    if call["skip"] is not None:
        check.scalar(call, "skip", ("bool",))


def _validate_hyperparameters(call: Call, count: int) -> None:
    if "lr" in call.arrays:
        check.scalar(call, "lr", ("float32", wide_dtype(call.dtype)))
    else:
        check.number(call, "lr", 0)
    check.sequence(call, "betas", 2, "the moments")
    for index in range(2):
        check.number(call, f"betas.{index}", 0, 1 - 2.0**-24)
    check.number(call, "eps", 0)
    if isinstance(call["weight_decay"], tuple):
        for index in range(check.sequence(call, "weight_decay", count, "params")):
            check.number(call, f"weight_decay.{index}", 0)
    else:
        check.number(call, "weight_decay", 0)


CONTRACT = Contract(
    adamw,
    validate=validate,
    results=lambda call: {name: call[name] for name in STATE if call[name] is not None},
    in_place=True,
)
