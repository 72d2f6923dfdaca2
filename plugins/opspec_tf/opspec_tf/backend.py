"""The kernels of the backend `tf`."""

from opspec import Kernel
from opspec.plugin import framework_kernels


def kernels() -> list[Kernel]:
    return framework_kernels("tf", [])
