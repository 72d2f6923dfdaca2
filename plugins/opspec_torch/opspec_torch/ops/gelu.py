import torch
from torch import Tensor
from torch.nn import functional

from opspec_torch import modes
from opspec_torch.native import native_kernel

_SATURATED = 10.0
_MODERATE = 1e9  # Its cube is far from overflowing.


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    form = "tanh" if approximate else "none"
    if x.dtype == torch.float16 or _is_moderate(x):
        return functional.gelu(x, approximate=form)
    # For a huge `x`, the tanh form's gradient overflows, and so does the erf form's result.
    near = functional.gelu(x.clamp(-_SATURATED, _SATURATED), approximate=form)
    return torch.where(x >= _SATURATED, x, near)


def _is_moderate(x: Tensor) -> bool:
    """Checking the range takes a fraction of the time that clamping does."""
    if not modes.may_read_values(x) or x.numel() == 0:
        return False
    lowest, highest = torch.aminmax(x.detach())
    return lowest.item() > -_MODERATE and highest.item() < _MODERATE


KERNEL = native_kernel("gelu", gelu)
