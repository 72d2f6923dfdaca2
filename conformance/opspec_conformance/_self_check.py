"""Testing a contract against itself, as its author does before there is any kernel."""

from collections.abc import Iterator, Sequence

from opspec import Contract, Framework, Kernel
from opspec._adapters.numpy import NUMPY
from opspec._backends.fallback import as_kernel
from opspec._base.suggestions import nearest
from opspec._contracts.reference import Reference
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import spread
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.evaluation import ContractError
from opspec_conformance._results import Rule
from opspec_conformance._tolerances.formats import Values

_SAMPLE = 12
_CHEAP = 20_000


def reference_kernel(contract: Contract, framework: Framework) -> Kernel:
    return as_kernel(Reference(contract, framework))


def contract_mistakes(contract: Contract, cases: Sequence[Case]) -> Iterator[str]:
    """Where the gradient is not the derivative. A contract that cannot run at all raises."""
    for name in contract.differentiable:
        if name not in contract.parameters:
            problem = f"differentiable: {nearest('parameter', name, contract.parameters)}"
            raise ContractError(contract, problem)
    if contract.gradient is not None and not contract.differentiable:
        problem = "it has a gradient, but `differentiable` is empty. Name the parameters there."
        raise ContractError(contract, problem)
    # The dtype changes only the data, since differences are taken in float64.
    sample = [case for case in cases if case.dtype == cases[0].dtype and case.cost <= _CHEAP]
    wrong: set[str] = set()
    for case in spread(sample, _SAMPLE):
        prepared = case.prepared()
        kept = reference_mask(case)
        prepared.oracle("strict", kept)
        for path in prepared.inputs.needs:
            if path not in wrong and (found := prepared.gradient_mistake(path, kept)):
                wrong.add(path)
                yield f"{found.output} in {case.id}: {found.message}."


def uncaught_faults(contract: Contract, cases: Sequence[Case]) -> Iterator[str]:
    """The author's faults that would pass these cases."""
    for fault in suite_for(contract).cases.faults:
        kernel = BoundKernel(fault.kernel(contract), contract, NUMPY, "fault")
        found = (judge(kernel, case.prepared(), only_once=True).findings for case in cases)
        if (first := next(filter(None, found), None)) is None:
            yield f"the fault {fault.name} passes every case. Add a case that shows it."
        elif first[0].rule == Rule.RAISED:
            yield f"the fault {fault.name} {first[0].message}. Mend it."


def reference_mask(case: Case) -> Values | None:
    """The reference's own dropout mask, if the case has one."""
    contract = case.contract
    if contract.dropout_rate is None:
        return None
    kernel = BoundKernel(reference_kernel(contract, NUMPY), contract, NUMPY, "check")
    return judge(kernel, case.prepared(), only_once=True).kept
