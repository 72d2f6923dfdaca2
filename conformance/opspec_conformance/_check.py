"""Judging one function in the caller's process."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opspec import Contract, Framework, Kernel
from opspec._base.trees import arrays_of, map_arrays
from opspec._dispatch import registry
from opspec._dispatch.arguments import prepare
from opspec._kernels.binding import parameters_of
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Precision
from opspec_conformance._cases.case import Case, check_dtype
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.constraints import constraints_for, left_out
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.suite import NoCases, suite_for, suite_of
from opspec_conformance._diagnosis.causes import diagnose, find_causes
from opspec_conformance._judge.errors import late_error
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._report import text
from opspec_conformance._report.report import Report
from opspec_conformance._results import Result, Rule
from opspec_conformance._self_check import contract_mistakes, reference_kernel, uncaught_faults
from opspec_conformance._tolerances.formats import FORMATS, TESTED_DTYPES

LARGEST_INPUT = 2**26


def check(
    op: str | Contract | Kernel,
    function: Callable[..., Any] | Kernel | None = None,
    *,
    framework: str | Framework = "numpy",
    dtypes: Sequence[str] | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    backward: Callable[..., Any] | None = None,
    gradients: bool = True,
    fixed: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int | Sequence[int | str]] | None = None,
    level: str = "standard",
    seed: int = 0,
    cases: Sequence[str] | None = None,
) -> Report:
    """Judge `function` as a kernel of the operator `op`, or judge a `Kernel`.

    Arrays bind by position and options by name. Only cases that the function's parameters can
    express are run, and the report says what went untested.

    `op` may be a `Contract` that has `cases`, and need not be installed. Its gradient is then
    checked against its reference first. With no `function`, that reference is the kernel.

    Args:
        framework: Whose arrays the function takes: a name, or an adapter.
        dtypes: By default float32, bfloat16 and float16, or those of them that a `Kernel` takes.
        device: By default "cpu", or a `Kernel`'s first.
        precision: By default "strict", or a `Kernel`'s own.
        backward: As for `opspec.Kernel`. Without it, gradients come from autograd.
        gradients: False for a function that has only a forward pass.
        fixed: Options that have one value in every case, which the function need not take, or
            one of a list of values.
        sizes: The values of some sizes, in place of the suite's. `opspec show OP` names them.
        level: "quick", "standard" or "full".
        seed: Changes the data of every case.
        cases: Ids of cases to run, in place of the level's.
    """
    fixed = dict(fixed or {})
    changes = {"precision": precision, "backward": backward}
    judges_reference = isinstance(op, Contract) and function is None
    if isinstance(op, Contract) and function is None:
        adapter = framework if isinstance(framework, Framework) else registry.framework(framework)
        function = reference_kernel(op, adapter)
    kernel = _as_kernel(op, function, framework, {k: v for k, v in changes.items() if v})
    contract = op if isinstance(op, Contract) else registry.contract(kernel.op)
    if isinstance(cases, Cases):
        raise TypeError("cases takes the ids of cases. Pass a Cases as Contract(cases=...).")
    adapter = (
        framework if isinstance(framework, Framework) else registry.framework(kernel.framework)
    )
    bound = BoundKernel(_assuming(kernel, contract, fixed), contract, adapter, "check")
    device = _device(device, kernel, adapter)
    constraints = constraints_for(bound, fixed, sizes or {}, gradients)
    if type(seed) is not int or seed < 0:
        raise ValueError(f"seed must be an integer from 0 up, got {seed!r}.")
    if cases is None:
        dtypes = _dtypes(dtypes, kernel)
        chosen = [
            case for dtype in dtypes for case in generate(contract, dtype, level, seed, constraints)
        ]
    else:
        ids = [cases] if isinstance(cases, str) else cases
        chosen = list(dict.fromkeys(_case_of(contract, case_id) for case_id in ids))
    if not chosen and (fixed or sizes):
        raise ValueError(
            f"No case has all of {fixed | dict(sizes or {})}. Check that they go together."
        )
    devices = {} if device == "cpu" else {device: adapter.device_name(device)}
    errors = list(contract_mistakes(contract, chosen)) if isinstance(op, Contract) else []
    judged = dict(_judged(bound, chosen, device))
    results = list(judged.values())
    untested = list(_untested(bound, results, fixed, sizes or {}))
    if judges_reference and cases is None:
        untested += uncaught_faults(contract, chosen)
    blames_contract = any(Rule.CONTRACT in result.rules for result in results)
    device_failed = late_error(adapter, device) is not None
    if len(results) < len(chosen):
        untested.append(
            f"{len(chosen) - len(results)} cases: after {results[-1].case}, this process cannot "
            f"use {device}. `opspec conform` replaces the process, and goes on."
        )
    return Report(
        results,
        causes=lambda: find_causes(judged) if device_failed else diagnose(bound, device, judged),
        replay=lambda result: f'the same call of check, with cases=["{result.case}"]',
        settings={"level": level, "seed": seed},
        advice="" if blames_contract else _narrowing(contract, isinstance(op, Contract)),
        errors=[] if blames_contract else errors,
        versions={contract.name: contract.version},
        untested=untested,
        devices=devices,
    )


def _judged(
    kernel: BoundKernel, cases: Sequence[Case], device: str
) -> Iterator[tuple[Case, Result]]:
    """The results, for as long as the device works."""
    may_raise = suite_for(kernel.contract).cases.may_raise
    if may_raise and device != "cpu":  # A kernel may answer these by asserting, so they go last.
        cases = sorted(cases, key=lambda case: may_raise(case.prepared().inputs.arguments))
    for case in cases:
        yield case, judge(kernel, case.prepared(), device).result
        if late_error(kernel.framework, device) is not None:
            return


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
    bound = BoundKernel(_as_kernel(op, function, adapter, {}), contract, adapter, "check")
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
            if r.dtype in FORMATS
        },
    )
    try:
        suite = suite_for(contract)
    except NoCases:  # The caller has brought the only case that is needed.
        suite = suite_of(contract, Cases({}, lambda choice, draw: {}))
    case = suite.prepare("the given inputs", inputs)
    result = judge(bound, case, next(iter(call.arrays.values())).device).result
    if result.status == "declined":
        raise AssertionError(f"{result.kernel} declines this call of {op}: {result.note}.")
    if result.is_failure:
        verb = "cannot be judged by" if result.rules == {Rule.CONTRACT} else "does not conform to"
        raise AssertionError("\n".join([f"{result.kernel} {verb} {op}:", *text.evidence(result)]))
    if result.note:
        raise AssertionError(f"This call of {op} could not be judged in full: {result.note}.")


def _as_kernel(
    op: str | Contract | Kernel, function: Any, framework: str | Framework, changes: dict[str, Any]
) -> Kernel:
    op = op.name if isinstance(op, Contract) else op
    if isinstance(op, Kernel) and function is None:
        return replace(op, **changes)
    if not isinstance(op, str) or function is None:
        raise TypeError(
            f"Pass an operator's name and a function, or a Kernel, or a Contract; got {op!r}, "
            f"{function!r}."
        )
    if not isinstance(function, Kernel):
        name = framework.name if isinstance(framework, Framework) else framework
        return Kernel(op, function, framework=name, devices=None, dtypes=list(FORMATS), **changes)
    if function.op != op:
        raise ValueError(f"The kernel {function.name} computes {function.op}, not {op}.")
    return replace(function, **changes)


def _assuming(kernel: Kernel, contract: Contract, fixed: Mapping[str, Any]) -> Kernel:
    """`kernel`, also taking the fixed options that its function has no parameters for."""
    required = [name for name in contract.positional if name not in contract.defaults]
    parameters = parameters_of(kernel.function, len(required))
    options = set(contract.parameters) - set(contract.positional)
    assumed = (fixed.keys() & options) - {p.name for p in parameters}
    if not assumed or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return kernel

    def function(*args: Any, **kwargs: Any) -> Any:
        return kernel.function(*args, **{k: v for k, v in kwargs.items() if k not in assumed})

    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in sorted(assumed)]
    function.__name__ = kernel.name
    function.__signature__ = inspect.Signature(parameters + extra)  # type: ignore[attr-defined]
    return replace(kernel, function=function)


def _device(device: str | None, kernel: Kernel, adapter: Framework) -> str:
    device = device or (kernel.devices[0] if kernel.devices else "cpu")
    if device.partition(":")[0] not in adapter.devices():
        have = ", ".join(adapter.devices())
        raise ValueError(
            f"{adapter.name} has no device {device!r} on this machine. It has: {have}."
        )
    return device


def _dtypes(dtypes: Sequence[str] | None, kernel: Kernel) -> list[str]:
    if dtypes is None:
        return [dtype for dtype in TESTED_DTYPES if dtype in kernel.dtypes]
    names = [dtypes] if isinstance(dtypes, str) else list(dtypes)
    for name in names:
        check_dtype(name)
    return list(dict.fromkeys(names))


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


def _untested(
    kernel: BoundKernel,
    results: Sequence[Result],
    fixed: Mapping[str, Any],
    sizes: Mapping[str, Any],
) -> Iterator[str]:
    contract = kernel.contract
    yield from left_out(kernel)
    if given := [f"{name}={value!r}" for name, value in {**fixed, **sizes}.items()]:
        yield f"other values than {', '.join(given)}."
    failures = [result for result in results if result.is_failure]
    if (
        kernel.framework.name == "numpy"
        and sum(f.findings[0].rule == Rule.RAISED for f in failures) > len(results) / 2
    ):
        yield 'any arrays but NumPy\'s. For others, say so, as in framework="torch".'
    if contract.gradient and results and not any(result.gradients for result in results):
        yield (
            "gradients."
            if has_gradients(kernel)
            else "gradients: there is no autograd, and no `backward`."
        )
