"""`opspec conform --against`: references run in this process, and each kernel in another."""

import shlex
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from opspec._adapters.recording import Unrecordable
from opspec._base.suggestions import nearest
from opspec_conformance._against.matching import UnmatchedParameter
from opspec_conformance._against.options import Options
from opspec_conformance._against.run import Example, Run
from opspec_conformance._against.variations import Variation
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._interpreter import NOT_INTERPRETED
from opspec_conformance._report.report import Report
from opspec_conformance._results import LOST, Finding, Result, Rule, Timing
from opspec_conformance._runner import modules, problem_loading
from opspec_conformance._runner.against_worker import Recipe, warm_up
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.problem_file import Source, constants_in
from opspec_conformance._runner.processes import WorkerProcess
from opspec_conformance._runner.remote_kernel import KernelLost, RemoteKernel
from opspec_conformance._runner.runner import Progress, interrupted

_ROUNDS = 5
_ROUND_SECONDS = 0.04
_MOST_CALLS = 4**8


class AgainstRunner:
    """`flags` are those that a command must repeat to replay a case."""

    def __init__(
        self,
        kernels: Sequence[str],
        against: str,
        options: Options,
        *,
        constants: Mapping[str, Any],
        shrinks: bool,
        framework: str | None,
        timeout: float,
        expect: Path | None,
        interpret: bool,
        flags: Sequence[str],
    ) -> None:
        self._options, self._constants, self._shrinks = options, constants, shrinks
        self._framework, self._timeout, self._flags = framework, timeout, flags
        self._expectations = Expectations(expect) if expect else None
        self._interpret = interpret
        self.interruption: BaseException | None = None
        self.errors: list[str] = []
        self.packages: dict[str, str] = {}
        self.results: list[Result] = []
        self.causes: list[Cause] = []
        self.timings: list[Timing] = []
        self.notes: list[str] = []
        self.untested: list[str] = []
        self._commands: dict[tuple[str, str], list[str]] = {}
        self._against = Source.parse(against, "Model")
        self._pairs = list(self._paired([Source.parse(kernel, "ModelNew") for kernel in kernels]))
        if not self._pairs:
            raise ValueError(
                f"--against {against}: there is no kernel to judge. Name one as FILE.py:NAME, or a "
                "folder whose files have the same names as the problems'."
            )
        known = {name for _, problem in self._pairs for name in constants_in(problem.path)}
        if unknown := sorted(constants.keys() - known):
            raise ValueError(f"--set: {nearest('constant', unknown[0], known)}")

    def _paired(self, kernels: Sequence[Source]) -> Iterator[tuple[Source, Source]]:
        for source in kernels:
            if not (source.path.is_dir() and self._against.path.is_dir()):
                problems = self._against.files()
                if self._against.path.is_dir():
                    problems = [p for p in problems if p.path.name == source.path.name]
                yield from ((kernel, problem) for kernel in source.files() for problem in problems)
                continue
            for problem in self._against.files():
                path = source.path / problem.path.relative_to(self._against.path)
                if path.is_file():
                    yield source._replace(path=path), problem
                else:
                    self.untested.append(f"{problem.path}: there is no {path}.")
            for kernel in source.files():
                path = self._against.path / kernel.path.relative_to(source.path)
                self.untested += [] if path.is_file() else [f"{kernel.path}: there is no {path}."]

    def run(self, progress: Progress) -> Report:
        for done, (kernel, problem) in enumerate(self._pairs):
            progress(problem.path.stem, done, len(self._pairs))
            try:
                self._run_pair(kernel, problem)
            except (KeyboardInterrupt, SystemExit) as interruption:
                self.interruption = interruption
                self.errors.append(interrupted(done, len(self._pairs), "problems"))
                break
        self.untested += [NOT_INTERPRETED] if self._interpret else []
        return self._report()

    def _run_pair(self, kernel: Source, problem: Source) -> None:
        # No kernel inherits another's process, and no reference another's neighbours.
        with closing(WorkerProcess()) as worker, modules.forgotten_after():
            worker.begin(warm_up, kernel)
            try:
                self._judge(worker, kernel, problem)
            except ValueError as error:
                why = f"{error}{_remedy(error)}"
                if not self._against.path.is_dir():
                    raise ValueError(why) from None
                self._add(kernel, problem, status="unjudged", note=why.rstrip("."))

    def _report(self) -> Report:
        results = self.results
        if self._expectations:
            results = self._expectations.applied(results)
        failures = {(r.subject, r.case): r for r in results if r.is_failure}
        causes = []
        for cause in self.causes:
            subject = cause.smallest.subject
            if left := [case for case in cause.cases if failures.pop((subject, case), None)]:
                causes.append(replace(cause, cases=tuple(left)))
        causes += [Cause(result, (result.case,), None) for result in failures.values()]
        return Report(
            results,
            causes=lambda: causes,
            replay=lambda r: shlex.join([*self._commands[r.op, r.backend], "--case", r.case]),
            settings=self._options.settings,
            untested=self.untested,
            errors=self.errors,
            packages=lambda: self.packages,
            notes=self.notes,
            timings=self.timings,
        )

    def _judge(self, worker: WorkerProcess, kernel: Source, problem: Source) -> None:
        op, constants = self._op(problem), dict(self._constants)
        own = constants_in(problem.path)
        if self._shrinks and (sizes := problem_loading.shrunk(problem, constants, self._options)):
            self.notes.append(f"{op} was shrunk to {', '.join(_settings(sizes))}.")
            constants |= sizes
        settings = _settings({name: value for name, value in constants.items() if name in own})
        self._commands[op, str(kernel)] = [
            *("opspec", "conform", str(kernel), "--against", str(problem), *self._flags),
            *(word for setting in settings for word in ("--set", setting)),
        ]
        try:
            self._attempt(worker, kernel, problem, constants, in_eval_mode=False)
        except Unrecordable as error:
            if error.kind != "random":
                raise
            self._attempt(worker, kernel, problem, constants, in_eval_mode=True)
            self.notes.append(f"{op} was judged in eval mode, since in training it is random.")

    def _attempt(
        self,
        worker: WorkerProcess,
        source: Source,
        problem: Source,
        constants: Mapping[str, Any],
        in_eval_mode: bool,
    ) -> None:
        options = replace(self._options, search=self._options.search / len(self._pairs))
        op = self._op(problem)
        given, init_inputs = problem_loading.load(problem, constants, options, in_eval_mode)
        recipe = Recipe(
            source,
            constants,
            init_inputs,
            in_eval_mode,
            self._framework,
            (options.device, given.reference.callee.device),
            options,
            self._interpret,
        )
        try:
            kernel = RemoteKernel(worker, recipe, self._timeout)
        except KernelLost as lost:
            status = LOST.get(lost.finding.rule, "failed")
            self._add(
                source, problem, status=status, findings=(lost.finding,), printed=lost.printed
            )
            return
        try:
            run = Run(given, kernel, options, op, str(source))
        except UnmatchedParameter as error:
            self._add(source, problem, status="failed", findings=(Finding(Rule.SHAPE, str(error)),))
            return
        try:
            run.judge_all()
        except (KeyboardInterrupt, SystemExit):
            self.results += run.results
            raise
        self.packages |= kernel.packages()
        self.results += run.results
        self.causes += run.causes()
        self.notes += run.notes
        self.untested += [
            f"{op}: {what}" if len(self._pairs) > 1 else what for what in run.untested
        ]
        if not (self._interpret or any(result.is_failure for result in run.results)):
            try:
                self.timings += _timings(run, given, kernel)
            except KernelLost as lost:
                self.untested.append(f"the speed of {source}: {lost}.")

    def _op(self, problem: Source) -> str:
        folder = self._against.path if self._against.path.is_dir() else problem.path.parent
        return f"{problem.path.relative_to(folder).with_suffix('').as_posix()}:{problem.name}"

    def _add(self, kernel: Source, problem: Source, **outcome: Any) -> None:
        """The one result of a kernel or a reference that did not load."""
        dtype, op = next(iter(self._options.dtypes), "float32"), self._op(problem)
        self._commands.setdefault(
            (op, str(kernel)), ["opspec", "conform", str(kernel), "--against", str(problem)]
        )
        case, device = Variation(dtype, self._options.seed).id, self._options.device or "cpu"
        outcome |= {"backend": str(kernel), "kernel": kernel.name, "op": op}
        self.results.append(Result(case=case, dtype=dtype, device=device, **outcome))


