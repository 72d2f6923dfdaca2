"""One backend on one workload, in a worker process: checked, and then timed beside its peers."""

import statistics
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

import opspec
from opspec._backends.fallback import is_fallback
from opspec._base.trees import arrays_of
from opspec._dispatch import registry
from opspec._dispatch.kernel_choice import choose
from opspec._kernels.bound import BoundKernel
from opspec_conformance._bench import machine
from opspec_conformance._bench.implementations import Problem, Step, inputs_of, peers_of
from opspec_conformance._bench.rounds import Ratio, ratio, seconds, time_rounds
from opspec_conformance._bench.workloads import WORKLOADS, Workload
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._report import text
from opspec_conformance._tolerances.formats import FLOAT_FORMATS

Status = Literal["timed", "declined", "failed"]

_SHORTEST_SAMPLE = 2e-3  # Seconds. Quicker steps are repeated.
_SECONDS_OF_ROUNDS = 3.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
_MOST_COMPILED = 512  # Arrays. Dynamo takes many minutes on thousands.


class Peer(NamedTuple):
    label: str
    is_reference: bool
    is_compiled: bool = False

    def __str__(self) -> str:
        return f"{self.label}, compiled" if self.is_compiled else self.label


@dataclass(frozen=True)
class Request:
    work: str
    op: str
    backend: str
    sizes: dict[str, int]
    dtype: str
    device: str

    def outcome(self, status: Status, note: str | None, **measured: Any) -> "Timing":
        return Timing(**vars(self), status=status, note=note, **measured)


@dataclass(frozen=True, kw_only=True)
class Timing(Request):
    status: Status
    note: str | None = None
    kernel: str | None = None
    precision: str | None = None
    gradients: bool = False
    milliseconds: float | None = None
    peers: dict[Peer, float] = field(default_factory=dict)
    """Each peer's milliseconds."""
    ratio: Ratio | None = None
    """The fastest peer's time over the kernel's."""
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None
    bytes_moved: int | None = None
    operations: float | None = None
    utilization: float | None = None
    """A fraction of the peak matrix-product rate, given `operations`, or else of the copy rate."""


class _WrongResult(Exception):
    pass


def time_kernel(request: Request, rounds: int | None, compiles: bool) -> Timing:
    workload = WORKLOADS[request.work].resized(request.sizes)
    kernels = [k for k in registry.kernels(request.backend) if k.kernel.op == workload.op]
    framework, gradients = kernels[0].framework, any(map(has_gradients, kernels))
    try:
        inputs = inputs_of(workload, request.dtype, workload.gradients and gradients)
    except ValueError as error:
        return request.outcome("declined", f"these sizes do not go together. {error}")
    with framework.placed_on(request.device):
        problem = Problem(inputs, framework, request.device)
        kernel, reasons = choose(problem.call(), framework.name, request.backend, "relaxed")
        if kernel is None and inputs.needs:
            problem = problem.copy(needs=(), cotangents={})
            kernel, reasons = choose(problem.call(), framework.name, request.backend, "relaxed")
        if kernel is None:
            return request.outcome("declined", "; ".join(dict.fromkeys(reasons.values())))
        try:
            with framework.plain_arithmetic(request.device):
                return _TimingRun(request, workload, kernel, problem).run(rounds, compiles)
        except _WrongResult as wrong:
            return request.outcome("failed", str(wrong), kernel=kernel.kernel.name)


