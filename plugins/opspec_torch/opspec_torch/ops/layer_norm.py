import torch
from torch import Tensor

from opspec_torch import modes
from opspec_torch.native import as_dtype, native_kernel, widened


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    data = widened(x) if x.element_size() == 2 and _needs_float32(x, weight, bias) else x
    weight = None if weight is None else as_dtype(weight, data.dtype)
    bias = None if bias is None else as_dtype(bias, data.dtype)
    if x.is_cpu and weight is not None and modes.may_be_differentiated(weight):
        # The CPU's gradient of the weight takes x * rstd - mean * rstd, which cancels badly.
        y = torch.layer_norm(data, x.shape[-1:], None, None, eps) * weight
        return as_dtype(y if bias is None else y + bias, x.dtype)
    return as_dtype(torch.layer_norm(data, x.shape[-1:], weight, bias, eps), x.dtype)


def _needs_float32(*tensors: Tensor | None) -> bool:
    """In 16 bits, the CPU's backward pass uses a rounded mean, and sums in 16 bits."""
    return any(tensor is not None and modes.may_be_differentiated(tensor) for tensor in tensors)


KERNEL = native_kernel("layer_norm", layer_norm)
