"""The operators that programs call: each validates its arguments, chooses a kernel and runs it."""

import functools
import re
from collections.abc import Callable
from typing import Any

from opspec._adapters.framework import Framework
from opspec._adapters.operands import SizeUnknown
from opspec._base.call import Call
from opspec._base.tracer_marks import frame_fallback, runs_eagerly, runs_while_tracing, unconverted
from opspec._base.trees import Arguments
from opspec._dispatch import caveats, registry
from opspec._dispatch.arguments import prepare, size_needed
from opspec._dispatch.cache import DispatchCache, observers
from opspec._dispatch.kernel_choice import Explanation, choose, explain_choice
from opspec._dispatch.shortcuts import MISSED
from opspec._kernels.kernel import Precision, check_precision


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
    registry.contract(name)
    check_precision(precision)
    if backend is not None:
        registry.require_backend(backend)
    return _operator(name, backend, precision)


def validate(name: str, arguments: Arguments) -> None:
    """Raise what `get(name)(**arguments)` would raise before it ran a kernel."""
    may_be_cached = runs_eagerly() and not observers
    if may_be_cached and (cached := _cache(name, None, "strict").find((), arguments)):
        cached((), arguments, runs=False)
    else:
        prepare(registry.contract(name), (), arguments)


@functools.cache
def _cache(name: str, backend: str | None, precision: Precision) -> DispatchCache:
    return DispatchCache(backend, precision)


@functools.cache
def _operator(name: str, backend: str | None, precision: Precision) -> Callable[..., Any]:
    contract, cache = registry.contract(name), _cache(name, backend, precision)

    @unconverted
    def operator(*args: Any, **kwargs: Any) -> Any:
        frame_fallback()(recursive=True)
        if runs_eagerly() and not observers:
            for shortcut in cache.shortcuts:
                if (result := shortcut(args, kwargs)) is not MISSED:
                    return result
            if cached := cache.find(args, kwargs):
                return cached(args, kwargs)
        framework, arguments, call = prepare(contract, args, kwargs)
        if contract.under_autocast is not None and framework.autocast_dtype(call.device):
            xp = framework.namespace()
            return _run(framework, call, contract.under_autocast, xp, operator, **arguments)
        chosen, reasons = choose(call, framework.name, backend, precision)
        if chosen is None:
            raise NotImplementedError(str(Explanation(name, framework.name, None, reasons)))
        if precision == "strict" and (caveat := caveats.caveat(chosen, call)):
            caveats.warn_once(caveat, 1)
        if runs_eagerly():
            if not observers:
                cache.add(args, kwargs, chosen, call)
            for observe in observers:
                observe(call)
        return _run(framework, call, chosen.run, arguments, call)

    # Tracebacks take a function's name from its code object, and compilers key their caches by it.
    operator.__code__ = operator.__code__.replace(co_name=name)
    operator.__name__, operator.__qualname__ = name, _pickled_name(name, backend, precision)
    operator.__module__ = "opspec._operators"
    operator.__doc__ = contract.doc
    operator.__signature__ = contract.signature  # type: ignore[attr-defined]
    return operator


def _pickled_name(name: str, backend: str | None, precision: Precision) -> str:
    """The backend's name is escaped, because `pickle` takes a dot for an attribute access."""
    if backend is None and precision == "strict":
        return name
    quoted = re.sub("[%.:]", lambda mark: f"%{ord(mark[0]):x}", backend or "")
    return f"{name}:{quoted}:{precision}"


def _run(framework: Framework, call: Call, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `run` with autocast off. `frame_fallback` allows no `with` in the operator itself."""
    try:
        with framework.plain_arithmetic(call.device):
            return run(*args, **kwargs)
    except SizeUnknown:
        raise size_needed(call) from None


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
    _checked_operator(name, backend, precision)
    framework, _, call = prepare(registry.contract(name), args, kwargs)
    return explain_choice(call, framework.name, backend, precision)