class _TimingRun:
    def __init__(self, request: Request, workload: Workload, kernel: BoundKernel, problem: Problem):
        self.request, self.workload, self.kernel, self.problem = request, workload, kernel, problem
        self.inputs, self.framework = problem.inputs, problem.framework
        self.sizes = SimpleNamespace(**workload.sizes)
        self.notes: list[str] = []
        self.steps: dict[Peer | None, Step] = {}
        """What is timed. The kernel under test has the key `None`."""
        self.peaks: dict[Peer | None, int | None] = {}

    def run(self, rounds: int | None, compiles: bool) -> Timing:
        self._judge_small()
        if self.kernel.kernel.precision != "strict":
            self.notes.append("The kernel is relaxed, and its peers may not be.")
        if self.workload.gradients and self.inputs.contract.gradient and not self.inputs.needs:
            self.notes.append("The kernel has no gradients, so only forward passes are timed.")
        self._add(None, self._ours(self.problem))
        self._add_peers(compiles)
        times = self._time(rounds)
        own, products = times.pop(None), self.workload.products
        medians = {peer: statistics.median(series) for peer, series in times.items()}
        return self.request.outcome(
            "timed",
            " ".join(self.notes) or None,
            kernel=self.kernel.kernel.name,
            precision=self.kernel.kernel.precision,
            gradients=bool(self.inputs.needs),
            milliseconds=statistics.median(own),
            peers=medians,
            ratio=ratio(own, *times.values()) if times else None,
            peak_bytes=self.peaks[None],
            peer_peak_bytes=self.peaks[min(medians, key=medians.__getitem__)] if times else None,
            bytes_moved=_least_traffic(self.inputs, self.workload.is_linear),
            # A backward pass has two products for each of the forward pass.
            operations=products(self.sizes) * (3 if self.inputs.needs else 1) if products else None,
        )

    def _ours(self, problem: Problem) -> Step:
        if self.inputs.needs and not self.framework.provides("vjp"):
            return problem.kernel_step(self.kernel)
        operator = opspec.get(self.workload.op, backend=self.request.backend, precision="relaxed")
        return problem.step_of(operator)

    def _add(self, key: Peer | None, step: Step) -> None:
        """Measure the step's peak memory, which also warms it up for the timing."""
        self.peaks[key] = machine.peak_memory(step, self.framework, self.request.device)
        self.steps[key] = step

    def _judge_small(self) -> None:
        """Judge a small copy. This also loads the kernel, which must not count as peak memory."""
        small = inputs_of(self.workload.small(), self.request.dtype, bool(self.inputs.needs))
        case = suite_for(small.contract).prepare("a small copy", small)
        result = judge(self.kernel, case, self.request.device).result
        if result.is_failure:
            raise _WrongResult(" ".join(" ".join(text.evidence(result)).split()))
        if result.status == "declined":
            self.notes.append(
                f"It declines a small copy, so no tolerance was applied: {result.note}."
            )

    def _add_peers(self, compiles: bool) -> None:
        """Add the fastest of the framework's kernels, eager and compiled, and compare results."""
        arguments = self.inputs.arguments | self.workload.for_peers(self.sizes)
        problem, kernels = self.problem.copy(arguments=arguments), {}
        for kernel in peers_of(self.kernel, problem.call()):
            peer = Peer(kernel.label, is_fallback(kernel.kernel))
            step = problem.kernel_step(kernel)
            try:
                self._add(peer, step)
                kernels[peer] = kernel
            except Exception as error:  # The kernel under test is not at fault.
                self.notes.append(f"The peer {peer} raised {type(error).__name__}.")
        peers = list(kernels)
        if not peers:
            return
        if len(peers) > 1:
            peers.sort(key=lambda peer: min(seconds(self.steps[peer]) for _ in range(2)))
        best, *slower = peers
        self.steps = {key: step for key, step in self.steps.items() if key not in slower}
        if compiles and (count := len(problem.inputs.call.arrays)) > _MOST_COMPILED:
            self.notes.append(f"{best} was not compiled: tracing {count} arrays takes too long.")
        elif compiles and self.framework.provides("compile"):
            compiled = problem.kernel_step(kernels[best], compiled=True)
            try:
                compiled()
            except Exception as error:  # Such as a missing C++ compiler.
                self.notes.append(f"{best} does not compile: {type(error).__name__}.")
            else:
                self._add(best._replace(is_compiled=True), compiled)
        if not self.inputs.contract.is_random(self.inputs.arguments):
            self._compare(kernels[best], self.steps[best])

    def _compare(self, peer: BoundKernel, step: Step) -> None:
        """Catch errors that only show at full size, where tolerances would take gigabytes."""
        problem = self.problem
        if self.inputs.contract.in_place:  # Both kernels must start from the same state.
            problem, step = problem.copy(), problem.copy().kernel_step(peer)
        expected, limit = step.outputs(), FLOAT_FORMATS[self.request.dtype].roundoff ** 0.5
        for name, got in self._ours(problem).outputs().items():
            want = expected[name].astype(np.float32)
            distance = np.linalg.norm(got.astype(np.float32) - want) / (np.linalg.norm(want) or 1)
            if not distance <= max(limit, 1e-3):
                raise _WrongResult(
                    f"at full size, {name} differs from that of {peer.label} by {distance:.1%}."
                )

    def _time(self, rounds: int | None) -> dict[Peer | None, list[float]]:
        estimates = [seconds(step) for step in self.steps.values()]
        repeats = max(1, round(_SHORTEST_SAMPLE / min(estimates)))
        affordable = int(_SECONDS_OF_ROUNDS / (repeats * sum(estimates)))
        rounds = rounds or min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
        times = time_rounds({key: partial(s, repeats) for key, s in self.steps.items()}, rounds)
        return {key: [ms / repeats for ms in series] for key, series in times.items()}


def _least_traffic(inputs: Inputs, is_linear: bool) -> int:
    """Each pass reads its arrays once and writes its results once."""
    read = sum(array.nbytes for array in arrays_of(inputs.arguments).values())
    written = sum(info.size * np.dtype(info.dtype).itemsize for info in inputs.outputs.values())
    cotangents = sum(array.nbytes for array in inputs.cotangents.values())
    return read + written + cotangents + (read if inputs.needs and not is_linear else 0)
