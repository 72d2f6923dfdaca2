"""What the suite knows of one operator beyond its contract."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

from opspec import Contract
from opspec._base.trees import Arguments
from opspec_conformance._cases.data import Draw, shared_factors
from opspec_conformance._cases.factors import Choice, Factor, Space
from opspec_conformance._judge.prepared_case import OperatorChecks, PreparedCase
from opspec_conformance._oracles.contract import ContractOracle
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import FORMATS


@dataclass(frozen=True, kw_only=True)
class Suite(OperatorChecks):
    space: Space
    build: Callable[[Choice, Draw], Arguments]
    """Makes the arguments of a case, as NumPy arrays."""
    dtypes: Sequence[str] = tuple(FORMATS)
    """Those that the contract takes for its first input."""
    is_exact: bool = False
    """Whether every result must have the bits that the reference gives in float32."""
    correct: Sequence[TestKernel] = ()
    faults: Sequence[Fault] = ()
    narrowing: str = ""
    """An example of `fixed` and `sizes`, for the report of a kernel that covers only a part."""

    def prepare(self, name: str, inputs: Inputs) -> PreparedCase:
        return PreparedCase(name, inputs, partial(ContractOracle, is_exact=self.is_exact), self)


@dataclass(frozen=True)
class Cases:
    """The suite adds its own factors: layouts, earlier calls, graphs and gradients.

    Args:
        factors: By name, each from `size` or `option`. Case ids leave out a factor's first
            value, so never change that one.
        build: `build(choice, draw)` gives the operator's arguments by name, from a dict with a
            value for each factor. Arrays come from `draw.stored(draw.normal(shape))`.
        valid: Whether a choice is a case.
        edges: Choices that every level runs. Factors that one leaves out have their first value.
    """

    factors: Mapping[str, Factor]
    build: Callable[[Choice, Draw], Arguments]
    _: KW_ONLY
    valid: Callable[[Choice], bool] = lambda choice: True
    edges: Sequence[Choice] = ()


def _as_suite(cases: Cases, contract: Contract) -> Suite:
    shared = shared_factors(*contract.differentiable)
    if taken := sorted(cases.factors.keys() & {*shared, "repeats"}):
        raise ValueError(f"{contract.name}: the suite has its own factor {taken[0]}. Rename yours.")
    sizes = [name for name, factor in cases.factors.items() if factor.is_size]

    def cost(choice: Choice) -> int:
        return math.prod(choice[name] for name in sizes)

    space = Space({**cases.factors, **shared}, cost, cases.valid, cases.edges)
    return Suite(space=space, build=cases.build, faults=list(faults.general_faults(contract)))


class NoCases(ValueError):
    pass


@cache
def suite_for(contract: Contract) -> Suite:
    built_in = f"opspec_conformance.ops.{contract.name}"
    if contract.cases is not None:
        suite = _as_suite(import_module(contract.cases).CASES, contract)
    elif find_spec(built_in):
        suite = import_module(built_in).SUITE
    else:
        raise NoCases(f"The operator {contract.name} has no cases. Give its contract `cases`.")

    def uses_generator(choice: Choice) -> bool:
        seed, rate = contract.seed or "", contract.dropout_rate or ""
        return choice.get(seed, 0) is None and choice.get(rate) != 0

    return replace(suite, space=replace(suite.space, uses_generator=uses_generator))
