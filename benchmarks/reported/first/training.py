"""Reported faults of `adamw`, `unscale_gradients` and `quantize_fp8`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from .products import ALL_DTYPES, scaled, to_fp8


def _adamw(*, decays_last: bool = False, needs_decay: bool = False) -> Function:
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
        if skip is not None and skip:
            return
        t, rate, (beta1, beta2) = int(step) + 1, float(lr), betas
        decays = (
            weight_decay if isinstance(weight_decay, Sequence) else [weight_decay] * len(params)
        )
        masters = params if master_params is None else master_params
        with torch.no_grad():
            for index, (master, decay) in enumerate(zip(masters, decays, strict=True)):
                if needs_decay and decay == 0:
                    continue
                p, g = master.double(), grads[index].double()
                m = beta1 * exp_avgs[index].double() + (1 - beta1) * g
                v = beta2 * exp_avg_sqs[index].double() + (1 - beta2) * g * g
                change = rate * m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps)
                shrink = 1 - rate * decay
                master.copy_((p - change) * shrink if decays_last else p * shrink - change)
                exp_avgs[index].copy_(m)
                exp_avg_sqs[index].copy_(v)
                if master_params is not None:
                    params[index].copy_(master)
            step.add_(1)

    return adamw


def _first_step(**options: Any) -> dict[str, Any]:
    return {
        "params": [torch.randn(16, 8), torch.randn(8)],
        "grads": [torch.randn(16, 8), torch.randn(8)],
        "exp_avgs": [torch.zeros(16, 8), torch.zeros(8)],
        "exp_avg_sqs": [torch.zeros(16, 8), torch.zeros(8)],
        "step": torch.tensor(0),
        **options,
    }


@reported(
    "adamw",
    "https://github.com/PaddlePaddle/PaddleCustomDevice/pull/1202",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _first_step(weight_decay=(0.01, 0.0))),
)
def no_update_without_decay(faulty: bool) -> Function:
    """A parameter that has no weight decay is not updated at all."""
    return _adamw(needs_decay=faulty)


@reported(
    "adamw",
    "https://github.com/huggingface/transformers/issues/14539",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _first_step(lr=0.1, weight_decay=0.1)),
)
def decay_after_the_update(faulty: bool) -> Function:
    """Weight decay shrinks the updated parameter, where it should shrink the old one."""
    return _adamw(decays_last=faulty)


@reported(
    "unscale_gradients",
    "https://github.com/flagos-ai/Torch-FL/pull/235",
    ALL_DTYPES,
    wrong_on(
        "unscale_gradients",
        lambda: {
            "grads": [torch.tensor([1.0, math.inf]).bfloat16(), torch.ones(2)],
            "scale": 1024.0,
        },
    ),
)
def last_dtype_group_overwrites_found_inf(faulty: bool) -> Function:
    """Gradients are checked in groups of one dtype, and a finite group clears the flag."""

    def unscale_gradients(
        grads: Sequence[Tensor], scale: float | Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        found = False
        for dtype in dict.fromkeys(g.dtype for g in grads):
            in_group = any(not g.isfinite().all() for g in grads if g.dtype == dtype)
            found = in_group if faulty else found or in_group
        wide = torch.promote_types(grads[0].dtype, torch.float32)
        return tuple((g.double() / float(scale)).to(wide) for g in grads), torch.tensor(found)

    return unscale_gradients


def _quantize_fp8(spoil: Callable[[Tensor], Tensor] | None) -> Function:
    """`spoil` changes the finite float32 values that are cast to e4m3."""

    def quantize_fp8(
        x: Tensor, scale: float | Tensor, *, format: str = "e4m3"
    ) -> tuple[Tensor, Tensor]:
        values = scaled(x, scale)
        if spoil is not None and format == "e4m3":
            values = torch.where(values.isfinite(), spoil(values), values)
        amax = x.detach().abs().max().float() if x.numel() else torch.zeros((), dtype=torch.float32)
        return to_fp8(values, format), amax

    return quantize_fp8


@reported(
    "quantize_fp8",
    "https://github.com/sgl-project/sglang/pull/37140",
    ALL_DTYPES,
    wrong_on("quantize_fp8", lambda: {"x": torch.linspace(-448, 448, 64).bfloat16(), "scale": 1.0}),
)
def top_exponent_of_e4m3_saturates(faulty: bool) -> Function:
    """The cast to e4m3 turns everything from 256 up into 448, and rounds ties away from zero."""

    def spoil(values: Tensor) -> Tensor:
        untied = (values.view(torch.int32) | 1).view(torch.float32)
        return torch.where(values.abs() >= 256, values.sign() * 448, untied)

    return _quantize_fp8(spoil if faulty else None)


@reported(
    "quantize_fp8",
    "https://github.com/FlashML-org/FreeToken/pull/85",
    ALL_DTYPES,
    wrong_on(
        "quantize_fp8",
        lambda: {"x": torch.tensor([400.199585, 272.156555, 136.002075]), "scale": 1.0},
    ),
)
def truncated_to_float16_before_e4m3(faulty: bool) -> Function:
    """Values are truncated to float16 first, so one just above a tie may be rounded down."""

    def spoil(values: Tensor) -> Tensor:
        return (values.view(torch.int32) & -(2**13)).view(torch.float32)

    return _quantize_fp8(spoil if faulty else None)
