"""The TensorFlow plugin: an adapter, and two backends. It imports TensorFlow only when used."""

import importlib
import os
import sys
import tempfile

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, hookimpl


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("tf", module="tensorflow", load=_adapter)]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [
        Backend("tf", _kernels, api_version=1, framework="tf"),
        Backend("tf-stock", _stock_kernels, api_version=1, framework="tf", audit=True),
    ]


def _adapter() -> Framework:
    if "tensorflow" not in sys.modules:
        _import_quietly()
    from opspec_tf.adapter import TensorFlowFramework

    return TensorFlowFramework()


def _import_quietly() -> None:
    """Import TensorFlow, whose libraries write to stderr before they read any log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryFile() as noise, open(os.dup(2), "wb") as stderr:
        os.dup2(noise.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
        except BaseException:
            noise.seek(0)
            stderr.write(noise.read())  # The messages may explain the failure.
            raise
        finally:
            os.dup2(stderr.fileno(), 2)


def _kernels() -> list[Kernel]:
    from opspec_tf.backend import kernels

    return kernels()


def _stock_kernels() -> list[Kernel]:
    from opspec_tf.stock import kernels

    return kernels()
