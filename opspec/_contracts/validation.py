"""The rules from which contracts build their validation.

Each rule returns what it checked. A message is formatted only on failure, because formatting a
symbolic size specialises a compiled graph on it.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any, NoReturn

from opspec._adapters import symbolic_sizes as sizes
from opspec._base.call import ArrayInfo, Call
from opspec._base.formats import FLOAT_DTYPES
from opspec._base.trees import root


def refuse(call: Call, problem: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"{call.op}: {problem}")


def require(call: Call, condition: Any, problem: Callable[[], str]) -> None:
    """Refuse unless a condition on sizes holds: now, or else when the graph runs."""
    if sizes.is_unknown(condition):
        sizes.runtime_checks.get([]).append((condition.array, f"{call.op}: {problem()}"))
    elif not condition:
        refuse(call, problem())


def describe(value: Any) -> str:
    if isinstance(value, ArrayInfo):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"a {type(value).__name__}"
    if isinstance(value, tuple) and not all(isinstance(v, int | float | None) for v in value[:5]):
        return f"a sequence of {len(value)} items"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def array(call: Call, path: str, axes: str | None = None) -> ArrayInfo:
    """An array with the `axes` named, as in "batch, length, width", or "..., width"."""
    if path not in call.arrays:
        refuse(call, _why_no_array(call, path), TypeError)
    info = call.arrays[path]
    if axes is not None:
        rank = axes.count(",") + 1
        if info.ndim < rank - 1 if "..." in axes else info.ndim != rank:
            refuse(call, f"{path} must have the axes ({axes}), got shape {info.shape}. Reshape it.")
    return info


def _why_no_array(call: Call, path: str) -> str:
    value, name = value_at(call, path), root(path)
    if isinstance(value, ArrayInfo):  # A named tuple's items have paths by name, not by index.
        return f"{name} must be a plain tuple, got {describe(call[name])}. Pass tuple({name})."
    remedy = "Convert it to one first."
    if value is None:
        in_list = path.rpartition(".")[2].isdigit()
        remedy = "Pass one, or drop that item from every list." if in_list else "Pass one."
    return f"{path} must be an array, got {describe(value)}. {remedy}"


def value_at(call: Call, path: str) -> Any:
    name, *keys = path.split(".")
    value = call[name]
    for key in keys:
        value = value[int(key)] if key.isdigit() else getattr(value, key)
    return value


def floating(call: Call, path: str, axes: str | None = None) -> ArrayInfo:
    """An array of floats, with the `axes` named, as in "rows, width" or "..., width"."""
    return of_dtype(call, path, FLOAT_DTYPES, axes)


def like_data(call: Call, path: str, axes: str | None = None) -> ArrayInfo:
    """An array of the first input's dtype."""
    return of_dtype(call, path, (call.dtype,), axes)


def parameter(call: Call, path: str, axes: str | None = None) -> ArrayInfo:
    """A weight, bias or table: of the first input's dtype, or float32."""
    return of_dtype(call, path, (call.dtype, "float32"), axes)


def integers(call: Call, path: str, axes: str | None = None) -> ArrayInfo:
    """An array of integers."""
    return of_dtype(call, path, ("int64", "int32", "int16", "int8", "uint8"), axes)


def of_dtype(call: Call, path: str, dtypes: tuple[str, ...], axes: str | None = None) -> ArrayInfo:
    """An array of one of `dtypes`."""
    info = array(call, path, axes)
    if info.dtype not in dtypes:
        wanted = " or ".join(dict.fromkeys(dtypes))
        refuse(call, f"{path} must have dtype {wanted}, got {info.dtype}. Cast it.", TypeError)
    return info


def shape(call: Call, path: str, expected: tuple[int, ...], because: str) -> None:
    """An array of the `expected` shape. `because` says why, as in "one for each column"."""
    got = call.arrays[path].shape
    require(
        call,
        sizes.same_shape(got, expected),
        lambda: f"{path} must have shape {expected}, {because}; got {got}.",
    )


