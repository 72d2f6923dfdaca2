"""The choice of a kernel for each call."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opspec._adapters.framework import Framework
from opspec._adapters.operands import SizeUnknown
from opspec._base.call import Call
from opspec._base.tracer_marks import frame_fallback, runs_eagerly, runs_while_tracing, unconverted
from opspec._base.trees import Arguments
from opspec._contracts.contract import Contract
from opspec._dispatch import caveats, registry
from opspec._dispatch.arguments import prepare, size_needed
from opspec._dispatch.cache import Shortcuts, observers
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import NEVER_RUN, Precision, check_precision


@unconverted
def get(
    name: str, *, backend: str | None = None, precision: Precision = "strict"
) -> Callable[..., Any]:
    """Return the operator `name` as a function that picks a kernel from each call's arrays.

    Args:
        backend: Use only this backend's kernels.
        precision: "relaxed" also admits kernels that may round any intermediate value.
    """
    frame_fallback()(recursive=True)
    return _checked_operator(name, backend, precision)


@runs_while_tracing
def _checked_operator(name: str, backend: str | None, precision: Precision) -> Callable[..., Any]:
    _check_request(name, backend, precision)
    return _operator(name, backend, precision)


def _check_request(name: str, backend: str | None, precision: str) -> None:
    registry.contract(name)
    check_precision(precision)
    if backend is not None:
        registry.require_backend(backend)


def validate(name: str, arguments: Arguments) -> None:
    """Raise what `get(name)(**arguments)` would raise before it ran a kernel."""
    if runs_eagerly() and (shortcut := _shortcuts(name, None, "strict").find((), arguments)):
        shortcut((), arguments, runs=False)
    else:
        prepare(registry.contract(name), (), arguments)


@functools.cache
def _shortcuts(name: str, backend: str | None, precision: Precision) -> Shortcuts:
    return Shortcuts()


@functools.cache
def _operator(name: str, backend: str | None, precision: Precision) -> Callable[..., Any]:
    contract, shortcuts = registry.contract(name), _shortcuts(name, backend, precision)

    @unconverted
    def operator(*args: Any, **kwargs: Any) -> Any:
        frame_fallback()(recursive=True)
        if runs_eagerly() and (shortcut := shortcuts.find(args, kwargs)):
            return shortcut(args, kwargs)
        framework, arguments, call = prepare(contract, args, kwargs)
        if contract.under_autocast is not None and framework.autocast_dtype(call.device):
            return _under_autocast(contract, operator, framework, call, arguments)
        chosen, reasons = choose(call, framework.name, backend, precision)
        if chosen is None:
            raise NotImplementedError(str(Explanation(name, framework.name, None, reasons)))
        is_strict = precision == "strict"
        if is_strict and (caveat := caveats.caveat(chosen, call)):
            caveats.warn_once(caveat, 1)
        if runs_eagerly():
            shortcuts.add(args, kwargs, chosen, call, is_strict)
            for observe in observers:
                observe(call)
        return _run(chosen, arguments, call)

    # Its own code object gives it its own name in tracebacks, and its own cache in compilers.
    operator.__code__ = operator.__code__.replace(co_name=name)
    operator.__name__ = name
    operator.__module__, operator.__qualname__ = (
        "opspec._operators",
        _label(name, backend, precision),
    )
    operator.__doc__ = contract.doc
    operator.__signature__ = contract.signature  # type: ignore[attr-defined]
    return operator


def _label(name: str, backend: str | None, precision: Precision) -> str:
    """The operator's name in a pickle, where a dot would mean an attribute."""
    if backend is None and precision == "strict":
        return name
    quoted = re.sub("[%.:]", lambda mark: f"%{ord(mark[0]):x}", backend or "")
    return f"{name}:{quoted}:{precision}"


def _under_autocast(
    contract: Contract,
    operator: Callable[..., Any],
    framework: Framework,
    call: Call,
    arguments: Arguments,
) -> Any:
    assert contract.under_autocast is not None
    with framework.plain_arithmetic(call.device):
        return contract.under_autocast(framework.namespace(), operator, **arguments)


def _run(chosen: BoundKernel, arguments: Arguments, call: Call) -> Any:
    try:
        with chosen.framework.plain_arithmetic(call.device):
            return chosen.run(arguments, call)
    except SizeUnknown:
        raise size_needed(call) from None


def choose(
    call: Call, framework: str, backend: str | None, precision: Precision
) -> tuple[BoundKernel | None, dict[str, str]]:
    """The kernel to run, and why each that ranks above it was passed over."""
    reasons: dict[str, str] = {}
    deferring = None
    for candidate in _candidates(call.op, framework, backend, _device_of(call)):
        kernel = candidate.kernel
        if precision == "strict" and kernel.precision != "strict":
            reason: str | None = 'it is relaxed; ask for precision="relaxed" to admit it'
        else:
            reason = candidate.declines(call)
        if reason is None:
            reason = candidate.defers(call)
            if reason is not None and deferring is None:
                deferring = candidate
        if reason is None:
            return candidate, reasons
        reasons[candidate.label] = reason
    return deferring, reasons


def _device_of(call: Call) -> str:
    """With its index, since the GPUs of one machine may differ."""
    return next(iter(call.arrays.values())).device


@runs_while_tracing
def _candidates(
    op: str, framework: str, backend: str | None, device: str
) -> tuple[BoundKernel, ...]:
    return _ranked(op, framework, backend or os.environ.get("OPSPEC_BACKENDS", ""), device)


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


@unconverted
def explain(
    name: str,
    /,
    *args: Any,
    backend: str | None = None,
    precision: Precision = "strict",
    **kwargs: Any,
) -> Explanation:
    """Say which kernel `get(name)` would run for these arguments, and why no other."""
    frame_fallback()(recursive=True)
    _check_request(name, backend, precision)
    framework, _, call = prepare(registry.contract(name), args, kwargs)
    chosen, reasons = choose(call, framework.name, backend, precision)
    device = _device_of(call)

    def why_not(other: BoundKernel) -> str:
        rank = f"it has {NEVER_RUN}" if other.is_unproven(device) else "it ranks lower"
        return reasons.get(other.label) or other.declines(call) or rank

    candidates = _candidates(name, framework.name, backend, device)
    passed_over = {other.label: why_not(other) for other in candidates if other is not chosen}
    if chosen is None:
        return Explanation(name, framework.name, None, passed_over)
    caveat = caveats.caveat(chosen, call) if precision == "strict" else None
    is_unproven = chosen.is_unproven(device)
    return Explanation(name, framework.name, chosen.label, passed_over, caveat, is_unproven)
