"""What runs in a worker process for cases. Only workers load kernels."""

import functools
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opspec import Contract, Framework, Kernel
from opspec._backends.fallback import is_fallback
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance import _declared, _interpreter
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.constraints import constraints_for
from opspec_conformance._diagnosis.causes import Cause, diagnose
from opspec_conformance._diagnosis.remedies import Remedy, with_remedy
from opspec_conformance._judge.errors import late_error
from opspec_conformance._judge.graphs import graph_kinds
from opspec_conformance._judge.judge import judge
from opspec_conformance._report.coverage import Promise
from opspec_conformance._results import Result
from opspec_conformance._runner.selection import Capabilities, Subject
from opspec_conformance._runner.user_file import FileOptions, kernels_in, names_a_file

Parcel = tuple[Kernel, Contract | None, Framework | None]
"""A kernel, with its contract and its adapter if they are not installed."""


class Survey(NamedTuple):
    """A backend's kernels, or why it has none."""

    subjects: dict[Subject, Capabilities]
    problem: str | None = None
    is_broken: bool = False
    devices: Sequence[str] = ()
    """The kinds of device that the kernels' frameworks find on this machine."""
    kernels: Sequence[tuple[str, str, str]] = ()
    """The framework, name and operator of each kernel, even if this machine lacks its device."""
    unproven: Sequence[Subject] = ()
    """The subjects whose kernel has never run on such hardware."""
    remarks: Mapping[Subject, "Remarks"] = {}


class Remarks(NamedTuple):
    """What a report says of a kernel, whatever its results."""

    notes: Sequence[str]
    untested: Sequence[str]
    promise: Promise


_options = FileOptions()
_parcels: dict[str, Callable[[], Parcel]] = {}
_is_interpreting = False


def configure(options: FileOptions, interpret: bool) -> None:
    global _options, _is_interpreting
    _options, _is_interpreting = options, interpret


def adopt(backend: str, parcel: Callable[[], Parcel]) -> None:
    """Take one kernel as a backend. The parcel is opened when the backend loads."""
    _parcels[backend] = parcel


def load(backend: str) -> Survey:
    """`survey`, in a process that keeps the backend for good."""
    found = survey(backend)
    gc.freeze()  # Paddle's compiler collects garbage at each graph break, through all its modules.
    return found


def survey(backend: str) -> Survey:
    if _is_interpreting:
        _interpreter.enable()
    is_known = names_a_file(backend) or backend in (*registry.backends(), *_parcels)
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
        remarks={s: _remarks(bound) for s, bound in subjects.items() if _is_narrowed(bound)},
        unproven=[s for s, bound in subjects.items() if bound.is_unproven(s.device)],
    )


def _is_narrowed(bound: BoundKernel) -> bool:
    """Whether it gets only the cases that its parameters and its declaration allow."""
    is_installed = bound.backend in registry.backends()
    return not is_installed or _declared.declared_by(bound.kernel).is_written


def _capabilities(bound: BoundKernel, device: str) -> Capabilities:
    framework = bound.framework
    is_borrowed = bound.is_bridged or (is_fallback(bound.kernel) and framework.name != "numpy")
    return Capabilities(
        bound.kernel.dtypes,
        _declared.default_dtypes(bound),
        # Only dispatch puts a kernel in a graph.
        graph_kinds(framework) if bound.backend in registry.backends() else (),
        framework.compiles_quickly,
        None if device == "cpu" else framework.device_processes(device),
        constraints_for(bound) if _is_narrowed(bound) else None,
        is_borrowed=is_borrowed and device == "cpu",
    )


def _remarks(bound: BoundKernel) -> Remarks:
    untested = list(_declared.untested(bound))
    if bound.backend in registry.backends():
        untested.append(
            f"calls of {bound.label} outside its declaration. Dispatch does not read that, and "
            "sends the kernel whatever it does not decline."
        )
    return Remarks(list(_declared.notes(bound)), untested, _declared.promise_of(bound.kernel))


def _kernels(backend: str) -> Sequence[BoundKernel]:
    if backend in _parcels:
        return [_unpacked(backend)]
    if names_a_file(backend):
        return kernels_in(backend, _options)
    return [_as_declared(bound) for bound in registry.kernels(backend)]


@functools.cache
def _unpacked(backend: str) -> BoundKernel:
    kernel, contract, adapter = _parcels[backend]()
    contract = contract or registry.contract(kernel.op)
    adapter = adapter or registry.framework(kernel.framework)
    return _declared.bind(kernel, contract, adapter, backend)


@functools.cache
def _as_declared(bound: BoundKernel) -> BoundKernel:
    declaration = _declared.declared_by(bound.kernel)
    if not declaration.is_written:
        return bound
    kernel = _declared.as_kernel(bound.kernel, declaration)
    return _declared.bind(kernel, bound.contract, bound.framework, bound.backend)


def run(subject: Subject, case_id: str, is_replay: bool) -> Result:
    kernel = _kernel(subject)
    case = Case.parse(case_id, kernel.contract)
    # A second call looks for state, which opspec's references lack, and for a device's atomics.
    is_pure = is_fallback(kernel.kernel) and subject.device == "cpu" and case.space.is_built_in
    once = is_pure and case.option_count > 1
    prepared = case.prepared()
    return judge(kernel, prepared, subject.device, only_once=once, is_replay=is_replay).result


def causes(subject: Subject, results: Sequence[Result]) -> list[Cause]:
    return diagnose(_kernel(subject), subject.device, _by_case(subject, results))


def remedy(
    subject: Subject, results: Sequence[Result], causes: Sequence[Cause]
) -> tuple[list[Cause], Remedy | None]:
    return with_remedy(_kernel(subject), subject.device, _by_case(subject, results), causes)


def _by_case(subject: Subject, results: Sequence[Result]) -> dict[Case, Result]:
    contract = _kernel(subject).contract
    return {Case.parse(result.case, contract): result for result in results}


def device_name(subject: Subject) -> str:
    return _kernel(subject).framework.device_name(subject.device)


def device_works(subject: Subject) -> bool:
    return late_error(_kernel(subject).framework, subject.device) is None


@functools.cache
def _kernel(subject: Subject) -> BoundKernel:
    kernels = _kernels(subject.backend)
    return next(b for b in kernels if (b.kernel.op, b.kernel.name) == (subject.op, subject.kernel))
