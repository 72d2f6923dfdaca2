"""What an operator's author tells the suite, beyond the contract."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from opspec._base.formats import FLOAT_DTYPES, FORMATS
from opspec._base.suggestions import nearest
from opspec._base.trees import Arguments
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor
from opspec_conformance._judge.prepared_case import OperatorChecks
from opspec_conformance._test_kernels.kernel import Fault


@dataclass(frozen=True)
class Cases(OperatorChecks):
    """An operator's cases. The suite adds its own factors: layouts, calls, graphs and gradients.

    Args:
        factors: By name, each from `size` or `option`. Case ids leave out a factor's first
            value, so never change that one.
        build: `build(choice, draw)` gives the operator's arguments by name, from a dict with a
            value for each factor. Arrays come from `draw.stored(draw.normal(shape))`.
        valid: Whether a choice is a case.
        edges: Choices that every level runs. Factors that one leaves out have their first value.
        large: Slower choices, for the levels `standard` and `full`.
        full: Choices for `full` alone.
        cost: About how many elements the reference's largest intermediate has for a choice. By
            default, the product of the sizes.
        shrinkable: Sizes that shrink, in this order, to pay for a large one.
        dtypes: Those that the call may have. A narrow one, such as "int8", is run by default
            only if it is listed here.
        is_exact: Whether every result must have the bits that the reference gives in float32.
        surrogate_gradient: Whether the gradient is meant to differ from the reference's
            derivative, as a straight-through one does. It is then taken on trust.
        faults: Known mistakes, each from `fault`, for a report to name.
        invariants: `invariants(arguments, got, expected)` yields a `Violation` for each property
            that a kernel's outputs lack. The last two are dicts of float64 arrays.
        may_raise: `may_raise(arguments)` says whether a kernel may answer them with an exception.
        dropout_mask: `dropout_mask(run, arguments)` finds the elements that a kernel keeps, as
            booleans or a `Mask`. `run(arguments)` gives the kernel's first result.
        open_axes: By parameter, a slice of the axes whose sizes a graph need not know. By default,
            all but the last of the first array.
        choices: `choices(arguments, got)` gives the kernel's answer to each `xp.chosen` of the
            reference, by name. `got` is a dict of its results.
        narrowing: An example of `fixed` and `sizes`, for the report on a kernel that covers a part.
    """

    factors: Mapping[str, Factor]
    build: Callable[[Choice, Draw], Arguments]
    _: KW_ONLY
    valid: Callable[[Choice], bool] = lambda choice: True
    edges: Sequence[Choice] = ()
    large: Sequence[Choice] = ()
    full: Sequence[Choice] = ()
    cost: Callable[[Choice], int] | None = None
    shrinkable: Sequence[str] = ()
    dtypes: Sequence[str] = FLOAT_DTYPES
    is_exact: bool = False
    surrogate_gradient: bool = False
    faults: Sequence[Fault] = ()
    narrowing: str = ""

    def __post_init__(self) -> None:
        for name, factor in self.factors.items():
            if not (isinstance(factor, Factor) and factor.mixed):
                raise TypeError(
                    f"factors: {name} is {factor!r}. Write size(...) or option(...), with at "
                    "least one value."
                )
        for dtype in [self.dtypes] if isinstance(self.dtypes, str) else self.dtypes:
            if dtype not in FORMATS:
                raise ValueError(f"dtypes: {nearest('dtype', dtype, FORMATS)}")
        if isinstance(self.dtypes, str):
            object.__setattr__(self, "dtypes", (self.dtypes,))
        for each in self.faults:
            if not isinstance(each, Fault):
                raise TypeError(f"faults holds {each!r}. Wrap it in fault(name, mistake, ...).")


def fault(
    name: str,
    mistake: str,
    *,
    forward: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Fault:
    """A known mistake. A kernel that gives the same wrong values is told `mistake`.

    `forward` and `gradient` stand in for the contract's, and get float32 NumPy arrays.
    """
    if forward is None and gradient is None:
        raise TypeError(f"The fault {name!r} changes nothing. Give it `forward` or `gradient`.")
    return Fault(name, mistake, forward=forward, gradient=gradient)
