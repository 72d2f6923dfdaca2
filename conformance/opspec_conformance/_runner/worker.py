"""What runs in a worker process. Kernels are loaded only here, so that none can end the run."""

import faulthandler
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.constraints import constraints_for, left_out
from opspec_conformance._cases.generation import Constraints
from opspec_conformance._diagnosis.causes import Cause, diagnose
from opspec_conformance._judge.errors import late_error
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.graphs import graph_kinds
from opspec_conformance._judge.judge import judge
from opspec_conformance._results import Result
from opspec_conformance._runner.user_file import Hints, kernels_in, names_a_file


class Subject(NamedTuple):
    """A kernel on a kind of device."""

    op: str
    backend: str
    kernel: str
    device: str


class Abilities(NamedTuple):
    dtypes: Sequence[str]
    graphs: Sequence[str]
    """The kinds of graph that its framework has."""
    compiles_quickly: bool
    processes: int | None = None
    """How many workers can share its device, if that is an accelerator."""
    constraints: Constraints | None = None
    """For a function in a file: its cases are those that its parameters can express."""


class Survey(NamedTuple):
    """A backend's kernels, or why it has none."""

    subjects: dict[Subject, Abilities]
    problem: str | None = None
    is_broken: bool = False
    devices: Sequence[str] = ()
    """The kinds that its frameworks have."""
    kernels: Sequence[tuple[str, str, str]] = ()
    """The framework, name and operator of each, whether or not this machine has its device."""
    untested: Sequence[str] = ()
    unproven: Sequence[Subject] = ()
    """Those of `subjects` that have never run on such hardware."""


_hints = Hints()


def start(log: str, hints: Hints) -> None:
    """Send all output to `log`, and die with the parent, however it ends."""
    global _hints
    _hints = hints
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
    # Under "spawn", a lock that a library makes has a name, and is reported as leaked at the end.
    multiprocessing.set_start_method(None, force=True)
    logging.getLogger("opspec").disabled = True
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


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
        {subject: _abilities(bound, subject.device) for subject, bound in subjects.items()},
        devices=sorted({device for bound in kernels for device in bound.framework.devices()}),
        kernels=[(b.kernel.framework, b.kernel.name, b.kernel.op) for b in kernels],
        untested=[what for bound in kernels if names_a_file(backend) for what in _untested(bound)],
        unproven=[s for s, bound in subjects.items() if bound.is_unproven(s.device)],
    )


def _abilities(bound: BoundKernel, device: str) -> Abilities:
    framework, is_loose = bound.framework, names_a_file(bound.backend)
    return Abilities(
        bound.kernel.dtypes,
        () if is_loose else graph_kinds(framework),  # Only dispatch would put it in a graph.
        framework.compiles_quickly,
        None if device == "cpu" else framework.device_processes(device),
        constraints_for(bound, {}, {}, gradients=True) if is_loose else None,
    )


def _untested(bound: BoundKernel) -> list[str]:
    lacks_gradients = bound.contract.gradient and not has_gradients(bound)
    return [
        *left_out(bound),
        *["gradients: there is no autograd, and no `backward`."] * bool(lacks_gradients),
    ]


def _kernels(backend: str) -> Sequence[BoundKernel]:
    return kernels_in(backend, _hints) if names_a_file(backend) else registry.kernels(backend)


def run(subject: Subject, case_id: str) -> Result:
    try:
        return judge(kernel_of(subject), Case.parse(case_id).prepared(), subject.device).result
    finally:
        sys.stdout.flush()


def investigate(subject: Subject, results: Sequence[Result]) -> list[Cause]:
    return diagnose(kernel_of(subject), subject.device, {Case.parse(r.case): r for r in results})


def device_name(subject: Subject) -> str:
    return kernel_of(subject).framework.device_name(subject.device)


def device_works(subject: Subject) -> bool:
    return late_error(kernel_of(subject).framework, subject.device) is None


def kernel_of(subject: Subject) -> BoundKernel:
    kernels = _kernels(subject.backend)
    return next(b for b in kernels if (b.kernel.op, b.kernel.name) == (subject.op, subject.kernel))
