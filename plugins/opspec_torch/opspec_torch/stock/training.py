"""`torch.optim.AdamW`, and the two operators behind `GradScaler`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw as step_adamw

from opspec import Call
from opspec_torch import private_api
from opspec_torch.native import native_kernel
from opspec_torch.stock.binding import mixes_dtypes, stock_kernel


def defers_adamw(call: Call) -> str | None:
    is_half = call.dtype in ("bfloat16", "float16")
    return "it casts the moments down and back, so its time is not PyTorch's" if is_half else None


def adamw(
    path: str,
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
    skip: Tensor | None = None,
) -> None:
    # PyTorch keeps the moments in the parameters' dtype, and `load_state_dict` casts them so.
    given = [*exp_avgs, *exp_avg_sqs]
    dtype = params[0].dtype
    moments = given if given[0].dtype == dtype else [moment.to(dtype) for moment in given]
    count = step.to(step.device if path == "fused" else "cpu", torch.float32)
    steps = list(count.repeat(len(params)).unbind())
    step_adamw(
        list(params),
        list(grads),
        moments[: len(params)],
        moments[len(params) :],
        [],
        steps,
        foreach=path == "foreach",
        fused=path == "fused",
        found_inf=None if skip is None else skip.float(),
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )
    if moments is not given:
        private_api.foreach_copy_(given, moments)
    step.copy_(steps[0])


def declines_adamw(path: str, call: Call) -> str | None:
    if isinstance(call["weight_decay"], tuple):
        return "a parameter group has one weight decay"
    if path != "fused" and call["skip"] is not None:
        return "only the fused step takes found_inf"
    if path == "foreach" and "lr" in call.arrays:
        return "it takes a tensor as lr only with capturable=True"
    return mixes_dtypes(call, "grads")


def unscale_gradients(
    grads: Sequence[Tensor], scale: float | Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    unscaled, found_inf = [grad.clone() for grad in grads], grads[0].new_zeros(())
    inverse = torch.as_tensor(scale, device=found_inf.device).double().reciprocal().float()
    private_api.check_and_unscale_(unscaled, found_inf, inverse)
    return tuple(unscaled), found_inf.bool()


def declines_unscale(call: Call) -> str | None:
    is_wide = all(grad.dtype == "float32" for grad in call["grads"])
    return None if is_wide else "it works in place, so it cannot widen a gradient"


def update_loss_scale(
    scale: Tensor,
    good_steps: Tensor,
    bad_steps: Tensor,
    found_inf: Tensor,
    *,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> tuple[Tensor, Tensor, Tensor]:
    scale, tracker = scale.clone(), good_steps.to(torch.int32, copy=True)
    private_api.update_scale_(
        scale, tracker, found_inf.float(), growth_factor, backoff_factor, growth_interval
    )
    return scale, tracker.to(good_steps.dtype), torch.zeros_like(bad_steps)


KERNELS = [
    *(
        native_kernel(
            "adamw", partial(adamw, path), partial(declines_adamw, path), defers_adamw, path
        )
        for path in ("fused", "foreach", "loop")
    ),
    stock_kernel("unscale_gradients", "amp", unscale_gradients, declines_unscale),
    stock_kernel("update_loss_scale", "amp", update_loss_scale),
]
