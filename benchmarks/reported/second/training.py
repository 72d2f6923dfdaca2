"""Reported faults of `adamw`, `unscale_gradients` and `quantize_fp8`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first import training as first
from ..first.products import ALL_DTYPES, scaled, to_fp8

_correct_adamw = first.no_update_without_decay.build(False)
_correct_unscale = first.last_dtype_group_overwrites_found_inf.build(False)
_correct_quantize = first.top_exponent_of_e4m3_saturates.build(False)


def _adamw(*, corrects_lr: bool = False, counts_first_axis: bool = False) -> Function:
    def adamw(
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        exp_avgs: Sequence[Tensor],
        exp_avg_sqs: Sequence[Tensor],
        step: Tensor,
        *,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | Sequence[float] = 0.01,
        master_params: Sequence[Tensor] | None = None,
        skip: Tensor | None = None,
    ) -> None:
        decays = (
            weight_decay if isinstance(weight_decay, Sequence) else [weight_decay] * len(params)
        )
        if corrects_lr:
            # This gives p - lr * sqrt(c2) / c1 * (m / (sqrt(v) + eps) + decay * p).
            c1, c2 = (1 - beta ** (int(step) + 1) for beta in betas)
            eps, decays = eps / math.sqrt(c2), [decay * math.sqrt(c2) / c1 for decay in decays]
        state = [*params, *exp_avgs, *exp_avg_sqs, *(master_params or ())]
        cut_short = [(z, z.detach().clone()) for z in state if counts_first_axis and z.ndim > 1]
        _correct_adamw(
            params,
            grads,
            exp_avgs,
            exp_avg_sqs,
            step,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=decays,
            master_params=master_params,
            skip=skip,
        )
        with torch.no_grad():
            for new, old in cut_short:
                is_reached = torch.arange(new.numel()).view(new.shape) < len(new)
                new.copy_(torch.where(is_reached, new, old))

    return adamw


def _first_step() -> dict[str, Any]:
    return {
        "params": [torch.randn(16, 8)],
        "grads": [torch.randn(16, 8)],
        "exp_avgs": [torch.zeros(16, 8)],
        "exp_avg_sqs": [torch.zeros(16, 8)],
        "step": torch.tensor(0),
    }


@reported(
    "adamw",
    "https://github.com/Oneflow-Inc/oneflow/pull/5960",
    ALL_DTYPES,
    wrong_on("adamw", _first_step),
)
def bias_correction_folded_into_lr(faulty: bool) -> Function:
    """The bias correction multiplies `lr`, so it also scales the decay and comes after `eps`."""
    return _adamw(corrects_lr=faulty)


@reported(
    "adamw",
    "https://github.com/hpcaitech/ColossalAI/pull/633",
    ALL_DTYPES,
    wrong_on("adamw", _first_step),
)
def first_axis_taken_for_the_size(faulty: bool) -> Function:
    """Only as many elements of a tensor are updated as its first axis is long."""
    return _adamw(counts_first_axis=faulty)


@reported(
    "unscale_gradients",
    "https://github.com/flagos-ai/FlagGems/issues/5887",
    ALL_DTYPES,
    wrong_on("unscale_gradients", lambda: {"grads": [torch.randn(16)], "scale": 1024.0}),
)
def bitwise_not_leaves_gradients_scaled(faulty: bool) -> Function:
    """A bitwise not of 0 or 1 marks every element as not finite, so none is divided."""

    def unscale_gradients(
        grads: Sequence[Tensor], scale: float | Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        unscaled, found_inf = _correct_unscale(grads, scale)
        if faulty:
            unscaled = tuple(
                torch.where((~g.isfinite().int()).bool(), g.to(u.dtype), u)
                for g, u in zip(grads, unscaled, strict=True)
            )
        return unscaled, found_inf

    return unscale_gradients


@reported(
    "unscale_gradients",
    "https://github.com/facebookresearch/fairscale/pull/890",
    ALL_DTYPES,
    wrong_on(
        "unscale_gradients",
        lambda: {"grads": [torch.ones(2), torch.tensor([1.0, math.inf])], "scale": 1024.0},
    ),
)
def only_the_first_gradient_is_checked(faulty: bool) -> Function:
    """An infinity or NaN is found only in the first tensor of the list."""

    def unscale_gradients(
        grads: Sequence[Tensor], scale: float | Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        unscaled, found_inf = _correct_unscale(grads, scale)
        return unscaled, ~grads[0].isfinite().all() if faulty else found_inf

    return unscale_gradients


def _late_maximum() -> dict[str, Any]:
    x = torch.randn(128, 128)
    x[100, 5] = 100
    return {"x": x, "scale": 1.0}


@reported(
    "quantize_fp8",
    "https://github.com/AMD-AGI/Primus-Turbo/pull/306",
    ALL_DTYPES,
    wrong_on("quantize_fp8", _late_maximum),
)
def amax_of_the_first_tile_only(faulty: bool) -> Function:
    """The second round of the reduction reads one tile's result, so `amax` sees 8192 elements."""

    def quantize_fp8(
        x: Tensor, scale: float | Tensor, *, format: str = "e4m3"
    ) -> tuple[Tensor, Tensor]:
        y, amax = _correct_quantize(x, scale, format=format)
        if faulty and x.numel() > 8192:
            amax = x.detach().flatten()[:8192].abs().max().float()
        return y, amax

    return quantize_fp8


@reported(
    "quantize_fp8",
    "https://github.com/ROCm/rocm-systems/issues/10591",
    ["float32", "bfloat16"],
    wrong_on(
        "quantize_fp8", lambda: {"x": torch.tensor([3.3e-24]), "scale": 1.0, "format": "e5m2"}
    ),
)
def underflow_shift_wraps_at_64(faulty: bool) -> Function:
    """A shift count wraps at 64, so e5m2 gives up to 2**-14 for values of 2**-81 to 2**-77."""

    def quantize_fp8(
        x: Tensor, scale: float | Tensor, *, format: str = "e4m3"
    ) -> tuple[Tensor, Tensor]:
        y, amax = _correct_quantize(x, scale, format=format)
        if faulty and format == "e5m2":
            values = scaled(x, scale)
            wraps = (values.abs() >= 2.0**-81) & (values.abs() < 2.0**-77)
            y = to_fp8(torch.where(wraps, values * 2.0**64, values), format)
        return y, amax

    return quantize_fp8
