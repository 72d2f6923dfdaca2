"""The backend `jax`. Importing this loads no JAX."""

from opspec import Backend, Framework, Kernel
from opspec.plugin import FrameworkLoader, fallback_kernels, hookimpl


@hookimpl
def opspec_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("jax", module="jax", load=adapter)]


@hookimpl
def opspec_backends() -> list[Backend]:
    return [Backend("jax", kernels, api_version=1, framework="jax")]


def adapter() -> Framework:
    from opspec_jax.adapter import JaxFramework

    return JaxFramework()


def kernels() -> list[Kernel]:
    # JAX's arrays cannot be updated in place, as `adamw` asks.
    return [kernel for kernel in fallback_kernels("jax") if kernel.op != "adamw"]
