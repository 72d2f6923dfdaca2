"""What runs in a worker process. Kernels are loaded only here, so that none can end the run."""

import faulthandler
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from opspec import _registry
from opspec._bound import BoundKernel
from opspec_conformance._causes import Cause, diagnose
from opspec_conformance._devices import late_error
from opspec_conformance._graphs import graph_kinds
from opspec_conformance._judge import judge, trial_of
from opspec_conformance._results import Result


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


class Survey(NamedTuple):
    """A backend's kernels, or why it has none."""

    subjects: dict[Subject, Abilities]
    problem: str | None = None
    is_broken: bool = False
    devices: Sequence[str] = ()
    """The kinds that its frameworks have."""


def start(log: str) -> None:
    """Send all output to `log`, and die with the parent, however it ends."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
    logging.getLogger("opspec").disabled = True
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def survey(backend: str) -> Survey:
    kernels = _registry.kernels(backend)
    if not kernels and backend in _registry.failures():
        is_broken = not isinstance(_registry.failures()[backend], _registry.Unavailable)
        return Survey({}, _registry.explain_failure(backend), is_broken)
    return Survey(
        {
            Subject(bound.kernel.op, backend, bound.kernel.name, device): Abilities(
                bound.kernel.dtypes,
                graph_kinds(bound.framework),
                bound.framework.compiles_quickly,
                None if device == "cpu" else bound.framework.device_processes(device),
            )
            for bound in kernels
            for device in bound.framework.devices()
            if bound.kernel.devices is None or device in bound.kernel.devices
        },
        devices=sorted({device for bound in kernels for device in bound.framework.devices()}),
    )


def run(subject: Subject, case_id: str) -> Result:
    try:
        return judge(_kernel(subject), trial_of(case_id), subject.device)
    finally:
        sys.stdout.flush()


def investigate(subject: Subject, results: Sequence[Result]) -> list[Cause]:
    return diagnose(_kernel(subject), results)


def device_name(subject: Subject) -> str:
    return _kernel(subject).framework.device_name(subject.device)


def device_works(subject: Subject) -> bool:
    return late_error(_kernel(subject).framework, subject.device) is None


def _kernel(subject: Subject) -> BoundKernel:
    kernels = _registry.kernels(subject.backend)
    return next(b for b in kernels if (b.kernel.op, b.kernel.name) == (subject.op, subject.kernel))
