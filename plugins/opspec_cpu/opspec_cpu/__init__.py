"""The `cpu` backend: threaded SIMD kernels on NumPy arrays. Each loads at its first call."""

import importlib

from opspec import Backend, Kernel
from opspec.plugin import compose_mha, fallback_kernels, hookimpl
from opspec_cpu.catalogue import OPERATORS, simd_kernel

__all__ = ["opspec_backends"]


@hookimpl
def opspec_backends() -> list[Backend]:
    """Announce the backend."""
    return [Backend("cpu", _kernels, api_version=1, framework="numpy")]


def _kernels() -> list[Kernel]:
    # Now, so that a Numba that cannot load takes out this backend and fails no call.
    importlib.import_module("numba")
    simd = {op: simd_kernel(op) for op in OPERATORS}
    # Large matrix products stay with NumPy's BLAS.
    (linear,) = (kernel for kernel in fallback_kernels("numpy") if kernel.op == "linear")
    return [*simd.values(), compose_mha(simd["attention"], linear)]
