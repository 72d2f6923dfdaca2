import torch
from torch import Tensor
from torch.nn import functional

from opspec_torch.native import native_kernel

_SATURATED = 10.0


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    form = "tanh" if approximate else "none"
    if x.dtype == torch.float16:
        return functional.gelu(x, approximate=form)
    # Past float16's range, the tanh form's gradient overflows, and so does the erf form's result.
    near = functional.gelu(functional.hardtanh(x, -_SATURATED, _SATURATED), approximate=form)
    return torch.where(x >= _SATURATED, x, near)


KERNEL = native_kernel("gelu", gelu)