def broadcasts(call: Call, path: str, target: tuple[int, ...], what: str) -> None:
    """An array that broadcasts to `target`, which `what` names, as in "the shape of x"."""
    got = call.arrays[path].shape
    backwards = range(-1, -min(len(got), len(target)) - 1, -1)
    fits = [sizes.some([got[i] == 1, sizes.same_size(got[i], target[i])]) for i in backwards]
    require(
        call,
        len(got) <= len(target) and sizes.every(fits),
        lambda: (
            f"{path} must broadcast to {what} {target}, got shape {got}. "
            "Counting from the last, each axis must match or have size 1."
        ),
    )


def integer(call: Call, name: str, low: int, high: float = math.inf, remedy: str = "") -> int:
    """An integer option, from `low` to `high`. The `remedy` is for one outside them."""
    value = value_at(call, name)
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        refuse(call, f"{name} must be an integer, got {describe(value)}.", TypeError)
    if not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        refuse(call, f"{name} must be {limits}, got {value}. {remedy}".rstrip())
    return value


FLOAT32_MAX = 3.4028234663852886e38


def number(
    call: Call, name: str, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX, remedy: str = ""
) -> float:
    """A float or integer option, from `low` to `high`. The `remedy` is for one outside them."""
    value = value_at(call, name)
    if not _is_number(value):
        refuse(call, f"{name} must be a Python float or int, got {describe(value)}.", TypeError)
    if not low <= value <= high:
        problem = f"{name} must be a number from {low:.8g} to {high:.8g}, got {value}."
        refuse(call, f"{problem} {remedy}".rstrip())
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        refuse(call, f"{name} is an int beyond 64 bits, {value}. Pass it as a float.")
    return value


def limit(call: Call, name: str) -> None:
    """An option that is a positive number, or `None` for no limit."""
    if call[name] is not None:
        number(call, name, 1e-30, remedy="For no limit, pass None.")


def _is_number(value: Any) -> bool:
    """A symbolic number will do. A `Fraction` or a `Decimal`, which frameworks reject, will not."""
    if isinstance(value, int | float):
        return not isinstance(value, bool)
    return hasattr(value, "__float__") and not isinstance(value, Number)


def flag(call: Call, name: str) -> bool:
    """An option that is `True` or `False`."""
    if not isinstance(call[name], bool):
        refuse(call, f"{name} must be True or False, got {describe(call[name])}.", TypeError)
    return call[name]


def word(call: Call, name: str, choices: tuple[str, ...]) -> str:
    """An option that is one of `choices`."""
    if call[name] not in choices:
        wanted = " or ".join(f'"{choice}"' for choice in choices)
        refuse(call, f"{name} must be {wanted}, got {describe(call[name])}.")
    return call[name]


def sequence(call: Call, name: str, length: int | None = None, each: str = "") -> int:
    """A list or tuple: of `length` items, one for `each`, or else of at least one."""
    value = call[name]
    if not isinstance(value, tuple):
        items = f"{length} items, one for each of {each}" if length else "arrays"
        problem = f"{name} must be a list or a tuple of {items}; got {describe(value)}."
        refuse(call, problem, TypeError)
    if length is None and len(value) == 0:
        refuse(call, f"{name} is empty. With nothing to work on, leave the call out.")
    if length is not None and len(value) != length:
        refuse(call, f"{name} must have {length} items, one for each of {each}; got {len(value)}.")
    return len(value)


def scalar(call: Call, name: str, dtypes: tuple[str, ...]) -> None:
    of_dtype(call, name, dtypes)
    shape(call, name, (), "a single value")


def counter(call: Call, name: str) -> None:
    scalar(call, name, ("int64", "int32"))


def scale(call: Call, name: str) -> None:
    """A positive number, or a 0-d array of one."""
    if name in call.arrays:
        scalar(call, name, ("float32",))
    else:
        number(call, name, 2.0**-126)


def positive_scales(*names: str) -> dict[str, Callable[[Call, Any], None]]:
    """The `value_rules` that hold a `scale` to the same range when it is an array."""

    def rule(name: str, call: Call, value: Any) -> None:
        if not 2.0**-126 <= value <= FLOAT32_MAX:
            problem = f"{name} must be positive and finite, got {value}."
            refuse(call, f"{problem} If it comes from data that is all zeros, pass 1.")

    return {name: partial(rule, name) for name in names}
