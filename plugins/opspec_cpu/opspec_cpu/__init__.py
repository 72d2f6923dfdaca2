"""The `cpu` backend: threaded SIMD kernels on NumPy arrays. Each loads at its first call."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from opspec import Backend, Kernel
from opspec.plugin import compose_mha, fallback_kernels, hookimpl

__all__ = ["opspec_backends"]

# `opspec_cpu.ops.NAME` defines the function `NAME`, and for these also `NAME_backward`.
_DIFFERENTIABLE = (
    "attention",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "rms_norm",
    "rotary",
    "softmax",
    "swiglu",
)
_OPERATORS = (*_DIFFERENTIABLE, "adamw", "quantize_fp8", "unscale_gradients")


@hookimpl
def opspec_backends() -> list[Backend]:
    """Announce the backend."""
    return [Backend("cpu", _kernels, api_version=1, framework="numpy")]


def _kernels() -> list[Kernel]:
    # Now, so that a Numba that cannot load takes out this backend and fails no call.
    importlib.import_module("numba")
    simd = {op: _simd_kernel(op) for op in _OPERATORS}
    # Large matrix products stay with NumPy's BLAS.
    (linear,) = (kernel for kernel in fallback_kernels("numpy") if kernel.op == "linear")
    return [*simd.values(), compose_mha(simd["attention"], linear)]


def _simd_kernel(op: str) -> Kernel:
    def on_demand(name: str) -> Callable[..., Any]:
        load = functools.cache(lambda: importlib.import_module(f"opspec_cpu.ops.{op}"))

        def function(*arrays: Any, **options: Any) -> Any:
            return getattr(load(), name)(*arrays, **options)

        return function

    forward = on_demand(op)

    def with_sinks(*arrays: Any, sinks: Any = None, **options: Any) -> Any:
        return forward(*arrays, sinks=sinks, **options)

    return Kernel(
        op,
        with_sinks if op == "attention" else forward,  # `**options` takes no later option.
        backward=on_demand(f"{op}_backward") if op in _DIFFERENTIABLE else None,
        reads_result=op in ("attention", "softmax"),
        framework="numpy",
        devices=["cpu"],
        dtypes=["float32", "bfloat16", "float16"],
        priority=10,
        name="simd",
    )
