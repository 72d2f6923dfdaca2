"""What a kernel's author promises of it, which every way of running the suite reads."""

import copy
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from opspec import Framework, Kernel
from opspec._base.call import FLOAT_DTYPES
from opspec._base.suggestions import nearest
from opspec._kernels.kernel import Precision, check_precision

_K = TypeVar("_K")

COTANGENT = "cotangent"
_ATTRIBUTE = "_opspec_declaration"


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """`declare` explains the fields."""

    op: str | None = None
    framework: str | Framework | None = None
    dtypes: Sequence[str] | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, Any] = field(default_factory=dict)
    gradients: bool = True
    backward: Callable[..., Any] | None = None
    precision: Precision | None = None
    overwrites: Sequence[str] = ()
    result_dtypes: Mapping[str, str] = field(default_factory=dict)
    leaves_open: Sequence[str] = ()

    def updated(self, **given: Any) -> Self:
        """With each value that is not `None`. A mapping is merged, and an empty one clears."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if value is not None:
                value = _CHECKS[name](name, value)
                is_merged = isinstance(value, dict) and value
                changes[name] = {**getattr(self, name), **value} if is_merged else value
        return replace(self, **changes)

    def keywords(self) -> dict[str, Any]:
        """The fields that say something."""
        plain = Declaration()
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value != getattr(plain, name)}

    def __str__(self) -> str:
        """The decorator, as it is written."""
        words = (f"{name}={_source(value)}" for name, value in self.keywords().items())
        return f"@declare({', '.join(words)})"


def declare(
    *,
    op: str | None = None,
    framework: str | Framework | None = None,
    dtypes: Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int | Sequence[int | str]] | None = None,
    gradients: bool | None = None,
    backward: Callable[..., Any] | None = None,
    precision: Precision | None = None,
    overwrites: Sequence[str] | None = None,
    result_dtypes: Mapping[str, str] | None = None,
    leaves_open: Sequence[str] | None = None,
) -> Callable[[_K], _K]:
    """A decorator that says what a function, a module or a `Kernel` promises.

    `check`, `opspec conform` and pytest all read it, and an explicit argument or flag wins. What
    is decorated is left as it was, so a library's function can be declared in several ways.

    Args:
        op: The operator that it computes.
        framework: Whose arrays it takes: a name, or an adapter.
        dtypes: By default float32, bfloat16 and float16.
        fixed: Options that have one value in every case, which the function need not take, or
            one of a list of values.
        sizes: The values of some sizes, in place of the suite's. `opspec show OP` names them.
        gradients: False for a function that has only a forward pass.
        backward: As for `opspec.Kernel`. Without it, gradients come from autograd.
        precision: "strict", the default, or "relaxed".
        overwrites: The inputs that it may destroy, by the contract's names, and "cotangent".
        result_dtypes: For a result, or a gradient such as "d(weight)", a dtype other than the
            contract's. The name of an input stands for that input's dtype.
        leaves_open: Kinds of input, from `opspec show OP`. The elements that such an input
            decides are not judged.
    """
    given = {
        "op": op,
        "framework": framework,
        "dtypes": dtypes,
        "fixed": fixed,
        "sizes": sizes,
        "gradients": gradients,
        "backward": backward,
        "precision": precision,
        "overwrites": overwrites,
        "result_dtypes": result_dtypes,
        "leaves_open": leaves_open,
    }
    Declaration().updated(**given)  # A mistake raises here, at the line that has it.

    def decorate(kernel: Any) -> Any:
        if not isinstance(kernel, Kernel):
            return with_declaration(kernel, declaration_of(kernel).updated(**given))
        declared = declaration_of(kernel.function).updated(**given)
        if op not in (None, kernel.op):
            raise ValueError(f"The kernel {kernel.name} computes {kernel.op}, not {op}.")
        own = {n: getattr(declared, n) for n in ("dtypes", "backward", "precision") if given[n]}
        return replace(kernel, function=with_declaration(kernel.function, declared), **own)

    return decorate


def declaration_of(function: object) -> Declaration:
    return getattr(function, _ATTRIBUTE, None) or Declaration()


def with_declaration(function: Any, declaration: Declaration) -> Any:
    """A stand-in for `function`, which carries the declaration."""
    if not callable(function):
        raise TypeError(f"A kernel's function must be callable, got {function!r}.")
    declared: Any
    if isinstance(function, type):
        names = {"__module__": function.__module__, "__doc__": function.__doc__}
        declared = type(function.__name__, (function,), names)
    elif hasattr(function, "forward"):  # A module, whose parameters must stay within reach.
        declared = copy.copy(function)
    else:
        declared = _calling(function)
    setattr(declared, _ATTRIBUTE, declaration)
    return declared


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return functools.update_wrapper(kernel, function, updated=())


def _source(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_source(k)}: {_source(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | _Names):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, Framework):
        value = value.name
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, np.generic):
        value = value.item()
    return getattr(value, "__name__", None) or repr(value)


class _Names(tuple[str, ...]):
    """Written as a list, which a pair among the fixed options is not."""


def _names(argument: str, given: Any) -> _Names:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is {given!r}. Give a list of names, as strings.")
    return _Names(dict.fromkeys(names))


def _dtypes(argument: str, given: Any) -> _Names:
    names = _names(argument, given)
    for name in names:
        if name not in FLOAT_DTYPES:
            raise ValueError(nearest("dtype", name, FLOAT_DTYPES))
    return names


def _mapping(argument: str, given: Any) -> dict[str, Any]:
    return dict(_of_type(Mapping, "a dict")(argument, given))


def _precision(_: str, given: Any) -> Any:
    check_precision(given)
    return given


def _of_type(kind: Any, what: str) -> Callable[[str, Any], Any]:
    def check(argument: str, given: Any) -> Any:
        if not isinstance(given, kind):
            raise TypeError(f"{argument} is {given!r}. Give {what}.")
        return given

    return check


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "op": _of_type(str, "an operator's name"),
    "framework": _of_type(str | Framework, 'a name such as "torch", or an adapter'),
    "dtypes": _dtypes,
    "fixed": _mapping,
    "sizes": _mapping,
    "gradients": lambda _, given: bool(given),
    "backward": _of_type(Callable, "a function"),
    "precision": _precision,
    "overwrites": _names,
    "result_dtypes": _mapping,
    "leaves_open": _names,
}
