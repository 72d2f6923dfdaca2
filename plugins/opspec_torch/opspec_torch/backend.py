"""The kernels of the backend `torch`, best first."""

from opspec import Kernel
from opspec.plugin import compose_mha, fallback_kernels
from opspec_torch.ops import attention, linear, softmax


def kernels() -> list[Kernel]:
    native = [softmax.KERNEL, linear.KERNEL, attention.KERNEL]
    mha = [compose_mha(attention.KERNEL, linear.KERNEL)]
    return [*native, *mha, *fallback_kernels("torch")]
