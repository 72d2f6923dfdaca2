"""Numbers that record each condition that is asked of them, as Python source.

Validation and the kernels' rules run once on these. Any later call that meets the same conditions,
in their order, would take the same path through that code, whatever its sizes are.
"""

import math
import operator
from collections.abc import Callable
from typing import Any


class Guards:
    def __init__(self) -> None:
        self.conditions: dict[str, None] = {}
        """In order, each once."""
        self.constants: dict[str, Any] = {}
        """The values behind the names in the conditions."""

    def add(self, condition: str) -> None:
        self.conditions[condition] = None

    def name(self, value: Any) -> str:
        """Source that gives `value`."""
        if type(value) is Guarded:
            return value.source
        if value is None or type(value) is bool:
            return repr(value)
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        name = next((name for name, known in self.constants.items() if known is value), None)
        name = name or f"constant{len(self.constants)}"
        self.constants[name] = value
        return name


def _value(number: Any) -> Any:
    return number.value if type(number) is Guarded else number


def _is_number(value: Any) -> bool:
    return type(value) in (Guarded, bool, int, float)


def _arithmetic(sign: str, apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def combine(guards: Guards, a: Any, b: Any) -> Any:
        if not (_is_number(a) and _is_number(b)):  # Such as a list that is to be repeated.
            return apply(*(each.fixed() if type(each) is Guarded else each for each in (a, b)))
        if sign == "*" and type(a) is int and a == 1:  # A product's first factor.
            return b
        source = f"({guards.name(a)} {sign} {guards.name(b)})"
        return Guarded(guards, source, apply(_value(a), _value(b)))

    return (lambda a, b: combine(a.guards, a, b)), (lambda b, a: combine(b.guards, a, b))


def _comparison(sign: str, compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "Guarded", other: Any) -> Any:
        if other is None or type(other) is str:
            return compare(self.value, other)
        if not _is_number(other):
            return compare(self.fixed(), other)
        holds = compare(self.value, _value(other))
        self.guards.add(f"{'' if holds else 'not '}{self.source} {sign} {self.guards.name(other)}")
        return holds

    return method


def _fixing(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(self.fixed(), *others)


class Guarded:
    """An int or a float. A use that cannot be followed, as a key or in text, fixes its value.

    It is no subclass of either, or C code would read its value unseen.
    """

    def __init__(self, guards: Guards, source: str, value: float) -> None:
        self.guards, self.source, self.value = guards, source, value

    def fixed(self) -> Any:
        self.guards.add(f"{self.source} == {self.guards.name(self.value)}")
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sends a rule down the path that it takes for a real call."""
        return type(self.value)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __index__, __int__, __float__ = _fixing(operator.index), _fixing(int), _fixing(float)
    __hash__, __repr__, __format__ = _fixing(hash), _fixing(repr), _fixing(format)
