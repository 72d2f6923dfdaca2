"""Judging one function of the caller's."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opspec import Contract, Framework, Kernel
from opspec._base.trees import arrays_of, map_arrays
from opspec._dispatch import registry
from opspec._dispatch.arguments import prepare
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Precision
from opspec_conformance import _declared
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.constraints import constraints_for
from opspec_conformance._cases.suite import NoCases, suite_for, suite_of
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._report import text
from opspec_conformance._report.report import Report
from opspec_conformance._results import FROM_PYTHON, Rule
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.in_process import InProcessRun
from opspec_conformance._runner.isolated_runner import IsolatedRunner
from opspec_conformance._runner.runner import settings
from opspec_conformance._runner.selection import Subject
from opspec_conformance._search.cases import CaseTerrain
from opspec_conformance._search.driving import check_seconds
from opspec_conformance._search.found import FoundFile
from opspec_conformance._self_check import contract_mistakes, reference_kernel, uncaught_faults
from opspec_conformance._tolerances.formats import FLOAT_FORMATS

LARGEST_INPUT = 2**26


def check(
    op: str | Contract | Kernel | Callable[..., Any],
    function: Callable[..., Any] | Kernel | None = None,
    *,
    framework: str | Framework | None = None,
    dtypes: Sequence[str] | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    backward: Callable[..., Any] | None = None,
    gradients: bool | None = None,
    fixed: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int | Sequence[int | str]] | None = None,
    overwrites: Sequence[str] | None = None,
    result_dtypes: Mapping[str, str] | None = None,
    leaves_open: Sequence[str] | None = None,
    level: str = "standard",
    seed: int = 0,
    cases: Sequence[str] | None = None,
    isolate: bool = False,
    timeout: float = 60,
    expect: str | os.PathLike[str] | None = None,
    search: float | None = None,
    found: str | os.PathLike[str] | None = None,
) -> Report:
    """Judge `function` as a kernel of the operator `op`.

    A `Kernel`, or a function under `declare(op=...)`, may be the only argument.

    Arrays bind by position and options by name. Only cases that the function's parameters can
    express are run, and the report says what went untested.

    `op` may be a `Contract` that has `cases`, and need not be installed. Its gradient is then
    checked against its reference first. With no `function`, that reference is the kernel.

    The keywords that `declare` has mean the same here, and win over the function's declaration.
    Mappings are merged. If neither says, the function takes NumPy's arrays and has gradients.

    Args:
        device: By default "cpu", or a `Kernel`'s first.
        level: "quick", "standard" or "full".
        seed: Changes the data of every case.
        cases: Ids of cases to run, in place of the level's.
        isolate: Whether to run the kernel in another process, so that a crash costs one case.
            That process imports modules afresh, and so sees nothing that you have set in them.
        timeout: With `isolate`, the seconds that one case may take.
        expect: A file of known failures and declines, as for `opspec conform --expect`.
        search: Seconds in which to look for failing inputs beyond the cases. It shrinks every
            failure, and finds the size at which it begins.
        found: A file that keeps the ids of what a search finds. Those in it are run first.
    """
    own = op if isinstance(op, Contract) else None
    judges_reference = own is not None and function is None
    if own is not None and function is None:
        function = reference_kernel(own, _adapter(framework or "numpy"))
    name, target = _named(op, function)
    declaration = _declared.declared_by(target).updated(
        op=name,
        framework=framework,
        precision=precision,
        backward=backward,
        gradients=gradients,
        fixed=fixed,
        sizes=sizes,
        overwrites=overwrites,
        result_dtypes=result_dtypes,
        leaves_open=leaves_open,
    )
    dtypes = declaration.updated(dtypes=dtypes).dtypes
    kernel = _declared.as_kernel(target, declaration.also_in(dtypes or ()))
    own_adapter = declaration.framework if isinstance(declaration.framework, Framework) else None
    contract, adapter = (
        own or registry.contract(kernel.op),
        _adapter(own_adapter or kernel.framework),
    )
    bound = _declared.bind(kernel, contract, adapter, FROM_PYTHON)
    device = _device(device, kernel, adapter)
    chosen = _chosen(bound, dtypes, level, seed, cases)
    check_seconds("search", seconds := search or 0)
    kept = None if found is None else FoundFile(Path(found), "found=", own)
    used, constraints = list(dict.fromkeys(case.dtype for case in chosen)), constraints_for(bound)
    if kept and cases is None:
        chosen = list(dict.fromkeys([*kept.cases_of(contract, used, constraints), *chosen]))
    terrain = CaseTerrain(contract, used, constraints, seed) if seconds and chosen else None
    expected = None if expect is None else Expectations(Path(expect), own=own, name="expect=")
    errors = list(contract_mistakes(contract, chosen)) if own else []
    details: dict[str, Any] = {
        "replay": lambda result: f'the same call of check, with cases=["{result.case}"]',
        "settings": settings(level, seed, seconds),
        "versions": {contract.name: contract.version},
        "advice": _narrowing(contract, own is not None),
    }
    untested = list(_declared.untested(bound))
    if judges_reference and cases is None:
        untested += uncaught_faults(contract, chosen)
    if not isolate:
        run = InProcessRun(bound, device, expected, untested, errors, details, terrain, seconds)
        try:
            return run.report_on(chosen, is_replay=cases is not None)
        finally:
            if kept and run.search:
                kept.add([run.search])
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a number of seconds above 0, got {timeout!r}.")
    subject = Subject(kernel.op, FROM_PYTHON, kernel.name, device)
    runner = IsolatedRunner(
        kernel,
        own,
        own_adapter,
        subject,
        chosen,
        timeout=timeout,
        expected=expected,
        is_replay=cases is not None,
        terrain=terrain,
        seconds=seconds,
    )
    runner.untested, runner.errors, runner.notes = untested, errors, list(_declared.notes(bound))
    runner.finish_with_search(seconds, kept)
    report = runner.report(**details)
    if runner.interruption:
        runner.interruption.add_note(str(report))
        raise runner.interruption
    return report


def assert_conforms(
    op: str | Contract, function: Callable[..., Any] | Kernel, /, *args: Any, **options: Any
) -> None:
    """Raise `AssertionError` unless `function(*args, **options)` conforms to the operator `op`.

    The function runs on copies. The gradients judged are those of the arrays that need one, or
    all of them for a `Kernel` with a `backward`.
    """
    __tracebackhide__ = True
    contract = op if isinstance(op, Contract) else registry.contract(op)
    op = contract.name
    adapter, arguments, call = prepare(contract, args, options)
    declaration = _declared.declared_by(function).updated(op=op, framework=adapter)
    bound = _declared.bind(
        _declared.as_kernel(function, declaration), contract, adapter, FROM_PYTHON
    )
    results = arrays_of(contract.results(call))
    for name, info in {**call.arrays, **results}.items():
        if info.size > LARGEST_INPUT:
            raise ValueError(
                f"{name} has {info.size:,} elements, and tolerances are derived for at most "
                f"{LARGEST_INPUT:,}. Pass a slice of the inputs."
            )
    needs = call.arrays if bound.backward else call.needs_gradient
    rng = np.random.default_rng(0)
    inputs = Inputs(
        contract,
        map_arrays(lambda _, array: adapter.to_numpy(array), arguments),
        tuple(filter(contract.has_gradient, needs)),
        {
            name: np.asarray(rng.normal(0.25, 1, r.shape)).astype(r.dtype)
            for name, r in results.items()
            if r.dtype in FLOAT_FORMATS
        },
    )
    try:
        suite = suite_for(contract)
    except NoCases:  # The caller has brought the only case that is needed.
        suite = suite_of(contract, Cases({}, lambda choice, draw: {}))
    case = suite.prepare("the given inputs", inputs)
    result = judge(bound, case, next(iter(call.arrays.values())).device, is_replay=True).result
    if result.status == "declined":
        raise AssertionError(f"{result.kernel} declines this call of {op}: {result.note}.")
    if result.is_failure:
        verb = "cannot be judged by" if result.rules == {Rule.CONTRACT} else "does not conform to"
        raise AssertionError("\n".join([f"{result.kernel} {verb} {op}:", *text.evidence(result)]))
    if result.note:
        raise AssertionError(f"This call of {op} could not be judged in full: {result.note}.")


def _named(op: Any, function: Any) -> tuple[str | None, Any]:
    """The operator's name, if it was given apart, and the function or `Kernel`."""
    name = op.name if isinstance(op, Contract) else op
    if isinstance(name, str) and function is not None:
        return name, function
    if function is None and (isinstance(op, Kernel) or _declared.declared_by(op).op):
        return None, op
    raise TypeError(
        "Pass an operator's name and a function, or a Kernel, or a Contract, or a function under "
        f"@declare(op=...); got {op!r}, {function!r}."
    )


