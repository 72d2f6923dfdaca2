"""How a contract's arguments reach a function that may take only some of them."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from opspec._contract import Contract

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Binding:
    """Arrays bind by position and options by name.

    `None` means "not given", so a parameter with a default keeps its default. A positional
    parameter with no default needs a value; a keyword-only one receives the `None`.

    Args:
        leading: How many arguments come before the contract's.
        extras: Names that the function may take besides the contract's.
    """

    def __init__(
        self,
        contract: Contract,
        function: Callable[..., Any],
        *,
        leading: int = 0,
        extras: tuple[str, ...] = (),
    ) -> None:
        self.function = function
        self.defaults = contract.defaults
        required = [name for name in contract.positional if name not in contract.defaults]
        options = [name for name in contract.parameters if name not in contract.positional]
        options += extras
        parameters = _parameters(function, leading + len(required))
        kinds = [p.kind for p in parameters]

        slots = [p for p in parameters if p.kind in _POSITIONAL and p.name not in options][leading:]
        count = len(contract.positional) if Parameter.VAR_POSITIONAL in kinds else len(slots)
        self.positional = contract.positional[:count]
        taken = dict(zip(self.positional, slots, strict=False))
        named = {p.name: p for p in parameters if p.kind in _NAMED and p not in slots[:count]}
        by_name = [*contract.positional[count:], *options]
        taken |= {name: named[name] for name in by_name if name in named}
        self.named = tuple(n for n in by_name if n in named or Parameter.VAR_KEYWORD in kinds)

        self.takes = frozenset(self.positional + self.named)
        self.keeps_default = frozenset(n for n, p in taken.items() if p.default is not p.empty)
        self.needs_value = tuple(
            name for name, p in taken.items() if p.default is p.empty and p.kind in _POSITIONAL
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

    def objection(self, arguments: Mapping[str, Any]) -> str | None:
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
        omitted = [n for n in arguments if arguments[n] is None and n in self.keeps_default]
        positional = list(self.positional)
        while positional and positional[-1] in omitted:
            positional.pop()
        return self.function(
            *leading,
            *[arguments[name] for name in positional],
            **{name: arguments[name] for name in self.named if name not in omitted},
        )


def _parameters(function: Callable[..., Any], arrays: int) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A compiled function with no signature gets the arrays alone.
        return [Parameter(f"array{index}", Parameter.POSITIONAL_ONLY) for index in range(arrays)]
