"""From what a caller passed to a validated call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opspec._adapters.framework import Framework
from opspec._adapters.operands import SizeUnknown
from opspec._adapters.symbolic_sizes import collect_runtime_checks, describe
from opspec._base.call import Call
from opspec._base.formats import HALF_DTYPES
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays, root, with_arrays
from opspec._contracts.contract import Contract
from opspec._dispatch import registry


def prepare(
    contract: Contract, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Framework, Arguments, Call]:
    """Bind the arguments, find their framework, apply autocast and validate."""
    arguments = map_arrays(_python_scalar, contract.bind(args, kwargs))
    framework = registry.framework_of(contract.name, arrays_of(arguments))
    for name, kind in contract._named_tuples.items():
        given = arguments[name]  # A tracer may have turned a named tuple into a plain one.
        if type(given) is tuple and len(given) == len(kind._fields) and framework.in_graph():
            arguments[name] = kind(*given)
    return framework, *validated(contract, framework, arguments)


def validated(
    contract: Contract, framework: Framework, arguments: Arguments
) -> tuple[Arguments, Call]:
    """The arguments as a kernel gets them, and their `Call`."""
    call = describe(contract.name, framework, arguments)
    if call.arrays and not contract.in_place and (lowered := framework.autocast_dtype(call.device)):
        arguments = _autocast(contract, framework, arguments, call, lowered)
        call = describe(contract.name, framework, arguments)
    try:
        checks = collect_runtime_checks(contract.validate, call)
    except SizeUnknown:
        raise size_needed(call) from None
    if not framework.mixes_devices:
        _check_one_device(contract, call)
    if contract.in_place:
        _check_dense(contract, call)
    check_arrays(contract, framework, arguments, call)
    arguments = resolved(contract, framework, arguments, call)
    if checks:
        arguments = with_arrays(arguments, framework.guarded(arrays_of(arguments), checks))
    return arguments, call


def check_arrays(
    contract: Contract, framework: Framework, arguments: Arguments, call: Call
) -> None:
    """The checks that need the arrays themselves, and so run on cached calls too."""
    if contract.in_place:
        _check_writable(call, framework, {name: arguments[name] for name in contract.results(call)})
    for key, rule in contract.value_rules.items():
        names = key if isinstance(key, tuple) else (key,)
        values = [framework.peek(arguments[n]) if n in call.arrays else None for n in names]
        if all(each is not None for each in values):
            rule(call, *values)


def resolved(
    contract: Contract, framework: Framework, arguments: Arguments, call: Call
) -> Arguments:
    """`arguments` with plain arrays for variables, except those that are to be updated."""
    if not framework.provides("resolve"):
        return arguments
    updated = contract.results(call) if contract.in_place else ()
    return map_arrays(lambda p, x: x if root(p) in updated else framework.resolve(x), arguments)


def size_needed(call: Call) -> ValueError:
    shapes = ", ".join(f"{path} {info.shape}" for path, info in call.arrays.items())
    return ValueError(
        f"{call.op}: the graph does not know a size that is needed to build it; got {shapes}. "
        "Batch sizes and lengths may be unknown. Declare the others in the input signature."
    )


def _python_scalar(_: str, value: Any) -> Any:
    """A NumPy scalar has a shape, but as an argument it is a number."""
    return value.item() if isinstance(value, np.generic) else value


def _autocast(
    contract: Contract, framework: Framework, arguments: Arguments, call: Call, lowered: str
) -> Arguments:
    """Lower what the contract lists, and widen any other 16-bit array that would then clash."""
    data_dtype = lowered if next(iter(arguments)) in contract.autocast else call.dtype

    def convert(path: str, array: Array) -> Array:
        dtype = call.arrays[path].dtype
        if root(path) in contract.autocast and dtype in ("float32", *HALF_DTYPES):
            return framework.cast(array, lowered)
        if dtype in HALF_DTYPES and dtype != data_dtype:
            return framework.cast(array, "float32")
        return array

    return map_arrays(convert, arguments)


def _check_dense(contract: Contract, call: Call) -> None:
    for path, info in arrays_of(contract.results(call)).items():
        steps = zip(info.shape, info.strides or (), strict=False)
        if any(size > 1 and stride == 0 for size, stride in steps) and info.size > 0:
            raise ValueError(
                f"{call.op}: {path} is updated in place, but it is a broadcast. Pass a copy."
            )


def _check_writable(call: Call, framework: Framework, updated: Arguments) -> None:
    """Refuse before the first write, so that no update is left half done."""
    seen: dict[Hashable, str] = {}
    for path, array in arrays_of(updated).items():
        if not framework.is_writable(array):
            raise ValueError(
                f"{call.op}: {path} is updated in place, but it is read-only. "
                "Pass a copy, or a variable."
            )
        first = seen.setdefault(framework.identity(array), path)
        if first != path:
            raise ValueError(
                f"{call.op}: {path} and {first} are one array, but each is "
                "updated in place. List a shared parameter once, and give each its own state."
            )


def _check_one_device(contract: Contract, call: Call) -> None:
    first, device = next((path, info.device) for path, info in call.arrays.items())
    for path, info in call.arrays.items():
        if info.device != device and path != contract.seed:
            raise ValueError(
                f"{call.op}: {first} is on {device}, but {path} is on {info.device}. "
                "Move them to one device."
            )
