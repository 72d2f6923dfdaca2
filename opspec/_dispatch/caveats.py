"""Warnings about settings, such as TF32, under which a kernel may miss the `strict` class.

Such a setting belongs to the program. It also covers other threads, and backward passes that run
after a call has returned, so dispatch warns of it and never changes it.
"""

import sys
import warnings

from opspec._base.call import Call
from opspec._base.tracer_marks import runs_while_tracing
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel

_warned: set[str] = set()


def caveat(chosen: BoundKernel, call: Call) -> str | None:
    """Why `chosen` may miss `strict` on this call, under the program's present settings."""
    if _multiplies_in_float32(chosen, call):
        warning = _tf32_warning(chosen.framework.name, call.device)
        if warning is not None:
            return warning
    return chosen.kernel.caveat(call) if chosen.kernel.caveat else None


def depends_on_settings(chosen: BoundKernel, call: Call) -> bool:
    return chosen.kernel.caveat is not None or _multiplies_in_float32(chosen, call)


def warn_of_settings(chosen: BoundKernel, call: Call) -> None:
    """For a cached call, whose frame and the operator's lie between this and the caller's."""
    if found := caveat(chosen, call):
        warn_once(found, 3)


def _multiplies_in_float32(chosen: BoundKernel, call: Call) -> bool:
    """With the framework's own products, which a bridged kernel does not use."""
    is_float32 = chosen.contract.multiplies_matrices and call.dtype == "float32"
    return is_float32 and not chosen.is_bridged


@runs_while_tracing
def _tf32_warning(framework: str, device: str) -> str | None:
    remedy = registry.framework(framework).rounds_products(device)
    if not remedy:
        return None
    return sys.intern(  # `runs_while_tracing` keeps every distinct result for good.
        f"{framework} is set to round the operands of float32 matrix products on {device}, so "
        f'results may meet only the relaxed precision class. Pass precision="relaxed" to accept '
        f"that, or {remedy}."
    )


@runs_while_tracing
def warn_once(message: str, depth: int) -> None:
    """`depth` counts opspec's frames between this function and the caller's code."""
    if message not in _warned:
        warnings.warn(f"opspec: {message}", RuntimeWarning, stacklevel=4 + depth)
        _warned.add(message)
