"""Lets an eager call skip validation and dispatch, if one just like it has been through them."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from opspec._adapters.framework import Framework
from opspec._base.call import Call
from opspec._base.trees import root
from opspec._dispatch import caveats
from opspec._dispatch.arguments import check_arrays
from opspec._kernels.bound import BoundKernel


class Shortcut(Protocol):
    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], runs: bool = True) -> Any:
        """Make the checks that the earlier call has not settled and, if it `runs`, the call."""


# For each operator. Ever-changing sizes, seeds or rates must not fill the memory.
_MOST_CALLS, _MOST_ARRAYS = 256, 2**15
_CONSTANTS = frozenset([type(None), bool, int, float, str])
_fingerprints: dict[type, Callable[[Any], Hashable]] = {}

observers: list[Callable[[Call], None]] = []
"""Each is told of every eager call that dispatch runs. The cache is bypassed meanwhile."""


class Shortcuts:
    """One operator's earlier calls, by everything that validation and dispatch could see."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Framework, dict[Hashable, Shortcut]]] = {}
        self._arrays = 0

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Shortcut | None:
        known = None if observers else self._known.get(_key(args, kwargs))
        return None if known is None else known[1].get(known[0].modes())

    def add(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        chosen: BoundKernel,
        call: Call,
        is_strict: bool,
    ) -> None:
        framework = chosen.framework
        modes = framework.modes()
        if modes is None:
            return
        _fingerprints.update(dict.fromkeys(framework.plain_types, framework.fingerprint))
        key = _key(args, kwargs)
        if key is None:
            return
        if len(self._known) >= _MOST_CALLS or self._arrays > max(
            _MOST_ARRAYS, 2 * len(call.arrays)
        ):
            self._known.clear()
            self._arrays = 0
        self._arrays += len(call.arrays)
        shortcuts = self._known.setdefault(key, (framework, {}))[1]
        shortcuts[modes] = _shortcut(chosen, call, args, kwargs, is_strict)


def _key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    try:
        backends = os.environ.get("OPSPEC_BACKENDS")
        return (backends, *kwargs, *_traits((*args, *kwargs.values())))
    except Exception:  # An array of another type, or one that validation will refuse.
        return None


def _traits(values: Iterable[Any]) -> list[Hashable]:
    traits: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _fingerprints:
            traits.append(_fingerprints[kind](value))
        elif kind in _CONSTANTS:
            traits.append((kind, value))
        elif isinstance(value, (tuple, list)):
            traits.append((kind, *_traits(value)))
        else:
            raise TypeError
    return traits


def _shortcut(
    chosen: BoundKernel, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], is_strict: bool
) -> Shortcut:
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

    def shortcut(args: Sequence[Any], kwargs: Mapping[str, Any], runs: bool = True) -> Any:
        if checks_settings and (caveat := caveats.caveat(chosen, call)):
            caveats.warn_once(caveat, 2)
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

    return shortcut
