"""Kernels of a composite operator, made of kernels of its parts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opspec._base.call import Call
from opspec._contracts.contract import Composite, EveryOption
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Kernel


def compose(op: str, *kernels: Kernel) -> Kernel:
    """A kernel of `op` from one for each of its parts. It is named and ranked like the last."""
    contract, main = registry.contract(op), kernels[-1]
    assert isinstance(contract, Composite)
    parts = [registry.bind(kernel, op) for kernel in kernels]
    inner_calls = list(zip(parts, contract.parts.values(), strict=True))
    framework, functions = parts[-1].framework, [_as_function(part) for part in parts]
    xp = framework.namespace()

    def function(*args: Any, **kwargs: EveryOption) -> Any:
        return contract.compose(xp, framework.shape, *functions, **contract.bind(args, kwargs))

    def declines(call: Call) -> str | None:
        for part, calls in inner_calls:
            for inner in calls(call):
                if (reason := part.declines(inner)) is not None:
                    return reason
        return None

    def defers(call: Call) -> str | None:
        return main.defers(inner_calls[-1][1](call)[0]) if main.defers else None

    def caveat(call: Call) -> str | None:
        for part, calls in inner_calls:
            if part.kernel.caveat and (found := part.kernel.caveat(calls(call)[0])):
                return found
        return None

    return replace(
        main,
        op=op,
        function=function,
        precision="strict" if all(k.precision == "strict" for k in kernels) else "relaxed",
        declines=declines,
        defers=defers,
        backward=None,
        caveat=caveat if any(kernel.caveat for kernel in kernels) else None,
        has_run_on=lambda device: not any(part.is_unproven(device) for part in parts),
    )


def _as_function(part: BoundKernel) -> Callable[..., Any]:
    names = part.contract.positional
    return lambda *args, **options: part.run(dict(zip(names, args, strict=True)) | options)
