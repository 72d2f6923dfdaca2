"""The one function that judges a kernel on a call. Every driver is a loop around it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from opspec._bound import BoundKernel
from opspec._dropout import drops, with_seed
from opspec._trees import Arguments
from opspec_conformance._case import Case
from opspec_conformance._devices import watched
from opspec_conformance._dropout import Mask, judge_mask
from opspec_conformance._execution import Execution, has_gradients
from opspec_conformance._findings import DEVICE_ERROR, LOSSES, Finding, Misbehaved
from opspec_conformance._graphs import Declined, Graphs
from opspec_conformance._inputs import Inputs
from opspec_conformance._layouts import same_bits
from opspec_conformance._oracle import Oracle
from opspec_conformance._precision import PRECISIONS
from opspec_conformance._results import GRADIENTS_DECLINED, Result, Status
from opspec_conformance._rules import compare, compare_bits
from opspec_conformance._space import GRAPH_CALLS
from opspec_conformance._suite import suite_for
from opspec_conformance._tracked import Values

_GENERATOR_SEED = 1234
_SMALL_COST = 16_000


class Trial:
    """A call to judge kernels on. They share its pass marks."""

    def __init__(self, name: str, inputs: Inputs) -> None:
        self.name = name
        self.inputs = inputs
        self._oracles: dict[tuple[str, bytes], Oracle] = {}

    def oracle(self, precision: str, kept: Values | None) -> Oracle:
        key = (precision, b"" if kept is None else kept.tobytes())
        if key not in self._oracles:
            if len(self._oracles) > 2:  # Each kernel may bring a dropout mask of its own.
                self._oracles.clear()
            self._oracles[key] = Oracle(
                self.inputs, PRECISIONS[precision], kept, suite_for(self.inputs.contract).is_exact
            )
        return self._oracles[key]


def trial_of(case_id: str) -> Trial:
    """The pass marks of small cases are kept for a while, and those of the last large one."""
    is_small = Case.parse(case_id).cost <= _SMALL_COST
    return _small_trials(case_id) if is_small else _last_large_trial(case_id)


def _build_trial(case_id: str) -> Trial:
    return Trial(case_id, Case.parse(case_id).build())


_small_trials, _last_large_trial = lru_cache(256)(_build_trial), lru_cache(1)(_build_trial)


@dataclass
class Verdict:
    declined: bool = False
    note: str | None = None
    findings: list[Finding] = field(default_factory=list)
    share: float | None = None
    needs: tuple[str, ...] = ()
    outputs: dict[str, Values] = field(default_factory=dict)
    kept: Values | None = None

    @property
    def status(self) -> Status:
        if any(finding.rule in LOSSES for finding in self.findings):
            return "crashed"
        return "failed" if self.findings else "declined" if self.declined else "passed"


def judge(kernel: BoundKernel, trial: Trial, device: str = "cpu") -> Result:
    verdict = examine(kernel, trial, device)
    return Result(
        backend=kernel.backend,
        kernel=kernel.kernel.name,
        op=kernel.kernel.op,
        case=trial.name,
        dtype=trial.inputs.call.dtype,
        device=device,
        status=verdict.status,
        findings=tuple(verdict.findings),
        note=verdict.note,
        share=verdict.share,
        gradients=bool(verdict.needs),
    )


def examine(
    kernel: BoundKernel,
    trial: Trial,
    device: str = "cpu",
    precision: str | None = None,
    only_once: bool = False,
) -> Verdict:
    """Judge `kernel` by its own precision class, or by `precision`, and keep what it returned."""
    examination = _Examination(kernel, trial, device, precision or kernel.kernel.precision)
    try:
        with watched(kernel.framework, device), kernel.framework.placed_on(device):
            examination.run(only_once)
    except Declined as reason:
        return Verdict(declined=True, note=str(reason))
    except Misbehaved as problem:
        may_raise = examination.suite.may_raise
        if not (_is_refusal(problem.finding) and may_raise and may_raise(trial.inputs)):
            examination.verdict.findings.append(problem.finding)
    return examination.verdict


def _is_refusal(finding: Finding) -> bool:
    """A kernel on a device refuses its inputs by asserting. Any other error there is a fault."""
    return finding.rule == "raised" or (
        finding.rule == DEVICE_ERROR and "assert" in finding.message
    )


class _Examination:
    def __init__(self, kernel: BoundKernel, trial: Trial, device: str, precision: str) -> None:
        self.kernel, self.trial, self.device, self.precision = kernel, trial, device, precision
        self.inputs = trial.inputs
        self.suite = suite_for(kernel.contract)
        self.verdict = Verdict()
        calls = self.inputs.calls
        self.graphs = Graphs(kernel, calls) if calls in GRAPH_CALLS else None
        self.is_random = drops(self.inputs.arguments)
        self.uses_generator = self.is_random and self.inputs.arguments["seed"] is None

    def run(self, only_once: bool) -> None:
        verdict = self.verdict
        execution = self._execution(self.inputs)
        if not self._accepts(execution):
            return
        with self._seeded():
            verdict.outputs = execution.run(verdict.needs)
        verdict.findings += execution.damage()
        if self.is_random and not self._recover_mask():
            return
        for finding in self._judge_values(verdict.outputs):
            if finding.output in execution.unreached:
                remedy = "Give it a backward, decline gradients, or check with gradients=False"
                finding = Finding("no gradient", f"autograd finds none. {remedy}", finding.output)
            verdict.findings.append(finding)
        if not (verdict.findings or self.inputs.repeats or only_once):
            verdict.findings += self._judge_second_call()

    def _execution(self, inputs: Inputs) -> Execution:
        return Execution(self.kernel, inputs, self.device, self.graphs)

    def _accepts(self, execution: Execution) -> bool:
        """Settle what is asked of the kernel. Without gradients, its results are still judged."""
        verdict = self.verdict
        needs = self.inputs.needs if has_gradients(self.kernel) else ()
        reason = execution.declined(needs)
        if reason is None:
            verdict.needs = needs
        elif needs and execution.declined(()) is None:
            verdict.note = f"{GRADIENTS_DECLINED}{reason}"
        else:
            verdict.declined, verdict.note = True, reason
        return not verdict.declined

    def _judge_values(self, outputs: dict[str, Values]) -> Iterator[Finding]:
        oracle = self.trial.oracle(self.precision, self.verdict.kept)
        if oracle.overflowed:
            self.verdict.note = "values not judged: an intermediate that it may store overflows"
            return
        for name, got in outputs.items():
            if (exact := oracle.exact(name)) is not None:
                self.verdict.share = self.verdict.share or 0.0
                yield from filter(None, [compare_bits(got, exact, name)])
                continue
            expected = oracle[name]
            for corner, tile in self._distinct_tiles(got, expected.value.shape):
                share, finding = compare(tile, expected)
                self.verdict.share = max(self.verdict.share or 0.0, share)
                if finding and finding.worst:
                    index = tuple(map(int, corner + finding.worst.index))
                    yield replace(finding, worst=replace(finding.worst, index=index))
                    break
        if self.suite.invariants and not self.inputs.repeats:
            with np.errstate(all="ignore"):
                values = {name: got.astype(np.float64) for name, got in outputs.items()}
                yield from list(self.suite.invariants(self.inputs, values, oracle))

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
        with self._seeded():
            second = execution.run(self.verdict.needs)
        for name, got in second.items():
            if np.may_share_memory(got, first[name]):
                yield Finding("shared buffer", "two calls return the same memory", name)
        differing = [n for n in second if not same_bits(second[n], before[n])]
        results_differ = any(name.partition(".")[0] in self.inputs.results for name in differing)
        if differing and (results_differ or any(self._judge_values(second))):
            yield Finding("unrepeatable", "a second call gives other values", differing[0])

    # Dropout

    def _seeded(self) -> AbstractContextManager[Any]:
        return (
            self.kernel.framework.seeded(_GENERATOR_SEED) if self.uses_generator else nullcontext()
        )

    def _recover_mask(self) -> bool:
        """Find and judge the mask that the kernel used. Returns whether it can be known."""
        arguments, verdict = self.inputs.arguments, self.verdict
        mask = self._probe(arguments)
        if self.uses_generator:
            other, other_is = self._probe(arguments, calls=2), "the next call"
        else:
            other_seed = int(arguments["seed"]) ^ 1
            other, other_is = self._probe({**arguments, "seed": other_seed}), "another seed"
        rate = arguments["dropout" if "dropout" in arguments else "rate"]
        verdict.findings += judge_mask(mask, other, rate, other_is)
        verdict.kept = mask.kept
        # NumPy has no one generator, so a kernel that takes a seed need not follow the global one.
        is_free = self.kernel.framework.name == "numpy" and "seed" in self.kernel.forward.takes
        if (
            self.uses_generator
            and is_free
            and not (self._is_given_a_seed() or self._follows_generator())
        ):
            verdict.note, verdict.needs = "values not judged: with no seed its mask is unknown", ()
            return False
        return True

    def _is_given_a_seed(self) -> bool:
        """For a kernel's own `backward`, opspec draws the seed that both passes use."""
        return bool(self.verdict.needs) and self.kernel.backward is not None

    def _follows_generator(self) -> bool:
        """Whether a call without a seed draws from the generator that `seeded` resets."""
        framework = self.kernel.framework
        with self._seeded():
            untouched = framework.draw_seed(None)
        with self._seeded():
            self._execution(self.inputs).run()
            return bool(framework.draw_seed(None) != untouched)

    def _probe(self, arguments: Arguments, calls: int = 1) -> Mask:
        """The mask of the last of so many `calls` in a row."""

        def run(probe: Arguments) -> Values:
            inputs = Inputs(self.inputs.contract, probe, (), {})
            with self._seeded():
                for _ in range(calls):
                    execution = self._execution(inputs)
                    if self._is_given_a_seed():
                        execution.arguments = with_seed(self.kernel.framework, execution.arguments)
                    outputs = execution.run()
            return next(iter(outputs.values()))

        assert self.suite.dropout_mask is not None
        return self.suite.dropout_mask(run, arguments)
