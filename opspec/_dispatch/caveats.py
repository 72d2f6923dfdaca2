"""A framework may be set to round matrix products in ways that `strict` does not allow.

The setting is the program's, and covers its other threads and the backward passes that run after
a call has returned. So dispatch leaves it alone, and says what it costs.
"""

import functools
import warnings

from opspec._base.call import Call
from opspec._base.tracer_marks import runs_while_tracing
from opspec._contracts.contract import Contract
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel

_warned: set[str] = set()


def caveat(chosen: BoundKernel, call: Call) -> str | None:
    """Why `chosen` may miss `strict` on this call, under the program's present settings."""
    if _multiplies_in_float32(chosen.contract, call):
        rounded = _rounded_operands(chosen.framework.name, call.device)
        if rounded is not None:
            return rounded
    return chosen.kernel.caveat(call) if chosen.kernel.caveat else None


def depends_on_settings(chosen: BoundKernel, call: Call) -> bool:
    return chosen.kernel.caveat is not None or _multiplies_in_float32(chosen.contract, call)


def _multiplies_in_float32(contract: Contract, call: Call) -> bool:
    return contract.multiplies_matrices and call.dtype == "float32"


@runs_while_tracing
def _rounded_operands(framework: str, device: str) -> str | None:
    remedy = registry.framework(framework).rounds_products(device)
    return _advice(framework, device, remedy) if remedy else None


@functools.cache  # `runs_while_tracing` keeps each object that it is given.
def _advice(framework: str, device: str, remedy: str) -> str:
    return (
        f"{framework} is set to round the operands of float32 matrix products on {device}, so "
        f'results may meet only the relaxed precision class. Pass precision="relaxed" to accept '
        f"that, or {remedy}."
    )


@runs_while_tracing
def warn_once(message: str, depth: int) -> None:
    """`depth` counts opspec's frames between this and the program."""
    if message not in _warned:
        warnings.warn(f"opspec: {message}", RuntimeWarning, stacklevel=4 + depth)
        _warned.add(message)
