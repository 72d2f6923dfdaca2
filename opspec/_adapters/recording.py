"""What the suite asks of a framework whose functions serve as references."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from opspec._base.trees import Array

Function: TypeAlias = Callable[[dict[str, Array]], Mapping[str, Array]]
"""From named arrays to named outputs. It may take gradients, with `Framework.vjp`."""
Outputs: TypeAlias = dict[str, NDArray[Any]]
"""By name. Floating-point ones are float64."""


class Unrecordable(ValueError):
    """The reference does something for which no tolerance can be derived.

    `kind` is "random" if it draws random numbers, "large" if it passes a limit of size,
    "undecided" if rounding could change its control flow, and "unseen" if it computes where the
    recorder cannot follow.
    """

    def __init__(
        self, message: str, kind: Literal["random", "large", "undecided", "unseen"] = "unseen"
    ) -> None:
        super().__init__(message)
        self.kind = kind


class Roundings(NamedTuple):
    """The errors that a simulation makes, beyond those of float32 arithmetic."""

    operands: str
    """The dtype of a matrix product's operands, or "tf32"."""
    results: str | None
    """The dtype of every step's result, in place of the one that it was recorded with."""
    amplification: float
    """What every error is multiplied by."""


class Change(Protocol):
    """A mistake in one step of a recording."""

    @property
    def original(self) -> float | None:
        """The right value of the number that is mistaken, if the mistake is a number."""

    def play(self, number: float | None = None) -> Outputs | None:
        """The exact outputs with this mistake, or `None` if it cannot be made."""

    def describe(self, number: float | None = None) -> str:
        """A sentence that names the step and its source line."""


class Recording(Protocol):
    """One call, which can be played again on its own device.

    Runs come in pairs with opposite errors, so that their sum shows what is not linear: the jump
    when a near tie tips the other way. Any method may raise `Unrecordable`.
    """

    def simulate(
        self, roundings: Roundings, seed: int
    ) -> tuple[Outputs, list[tuple[Outputs, Outputs]]]:
        """The outputs in float64, and a few pairs of runs that make rounding errors."""

    def break_ties(self, seed: int, in_comparisons: bool) -> list[tuple[Outputs, Outputs]]:
        """A few pairs of float64 runs that differ only in how they break exact ties.

        Without `in_comparisons`, the forward pass's comparisons keep their results.
        """

    def changes(self, output: str) -> Iterator[Change]:
        """Likely mistakes in the steps that lead to `output`, simplest first.

        For a gradient, they are in the backward pass alone.
        """


class Recorder(Protocol):
    """Watches the operators that a function calls."""

    def requires_gradient(self, array: Array) -> bool:
        """Whether the user has marked the array as one to differentiate."""

    def measure(
        self, function: Callable[[], object], arrays: Mapping[str, Array], most_elements: int
    ) -> tuple[int, set[str]]:
        """Run `function`. Return its cost, counted in elements, and which `arrays` it wrote.

        Raise `Unrecordable` as soon as it holds more than `most_elements` at once.
        """

    def record(self, function: Function, make_arrays: Callable[[], dict[str, Array]]) -> Recording:
        """Record `function(make_arrays())`. Both may be called again later."""
