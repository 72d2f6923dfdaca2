"""One operator's test kernels, judged against a recording of its reference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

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
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.kernel import Fault, TestKernel

from .functions import TORCH, function_of, reference_of, to_torch


@dataclass
class Trial:
    kernel: TestKernel
    callee: Callee
    rejection: str | None = None
    shown_on: list[PreparedCase] = field(default_factory=list)
    """The calls that passed, though the fault changed an output."""


class Study:
    """The kernels share each case, since its tolerances cost more than they do."""

    def __init__(self, contract: Contract, seed: int) -> None:
        self._contract, self._suite, self._seed = contract, suite_for(contract), seed
        self._unchanged = self._callee(TestKernel("unchanged"))
        kernels = (*self._suite.correct, *self._suite.faults)
        self.trials = [Trial(each, self._callee(each)) for each in kernels]
        self.judged = 0

    def _callee(self, kernel: TestKernel) -> Callee:
        function = function_of(self._contract, kernel.kernel(self._contract))
        return Callee(function, TORCH, "cpu", is_strict=True)

    def run(self, example: Case, level: str, scopes: Sequence[Scope]) -> None:
        contract = self._contract
        options = Options(level=level, seed=self._seed, gradients=bool(contract.differentiable))
        arguments = to_torch(example.build().arguments)
        for path, array in arrays_of(arguments).items():
            array.requires_grad_(contract.has_gradient(path))
        given = Example(reference_of(contract, example.dtype), (), arguments, TORCH, options)
        problem = Run(given, given.reference.callee, options, "", "").problem(example.dtype)
        for variation in (v for scope in scopes for v in problem.variations(scope)):
            with suppress(ReferenceFailed, Unrecordable):  # As `check_against` leaves it unjudged.
                self._judge(example, problem.case(variation))
                self.judged += 1

    def _judge(self, example: Case, case: RecordedCase) -> None:
        # One decoy for each example is enough to catch a cached result, and halves the time.
        call = replace(case.call, decoy={}) if case.variation.factors else case.call
        unchanged = self._unchanged.respond(call, {})
        prepared = self._suite.prepare(f"{example.id} {case.variation.id}", self._as_inputs(call))
        false_alarms = {
            f.output for f in Verdict(case, unchanged, Options(), is_hasty=False).findings
        }
        for trial in self.trials:  # The correct kernels come first.
            is_fault = isinstance(trial.kernel, Fault)
            if is_fault and trial.rejection:
                continue
            response = trial.callee.respond(call, {})
            findings = Verdict(case, response, Options(), is_hasty=False).findings
            if is_fault:  # A false alarm catches nothing.
                findings = [finding for finding in findings if finding.output not in false_alarms]
            else:
                false_alarms |= {finding.output for finding in findings}
            if findings and not trial.rejection:
                first = findings[0]
                ratio = f" ({first.ratio:.3g} times)" if first.ratio else ""
                trial.rejection = f"{prepared.id}: {first.output}: {first.message}{ratio}"
            if not trial.rejection and _differ(response, unchanged):
                trial.shown_on.append(prepared)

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
