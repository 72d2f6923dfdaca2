"""`paddle.optimizer.AdamW`, and the two operators behind loss scaling."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from opspec import Call
from opspec_paddle import memory
from opspec_paddle.native import stock_kernel
from opspec_paddle.private_api import check_finite_and_unscale, update_loss_scaling

_STATE = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")


def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    step: Tensor,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    parameters = [paddle.nn.Parameter.from_tensor(param.clone()) for param in params]
    optimiser = paddle.optimizer.AdamW(
        float(lr), *map(float, (*betas, eps)), parameters, float(weight_decay)
    )
    state = {}
    for parameter, grad, *moments in zip(parameters, grads, exp_avgs, exp_avg_sqs, strict=True):
        parameter.grad = grad
        # In place of a count, Paddle keeps each beta to the power of the coming step.
        powers = [paddle.full([1], beta ** (int(step) + 1), parameter.dtype) for beta in betas]
        for key, value in zip(_STATE, (*moments, *powers), strict=True):
            state[f"{parameter.name}_{key}_0"] = value
    optimiser.set_state_dict(state)
    optimiser.step()
    state = optimiser.state_dict()
    for parameter, *targets in zip(parameters, params, exp_avgs, exp_avg_sqs, strict=True):
        moments = [state[f"{parameter.name}_{key}_0"] for key in _STATE[:2]]
        for target, values in zip(targets, (parameter, *moments), strict=True):
            memory.overwrite(target, values)
    memory.overwrite(step, step + 1)


def declines_adamw(call: Call) -> str | None:
    if not paddle.in_dynamic_mode():
        return "in a graph, the optimiser takes no state from outside"
    is_list = isinstance(call["weight_decay"], tuple)
    return "a parameter group has one weight decay" if is_list else None


def _copies(call: Call) -> str:
    return "it builds an optimiser at each call, so its time is not Paddle's"


def unscale_gradients(
    grads: Sequence[Tensor], scale: float | Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    scale = paddle.to_tensor(scale, grads[0].dtype)
    unscaled, found_inf = check_finite_and_unscale([grad.clone() for grad in grads], scale)
    return tuple(unscaled), found_inf.reshape(())


def declines_unscale(call: Call) -> str | None:
    is_uniform = all(grad.dtype == call.dtype for grad in call["grads"])
    return None if is_uniform else "it takes one dtype"


def update_loss_scale(
    scale: Tensor,
    good_steps: Tensor,
    bad_steps: Tensor,
    found_inf: Tensor,
    *,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    backoff_interval: int,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = scale.clone()
    good, bad = (count.astype("int32").clone() for count in (good_steps, bad_steps))
    rules = (growth_interval, backoff_interval, float(growth_factor), float(backoff_factor))
    update_loss_scaling([paddle.zeros([1])], found_inf, scale, good, bad, *rules)
    good, bad = good.astype(good_steps.dtype), bad.astype(bad_steps.dtype)
    return scale.reshape(()), good.reshape(()), bad.reshape(())


KERNELS = [
    stock_kernel("adamw", adamw, name="optimizer", declines=declines_adamw, defers=_copies),
    stock_kernel("unscale_gradients", unscale_gradients, name="amp", declines=declines_unscale),
    stock_kernel("update_loss_scale", update_loss_scale, name="amp"),
]
