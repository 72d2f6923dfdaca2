from collections.abc import Sequence

import torch
from torch import Tensor

from opspec import ArrayInfo, Call
from opspec_torch import private_api
from opspec_torch.native import native_kernel, when_traced


@torch.no_grad()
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
    weight_decay: float | tuple[float, ...],
    master_params: Sequence[Tensor] | None,
    skip: Tensor | None,
) -> None:
    # The fused step takes one dtype, so 16-bit parameters go through float32 copies.
    dtype = exp_avgs[0].dtype
    wide = master_params or _all_as(params, dtype)
    lists = wide, _all_as(grads, dtype), exp_avgs, exp_avg_sqs
    count, found_inf = (step + 1).float(), None if skip is None else skip.float()
    for decay, members in decay_groups(weight_decay, len(params)).items():
        is_all = len(members) == len(params)
        group = [each if is_all else [each[index] for index in members] for each in lists]
        private_api.fused_adamw_(  # type: ignore[call-overload]
            *group,
            [],
            [count] * len(members),
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
            found_inf=found_inf,
        )
    if params[0].dtype != dtype:
        for param, new in zip(params, wide, strict=True):
            param.copy_(new if skip is None else torch.where(skip, param, new.to(param.dtype)))
    step.add_(1 if skip is None else ~skip)
    # The fused step does not tell autograd that it has written.
    torch.autograd.graph.increment_version([*wide, *exp_avgs, *exp_avg_sqs])


def _all_as(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in tensors]


def decay_groups(weight_decay: float | tuple[float, ...], count: int) -> dict[float, list[int]]:
    """The tensors that share each decay."""
    decays = weight_decay if isinstance(weight_decay, tuple) else (weight_decay,) * count
    groups: dict[float, list[int]] = {}
    for index, decay in enumerate(decays):
        groups.setdefault(decay, []).append(index)
    return groups


def declines(call: Call) -> str | None:
    if not all(map(_is_contiguous, call.arrays.values())):
        return "the fused step ignores strides"
    if call.device != "cpu" and "lr" in call.arrays and call["lr"].dtype != "float32":
        return "on a GPU the fused step reads lr as float32"
    return when_traced(call)


def _is_contiguous(array: ArrayInfo) -> bool:
    assert array.strides is not None
    expected = 1
    for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if size > 1 and stride != expected:
            return array.size == 0
        expected *= size
    return True


KERNEL = native_kernel("adamw", adamw, declines)
