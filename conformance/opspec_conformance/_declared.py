"""From a function and its declaration to the kernel that is judged."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opspec import Call, Contract, Framework, Kernel
from opspec._base.formats import FORMATS, NARROW_DTYPES
from opspec._base.suggestions import nearest
from opspec._base.trees import root
from opspec._kernels.binding import parameters_of
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.constraints import constraints_for, left_out
from opspec_conformance._cases.factors import same_value
from opspec_conformance._cases.generation import generate
from opspec_conformance._cases.suite import NoCases, suite_for
from opspec_conformance._declaration import COTANGENT, Declaration, declaration_of, with_declaration
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._report import text
from opspec_conformance._report.coverage import Promise
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, TESTED_DTYPES


def declared_by(target: Any) -> Declaration:
    """The declaration of a function, or of a `Kernel`'s function."""
    return declaration_of(target.function if isinstance(target, Kernel) else target)


def as_kernel(target: Any, declaration: Declaration, name: str = "") -> Kernel:
    """A function or a `Kernel`, with this declaration. A function's must name its operator."""
    own = {n: value for n in ("precision", "backward") if (value := getattr(declaration, n))}
    if isinstance(target, Kernel):
        if declaration.op not in (None, target.op):
            raise ValueError(
                f"The kernel {target.name} computes {target.op}, not {declaration.op}."
            )
        return replace(target, function=with_declaration(target.function, declaration), **own)
    assert declaration.op is not None
    framework = declaration.framework or "numpy"
    return Kernel(
        declaration.op,
        with_declaration(target, declaration),
        framework=framework.name if isinstance(framework, Framework) else framework,
        devices=None,
        dtypes=list(FORMATS),
        name=name,
        **own,
    )


def bind(kernel: Kernel, contract: Contract, adapter: Framework, backend: str) -> BoundKernel:
    """This checks the declaration against the contract."""
    declaration = declaration_of(kernel.function)
    _check_names(declaration, contract)
    assumed = _assumed(kernel, contract, declaration.fixed)
    if not assumed:
        return BoundKernel(kernel, contract, adapter, backend)
    taking = replace(
        kernel, function=with_declaration(_taking(kernel, contract, assumed), declaration)
    )
    allowed = constraints_for(BoundKernel(taking, contract, adapter, backend))

    def declines(call: Call) -> str | None:
        for name in assumed:
            if not any(same_value(call[name], value) for value in allowed[name]):
                return f"it is declared for {name}={declaration.fixed[name]!r}"
        return kernel.declines(call) if kernel.declines else None

    return BoundKernel(replace(taking, declines=declines), contract, adapter, backend)


def default_dtypes(bound: BoundKernel) -> Sequence[str]:
    wanted = declaration_of(bound.kernel.function).dtypes
    if wanted is None:
        wanted = TESTED_DTYPES
        with suppress(NoCases):
            listed = suite_for(bound.contract).cases.dtypes
            wanted += tuple(dtype for dtype in listed if dtype in NARROW_DTYPES)
    return [dtype for dtype in wanted if dtype in bound.kernel.dtypes]


def promise_of(kernel: Kernel) -> Promise:
    declaration = declaration_of(kernel.function)
    dtypes = declaration.dtypes if declaration.is_written else None
    return Promise(tuple(dtypes or ()), declaration.gradients and declaration.insists_on_gradients)


def cases_for(kernel: BoundKernel, dtypes: Sequence[str], level: str, seed: int) -> list[Case]:
    constraints, contract = constraints_for(kernel), kernel.contract
    cases = [
        case for d in dtypes for case in generate(contract, d, level, seed, constraints, dtypes)
    ]
    declaration = declaration_of(kernel.kernel.function)
    if not cases and (given := {**declaration.fixed, **declaration.sizes}):
        raise ValueError(f"No case has all of {given}. Check that they go together.")
    return cases


def untested(kernel: BoundKernel) -> Iterator[str]:
    """What the function's parameters and its declaration leave out."""
    declaration = declaration_of(kernel.kernel.function)
    yield from left_out(kernel)
    if given := {**declaration.fixed, **declaration.sizes}:
        yield f"other values than {', '.join(f'{n}={value!r}' for n, value in given.items())}."
    if kernel.contract.gradient and not has_gradients(kernel):
        yield "gradients: there is no autograd, and no `backward`."
    elif kernel.contract.gradient and not declaration.gradients:
        yield "gradients."


def notes(kernel: BoundKernel) -> Iterator[str]:
    """The declaration, for a report."""
    declaration = declaration_of(kernel.kernel.function)
    if declaration.is_shown:
        yield text.declared(kernel.kernel.name, str(declaration))


def _check_names(declaration: Declaration, contract: Contract) -> None:
    if not (declaration.overwrites or declaration.result_dtypes or declaration.leaves_open):
        return
    suite, (arrays, outputs) = suite_for(contract), _arrays_and_outputs(contract)
    cotangent = [COTANGENT] if contract.gradient else []
    for argument, kind, names, known in (
        ("leaves_open", "kind of input", declaration.leaves_open, suite.input_kinds),
        ("overwrites", "input", declaration.overwrites, [*map(root, arrays), *cotangent]),
        ("result_dtypes", "result", declaration.result_dtypes, outputs),
        ("result_dtypes", "dtype", declaration.result_dtypes.values(), [*FLOAT_FORMATS, *arrays]),
    ):
        for name in names:
            if name not in known:
                raise ValueError(f"{argument}: {nearest(kind, str(name), dict.fromkeys(known))}")


def _arrays_and_outputs(contract: Contract) -> tuple[list[str], list[str]]:
    """The paths of the arrays that a call can have, and of its floating-point outputs."""
    arrays: dict[str, Any] = {}
    outputs: dict[str, Any] = {}
    for case in generate(contract, suite_for(contract).cases.dtypes[-1], "quick"):
        inputs = case.build()
        arrays |= inputs.call.arrays
        outputs |= {
            name: info for name, info in inputs.outputs.items() if info.dtype in FLOAT_FORMATS
        }
    gradients = map(gradient_name, filter(contract.has_gradient, arrays))
    return list(arrays), [*outputs, *gradients]


def _assumed(kernel: Kernel, contract: Contract, fixed: Mapping[str, Any]) -> list[str]:
    """The fixed options that the function has no parameters for."""
    options = [n for n in fixed if n in contract.parameters and n not in contract.positional]
    parameters = _parameters(kernel, contract) if options else []
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return []
    return sorted(set(options) - {p.name for p in parameters})


def _taking(kernel: Kernel, contract: Contract, assumed: Sequence[str]) -> Any:
    """The function, with parameters that it ignores."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return kernel.function(*args, **{k: v for k, v in kwargs.items() if k not in assumed})

    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in assumed]
    function.__name__ = kernel.name
    signature = inspect.Signature(_parameters(kernel, contract) + extra)
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _parameters(kernel: Kernel, contract: Contract) -> list[inspect.Parameter]:
    required = [name for name in contract.positional if name not in contract.defaults]
    return parameters_of(kernel.function, len(required))
