"""A contract's reference and the suite's NumPy kernels, as PyTorch functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opspec import Contract, Kernel
from opspec._adapters.symbolic_sizes import describe
from opspec._base.trees import Arguments, arrays_of, map_arrays, with_arrays
from opspec._contracts.contract import name_results, pack_outputs, pack_results
from opspec._contracts.reference import Reference
from opspec._dispatch import registry

TORCH = registry.framework("torch")


def to_torch(arguments: Arguments) -> Arguments:
    return map_arrays(lambda _, x: TORCH.from_numpy(np.asarray(x)), arguments)


def _to_numpy(arguments: Arguments) -> Arguments:
    return map_arrays(lambda _, x: TORCH.to_numpy(x), arguments)


def reference_of(contract: Contract, dtype: str) -> Callable[..., Any]:
    """It casts where the contract lets a kernel round, as a user's reference would."""
    reference = Reference(contract, TORCH)

    def stored(x: Any) -> Any:
        xp = reference.xp
        return xp.astype(xp.astype(x, getattr(torch, dtype)), x.dtype)

    reference.xp.stored = stored  # type: ignore[method-assign]
    function: Callable[..., Any] = reference.forward
    if not contract.autograd:
        function = _with_backward(contract, function, reference.backward, dict, dict)

    def validated(**arguments: Any) -> Any:
        contract.validate(describe(contract.name, TORCH, arguments))
        return function(**arguments)

    return validated


def function_of(contract: Contract, kernel: Kernel) -> Callable[..., Any]:
    return _with_backward(contract, kernel.function, kernel.backward, _to_numpy, to_torch)


def _with_backward(
    contract: Contract,
    forward: Callable[..., Any],
    backward: Any,
    inwards: Callable[[Arguments], Arguments],
    outwards: Callable[[Arguments], Arguments],
) -> Callable[..., Any]:
    def function(**arguments: Any) -> Any:
        if contract.in_place:
            return forward(**inwards(arguments))
        arrays = arrays_of(arguments)
        results = contract.results(describe(contract.name, TORCH, arguments))

        class Step(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *_: Any) -> Any:
                context.returned = forward(**inwards(arguments))
                return tuple(
                    arrays_of(outwards(name_results(list(results), context.returned))).values()
                )

            @staticmethod
            def backward(context: Any, *cotangents: Any) -> Any:
                named = with_arrays(results, dict(zip(arrays_of(results), cotangents, strict=True)))
                needs = [path for path, x in arrays.items() if x.requires_grad]
                cotangent = pack_results(inwards(named))
                found = backward(cotangent, context.returned, **inwards(arguments), needs=needs)
                return tuple(map(outwards(found).get, arrays))

        outputs = Step.apply(*arrays.values())  # type: ignore[no-untyped-call]
        return pack_outputs(results, outputs)

    return function
