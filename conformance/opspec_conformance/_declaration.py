"""What a kernel's author promises of it, which every way of running the suite reads."""

import copy
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from opspec import Framework, Kernel
from opspec._base.formats import FORMATS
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
    is_written: bool = field(default=False, compare=False)
    """Whether it comes from `declare`, and not only from arguments and flags."""
    insists_on_gradients: bool = field(default=False, compare=False)
    """Whether `declare` was given `gradients=True`, which is otherwise only assumed."""

    @property
    def is_shown(self) -> bool:
        """Whether reports print it."""
        return self.is_written or bool(self.overwrites or self.result_dtypes or self.leaves_open)

    def updated(self, **given: Any) -> Self:
        """With each value that is not `None`. A mapping is merged, and an empty one clears."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if value is not None:
                value = _CHECKS[name](name, value)
                is_merged = isinstance(value, dict) and value
                changes[name] = {**getattr(self, name), **value} if is_merged else value
        return replace(self, **changes)

    def also_in(self, dtypes: Sequence[str]) -> Self:
        """For a run that selects `dtypes`, which narrows no promise but may go beyond one."""
        return self.updated(dtypes=self.dtypes and [*self.dtypes, *dtypes])

    def beyond(self, other: "Declaration") -> str:
        """The keywords in which it differs from `other`, as they are written."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        changed = {name: v for name, v in values.items() if v != getattr(other, name)}
        return ", ".join(f"{name}={_source(value)}" for name, value in changed.items())

    def __str__(self) -> str:
        return f"@declare({self.beyond(Declaration())})"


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

    `check`, `opspec conform` and pytest all read it, and an explicit argument or flag wins. A
    function is left as it was, so a library's can be declared in several ways.

    Args:
        op: The operator that it computes.
        framework: Whose arrays it takes: a name, or an adapter.
        dtypes: By default float32, bfloat16 and float16.
        fixed: Options that have one value in every case, which the function need not take, or
            one of a list of values.
        sizes: The values of some sizes, in place of the suite's. `opspec show OP` names them.
        gradients: False for a function that has only a forward pass. With True, it may not
            decline them all.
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
    if dtypes is not None and not dtypes:
        raise ValueError(f"dtypes is {dtypes!r}. Name at least one, or leave it out.")

    def decorate(kernel: Any) -> Any:
        function = kernel.function if isinstance(kernel, Kernel) else kernel
        declared = replace(declaration_of(function).updated(**given), is_written=True)
        declared = replace(declared, insists_on_gradients=True) if gradients else declared
        if not isinstance(kernel, Kernel):
            return _declared_copy(function, declared)
        if op not in (None, kernel.op):
            raise ValueError(f"The kernel {kernel.name} computes {kernel.op}, not {op}.")
        own = {n: getattr(declared, n) for n in ("dtypes", "backward", "precision") if given[n]}
        return replace(kernel, function=with_declaration(function, declared), **own)

    return decorate


def declaration_of(function: object) -> Declaration:
    """An instance has its class's declaration, but a subclass is other code and does not."""
    if isinstance(function, functools.partial) and not hasattr(function, _ATTRIBUTE):
        return declaration_of(function.func)
    owners = function, getattr(function, "__func__", type(function))
    found = (getattr(owner, "__dict__", {}).get(_ATTRIBUTE) for owner in owners)
    return next(filter(None, found), Declaration())


def with_declaration(function: Any, declaration: Declaration) -> Callable[..., Any]:
    """A function that calls `function`, and carries the declaration."""
    if not callable(function):
        raise TypeError(f"A kernel's function must be callable, got {function!r}.")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    functools.update_wrapper(kernel, function, updated=())
    vars(kernel).update(
        {"__wrapped__": getattr(function, "forward", function), _ATTRIBUTE: declaration}
    )
    return kernel


def _declared_copy(original: Any, declaration: Declaration) -> Any:
    """A module or its class stays one, so that its parameters stay within reach."""
    if not hasattr(original, "forward"):
        return with_declaration(original, declaration)
    # A class is marked itself: in a subclass of its name, `super(Name, self)` would never end.
    module = original if isinstance(original, type) else copy.copy(original)
    setattr(module, _ATTRIBUTE, declaration)
    return module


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
    name = getattr(value, "__name__", None) or repr(value)
    return "..." if name == "<lambda>" else name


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
        if name not in FORMATS:
            raise ValueError(nearest("dtype", name, FORMATS))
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
    "gradients": _of_type(bool | np.bool_ | int, "True or False"),
    "backward": _of_type(Callable, "a function"),
    "precision": _precision,
    "overwrites": _names,
    "result_dtypes": _mapping,
    "leaves_open": _names,
}
