"""The Paddle plugin: an adapter, and two backends. It imports Paddle only when used."""

import warnings

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, hookimpl


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("paddle", module="paddle", load=_adapter, package="paddlepaddle")]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [
        Backend("paddle", _kernels, api_version=1, framework="paddle"),
        Backend("paddle-stock", _stock_kernels, api_version=1, framework="paddle", audit=True),
    ]


def _adapter() -> Framework:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        from opspec_paddle.adapter import PaddleFramework

    return PaddleFramework()


def _kernels() -> list[Kernel]:
    from opspec_paddle.backend import kernels

    return kernels()


def _stock_kernels() -> list[Kernel]:
    from opspec_paddle.stock import kernels

    return kernels()
