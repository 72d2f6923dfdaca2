from collections.abc import Sequence

import torch
from torch import Tensor

from opspec import Call
from opspec_torch import private_api
from opspec_torch.native import native_kernel, when_traced


def unscale_gradients(
    grads: Sequence[Tensor], scale: float | Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    unscaled = [grad.detach().to(torch.float32, copy=True) for grad in grads]
    # A plain tensor even beside sharded ones, whose ranks then agree on it.
    found_inf = torch.zeros((), dtype=torch.float32, device=unscaled[0].device)
    inverse = torch.ones_like(found_inf) / scale
    private_api.check_and_unscale_(unscaled, found_inf, inverse)
    return tuple(unscaled), found_inf.bool()


def declines(call: Call) -> str | None:
    return (
        "it takes the scale's inverse in float32" if call.dtype == "float64" else when_traced(call)
    )


KERNEL = native_kernel("unscale_gradients", unscale_gradients, declines)
