"""All that a judge asks of a reference. Contracts and recordings both provide it."""

from typing import Protocol

from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.rules import Expected, Outcome


class Oracle(Protocol):
    """The expected outputs of one call, with the tolerances of one precision class."""

    why_unjudged: str | None
    """Why no value of this call can be judged, if none can."""

    def compare(self, name: str, got: Values) -> Outcome:
        """Judge the kernel's values for one output."""

    def error_ratios(self, name: str, got: Values) -> Values:
        """Each element's error over its tolerance."""


class BoundedOracle(Oracle, Protocol):
    """A contract's, whose bounds also serve its invariants and the search for a known fault."""

    def compare(self, name: str, got: Values, left_open: Values | None = None) -> Outcome:
        """No rule looks at the elements that are true in `left_open`, which broadcasts to `got`."""

    def exact(self, name: str) -> Values | None:
        """The output, if it is discrete and so is judged bit for bit."""

    def expected(self, name: str) -> Expected:
        """The value and the error bounds of any other output."""
