from torch import Tensor
from torch.nn import functional

from opspec_torch.native import native_kernel


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


KERNEL = native_kernel("swiglu", swiglu)