def _settings(constants: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in constants.items()]


def _remedy(error: ValueError) -> str:
    if isinstance(error, Unrecordable) and error.kind == "large":
        return " Lower its sizes with --set NAME=N or --shrink, or raise --max-elements."
    return ""


def _timings(run: Run, given: Example, kernel: RemoteKernel) -> Iterator[Timing]:
    """By this process's clock, which the kernel cannot reach."""
    for dtype, result in {r.dtype: r for r in run.results if r.status == "passed"}.items():
        call = run.problem(dtype).timed_call()
        ours, theirs = kernel.repeater(call, run.names), given.reference.repeater(call)
        timers = [_timer(ours), _timer(theirs)]
        rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
        kernel_ms, reference_ms = (statistics.median(times) for times in zip(*rounds, strict=True))
        names = {"op": result.op, "backend": result.backend, "dtype": dtype}
        yield Timing(**names, kernel_ms=kernel_ms, reference_ms=reference_ms)


def _timer(repeat: Callable[[int], None]) -> Callable[[], float]:
    """Gives the milliseconds of one call, less the cost of asking for it."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        repeat(count)
        return time.perf_counter() - start

    repeat(1)
    overhead, count = min(seconds(0) for _ in range(3)), 1
    while seconds(count) - overhead < _ROUND_SECONDS and count < _MOST_CALLS:
        count *= 4
    return lambda: 1e3 * max(seconds(count) - overhead, 1e-9) / count
