"""The Gaudi plugin: the backend `hpu`. It imports PyTorch and the bridge only when used."""

from importlib.util import find_spec

from opspec import Backend, Kernel
from opspec.plugin import Unavailable, hookimpl
from opspec_hpu.fastfold import fused_softmax, fused_softmax_bias

__all__ = ["fused_softmax", "fused_softmax_bias"]

_NOTE = "For Gaudi, but never run on this hardware. To check it, run: opspec conform hpu"


@hookimpl
def opspec_backends() -> list[Backend]:
    return [Backend("hpu", _kernels, api_version=1, framework="torch", note=_NOTE)]


def _kernels() -> list[Kernel]:
    if find_spec("habana_frameworks") is None:
        raise Unavailable(
            "Intel's Gaudi PyTorch bridge (habana_frameworks) is not installed. It comes with the "
            "Intel Gaudi software."
        )
    from opspec_hpu.backend import kernels

    return kernels()
