"""Sizes, and conditions on them, that a graph may not know until it runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from opspec._adapters.framework import Framework
from opspec._adapters.operands import Operand, wrapped
from opspec._base.call import ArrayInfo, Call
from opspec._base.tracer_marks import runs_eagerly
from opspec._base.trees import Arguments, Array, map_arrays

runtime_checks: ContextVar[list[tuple[Array, str]]] = ContextVar("runtime_checks")
"""During validation, the conditions on unknown sizes so far, each with its error message."""


def collect_runtime_checks(validate: Callable[[Call], None], call: Call) -> list[tuple[Array, str]]:
    """Validate `call`, and return the conditions that the graph must check when it runs."""
    checks: list[tuple[Array, str]] = []
    # `torch.compile` cannot trace a ContextVar, and guards its symbolic sizes itself.
    token = runtime_checks.set(checks) if runs_eagerly() else None
    try:
        validate(call)
    finally:
        if token is not None:
            runtime_checks.reset(token)
    return checks


def describe(op: str, framework: Framework, arguments: Arguments) -> Call:
    """The `Call` of these arguments, with an `Operand` for each unknown size."""

    def info_of(_: str, array: Array) -> ArrayInfo:
        info = framework.describe(array)
        for size in info.shape:
            if size is None:
                return replace(info, shape=wrapped(framework, framework.shape(array)))
        return info

    return Call(op, map_arrays(info_of, arguments))


def is_unknown(value: Any) -> bool:
    return isinstance(value, Operand)


def is_certain(condition: Any) -> bool:
    """Whether `condition` is known to hold."""
    return not is_unknown(condition) and condition


def at_least(size: Any, lowest: int) -> Any:
    return size + (size < lowest) * (lowest - size) if is_unknown(size) else max(size, lowest)


def at_most(size: Any, highest: Any) -> Any:
    if is_unknown(size) or is_unknown(highest):
        return size - (size > highest) * (size - highest)
    return min(size, highest)


def every(conditions: Sequence[Any]) -> Any:
    unknown = [condition for condition in conditions if is_unknown(condition)]
    if not all(condition for condition in conditions if not is_unknown(condition)):
        return False
    return functools.reduce(operator.and_, unknown) if unknown else True


def some(conditions: Sequence[Any]) -> Any:
    unknown = [condition for condition in conditions if is_unknown(condition)]
    if any(condition for condition in conditions if not is_unknown(condition)):
        return True
    return functools.reduce(operator.or_, unknown) if unknown else False


def same_size(a: Any, b: Any) -> Any:
    return True if is_unknown(a) and a is b else a == b


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return len(a) == len(b) and every([same_size(a[axis], b[axis]) for axis in range(len(a))])
