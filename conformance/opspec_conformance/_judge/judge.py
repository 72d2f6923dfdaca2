"""The one function that judges a kernel on a call. Every driver is a loop around it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from opspec._base.trees import root
from opspec._kernels.bound import BoundKernel
from opspec_conformance._judge.dropout import MaskProbe, seeded
from opspec_conformance._judge.errors import Declined, InputRefused, KernelError, watching_device
from opspec_conformance._judge.execution import Execution, has_gradients
from opspec_conformance._judge.graphs import Graphs
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.evaluation import blamed_on_contract
from opspec_conformance._oracles.inputs import GRAPH_CALLS, Inputs, gradient_name
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import DEVICE_FAILURES, Finding, Result, Rule, Status
from opspec_conformance._tolerances.formats import Values


@dataclass
class Verdict:
    """A `Result` in the making, with the arrays that diagnosis needs and no report keeps."""

    kernel: BoundKernel
    case: PreparedCase
    device: str
    declined: bool = False
    note: str | None = None
    findings: list[Finding] = field(default_factory=list)
    error_ratio: float | None = None
    needs: tuple[str, ...] = ()
    outputs: dict[str, Values] = field(default_factory=dict)
    kept: Values | None = None
    changed_argument: bool = False

    @property
    def status(self) -> Status:
        if any(finding.rule in DEVICE_FAILURES for finding in self.findings):
            return "crashed"
        return "failed" if self.findings else "declined" if self.declined else "passed"

    @property
    def result(self) -> Result:
        return Result(
            backend=self.kernel.backend,
            kernel=self.kernel.kernel.name,
            op=self.kernel.kernel.op,
            case=self.case.id,
            dtype=self.case.inputs.call.dtype,
            device=self.device,
            status=self.status,
            findings=tuple(self.findings),
            note=self.note,
            share=self.error_ratio,
            gradients=bool(self.needs),
        )


def judge(
    kernel: BoundKernel,
    case: PreparedCase,
    device: str = "cpu",
    precision: str | None = None,
    only_once: bool = False,
) -> Verdict:
    """Judge `kernel` by its own precision class, or by `precision`.

    With `only_once`, no second call checks that the kernel repeats its results, and the contract's
    gradient is not questioned.
    """
    verdict = Verdict(kernel, case, device)
    try:
        with watching_device(kernel.framework, device), kernel.framework.placed_on(device):
            _Judge(verdict, precision or kernel.kernel.precision).run(only_once)
    except Declined as reason:
        return Verdict(kernel, case, device, declined=True, note=str(reason))
    except KernelError as error:
        may_raise = case.checks.may_raise
        if not (isinstance(error, InputRefused) and may_raise and may_raise(case.inputs.arguments)):
            verdict.findings.append(error.finding)
    return verdict


class _Judge:
    """Fills in a verdict as it goes, so that what was found before an error is kept."""

    def __init__(self, verdict: Verdict, precision: str) -> None:
        self.verdict, self.precision = verdict, precision
        self.kernel, self.case, self.inputs = verdict.kernel, verdict.case, verdict.case.inputs
        self.graphs = Graphs(self.kernel, self.case) if self.inputs.calls in GRAPH_CALLS else None

    def run(self, only_once: bool) -> None:
        verdict, contract = self.verdict, self.kernel.contract
        execution = self._execution(self.inputs)
        if not self._accepts(execution):
            return
        with seeded(self.kernel, self.inputs):
            verdict.outputs = execution.run(verdict.needs)
        verdict.findings += execution.illegal_writes()
        verdict.changed_argument = execution.changed_argument
        drops = contract.dropout_rate and contract.is_random(self.inputs.arguments)
        if drops and not self._find_mask():
            return
        for finding in self._judge_values(verdict.outputs):
            if finding.output in execution.unreached:
                remedy = "Give it a backward, decline gradients, or check with gradients=False"
                finding = Finding(
                    Rule.NO_GRADIENT, f"autograd finds none. {remedy}", finding.output
                )
            elif not only_once:
                finding = self._contracts_mistake(finding) or finding
            verdict.findings.append(finding)
        if not (verdict.findings or self.inputs.repeats or only_once):
            verdict.findings += self._judge_second_call()

    def _contracts_mistake(self, finding: Finding) -> Finding | None:
        """Before a kernel is blamed for a gradient, the contract's is tested at that element."""
        paths = {gradient_name(path): path for path in self.verdict.needs}
        if finding.output not in paths or finding.worst is None:
            return None
        path = paths[finding.output]
        return self.case.gradient_mistake(path, self.verdict.kept, finding.worst.index)

    def _execution(self, inputs: Inputs) -> Execution:
        return Execution(self.kernel, inputs, self.verdict.device, self.graphs)

    def _accepts(self, execution: Execution) -> bool:
        """Whether the kernel takes the call. If it declines only gradients, its results count."""
        verdict = self.verdict
        needs = self.inputs.needs if has_gradients(self.kernel) else ()
        reason = execution.declined(needs)
        if reason is None:
            verdict.needs = needs
        elif needs and execution.declined(()) is None:
            verdict.note = f"gradients declined: {reason}"
        else:
            verdict.declined, verdict.note = True, reason
        return not verdict.declined

    def _find_mask(self) -> bool:
        """Find and judge the dropout mask that the kernel used. Returns whether it can be known."""
        verdict = self.verdict
        runs_own_backward = bool(verdict.needs) and self.kernel.backward is not None
        probe = MaskProbe(self.kernel, self.case, self._execution, runs_own_backward)
        verdict.kept, findings = probe.judge()
        verdict.findings += findings
        if not (is_known := probe.is_repeatable()):
            verdict.note, verdict.needs = "values not judged: with no seed its mask is unknown", ()
        return is_known

    def _judge_values(self, outputs: dict[str, Values]) -> Iterator[Finding]:
        verdict, invariants = self.verdict, self.case.checks.invariants
        oracle = self.case.oracle(self.precision, verdict.kept)
        if oracle.why_unjudged:
            verdict.note = f"values not judged: {oracle.why_unjudged}"
            return
        for name, got in outputs.items():
            for corner, tile in self._distinct_tiles(got, self.inputs.outputs[name].shape):
                ratio, finding, *_ = oracle.compare(name, tile)
                verdict.error_ratio = max(verdict.error_ratio or 0.0, ratio)
                if finding and finding.worst:
                    index = tuple(map(int, corner + finding.worst.index))
                    yield replace(finding, worst=replace(finding.worst, index=index))
                    break
        if invariants and not self.inputs.repeats:
            values = {name: got.astype(np.float64) for name, got in outputs.items()}
            expected = {name: _right_values(oracle, name) for name in outputs}
            with np.errstate(all="ignore"), blamed_on_contract(self.inputs.contract, invariants):
                found = [
                    Finding(Rule.INVARIANT, each.message, each.output, each.ratio)
                    for each in invariants(self.inputs.arguments, values, expected) or ()
                ]
            yield from found

    def _distinct_tiles(
        self, got: Values, shape: tuple[int, ...]
    ) -> Iterator[tuple[Values, Values]]:
        if not self.inputs.repeats:
            yield np.zeros(len(shape), int), got
            return
        previous = None
        for corner, tile in self.inputs.repeats.tiles(got, shape):
            if previous is None or not same_bits(tile, previous):
                yield corner, tile
            previous = tile

    def _judge_second_call(self) -> Iterator[Finding]:
        """Results must repeat exactly. Gradients, which atomics may reorder, need only pass."""
        first = self.verdict.outputs
        before = {name: got.copy() for name, got in first.items()}
        execution = self._execution(self.inputs)
        with seeded(self.kernel, self.inputs):
            second = execution.run(self.verdict.needs)
        for name, got in second.items():
            if np.may_share_memory(got, first[name]):
                yield Finding(Rule.SHARED_BUFFER, "two calls return the same memory", name)
        differing = [n for n in second if not same_bits(second[n], before[n])]
        results_differ = any(root(name) in self.inputs.results for name in differing)
        if differing and (results_differ or any(self._judge_values(second))):
            yield Finding(Rule.UNREPEATABLE, "a second call gives other values", differing[0])


def _right_values(oracle: BoundedOracle, name: str) -> Values:
    exact = oracle.exact(name)
    return oracle.expected(name).value if exact is None else exact.astype(np.float64)
