"""What the suite knows of one operator beyond its contract."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opspec import Contract
from opspec._trees import Arguments
from opspec_conformance._draw import Draw
from opspec_conformance._dropout import Mask
from opspec_conformance._findings import Finding
from opspec_conformance._inputs import Inputs
from opspec_conformance._oracle import Oracle
from opspec_conformance._precision import FORMATS
from opspec_conformance._space import Choice, Space
from opspec_conformance._specimens import Fault, Specimen
from opspec_conformance._tracked import Values

Probe = Callable[[Arguments], Values]
"""Runs the kernel on other values of the same shapes, and gives its first result."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    space: Space
    build: Callable[[Choice, Draw], Arguments]
    """Makes the arguments of a case, as NumPy arrays."""
    dtypes: Sequence[str] = tuple(FORMATS)
    """Those that the contract takes for its first input."""
    is_exact: bool = False
    """Whether every result must have the bits that the reference gives in float32."""
    may_raise: Callable[[Inputs], bool] | None = None
    """Whether the contract lets a kernel answer these inputs with an exception."""
    invariants: Callable[[Inputs, dict[str, Values], Oracle], Iterable[Finding]] | None = None
    """Checks that still bite where huge values make the pass mark useless."""
    dropout_mask: Callable[[Probe, Arguments], Mask] | None = None
    """Finds which elements the kernel drops."""
    open_axes: Mapping[str, slice] | None = None
    """By parameter, the axes that a graph need not know. By default, the first's leading ones."""
    honest: Sequence[Specimen] = ()
    faults: Sequence[Fault] = ()


class NoCases(ValueError):
    pass


@functools.cache
def suite_for(contract: Contract) -> Suite:
    if contract.cases is not None:
        from opspec_conformance._outside import as_suite  # It imports this module.

        return as_suite(importlib.import_module(contract.cases).CASES, contract)
    if not contract.reference.__module__.startswith("opspec.ops."):
        raise NoCases(f"The operator {contract.name} has no cases. Give its contract `cases`.")
    return importlib.import_module(f"opspec_conformance.ops.{contract.name}").SUITE
