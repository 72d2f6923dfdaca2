"""What runs in a worker process for cases. Only workers load kernels."""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.constraints import constraints_for, left_out
from opspec_conformance._diagnosis.causes import Cause, diagnose
from opspec_conformance._judge.errors import late_error
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.graphs import graph_kinds
from opspec_conformance._judge.judge import judge
from opspec_conformance._results import Result
from opspec_conformance._runner.selection import Capabilities, Subject
from opspec_conformance._runner.user_file import FileOptions, kernels_in, names_a_file


class Survey(NamedTuple):
    """A backend's kernels, or why it has none."""

    subjects: dict[Subject, Capabilities]
    problem: str | None = None
    is_broken: bool = False
    devices: Sequence[str] = ()
    """The kinds of device that the kernels' frameworks find on this machine."""
    kernels: Sequence[tuple[str, str, str]] = ()
    """The framework, name and operator of each kernel, even if this machine lacks its device."""
    untested: Sequence[str] = ()
    unproven: Sequence[Subject] = ()
    """The subjects whose kernel has never run on such hardware."""


_options = FileOptions()


def configure(options: FileOptions) -> None:
    global _options
    _options = options


def survey(backend: str) -> Survey:
    is_known = names_a_file(backend) or backend in registry.backends()
    kernels = _kernels(backend) if is_known else ()
    if not kernels and backend in registry.failures():
        is_broken = not isinstance(registry.failures()[backend], registry.Unavailable)
        return Survey({}, registry.explain_failure(backend), is_broken)
    subjects = {
        Subject(bound.kernel.op, backend, bound.kernel.name, device): bound
        for bound in kernels
        for device in filter(bound.runs_on, bound.framework.devices())
    }
    return Survey(
        {subject: _capabilities(bound, subject.device) for subject, bound in subjects.items()},
        devices=sorted({device for bound in kernels for device in bound.framework.devices()}),
        kernels=[(b.kernel.framework, b.kernel.name, b.kernel.op) for b in kernels],
        untested=[what for bound in kernels if names_a_file(backend) for what in _untested(bound)],
        unproven=[s for s, bound in subjects.items() if bound.is_unproven(s.device)],
    )


def _capabilities(bound: BoundKernel, device: str) -> Capabilities:
    framework, is_file = bound.framework, names_a_file(bound.backend)
    return Capabilities(
        bound.kernel.dtypes,
        () if is_file else graph_kinds(framework),  # Only dispatch puts a kernel in a graph.
        framework.compiles_quickly,
        None if device == "cpu" else framework.device_processes(device),
        constraints_for(bound, {}, {}, gradients=True) if is_file else None,
    )


def _untested(bound: BoundKernel) -> Iterator[str]:
    yield from left_out(bound)
    if bound.contract.gradient and not has_gradients(bound):
        yield "gradients: there is no autograd, and no `backward`."


def _kernels(backend: str) -> Sequence[BoundKernel]:
    return kernels_in(backend, _options) if names_a_file(backend) else registry.kernels(backend)


def run(subject: Subject, case_id: str) -> Result:
    try:
        return judge(_kernel(subject), Case.parse(case_id).prepared(), subject.device).result
    finally:
        sys.stdout.flush()


def causes(subject: Subject, results: Sequence[Result]) -> list[Cause]:
    return diagnose(_kernel(subject), subject.device, {Case.parse(r.case): r for r in results})


def device_name(subject: Subject) -> str:
    return _kernel(subject).framework.device_name(subject.device)


def device_works(subject: Subject) -> bool:
    return late_error(_kernel(subject).framework, subject.device) is None


def _kernel(subject: Subject) -> BoundKernel:
    kernels = _kernels(subject.backend)
    return next(b for b in kernels if (b.kernel.op, b.kernel.name) == (subject.op, subject.kernel))
