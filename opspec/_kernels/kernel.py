"""What a plugin declares: kernels, and the backend that holds them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, get_args

from opspec._base.call import Call
from opspec._base.formats import FLOAT_DTYPES
from opspec._base.suggestions import nearest

Precision: TypeAlias = Literal["strict", "relaxed"]
DeclineRule: TypeAlias = Callable[[Call], str | None]

API_VERSION = 1
NEVER_RUN = "never run on this hardware"


def check_precision(precision: str) -> None:
    if precision not in ("strict", "relaxed"):
        raise ValueError(nearest("precision", precision, get_args(Precision)))


@dataclass(frozen=True, eq=False)
class Kernel:
    """One implementation of an operator. It may cover any part of the contract.

    Args:
        op: The operator's name.
        function: Takes the contract's positional arrays by position, and the options that it
            names by name. Calls that use any other option are declined for it.
        framework: Whose arrays it takes, such as "numpy" or "torch".
        devices: The kinds of device that it runs on, or `None` for any.
        dtypes: The dtypes that it takes for the first input.
        precision: The precision class that it is judged by.
        priority: The highest that accepts a call runs it.
        declines: Returns the reason why it cannot run a `Call`, or `None`.
        backward: For a function that autograd cannot see through:
            `backward(cotangent, result, *arrays, **options)`, giving a dict from the name of
            each array to its gradient. A parameter `needs` receives the names that are wanted.
        reads_result: If false, `backward` gets `None` for `result`. Autograd then need not keep
            the result, and the caller may write to it.
        defers: Returns the reason why another kernel would be faster for a `Call`, or `None`.
            Dispatch then prefers the others, but the suite still tests this one.
        name: Unique among its backend's kernels of `op`; by default, the function's name.
        has_run_on: Says whether the kernel has passed the suite on hardware like a device, such
            as "cuda:0". Where it has not, it ranks below every kernel that has, and `explain` and
            `opspec list` say so. A kernel without this is trusted everywhere.
        caveat: Returns a warning if a global setting may make a `Call` miss the `strict` class,
            or `None`. Dispatch warns of it once, and `explain` gives it.
    """

    op: str
    function: Callable[..., Any]
    _: KW_ONLY
    framework: str
    devices: Sequence[str] | None
    dtypes: Sequence[str]
    precision: Precision = "strict"
    priority: int = 0
    declines: DeclineRule | None = None
    backward: Callable[..., Any] | None = None
    reads_result: bool = True
    defers: DeclineRule | None = None
    name: str = ""
    has_run_on: Callable[[str], bool] | None = None
    caveat: DeclineRule | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"A kernel's function must be callable, got {self.function!r}.")
        check_precision(self.precision)
        if self.devices is not None:
            object.__setattr__(self, "devices", _names("devices", self.devices, "cpu"))
        object.__setattr__(self, "dtypes", _names("dtypes", self.dtypes, "float32"))
        for dtype in self.dtypes:
            if not re.fullmatch(r"bool|(b?float|u?int|complex)\d+\w*", dtype):
                raise ValueError(nearest("dtype", dtype, FLOAT_DTYPES))
        if not self.name:
            object.__setattr__(self, "name", getattr(self.function, "__name__", "kernel"))


def _names(argument: str, given: Iterable[str], example: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of names, such as [{example!r}]; got {given}.")
    return names


@dataclass(frozen=True)
class Backend:
    """A named set of kernels.

    Args:
        name: What users call it.
        kernels: The kernels, or a function that imports what they need and returns them.
        api_version: The version of the plugin API that it was written for.
        framework: If given, dispatch loads the kernels only for this framework's arrays.
        audit: If true, it runs only when named.
        note: What its users should know, such as where it has never run. `opspec list` prints it.
    """

    name: str
    kernels: Iterable[Kernel] | Callable[[], Iterable[Kernel]]
    _: KW_ONLY
    api_version: int
    framework: str | None = None
    audit: bool = False
    note: str = ""