def _adapter(framework: str | Framework) -> Framework:
    return framework if isinstance(framework, Framework) else registry.framework(framework)


def _device(device: str | None, kernel: Kernel, adapter: Framework) -> str:
    device = device or (kernel.devices[0] if kernel.devices else "cpu")
    if device.partition(":")[0] not in adapter.devices():
        have = ", ".join(adapter.devices())
        raise ValueError(
            f"{adapter.name} has no device {device!r} on this machine. It has: {have}."
        )
    return device


def _chosen(
    kernel: BoundKernel,
    dtypes: Sequence[str] | None,
    level: str,
    seed: int,
    ids: Sequence[str] | None,
) -> list[Case]:
    if isinstance(ids, Cases):
        raise TypeError("cases takes the ids of cases. Pass a Cases as Contract(cases=...).")
    if type(seed) is not int or seed < 0:
        raise ValueError(f"seed must be an integer from 0 up, got {seed!r}.")
    if ids is None:
        dtypes = _declared.default_dtypes(kernel) if dtypes is None else dtypes
        return _declared.cases_for(kernel, dtypes, level, seed)
    ids = [ids] if isinstance(ids, str) else ids
    return list(dict.fromkeys(_case_of(kernel.contract, case_id) for case_id in ids))


def _case_of(contract: Contract, case_id: str) -> Case:
    case = Case.parse(case_id, contract)
    if case.contract.name != contract.name:
        raise ValueError(f"{case_id} is a case of {case.contract.name}, not of {contract.name}.")
    return case


def _narrowing(contract: Contract, is_at_hand: bool) -> str:
    example = suite_for(contract).cases.narrowing
    listing = "" if is_at_hand else f" `opspec show {contract.name}` lists the factors."
    return (
        "To leave out what the kernel is not meant to cover, pass `fixed` or `sizes`"
        f"{example and f', as in {example}'}.{listing}"
    )
