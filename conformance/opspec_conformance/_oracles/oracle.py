"""All that the judge asks of a reference."""

from typing import Protocol

from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.rules import Expected


class Oracle(Protocol):
    """The expected outputs of one call, with the tolerances of one precision class."""

    why_unjudged: str | None
    """Why no value of this call can be judged, if none can."""

    def exact(self, name: str) -> Values | None:
        """The output, if it is discrete and so is judged bit for bit."""

    def expected(self, name: str) -> Expected:
        """The value and the error bounds of any other output."""
