"""The backend `torch-stock`: PyTorch's operators as a user would call them, with nothing repaired.

A binding translates layouts and spellings, and declines only what PyTorch's call cannot express.
"""

from opspec import Kernel
from opspec_torch.stock import attention, fp8, layers, losses, mha, training


def kernels() -> list[Kernel]:
    modules = (attention, mha, layers, losses, fp8, training)
    return [kernel for module in modules for kernel in module.KERNELS]
