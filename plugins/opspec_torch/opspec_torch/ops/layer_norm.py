from torch import Tensor
from torch.nn import functional

from opspec_torch.native import as_dtype, native_kernel, widened


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    # In 16 bits, the CPU kernel saves its mean in 16 bits too, which spoils the gradients.
    wide = widened(x)
    weight, bias = (None if p is None else as_dtype(p, wide.dtype) for p in (weight, bias))
    return as_dtype(functional.layer_norm(wide, x.shape[-1:], weight, bias, eps), x.dtype)


KERNEL = native_kernel("layer_norm", layer_norm)
