from torch import Tensor
from torch.nn import functional

from opspec_torch.native import as_dtype, native_kernel, widened


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, offset: float) -> Tensor:
    if weight is not None:  # The fused kernel takes one dtype.
        weight = as_dtype(weight if offset == 0 else widened(weight) + offset, x.dtype)
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


KERNEL = native_kernel("rms_norm", rms_norm)
