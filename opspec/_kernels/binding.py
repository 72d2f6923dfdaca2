"""How a contract's arguments reach a function that may take only some of them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

from opspec._contracts.contract import Contract, EveryOption

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Binding:
    """Arrays bind by position and options by name.

    `None` means "not given", so a parameter with a default keeps its default. A positional
    parameter with no default needs a value; a keyword-only one receives the `None`, as does one
    that has no default in the contract either.

    Args:
        leading: How many arguments come before the contract's.
        extras: Names that the function may take besides the contract's.
        knows: Those of the contract's `later_options` that the function's `**options` may get.
    """

    def __init__(
        self,
        contract: Contract,
        function: Callable[..., Any],
        *,
        leading: int = 0,
        extras: tuple[str, ...] = (),
        knows: Collection[str] = (),
    ) -> None:
        self.function = function
        self.defaults = contract.defaults
        required = [name for name in contract.positional if name not in contract.defaults]
        options = [name for name in contract.parameters if name not in contract.positional]
        options += extras
        parameters = parameters_of(function, leading + len(required))
        kinds = [p.kind for p in parameters]

        named = {p.name: p for p in parameters[leading:] if p.kind in _NAMED}
        slots = [p for p in parameters if p.kind in _POSITIONAL and p.name not in options][leading:]
        optional = contract.positional[len(required) :]
        taken = dict(zip(required, slots, strict=False))
        taken |= {name: named[name] for name in (*optional, *options) if name in named}
        # An optional array may have another name. A slot with a default such as 1e-5 is no array.
        for name, slot in zip(optional, slots[len(required) :], strict=False):
            if slot not in taken.values() and (slot.default is None or slot.default is slot.empty):
                taken.setdefault(name, slot)

        self.keywords = {
            name: p.name for name, p in taken.items() if name not in required and p.kind in _NAMED
        }
        """The function's name for each argument that it is passed by name."""
        has_rest = Parameter.VAR_POSITIONAL in kinds
        by_position = (n for n in contract.positional if n in taken or has_rest)
        self.positional = tuple(name for name in by_position if name not in self.keywords)
        if Parameter.VAR_KEYWORD in kinds:
            others = [n for n in (*contract.positional, *options) if n not in self.positional]
            if parameters[-1].annotation is not EveryOption:  # It may ignore what it never met.
                others = [n for n in others if n not in contract.later_options or n in knows]
            self.keywords = {name: name for name in others} | self.keywords
        self.takes = frozenset([*self.positional, *self.keywords])
        self.keeps_default = frozenset(n for n, p in taken.items() if p.default is not p.empty)
        self.needs_value = tuple(
            name
            for name, p in taken.items()
            if p.default is p.empty and p.kind in _POSITIONAL and name not in required
        )

        unfilled = [
            p.name
            for p in parameters[leading:]
            if p.default is p.empty and p.kind in _POSITIONAL + _NAMED and p not in taken.values()
        ]
        if unfilled or not self.takes.issuperset(required):
            problem = f"needs {', '.join(unfilled)}" if unfilled else "takes too few arrays"
            raise TypeError(
                f"{getattr(function, '__name__', function)} {problem}, but {contract.name} passes "
                f"{', '.join(contract.positional)} by position, and by name any of: "
                f"{', '.join(options) or 'nothing'}. Wrap it in a function with those parameters."
            )

    def declines(self, arguments: Mapping[str, Any]) -> str | None:
        """Why the function's parameters cannot express `arguments`, if they cannot."""
        for name, value in arguments.items():
            if name not in self.takes and not self.is_default(name, value):
                return f"it has no parameter {name}"
        for name in self.needs_value:
            if name in arguments and arguments[name] is None:
                return f"it needs {name}"
        return None

    def is_default(self, name: str, value: Any) -> bool:
        if name not in self.defaults:
            return False
        return value is None if self.defaults[name] is None else value == self.defaults[name]

    def __call__(self, arguments: Mapping[str, Any], *leading: Any) -> Any:
        return self.for_calls_like(arguments)(arguments, *leading)

    def named(self, example: Mapping[str, Any]) -> list[tuple[str, str]]:
        """The function's name and the contract's for each argument that is passed by name."""
        return [
            (own, name)
            for name, own in self.keywords.items()
            if example[name] is not None or name not in self.keeps_default
        ]

    def for_calls_like(
        self, example: Mapping[str, Any], stand_in: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """`__call__`, specialised for arguments that are `None` in the same places as `example`."""
        function = self.function if stand_in is None else stand_in
        positional, keywords = self.positional, self.named(example)

        def call(arguments: Mapping[str, Any], *leading: Any) -> Any:
            by_name = {}
            for own, name in keywords:  # Quicker than a comprehension, before Python 3.12.
                by_name[own] = arguments[name]
            return function(*leading, *[arguments[name] for name in positional], **by_name)

        return call


def parameters_of(function: Callable[..., Any], arrays: int) -> list[Parameter]:
    try:
        # A layer's `__call__` takes anything, and hands it to `forward`.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # A compiled function with no signature gets the arrays alone.
        return [Parameter(f"array{index}", Parameter.POSITIONAL_ONLY) for index in range(arrays)]
