"""The PyTorch plugin: an adapter, and three backends. Importing this loads no PyTorch."""

import importlib
from collections.abc import Callable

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
    main, stock, triton = map(_kernels_of, ("backend", "stock", "triton"))
    return [
        Backend("torch", main, api_version=1, framework="torch"),
        Backend("torch-stock", stock, api_version=1, framework="torch", audit=True),
        # `torch` holds these kernels too. As an audit, the suite runs them again only if asked.
        Backend("triton", triton, api_version=1, framework="torch", audit=True, note=_TRITON_NOTE),
    ]


def _adapter() -> Framework:
    from opspec_torch.adapter import TorchFramework

    return TorchFramework()


def _kernels_of(module: str) -> Callable[[], list[Kernel]]:
    return lambda: importlib.import_module(f"{__name__}.{module}").kernels()
