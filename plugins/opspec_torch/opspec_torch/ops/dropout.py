from torch import Tensor
from torch.nn import functional

from opspec_torch.native import native_kernel


def dropout(x: Tensor, *, rate: float) -> Tensor:
    return functional.dropout(x, rate) if rate > 0 else x.clone()  # It would return `x` itself.


KERNEL = native_kernel("dropout", dropout)
