"""The dispatch cache: an eager call like an earlier one goes straight to the same kernel.

Most go through a shortcut, which serves a whole family of sizes. The rest are found by a key that
holds their exact sizes.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

from opspec._adapters.framework import Framework
from opspec._base.call import Call
from opspec._base.trees import Arguments, root
from opspec._dispatch import caveats
from opspec._dispatch.arguments import check_arrays
from opspec._dispatch.kernel_choice import BACKENDS_VARIABLE
from opspec._dispatch.shortcuts import CONSTANTS, Shortcut, can_have_shortcut, shortcut_for
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Precision

CachedCall: TypeAlias = Callable[..., Any]
"""`cached(args, kwargs, runs=True)` checks what the key does not cover, and runs the kernel."""

# Limits for each operator, so that ever-changing sizes, seeds or rates do not fill the memory.
_MOST_CALLS, _MOST_ARRAYS = 256, 2**15
_MOST_SHORTCUTS = 12  # Each that misses costs a call some time.
_PAUSE = 256  # Calls before the next shortcut, where one failed or pushed another out.
_fingerprints: dict[type, Callable[[Any], Hashable]] = {}

observers: list[Callable[[Call], None]] = []
"""Callbacks that get every eager call. While there is one, the cache is bypassed."""


class DispatchCache:
    """One operator's earlier calls, keyed by everything that validation and dispatch can see."""

    def __init__(self, backend: str | None, precision: Precision) -> None:
        self.shortcuts: tuple[Shortcut, ...] = ()
        self._choice = backend, precision
        self._known: dict[Hashable, tuple[Framework, dict[Hashable, CachedCall]]] = {}
        self._arrays = self._pause = 0

    def find(self, args: Sequence[Any], kwargs: Arguments) -> CachedCall | None:
        known = None if observers else self._known.get(_key(args, kwargs))
        return None if known is None else known[1].get(known[0].modes())

    def add(self, args: Sequence[Any], kwargs: Arguments, chosen: BoundKernel, call: Call) -> None:
        framework = chosen.framework
        modes = framework.modes()
        if modes is None:
            return
        self._add_shortcut(args, kwargs, chosen, call)
        _fingerprints.update(dict.fromkeys(framework.plain_types, framework.fingerprint))
        key = _key(args, kwargs)
        if key is None:
            return
        most_arrays = max(_MOST_ARRAYS, 2 * len(call.arrays))
        if len(self._known) >= _MOST_CALLS or self._arrays > most_arrays:
            self._known.clear()
            self._arrays = 0
        self._arrays += len(call.arrays)
        by_modes = self._known.setdefault(key, (framework, {}))[1]
        by_modes[modes] = _cached_call(chosen, call, args, kwargs, self._choice[1] == "strict")

    def _add_shortcut(
        self, args: Sequence[Any], kwargs: Arguments, chosen: BoundKernel, call: Call
    ) -> None:
        """Writing one takes as long as twenty validations."""
        self._pause -= 1
        if self._pause > 0:
            return
        if not can_have_shortcut(chosen, call, (*args, *kwargs.values())):
            return
        shortcut = shortcut_for(chosen, call, args, kwargs, self._choice)
        if shortcut is None or len(self.shortcuts) == _MOST_SHORTCUTS:
            self._pause = _PAUSE
        if shortcut is not None:
            self.shortcuts = (shortcut, *self.shortcuts)[:_MOST_SHORTCUTS]


def _key(args: Sequence[Any], kwargs: Arguments) -> Hashable:
    try:
        backends = os.environ.get(BACKENDS_VARIABLE)
        return (backends, *kwargs, *_key_parts((*args, *kwargs.values())))
    except Exception:  # An array of another type, or one that validation will refuse.
        return None


def _key_parts(values: Iterable[Any]) -> list[Hashable]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _fingerprints:
            parts.append(_fingerprints[kind](value))
        elif kind in CONSTANTS:
            parts.append((kind, value))
        elif isinstance(value, (tuple, list)):
            parts.append((kind, *_key_parts(value)))
        else:
            raise TypeError
    return parts


def _cached_call(
    chosen: BoundKernel, call: Call, args: Sequence[Any], kwargs: Arguments, is_strict: bool
) -> CachedCall:
    contract, framework, device = chosen.contract, chosen.framework, call.device
    # The options are part of the key, so only the arguments that hold arrays can differ.
    holders, first = {root(path) for path in call.arrays}, contract.bind(args, kwargs)
    places = [
        (name, i) for i, name in enumerate(contract.positional[: len(args)]) if name in holders
    ]
    named = [name for name in kwargs if name in holders]
    lists = [name for name in holders if isinstance(first[name], list)]
    checks_arrays = contract.in_place or bool(contract.value_rules)
    checks_settings = is_strict and caveats.depends_on_settings(chosen, call)
    needs_context = not isinstance(framework.plain_arithmetic(device), nullcontext)
    template, run = dict(call.arguments), chosen.runner(call)

    def cached(args: Sequence[Any], kwargs: Arguments, runs: bool = True) -> Any:
        if checks_settings:
            caveats.warn_of_settings(chosen, call)
        arguments = template.copy()
        for name, index in places:
            arguments[name] = args[index]
        for name in named:
            arguments[name] = kwargs[name]
        for name in lists:
            arguments[name] = tuple(arguments[name])
        if checks_arrays:
            check_arrays(contract, framework, arguments, call)
        if not runs:
            return None
        if not needs_context:
            return run(arguments)
        with framework.plain_arithmetic(device):
            return run(arguments)

    return cached
