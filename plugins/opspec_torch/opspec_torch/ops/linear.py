from torch import Tensor
from torch.nn import functional

from opspec_torch.native import as_dtype, native_kernel
from opspec_torch.products import reduction_caveat


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # BLAS reads a matrix in either order, so neither layout of the weight is copied.
    weight = as_dtype(weight, x.dtype).t()
    return functional.linear(x, weight, None if bias is None else as_dtype(bias, x.dtype))


KERNEL = native_kernel("linear", linear, caveat=reduction_caveat)
