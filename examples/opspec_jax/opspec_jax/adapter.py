"""JAX as opspec sees it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opspec import ArrayInfo, Framework
from opspec.plugin import ArrayNamespace


def reduction(name: str) -> Callable[..., Any]:
    return lambda x, axes, keepdims: getattr(jnp, name)(x, axis=axes, keepdims=keepdims)


def maximum(x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    """XLA's own may lose a NaN."""
    has_nan = jnp.isnan(x).any(axes, keepdims=keepdims)
    return jnp.where(has_nan, jnp.nan, x.max(axes, keepdims=keepdims)).astype(x.dtype)


PRIMITIVES = {
    **{name: getattr(jnp, name) for name in dir(jnp)},
    **{name: reduction(name) for name in ("sum", "min", "any", "all")},
    **{name: jnp.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64")},
    **{name: jnp.dtype(name) for name in ("float16", "bfloat16", "float32", "float64")},
    "max": maximum,
    "erf": jax.lax.erf,
    "concat": jnp.concatenate,
}


class JaxFramework(Framework):
    name = "jax"

    def __init__(self) -> None:
        # `jax.numpy` would nearly do, but references ask arrays for a device, which tracers lack.
        self.xp = ArrayNamespace(self, SimpleNamespace(**PRIMITIVES))

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def from_numpy(self, array: Any) -> Any:
        with self.plain_arithmetic("cpu"):
            return jnp.array(array)

    def describe(self, array: Any) -> ArrayInfo:
        return ArrayInfo(array.shape, array.dtype.name, needs_gradient=is_traced(array))

    def peek(self, array: Any) -> Any:
        return None if is_traced(array) else np.asarray(array)

    def namespace(self) -> Any:
        return self.xp

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def plain_arithmetic(self, device: str) -> Any:
        return jax.enable_x64(True)  # Labels and seeds are int64.

    def stop_gradient(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

    def vjp(self, function: Any, arrays: Any, cotangents: Any) -> Any:
        outputs, pull_back = jax.vjp(function, *arrays)
        pairs = zip(outputs, cotangents, strict=True)
        return outputs, pull_back(tuple(jnp.zeros_like(y) if dy is None else dy for y, dy in pairs))

    def custom_gradient(
        self, forward: Any, backward: Any, arrays: Any, keeps_outputs: bool = True
    ) -> Any:
        wanted = [is_traced(array) for array in arrays]
        function = jax.custom_vjp(forward)

        def saving(inputs: Any) -> Any:
            outputs = forward(inputs)
            return outputs, (inputs, outputs)

        function.defvjp(saving, lambda saved, dys: (backward(*saved, dys, wanted, False),))
        return function(arrays)


def is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)
