import math
from collections.abc import Sequence

import numpy as np
import torch
from habana_frameworks.torch.core import mark_step
from torch import Tensor

from opspec_hpu.device import fused_kernel
from opspec_hpu.private_api import IS_LAZY
from opspec_torch.native import when_traced
from opspec_torch.ops.adamw import decay_groups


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
    if skip is not None and skip.item():  # The host must wait for `step` in any case.
        return
    t, lr = int(step) + 1, float(lr)
    root = math.sqrt(1 - betas[1] ** t)
    neg_step = _on_device([-lr * root / (1 - betas[0] ** t)], step)
    epsilon, shrink = _epsilon(eps, root)

    state = master_params or params, exp_avgs, exp_avg_sqs
    gs, ps, ms, vs = ([x.float().contiguous() for x in tensors] for tensors in (grads, *state))
    if shrink != 1:
        once, twice = _on_device(shrink, step), _on_device(shrink**2, step)
        gs, ms, vs = [g * once for g in gs], [m * once for m in ms], [v * twice for v in vs]
    for decay, members in decay_groups(weight_decay, len(params)).items():
        if members := [index for index in members if params[index].numel()]:
            group = [[tensors[index] for index in members] for tensors in (gs, ps, ms, vs)]
            factor = _decay_arguments(1 - lr * decay, step)
            torch.ops.hpu.optimizer_adamw(*group, neg_step, *betas, epsilon, *factor)
    if shrink != 1:
        ms, vs = [m / once for m in ms], [v / twice for v in vs]

    for targets, results in zip(state, (ps, ms, vs), strict=True):
        _store(targets, results)
    if master_params is not None:
        _store(params, master_params)
    step.add_(1)
    torch.autograd.graph.increment_version([tensor for tensors in state for tensor in tensors])
    if IS_LAZY:  # Or the update would join the graph of the next forward pass.
        mark_step()


def _epsilon(eps: float, root: float) -> tuple[float, float]:
    """The bridge's epsilon, and a factor for the gradients and the first moments.

    The bridge adds epsilon before the bias correction, so it needs `eps * root`. But it compiles a
    graph for each new epsilon. So `root` is rounded down to a power of two, and the gradients and
    the moments are scaled down to match.
    """
    if eps == 0 or root > 1 - 2.0**-25:
        return eps, 1.0
    power = 2.0 ** math.floor(math.log2(root))
    return eps * power, float(np.float32(power / root))


def _on_device(values: float | list[float], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).to(like.device)


def _decay_arguments(factor: float, like: Tensor) -> tuple[float] | tuple[Tensor, bool]:
    return (factor,) if IS_LAZY else (_on_device([factor], like), factor != 1)


def _store(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for target, result in zip(targets, results, strict=True):
        if result is not target:
            target.copy_(result)


KERNEL = fused_kernel("adamw", adamw, when_traced)
