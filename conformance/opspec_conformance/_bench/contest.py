"""One backend on one workload, in a worker process: checked, and then timed beside its peers."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Literal, NamedTuple

import numpy as np

import opspec
from opspec import Framework
from opspec._base.trees import arrays_of
from opspec._dispatch import registry
from opspec._dispatch.kernel_choice import choose
from opspec._kernels.bound import BoundKernel
from opspec_conformance._bench import machine
from opspec_conformance._bench.contenders import Problem, Step, inputs_of, peers_of
from opspec_conformance._bench.rounds import Ratio, ratio, time_rounds
from opspec_conformance._bench.workloads import WORKLOADS, Workload
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._report import text
from opspec_conformance._tolerances.formats import FORMATS

_SHORTEST_SAMPLE = 2e-3  # Seconds. Quicker steps are repeated.
_SECONDS_OF_ROUNDS = 3.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25


class Request(NamedTuple):
    backend: str
    work: str
    sizes: dict[str, int]
    dtype: str
    device: str
    rounds: int | None
    compiles: bool


@dataclass(frozen=True, kw_only=True)
class Timing:
    work: str
    op: str
    backend: str
    sizes: dict[str, int]
    dtype: str
    device: str
    status: Literal["timed", "declined", "failed"]
    note: str | None = None
    kernel: str | None = None
    precision: str | None = None
    gradients: bool = False
    milliseconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    """Their milliseconds, by name."""
    ratio: Ratio | None = None
    """The fastest peer's time over the kernel's."""
    peak_bytes: int | None = None
    peer_peak_bytes: int | None = None
    bytes_moved: int | None = None
    operations: float | None = None
    share: float | None = None
    """Of the machine's matrix-product rate if `operations` are given, or else of its copy rate."""

    @classmethod
    def untimed(
        cls, request: Request, status: Literal["declined", "failed"], note: str
    ) -> "Timing":
        fields = {
            name: getattr(request, name) for name in ("work", "backend", "sizes", "dtype", "device")
        }
        return cls(**fields, op=WORKLOADS[request.work].op, status=status, note=note)


class _Wrong(Exception):
    pass


def contest(request: Request) -> Timing:
    workload = WORKLOADS[request.work].resized(request.sizes)
    kernels = [k for k in registry.kernels(request.backend) if k.kernel.op == workload.op]
    gradients = workload.gradients and any(map(has_gradients, kernels))
    try:
        inputs = inputs_of(workload, request.dtype, gradients)
    except ValueError as error:
        return Timing.untimed(request, "declined", f"these sizes do not go together. {error}")
    with kernels[0].framework.placed_on(request.device):
        return _placed_contest(request, workload, inputs, kernels[0].framework)


def _placed_contest(
    request: Request, workload: Workload, inputs: Inputs, framework: Framework
) -> Timing:
    problem = Problem(inputs, framework, request.device)
    kernel, reasons = choose(problem.call(), framework.name, request.backend, "relaxed")
    if kernel is None and inputs.needs:
        problem = Problem(replace(inputs, needs=(), cotangents={}), framework, request.device)
        kernel, reasons = choose(problem.call(), framework.name, request.backend, "relaxed")
    if kernel is None:
        return Timing.untimed(request, "declined", "; ".join(dict.fromkeys(reasons.values())))
    try:
        with framework.plain_arithmetic(request.device):
            return _Contest(request, workload, kernel, problem).run()
    except _Wrong as wrong:
        return replace(Timing.untimed(request, "failed", str(wrong)), kernel=kernel.kernel.name)


