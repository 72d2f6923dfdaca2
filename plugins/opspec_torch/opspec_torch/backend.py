"""The kernels of the backend `torch`, best first."""

import importlib
import pkgutil
from dataclasses import replace

from opspec import Call, Kernel
from opspec.plugin import framework_kernels
from opspec_torch import ops
from opspec_torch.crossover import defers
from opspec_torch.devices import device_declines, is_cpu_or_nvidia
from opspec_torch.native import NATIVE
from opspec_torch.sharding import with_dtensor_support
from opspec_torch.triton import deferring_kernels


def kernels() -> list[Kernel]:
    names = [module.name for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")]
    native = [importlib.import_module(name).KERNEL for name in names]
    found = framework_kernels("torch", [*deferring_kernels(), *native], defers=defers)
    return [_on_any_device(kernel) if kernel.devices is None else kernel for kernel in found]


def _on_any_device(kernel: Kernel) -> Kernel:
    def declines(call: Call) -> str | None:
        reason = None if call.device == "cpu" else device_declines(call, kernel.name == NATIVE)
        return reason or (kernel.declines(call) if kernel.declines else None)

    return replace(with_dtensor_support(kernel), declines=declines, has_run_on=is_cpu_or_nvidia)
