"""An operator's `Cases`, joined to its contract."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

from opspec import Contract
from opspec._base.formats import FLOAT_DTYPES, FORMATS
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.factors import Choice, Space
from opspec_conformance._cases.input_kinds import GENERAL_KINDS, KINDS_OF_GRADIENTS
from opspec_conformance._cases.shared import REPEATS, optional_factors, shared_factors
from opspec_conformance._judge.prepared_case import InputKind, PreparedCase
from opspec_conformance._oracles.contract import ContractOracle
from opspec_conformance._oracles.differences import gradient_mistake
from opspec_conformance._oracles.evaluation import ContractError
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.faults import general_faults
from opspec_conformance._test_kernels.kernel import Fault, TestKernel


class NoCases(ValueError):
    pass


@dataclass(frozen=True)
class Suite:
    cases: Cases
    space: Space
    faults: Sequence[Fault]
    input_kinds: Mapping[str, InputKind]
    """What a kernel may leave open, by name."""
    correct: Sequence[TestKernel] = ()
    """Kernels that the suite's own tests require to pass."""
    trusts_gradient: bool = False
    effort: int = 1
    """How many times as long as most it takes to judge, for its `cost`."""

    @property
    def dtypes(self) -> Sequence[str]:
        """Those that have cases. With a third party that names none, its validation decides."""
        is_open = tuple(self.cases.dtypes) == FLOAT_DTYPES and not self.space.is_built_in
        return tuple(FORMATS) if is_open else self.cases.dtypes

    def prepare(self, name: str, inputs: Inputs) -> PreparedCase:
        make_oracle = partial(ContractOracle, is_exact=self.cases.is_exact)
        is_checked = not (self.trusts_gradient or inputs.repeats)
        check_gradient = gradient_mistake if is_checked else None
        return PreparedCase(name, inputs, make_oracle, self.cases, check_gradient, self.input_kinds)


@cache
def suite_for(contract: Contract) -> Suite:
    if contract.cases is not None:
        return suite_of(contract, _own_cases(contract))
    if contract.reference.__module__ != f"opspec.ops.{contract.name}":
        raise NoCases(f"The operator {contract.name} has no cases. Give its contract `cases`.")
    # opspec's own tests compare a built-in gradient with the derivative, once and for all.
    module = import_module(f"opspec_conformance.ops.{contract.name}")
    cases, kinds = module.CASES, _input_kinds(contract, *getattr(module, "INPUT_KINDS", ()))
    return Suite(
        cases,
        _space(contract, cases, is_built_in=True),
        cases.faults,
        kinds,
        module.CORRECT,
        trusts_gradient=True,
        effort=getattr(module, "EFFORT", 1),
    )


def suite_of(contract: Contract, cases: Cases) -> Suite:
    """For a contract that is not built in. It gets the faults that any operator can have."""
    options = [name for name in contract.defaults if name in cases.factors]
    faults = [*cases.faults, *general_faults(contract, options)]
    space, kinds = _space(contract, cases), _input_kinds(contract)
    return Suite(cases, space, faults, kinds, trusts_gradient=cases.surrogate_gradient)


def _input_kinds(contract: Contract, *own: InputKind) -> dict[str, InputKind]:
    kinds = (*own, *GENERAL_KINDS, *(KINDS_OF_GRADIENTS if contract.gradient else ()))
    return {kind.name: kind for kind in kinds}


def _own_cases(contract: Contract) -> Cases:
    given = contract.cases
    cases = getattr(import_module(given), "CASES", None) if isinstance(given, str) else given
    if not isinstance(cases, Cases):
        problem = f"cases is {given!r}. Pass a Cases, or the name of a module whose CASES is one."
        raise ContractError(contract, problem)
    return cases


def _space(contract: Contract, cases: Cases, is_built_in: bool = False) -> Space:
    shared = shared_factors(*contract.differentiable)
    for name, factor in (shared | {"repeats": REPEATS}).items():
        if cases.factors.get(name, factor) is not factor:
            raise ValueError(f"{contract.name}: the suite has its own factor {name}. Rename yours.")
    shared = shared | optional_factors(contract, cases.factors, is_built_in)
    sizes = [name for name, factor in cases.factors.items() if factor.is_size]

    def elements(choice: Choice) -> int:
        return math.prod(choice[name] for name in sizes)

    def uses_generator(choice: Choice) -> bool:
        seed, rate = contract.seed or "", contract.dropout_rate or ""
        return choice.get(seed, 0) is None and choice.get(rate) != 0

    return Space(
        {**cases.factors, **shared},
        cases.cost or elements,
        cases.valid,
        cases.edges,
        cases.large,
        cases.full,
        cases.shrinkable,
        uses_generator,
        [*shared, *cases.factors.keys() & {"repeats"}],
        is_built_in,
    )
