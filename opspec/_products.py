"""A framework may be set to multiply float32 matrices in TF32, which `strict` does not allow.

The setting is the program's, and covers its other threads and the backward passes that run after
a call has returned. So dispatch leaves it alone, and says what it costs.
"""

import warnings

from opspec import _registry
from opspec._call import Call
from opspec._contract import Contract
from opspec._tracing import runs_while_tracing

_warned: set[tuple[str, str]] = set()


def multiplies_in_float32(contract: Contract, call: Call) -> bool:
    # Autocast lowers just the operators that multiply matrices. TF32 holds fp8 values exactly.
    return bool(contract.autocast) and call.dtype == "float32" and contract.name != "fp8_linear"


def caveat(framework: str, device: str) -> str | None:
    remedy = _registry.framework(framework).rounds_products(device)
    return remedy and (
        f"{framework} is set to round the operands of float32 matrix products on {device}, so "
        f'results may meet only the relaxed precision class. Pass precision="relaxed" to accept '
        f"that, or {remedy}."
    )


@runs_while_tracing
def warn_once(framework: str, device: str, depth: int) -> None:
    """`depth` counts opspec's frames between this and the program."""
    if (framework, device) not in _warned and (message := caveat(framework, device)):
        warnings.warn(f"opspec: {message}", RuntimeWarning, stacklevel=4 + depth)
        _warned.add((framework, device))
