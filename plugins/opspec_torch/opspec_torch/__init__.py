"""The PyTorch plugin: an adapter, and two backends. Importing this loads no PyTorch."""

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, hookimpl


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("torch", module="torch", load=_adapter)]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [
        Backend("torch", _kernels, api_version=1, framework="torch"),
        Backend("torch-stock", _stock_kernels, api_version=1, framework="torch", audit=True),
    ]


def _adapter() -> Framework:
    from opspec_torch.adapter import TorchFramework

    return TorchFramework()


def _kernels() -> list[Kernel]:
    from opspec_torch.backend import kernels

    return kernels()


def _stock_kernels() -> list[Kernel]:
    from opspec_torch.stock import kernels

    return kernels()
