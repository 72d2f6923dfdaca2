"""The PyTorch plugin: an adapter, and three backends. Importing this loads no PyTorch."""

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, hookimpl

_TRITON_NOTE = (
    "They have passed on an H100. Of any GPU that is not sm_90: never run on this hardware. To put "
    "them first, set OPSPEC_BACKENDS=triton,torch."
)


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("torch", module="torch", load=_adapter)]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [
        Backend("torch", _kernels, api_version=1, framework="torch"),
        Backend("torch-stock", _stock_kernels, api_version=1, framework="torch", audit=True),
        # `torch` holds these kernels too, so a run of the suite that names neither has them once.
        Backend("triton", _triton, api_version=1, framework="torch", audit=True, note=_TRITON_NOTE),
    ]


def _adapter() -> Framework:
    from opspec_torch.adapter import TorchFramework

    return TorchFramework()


def _kernels() -> list[Kernel]:
    from opspec_torch.backend import kernels

    return kernels()


def _triton() -> list[Kernel]:
    from opspec_torch.triton import kernels

    return kernels()


def _stock_kernels() -> list[Kernel]:
    from opspec_torch.stock import kernels

    return kernels()
