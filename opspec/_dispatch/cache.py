"""The dispatch cache: an eager call like an earlier one goes straight to the same kernel.

Most go through a shortcut, which serves a whole family of sizes. The rest are found by a key that
holds their exact sizes. A long list's would take longer to read than its arrays take to update, so
the key leaves those to the framework's `recognizer`, if it has one.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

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
_LONG_LIST = 8
_fingerprints: dict[type, Callable[[Any], Hashable]] = {}
_recognized: set[type] = set()

observers: list[Callable[[Call], None]] = []
"""Callbacks that get every eager call. While there is one, the cache is bypassed."""


class _Entry(NamedTuple):
    framework: Framework
    modes: Hashable
    recognizer: Callable[..., bool] | None
    cached: CachedCall
    may_have_shortcut: bool
    """If so, it serves only during a pause: its shortcut was put off, or has been pushed out."""


class DispatchCache:
    """One operator's earlier calls, keyed by everything that validation and dispatch can see."""

    def __init__(self, backend: str | None, precision: Precision) -> None:
        self.shortcuts: tuple[Shortcut, ...] = ()
        self._choice = backend, precision
        self._known: dict[Hashable, list[_Entry]] = {}
        self._calls = self._arrays = self._pause = 0

    def find(self, args: Sequence[Any], kwargs: Arguments) -> CachedCall | None:
        """For a call that no shortcut took. It counts towards the pause's end."""
        key = _Key(args, kwargs)
        entries, self._pause = self._known.get(key.value, []), self._pause - 1
        for entry in entries:
            framework, modes, recognizer, cached, may_have_shortcut = entry
            if framework.modes() == modes and (recognizer is None or recognizer(*key.arrays)):
                if not may_have_shortcut or self._pause > 0:
                    return cached
                self._known[key.value] = [other for other in entries if other is not entry]
        return None

    def add(self, args: Sequence[Any], kwargs: Arguments, chosen: BoundKernel, call: Call) -> None:
        framework = chosen.framework
        modes = framework.modes()
        if modes is None:
            return
        may_have_shortcut = can_have_shortcut(chosen, call, (*args, *kwargs.values()))
        if may_have_shortcut and self._pause <= 0:
            may_have_shortcut = self._add_shortcut(args, kwargs, chosen, call)
        _fingerprints.update(dict.fromkeys(framework.plain_types, framework.fingerprint))
        if framework.provides("recognizer"):
            _recognized.update(framework.plain_types)
        key = _Key(args, kwargs)
        if key.value is None or not {*map(type, key.arrays)} <= _fingerprints.keys():
            return
        if self._calls >= _MOST_CALLS or self._arrays > max(_MOST_ARRAYS, 2 * len(call.arrays)):
            self._known.clear()
            self._calls = self._arrays = 0
        self._calls, self._arrays = self._calls + 1, self._arrays + len(call.arrays)
        recognizer = None if key.is_whole else framework.recognizer(tuple(key.arrays), exactly=True)
        is_strict = self._choice[1] == "strict"
        cached = _cached_call(chosen, call, args, kwargs, is_strict, key.is_whole)
        entry = _Entry(framework, modes, recognizer, cached, may_have_shortcut)
        self._known.setdefault(key.value, []).append(entry)

    def _add_shortcut(
        self, args: Sequence[Any], kwargs: Arguments, chosen: BoundKernel, call: Call
    ) -> bool:
        """Return whether one could be written, which takes as long as twenty validations."""
        shortcut = shortcut_for(chosen, call, args, kwargs, self._choice)
        if shortcut is None or len(self.shortcuts) == _MOST_SHORTCUTS:
            self._pause = _PAUSE
        if shortcut is not None:
            self.shortcuts = (shortcut, *self.shortcuts)[:_MOST_SHORTCUTS]
        return shortcut is not None


class _Key:
    def __init__(self, args: Sequence[Any], kwargs: Arguments) -> None:
        self.arrays: list[Any] = []
        self.is_whole = True
        """Whether `value` covers every array."""
        try:
            parts = self._parts((*args, *kwargs.values()))
            self.value: Hashable = (os.environ.get(BACKENDS_VARIABLE), *kwargs, *parts)
        except Exception:  # An array of another type, or one that validation will refuse.
            self.value = None

    def _parts(self, values: Iterable[Any]) -> list[Hashable]:
        parts: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _fingerprints:
                parts.append(_fingerprints[kind](value))
                self.arrays.append(value)
            elif kind in CONSTANTS:
                parts.append((kind, value))
            elif not isinstance(value, (tuple, list)):
                raise TypeError
            elif len(value) > _LONG_LIST and type(value[0]) in _recognized:
                parts.append((kind, len(value), *value[0].shape))
                self.arrays += value
                self.is_whole = False
            else:
                parts.append((kind, *self._parts(value)))
        return parts


def _cached_call(
    chosen: BoundKernel,
    call: Call,
    args: Sequence[Any],
    kwargs: Arguments,
    is_strict: bool,
    checks_writes: bool,
) -> CachedCall:
    contract, framework, device = chosen.contract, chosen.framework, call.device
    # The options are part of the key, so only the arguments that hold arrays can differ.
    holders, first = {root(path) for path in call.arrays}, contract.bind(args, kwargs)
    places = [
        (name, i) for i, name in enumerate(contract.positional[: len(args)]) if name in holders
    ]
    named = [name for name in kwargs if name in holders]
    lists = [name for name in holders if isinstance(first[name], list)]
    checks_arrays = (contract.in_place and checks_writes) or bool(contract.value_rules)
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
