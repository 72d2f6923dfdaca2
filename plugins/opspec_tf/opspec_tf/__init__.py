"""The TensorFlow plugin: an adapter, and two backends. Importing this loads no TensorFlow."""

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, framework_kernels, hookimpl


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("tf", module="tensorflow", load=_adapter)]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [Backend("tf", _kernels, api_version=1, framework="tf")]


def _adapter() -> Framework:
    from opspec_tf.adapter import TensorFlowFramework

    return TensorFlowFramework()


def _kernels() -> list[Kernel]:
    return framework_kernels("tf", [])
