"""All that the judge is handed besides the kernel."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from opspec._base.trees import Arguments
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import Finding
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.mask_statistics import Mask

Probe = Callable[[Arguments], Values]
"""Runs the kernel on other values of the same shapes, and gives its first result."""


@dataclass(frozen=True, kw_only=True)
class OperatorChecks:
    """What is particular to one operator in judging its kernels."""

    may_raise: Callable[[Inputs], bool] | None = None
    """Whether the contract lets a kernel answer these inputs with an exception."""
    invariants: Callable[[Inputs, dict[str, Values], BoundedOracle], Iterable[Finding]] | None = (
        None
    )
    """Checks, such as that rows sum to 1, that work even where the tolerance is uselessly wide."""
    dropout_mask: Callable[[Probe, Arguments], Mask] | None = None
    """Finds which elements the kernel drops."""
    open_axes: Mapping[str, slice] | None = None
    """By parameter, the axes that a graph need not know; by default, the first array's leading."""


@dataclass(frozen=True)
class PreparedCase:
    """One call and the source of its expected values. Kernels judged on it share its oracles."""

    id: str
    inputs: Inputs
    make_oracle: Callable[[Inputs, str, Values | None], BoundedOracle]
    """From the inputs, a precision class, and the elements that the kernel's dropout kept."""
    checks: OperatorChecks
    _oracles: dict[tuple[str, bytes], BoundedOracle] = field(default_factory=dict, init=False)

    def oracle(self, precision: str, kept: Values | None) -> BoundedOracle:
        key = (precision, b"" if kept is None else kept.tobytes())
        if key not in self._oracles:
            if len(self._oracles) > 2:  # Each kernel may bring a dropout mask of its own.
                self._oracles.clear()
            self._oracles[key] = self.make_oracle(self.inputs, precision, kept)
        return self._oracles[key]
