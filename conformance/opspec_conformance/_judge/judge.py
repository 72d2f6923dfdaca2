"""The one function that judges a kernel on a call. Every driver is a loop around it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from opspec._base.trees import root
from opspec._kernels.bound import BoundKernel
from opspec_conformance._declaration import COTANGENT, Declaration, declaration_of
from opspec_conformance._judge.dropout import MaskProbe, seeded
from opspec_conformance._judge.errors import (
    Declined,
    InputRefused,
    KernelError,
    Unaffordable,
    WrongDtype,
    declining,
    watching_device,
)
from opspec_conformance._judge.execution import Execution, has_gradients
from opspec_conformance._judge.graphs import Graphs
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._judge.open_inputs import OpenInputs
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
    unjudged: bool = False
    note: str | None = None
    gaps: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    error_ratio: float | None = None
    needs: tuple[str, ...] = ()
    outputs: dict[str, Values] = field(default_factory=dict)
    """The kernel's, with the right value in each element that it leaves open."""
    kept: Values | None = None
    overwritten: list[str] = field(default_factory=list)
    """The inputs that it changed without leave, and "cotangent"."""
    wrong_dtypes: dict[str, str] = field(default_factory=dict)
    is_left_open: bool = False
    """Whether it is unjudged because the kernel leaves all of it open."""

    @property
    def changed_argument(self) -> bool:
        return any(name != COTANGENT for name in self.overwritten)

    @property
    def status(self) -> Status:
        if any(finding.rule in DEVICE_FAILURES for finding in self.findings):
            return "crashed"
        if self.findings:
            return "failed"
        return "declined" if self.declined else "unjudged" if self.unjudged else "passed"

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
            gaps=tuple(dict.fromkeys(self.gaps)),
            share=self.error_ratio,
            gradients=bool(self.needs),
            is_trivial=self.status == "passed"
            and (self.error_ratio is None or self.case.inputs.has_empty_array),
        )

    def leave_unjudged(self, why: str, is_left_open: bool = False) -> None:
        self.unjudged, self.note, self.is_left_open = True, why, is_left_open


def judge(
    kernel: BoundKernel,
    case: PreparedCase,
    device: str = "cpu",
    precision: str | None = None,
    only_once: bool = False,
    *,
    declaration: Declaration | None = None,
    is_replay: bool = False,
) -> Verdict:
    """Judge `kernel` by its own precision class and declaration, or by those given.

    With `only_once`, no second call checks that the kernel repeats its results, and the contract's
    gradient is not questioned. A replay keeps the traceback of the kernel's exception.
    """
    declaration = declaration or declaration_of(kernel.kernel.function)
    verdict = Verdict(kernel, case.with_result_dtypes(declaration.result_dtypes), device)
    left_open = OpenInputs(case, declaration.leaves_open)
    if left_open.whole_call:
        verdict.leave_unjudged(left_open.why, is_left_open=True)
        return verdict
    try:
        with watching_device(kernel.framework, device), kernel.framework.placed_on(device):
            precision = precision or kernel.kernel.precision
            _Judge(verdict, precision, declaration, left_open).run(only_once)
    except Declined as reason:
        return Verdict(kernel, case, device, declined=True, note=str(reason))
    except Unaffordable as reason:
        verdict.leave_unjudged(str(reason))
    except KernelError as error:
        may_raise = case.checks.may_raise
        verdict.wrong_dtypes = error.dtypes if isinstance(error, WrongDtype) else {}
        if not (isinstance(error, InputRefused) and may_raise and may_raise(case.inputs.arguments)):
            verdict.findings.append(error.with_its_traceback() if is_replay else error.finding)
    return verdict