class _Contest:
    def __init__(self, request: Request, workload: Workload, kernel: BoundKernel, problem: Problem):
        self.request, self.workload, self.kernel, self.problem = request, workload, kernel, problem
        self.inputs, self.framework = problem.inputs, problem.framework
        self.notes: list[str] = []

    def run(self) -> Timing:
        self._judge_small()
        if self.kernel.kernel.precision != "strict":
            self.notes.append("The kernel is relaxed, and its peers may not be.")
        if self.workload.gradients and self.inputs.contract.gradient and not self.inputs.needs:
            self.notes.append("The kernel has no gradients, so only forward passes are timed.")
        ours = self._ours(self.problem)
        peak = self._peak(ours)
        peers, peer_peaks = self._peers()
        self._compare(peers)
        times = self._time({"": ours, **peers})
        own = times.pop("")
        medians = {name: statistics.median(series) for name, series in times.items()}
        sizes, products = SimpleNamespace(**self.workload.sizes), self.workload.products
        return replace(
            Timing.untimed(self.request, "declined", ""),
            status="timed",
            note=" ".join(self.notes) or None,
            kernel=self.kernel.kernel.name,
            precision=self.kernel.kernel.precision,
            gradients=bool(self.inputs.needs),
            milliseconds=statistics.median(own),
            peers=medians,
            ratio=ratio(own, *times.values()) if times else None,
            peak_bytes=peak,
            peer_peak_bytes=peer_peaks[min(medians, key=medians.__getitem__)] if times else None,
            bytes_moved=_least_traffic(self.inputs, self.workload.is_linear),
            # A backward pass has two products for each of the forward pass.
            operations=products(sizes) * (3 if self.inputs.needs else 1) if products else None,
        )

    def _ours(self, problem: Problem) -> Step:
        if self.inputs.needs and not self.framework.provides("vjp"):
            return problem.on_kernel(self.kernel)
        operator = opspec.get(self.workload.op, backend=self.request.backend, precision="relaxed")
        return problem.through(operator)

    def _judge_small(self) -> None:
        """By the suite's own rules. It also loads the kernel, whose memory is not the step's."""
        small = inputs_of(self.workload.small(), self.request.dtype, bool(self.inputs.needs))
        case = suite_for(small.contract).prepare("a small copy", small)
        result = judge(self.kernel, case, self.request.device).result
        if result.is_failure:
            raise _Wrong(" ".join(" ".join(text.evidence(result)).split()))
        if result.status == "declined":
            self.notes.append(
                f"It declines a small copy, so no tolerance was applied: {result.note}."
            )

    def _peers(self) -> tuple[dict[str, Step], dict[str, int | None]]:
        """The fastest of the framework's kernels, eagerly and compiled."""
        changes = self.workload.for_peers(SimpleNamespace(**self.workload.sizes))
        inputs = replace(self.inputs, arguments=self.inputs.arguments | changes)
        problem = Problem(inputs, self.framework, self.request.device)
        kernels = {kernel.label: kernel for kernel in peers_of(self.kernel, problem.call())}
        steps = {label: problem.on_kernel(kernel) for label, kernel in kernels.items()}
        peaks = {}
        for label, step in list(steps.items()):
            try:
                peaks[label] = self._peak(step)
            except Exception as error:  # It is no fault of the kernel's.
                self.notes.append(f"The peer {label} raised {type(error).__name__}.")
                del steps[label]
        if len(steps) > 1:
            best = min(steps, key=lambda label: min(_seconds(steps[label]) for _ in range(2)))
            steps = {best: steps[best]}
        if steps and self.request.compiles and self.framework.provides("compile"):
            (label,) = steps
            compiled = problem.on_kernel(kernels[label], compiled=True)
            try:
                compiled()
            except Exception as error:  # Such as a missing C++ compiler.
                self.notes.append(f"{label} does not compile: {type(error).__name__}.")
            else:
                steps[f"{label}, compiled"] = compiled
                peaks[f"{label}, compiled"] = self._peak(compiled)
        return steps, peaks

    def _peak(self, step: Step) -> int | None:
        return machine.peak_memory(step, self.framework, self.request.device)

    def _compare(self, peers: dict[str, Step]) -> None:
        """Tolerances at full size would take gigabytes. This catches what only size brings out."""
        if not peers or self.inputs.contract.is_random(self.inputs.arguments):
            return
        label, peer = next(iter(peers.items()))
        ours = self.problem
        if self.inputs.contract.in_place:  # The two must start from one state.
            ours = Problem(self.inputs, self.framework, self.request.device)
            kernel = next(k for k in peers_of(self.kernel, ours.call()) if k.label == label)
            peer = Problem(self.inputs, self.framework, self.request.device).on_kernel(kernel)
        expected, limit = peer.outputs(), FORMATS[self.request.dtype].roundoff ** 0.5
        for name, got in self._ours(ours).outputs().items():
            want = expected[name].astype(np.float32)
            distance = np.linalg.norm(got.astype(np.float32) - want) / (np.linalg.norm(want) or 1)
            if not distance <= max(limit, 1e-3):
                raise _Wrong(
                    f"at full size, {name} differs from that of {label} by {distance:.1%}."
                )

    def _time(self, steps: dict[str, Step]) -> dict[str, list[float]]:
        seconds = [_seconds(step) for step in steps.values()]
        repeats = max(1, round(_SHORTEST_SAMPLE / min(seconds)))
        affordable = int(_SECONDS_OF_ROUNDS / (repeats * sum(seconds)))
        rounds = self.request.rounds or min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)
        repeated = {name: functools.partial(step, repeats) for name, step in steps.items()}
        times = time_rounds(repeated, rounds)
        return {name: [ms / repeats for ms in series] for name, series in times.items()}


def _seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _least_traffic(inputs: Inputs, is_linear: bool) -> int:
    """Each pass reads its arrays once and writes its results once."""
    read = sum(array.nbytes for array in arrays_of(inputs.arguments).values())
    written = sum(info.size * np.dtype(info.dtype).itemsize for info in inputs.outputs.values())
    cotangents = sum(array.nbytes for array in inputs.cotangents.values())
    return read + written + cotangents + (read if inputs.needs and not is_linear else 0)


def limits(backend: str, device: str, dtype: str, threads: int) -> tuple[float, float]:
    """The machine's copy rate and matrix-product rate."""
    framework = registry.kernels(backend)[0].framework
    with framework.placed_on(device):
        copy_rate = machine.copy_rate(framework, device, threads)
        return copy_rate, machine.product_rate(framework, device, dtype)
