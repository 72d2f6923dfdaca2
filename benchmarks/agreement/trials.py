"""One operator's test kernels, judged against a recording of its reference."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from functions import TORCH, function_of, reference_of, to_torch

from opspec import Contract
from opspec._adapters.recording import Unrecordable
from opspec._base.trees import Arguments, arrays_of
from opspec_conformance._against.call import Call, Slot, map_nested
from opspec_conformance._against.callee import Callee, Response
from opspec_conformance._against.options import Options
from opspec_conformance._against.problem import RecordedCase
from opspec_conformance._against.reference import ReferenceFailed
from opspec_conformance._against.run import Example, Run
from opspec_conformance._against.variations import Scope
from opspec_conformance._against.verdict import Verdict
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.kernel import Fault, TestKernel


@dataclass
class Trial:
    kernel: TestKernel
    callee: Callee
    rejection: str | None = None
    shown_on: list[Inputs] = field(default_factory=list)
    """The calls that passed, though the fault changed an output."""


class Study:
    """The kernels share each case, since its tolerances cost more than they do."""

    def __init__(self, contract: Contract, seed: int) -> None:
        self._contract, suite = contract, suite_for(contract)
        self._options = Options(seed=seed, gradients=bool(contract.differentiable))
        self._unchanged = self._callee(TestKernel("unchanged"))
        self.trials = [Trial(each, self._callee(each)) for each in (*suite.correct, *suite.faults)]
        self.cases: Counter[str] = Counter()

    def _callee(self, kernel: TestKernel) -> Callee:
        return Callee(function_of(self._contract, kernel.kernel(self._contract)), TORCH, "cpu", True)

    def run(self, example: Case, scopes: list[Scope]) -> None:
        for case in self._cases(example, scopes):
            try:
                self._judge(example, case)
            except Unrecordable:
                self.cases["refused"] += 1

    def _cases(self, example: Case, scopes: list[Scope]) -> Iterator[RecordedCase]:
        contract, options = self._contract, self._options
        arguments = to_torch(example.build().arguments)
        for path, array in arrays_of(arguments).items():
            array.requires_grad_(contract.has_gradient(path))
        given = Example(reference_of(contract, example.dtype), (), arguments, TORCH, options)
        problem = Run(given, given.reference.callee, options, "", "").problem(example.dtype)
        for variation in (v for scope in scopes for v in problem.variations(scope)):
            try:
                yield problem.case(variation)
            except (ReferenceFailed, Unrecordable):
                self.cases["refused"] += 1

    def _judge(self, example: Case, case: RecordedCase) -> None:
        unchanged = self._unchanged.respond(case.call, {})
        status = Verdict(case, case.control, (), is_hasty=True).status
        for trial in (trial for trial in self.trials if trial.rejection is None):
            response = trial.callee.respond(case.call, {})
            is_fault = isinstance(trial.kernel, Fault)
            for finding in Verdict(case, response, (), is_hasty=False).findings[:1]:
                trial.rejection = f"{example.id} {case.variation.id}: {finding.output}: {finding.message} ({finding.ratio})"
            if is_fault and not trial.rejection and _differ(response, unchanged):
                trial.shown_on.append(self._as_inputs(case.call))
        self.cases["unjudged" if status == "unjudged" else "judged"] += 1

    def _as_inputs(self, call: Call) -> Inputs:
        def filled(_: str, leaf: object) -> object:
            return call.inputs[leaf.name] if isinstance(leaf, Slot) else leaf

        arguments: Arguments = map_nested(filled, call.kwargs, "")
        inputs = Inputs(self._contract, arguments, (), {})
        if not call.needs:
            return inputs
        needs = tuple(filter(self._contract.has_gradient, arrays_of(arguments)))
        cotangents = dict(zip(arrays_of(inputs.results), call.cotangents.values(), strict=False))
        return Inputs(self._contract, arguments, needs, cotangents)


def _differ(first: Response, second: Response) -> bool:
    ours, theirs = (each.differentiated | each.fresh for each in (first, second))
    return not all(name in ours and same_bits(ours[name], y) for name, y in theirs.items())