class _Judge:
    """Fills in a verdict as it goes, so that what was found before an error is kept."""

    def __init__(
        self, verdict: Verdict, precision: str, declaration: Declaration, left_open: OpenInputs
    ) -> None:
        self.verdict, self.precision, self.declaration = verdict, precision, declaration
        self.kernel, self.case, self.inputs = verdict.kernel, verdict.case, verdict.case.inputs
        self.graphs = Graphs(self.kernel, self.case) if self.inputs.calls in GRAPH_CALLS else None
        self.left_open = left_open

    def run(self, only_once: bool) -> None:
        verdict, contract = self.verdict, self.kernel.contract
        execution, first = self._first_call()
        verdict.outputs = first
        self.case = verdict.case = self.case.with_choices_in(first)
        verdict.findings += execution.illegal_writes()
        verdict.overwritten = execution.overwritten
        drops = contract.dropout_rate and contract.is_random(self.inputs.arguments)
        if drops and not self._find_mask():
            return
        if why := self._oracle.why_unjudged:
            verdict.leave_unjudged(why)
        elif self.left_open.decides_all(first):
            verdict.leave_unjudged(self.left_open.why, is_left_open=True)
        else:
            verdict.outputs = self._settled(first)
            verdict.gaps += self.left_open.gaps(first)
        for finding in self._judge_values(verdict.outputs):
            if finding.output in execution.unreached:
                remedy = "Give it a backward, decline gradients, or say gradients=False"
                finding = Finding(
                    Rule.NO_GRADIENT, f"autograd finds none. {remedy}", finding.output
                )
            elif not only_once:
                finding = self._contracts_mistake(finding) or finding
            verdict.findings.append(finding)
        if self.case.is_repeated and not (verdict.findings or self.inputs.repeats or only_once):
            verdict.findings += self._judge_second_call(first)

    @property
    def _oracle(self) -> BoundedOracle:
        return self.case.oracle(self.precision, self.verdict.kept)

    def _first_call(self) -> tuple[Execution, dict[str, Values]]:
        """If the kernel declines only gradients, its results still count."""
        verdict = self.verdict
        if self.inputs.needs and self.declaration.gradients and has_gradients(self.kernel):
            verdict.needs = self.inputs.needs
            try:
                return self._call_unless_declined()
            except Declined as reason:
                verdict.needs, verdict.note = (), f"gradients declined: {reason}"
        return self._call_unless_declined()

    def _call_unless_declined(self) -> tuple[Execution, dict[str, Values]]:
        execution = self._execution(self.inputs)
        if (reason := execution.declined(self.verdict.needs)) is not None:
            raise Declined(reason)
        with declining(), seeded(self.kernel, self.inputs):
            return execution, execution.run(self.verdict.needs)

    def _contracts_mistake(self, finding: Finding) -> Finding | None:
        """Before a kernel is blamed for a gradient, the contract's is tested at that element."""
        paths = {gradient_name(path): path for path in self.verdict.needs}
        if finding.output not in paths:
            return None
        suspect = finding.worst.index if finding.worst else None
        return self.case.gradient_mistake(paths[finding.output], self.verdict.kept, suspect)

    def _execution(self, inputs: Inputs) -> Execution:
        overwrites = self.declaration.overwrites
        return Execution(self.kernel, inputs, self.verdict.device, self.graphs, overwrites)

    def _find_mask(self) -> bool:
        """Find and judge the dropout mask that the kernel used. Returns whether it can be known."""
        verdict = self.verdict
        runs_own_backward = bool(verdict.needs) and self.kernel.backward is not None
        probe = MaskProbe(self.kernel, self.case, self._execution, runs_own_backward)
        verdict.kept, findings = probe.judge()
        verdict.findings += findings
        if not (is_known := probe.is_repeatable()):
            verdict.leave_unjudged("with no seed, its dropout mask is unknown")
            verdict.needs = ()
        return is_known

    def _settled(self, outputs: dict[str, Values]) -> dict[str, Values]:
        """`outputs`, with the right value in each element that is left open."""
        if self.inputs.repeats or self._oracle.why_unjudged:
            return outputs
        with np.errstate(all="ignore"):
            return outputs | {
                name: np.where(mask, _right_values(self._oracle, name).astype(got.dtype), got)
                for name, got in outputs.items()
                if (mask := self.left_open.elements.get(name)) is not None
            }

    def _judge_values(self, outputs: dict[str, Values]) -> Iterator[Finding]:
        verdict, invariants, oracle = self.verdict, self.case.checks.invariants, self._oracle
        if oracle.why_unjudged or self.left_open.decides_all(outputs):
            return
        for name, got in outputs.items():
            for corner, tile in self._distinct_tiles(got, self.inputs.outputs[name].shape):
                outcome = oracle.compare(name, tile, self.left_open.elements.get(name))
                verdict.error_ratio = max(verdict.error_ratio or 0.0, outcome.ratio)
                verdict.gaps += outcome.gaps
                if outcome.why_unjudged:
                    verdict.leave_unjudged(outcome.why_unjudged)
                if outcome.finding:
                    yield _moved(outcome.finding, corner)
                    break
        if verdict.unjudged and self.precision == "relaxed":
            return  # An overflow that the class allows may break the invariants too.
        if invariants and self.inputs.result_dtypes:
            verdict.gaps.append("the operator's invariants, which assume the contract's dtypes")
        elif invariants and not self.inputs.repeats:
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

    def _judge_second_call(self, first: dict[str, Values]) -> Iterator[Finding]:
        """Results must repeat exactly. Gradients, which atomics may reorder, need only pass."""
        before = {name: got.copy() for name, got in self._settled(first).items()}
        execution = self._execution(self.inputs)
        with seeded(self.kernel, self.inputs):
            second = execution.run(self.verdict.needs)
        for name, got in second.items():
            if np.may_share_memory(got, first[name]):
                yield Finding(Rule.SHARED_BUFFER, "two calls return the same memory", name)
        second = self._settled(second)
        differing = [n for n in second if not same_bits(second[n], before[n])]
        results_differ = any(root(name) in self.inputs.results for name in differing)
        if differing and (results_differ or any(self._judge_values(second))):
            yield Finding(Rule.UNREPEATABLE, "a second call gives other values", differing[0])


def _moved(finding: Finding, corner: Values) -> Finding:
    """A finding about a tile, as one about the whole output."""
    if finding.worst is None:
        return finding
    index = tuple(map(int, corner + finding.worst.index))
    return replace(finding, worst=replace(finding.worst, index=index))


def _right_values(oracle: BoundedOracle, name: str) -> Values:
    exact = oracle.exact(name)
    return oracle.expected(name).value if exact is None else exact.astype(np.float64)
