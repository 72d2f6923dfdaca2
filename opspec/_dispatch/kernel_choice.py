"""Which kernel runs a call, and why no other does."""

import functools
import os
from dataclasses import dataclass

from opspec._base.call import Call
from opspec._base.tracer_marks import runs_while_tracing
from opspec._dispatch import caveats, registry
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import NEVER_RUN, Precision

BACKENDS_VARIABLE = "OPSPEC_BACKENDS"


def choose(
    call: Call, framework: str, backend: str | None, precision: Precision
) -> tuple[BoundKernel | None, dict[str, str]]:
    """The kernel to run, and why each that ranks above it was passed over."""
    reasons: dict[str, str] = {}
    deferring = None  # The best kernel that accepts the call, but would leave it to a faster one.
    for candidate in _candidates(call.op, framework, backend, _device_of(call)):
        if precision == "strict" and candidate.kernel.precision != "strict":
            reasons[candidate.label] = 'it is relaxed; ask for precision="relaxed" to admit it'
        elif reason := candidate.declines(call):
            reasons[candidate.label] = reason
        elif reason := candidate.defers(call):
            reasons[candidate.label] = reason
            deferring = candidate if deferring is None else deferring
        else:
            return candidate, reasons
    return deferring, reasons


def _device_of(call: Call) -> str:
    """The device with its index, as in "cuda:1": the GPUs of one machine may differ."""
    return next(iter(call.arrays.values())).device


@runs_while_tracing
def _candidates(
    op: str, framework: str, backend: str | None, device: str
) -> tuple[BoundKernel, ...]:
    return _ranked(op, framework, backend or os.environ.get(BACKENDS_VARIABLE, ""), device)


@functools.cache
def _ranked(op: str, framework: str, named: str, device: str) -> tuple[BoundKernel, ...]:
    """The kernels of `op`, best first.

    The order of the `named` backends decides, then whether a kernel has run on such hardware, and
    then its priority.
    """
    names = [name.strip() for name in named.split(",") if name.strip()]
    try:
        groups = [registry.require_backend(name) for name in names]
    except ValueError as error:
        raise ValueError(f"OPSPEC_BACKENDS={named}: {error}") from None
    if not names:
        backends = registry.backends().values()
        serving = [b.name for b in backends if not b.audit and b.framework in (None, framework)]
        groups = [tuple(kernel for name in serving for kernel in registry.kernels(name))]
    ranked: list[BoundKernel] = []
    for group in groups:
        suited = [b for b in group if (b.kernel.op, b.kernel.framework) == (op, framework)]
        ranked += sorted(suited, key=lambda b: (b.is_unproven(device), -b.kernel.priority))
    return tuple(ranked)


@dataclass(frozen=True)
class Explanation:
    """Which kernel runs a call. Kernels are named as "backend/kernel"."""

    op: str
    framework: str
    chosen: str | None
    passed_over: dict[str, str]
    """Each other kernel, with the reason."""
    caveat: str | None = None
    """Why the result may miss `strict` all the same."""
    unproven: bool = False
    """Whether the chosen kernel has never run on this hardware."""

    def __str__(self) -> str:
        reasons = [f"  {label}: {reason}" for label, reason in self.passed_over.items()]
        if self.chosen is not None:
            chosen = f"{self.chosen}, which has {NEVER_RUN}" if self.unproven else self.chosen
            lines = [f"{self.op} on {self.framework} runs {chosen}", *reasons, self.caveat]
            return "\n".join(filter(None, lines))
        problem = f"{self.op}: no kernel accepts this call on {self.framework} arrays."
        remedy = "Allow other backends (`backend=`, OPSPEC_BACKENDS); `opspec list` shows them."
        return "\n".join([problem, *reasons, remedy])


def explain_choice(
    call: Call, framework: str, backend: str | None, precision: Precision
) -> Explanation:
    chosen, reasons = choose(call, framework, backend, precision)
    device = _device_of(call)

    def why_not(other: BoundKernel) -> str:
        rank = f"it has {NEVER_RUN}" if other.is_unproven(device) else "it ranks lower"
        return reasons.get(other.label) or other.declines(call) or rank

    candidates = _candidates(call.op, framework, backend, device)
    passed_over = {other.label: why_not(other) for other in candidates if other is not chosen}
    if chosen is None:
        return Explanation(call.op, framework, None, passed_over)
    caveat = caveats.caveat(chosen, call) if precision == "strict" else None
    is_unproven = chosen.is_unproven(device)
    return Explanation(call.op, framework, chosen.label, passed_over, caveat, is_unproven)
