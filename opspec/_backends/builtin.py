"""The built-in plugin: the contracts in `opspec.ops`, NumPy, and the `reference` backend."""

import importlib
import pkgutil
from functools import partial

from opspec import ops
from opspec._adapters.numpy import NUMPY
from opspec._backends.fallback import fallback_kernels
from opspec._contracts.contract import Contract
from opspec._dispatch.hooks import FrameworkLoader, hookimpl
from opspec._kernels.kernel import API_VERSION, Backend


@hookimpl
def opspec_contracts() -> list[Contract]:
    names = [module.name for module in pkgutil.iter_modules(ops.__path__) if module.name[0] != "_"]
    return [importlib.import_module(f"opspec.ops.{name}").CONTRACT for name in names]


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("numpy", module="numpy", load=lambda: NUMPY)]


@hookimpl
def opspec_backends() -> list[Backend]:
    kernels = partial(fallback_kernels, "numpy")
    return [Backend("reference", kernels, api_version=API_VERSION, framework="numpy")]
