"""Reported faults of `adamw`, `quantize_fp8` and the two updates of a scale."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first import training as first
from ..first.attention_parts import dense_strides
from ..first.products import ALL_DTYPES, FP8_DTYPES, read_densely
from ..first.training import _first_step, _quantize_fp8

_correct_adamw = first.no_update_without_decay.build(False)
_FLOAT32 = torch.finfo(torch.float32)


class _Slot(NamedTuple):
    """What a step takes for one parameter."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None
    decay: float


def _adamw(change: Callable[[list[_Slot]], list[_Slot]] | None) -> Function:
    """`change` gives the slots that are in fact updated."""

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
        masters = [None] * len(params) if master_params is None else master_params
        columns = params, grads, exp_avgs, exp_avg_sqs, masters, decays
        slots = [_Slot._make(row) for row in zip(*columns, strict=True)]
        if change is not None and slots:
            slots = change(slots)
        _correct_adamw(
            [slot.param for slot in slots],
            [slot.grad for slot in slots],
            [slot.exp_avg for slot in slots],
            [slot.exp_avg_sq for slot in slots],
            step,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=[slot.decay for slot in slots],
            master_params=None if master_params is None else [slot.master for slot in slots],
            skip=skip,
        )

    return adamw


def _step_on(sizes: Sequence[int]) -> dict[str, Any]:
    random = {name: [torch.randn(n) for n in sizes] for name in ("params", "grads")}
    zeros = {name: [torch.zeros(n) for n in sizes] for name in ("exp_avgs", "exp_avg_sqs")}
    return _first_step(**random, **zeros)


def _slots_in_a_launch(slots: list[_Slot]) -> int:
    return 36 if slots[0].master is None else 30


@reported(
    "adamw",
    "https://github.com/nntrainer/nntrainer/pull/3527",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _first_step(lr=0.1, weight_decay=0.1)),
)
def plain_adam_step(faulty: bool) -> Function:
    """The step is Adam's. The report says no more, so here the decay is left out."""

    def change(slots: list[_Slot]) -> list[_Slot]:
        return [slot._replace(decay=0.0) for slot in slots]

    return _adamw(change if faulty else None)


@reported(
    "adamw",
    "https://github.com/NVIDIA/TransformerEngine/issues/3207",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _step_on([4, 0])),
)
def empty_last_tensor_cancels_the_launch(faulty: bool) -> Function:
    """The last launch is made from the last tensor's chunks, so never if that tensor is empty."""

    def change(slots: list[_Slot]) -> list[_Slot]:
        size = _slots_in_a_launch(slots)
        return slots if slots[-1].param.numel() else slots[: (len(slots) - 1) // size * size]

    return _adamw(change if faulty else None)


@reported(
    "adamw",
    "https://github.com/NVIDIA/TransformerEngine/issues/3202",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _step_on([4] * 35 + [0] + [4] * 4)),
)
def empty_tensor_in_the_last_slot_overruns(faulty: bool) -> Function:
    """If a launch's 36th tensor (30th, with masters) is empty, later ones overrun its table."""

    def change(slots: list[_Slot]) -> list[_Slot]:
        size = _slots_in_a_launch(slots)
        for last in range(size - 1, len(slots) - 1, size):
            if slots[last].param.numel() == 0:
                # The report has corruption or a crash. Here the later tensors are not updated.
                return slots[:last]
        return slots

    return _adamw(change if faulty else None)


@reported(
    "adamw",
    "https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1187",
    ALL_DTYPES,
    wrong_on("adamw", lambda: _first_step(grads=[torch.randn(16, 16)[:, :8], torch.randn(8)])),
)
def strided_tensors_are_taken_for_row_major(faulty: bool) -> Function:
    """Every array is read and written as if it were contiguous."""

    def dense(x: Tensor) -> Tensor:
        return x.detach().as_strided(x.shape, dense_strides(x))

    def misread(slot: _Slot) -> _Slot:
        return slot._replace(
            param=dense(slot.param),
            grad=slot.grad if slot.grad.is_contiguous() else read_densely(slot.grad),
            exp_avg=dense(slot.exp_avg),
            exp_avg_sq=dense(slot.exp_avg_sq),
            master=None if slot.master is None else dense(slot.master),
        )

    return _adamw((lambda slots: [misread(slot) for slot in slots]) if faulty else None)


@reported(
    "quantize_fp8",
    "https://github.com/openvinotoolkit/openvino/pull/30057",
    ["float16"],
    wrong_on("quantize_fp8", lambda: {"x": torch.tensor([2.5625 * 2**-9]).half(), "scale": 1.0}),
)
def subnormals_of_e4m3_are_rounded_twice(faulty: bool) -> Function:
    """A value that is subnormal in e4m3 is first rounded to four bits, as if it were normal."""

    def spoil(values: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(values)
        rounded = torch.ldexp((fraction * 16).round() / 16, exponent)
        return torch.where(values.abs() < 2**-6, rounded, values)

    return _quantize_fp8(spoil if faulty else None)


@reported(
    "update_fp8_scale",
    "https://github.com/NVIDIA/TransformerEngine/pull/786",
    ["float32"],
    wrong_on(
        "update_fp8_scale", lambda: {"scale": torch.ones(1), "history": torch.full((4, 1), 1e-37)}
    ),
)
def tiny_amax_gives_an_infinite_scale(faulty: bool) -> Function:
    """A quotient that overflows float32 becomes the scale."""

    def update_fp8_scale(
        scale: Tensor,
        history: Tensor,
        *,
        format: str = "e4m3",
        margin: int = 0,
        algorithm: str = "max",
    ) -> tuple[Tensor, Tensor]:
        amax = history.amax(0) if algorithm == "max" else history[0]
        quotient = torch.full_like(amax, torch.finfo(FP8_DTYPES[format]).max) / amax
        if not faulty:
            quotient = quotient.clamp(max=_FLOAT32.max)
        new = (quotient.double() / 2.0**margin).float().clamp(min=_FLOAT32.tiny)
        rolled = history.roll(-1, 0)
        rolled[0] = 0
        return torch.where(amax.isfinite() & (amax > 0), new, scale), rolled

    return update_fp8_scale


@reported(
    "update_loss_scale",
    "https://github.com/pytorch/pytorch/issues/98828",
    ["float32"],
    wrong_on(
        "update_loss_scale",
        lambda: {
            "scale": torch.tensor(2.0**127),
            "good_steps": torch.tensor(0),
            "bad_steps": torch.tensor(0),
            "found_inf": torch.tensor(False),
            "growth_interval": 1,
        },
    ),
)
def loss_scale_grows_to_infinity(faulty: bool) -> Function:
    """The scale grows even if that overflows float32."""

    def update_loss_scale(
        scale: Tensor,
        good_steps: Tensor,
        bad_steps: Tensor,
        found_inf: Tensor,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> tuple[Tensor, Tensor, Tensor]:
        good, bad = (0, int(bad_steps) + 1) if found_inf else (int(good_steps) + 1, 0)
        new = scale.clone()
        if bad >= 1:
            new, bad = scale * scale.new_tensor(backoff_factor), 0
        if good >= growth_interval:
            grown, good = scale * scale.new_tensor(growth_factor), 0
            new = grown if faulty or grown.isfinite() else new
        return new, good_steps.new_tensor(good), bad_steps.new_tensor(bad)

    return update_loss_scale
