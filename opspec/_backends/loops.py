"""The fallback of a reference that loops, in a graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opspec._adapters.framework import Arrays
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import ArrayInfo
from opspec._base.trees import Arguments, Array, arrays_of
from opspec._contracts.contract import EveryOption, pack_outputs
from opspec._contracts.reference import Reference
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Kernel


def without_unrolling(kernel: Kernel, reference: Reference) -> Kernel:
    """`kernel`, which in a graph has the contract's gradient, and is opaque if it can be.

    So no framework has to differentiate its loop, and one that has no loop needs none.
    """
    contract, framework = reference.contract, reference.framework
    if contract.in_place or not framework.provides("in_graph"):
        return kernel
    passes = _Passes(reference, f"{kernel.name}_{contract.name}")
    backward = passes.backward if contract.gradient else None
    own = replace(kernel, function=passes.forward, backward=backward)
    if kernel.backward is not None:
        return own
    in_graphs = BoundKernel(own, contract, framework, framework.name)

    def forward(*args: Any, **kwargs: EveryOption) -> Any:
        if framework.is_compiling():
            return in_graphs.run(contract.bind(args, kwargs))
        return reference.forward(*args, **kwargs)

    return replace(kernel, function=forward)


class _Passes:
    """Both passes of a reference, each through `Framework.opaque`."""

    def __init__(self, reference: Reference, name: str) -> None:
        self.reference = reference
        self.contract, self.framework = reference.contract, reference.framework
        opaque = self.framework.opaque
        self._forward = opaque(name, self._results, self._result_infos)
        self._backward = opaque(f"{name}_backward", self._gradients, self._gradient_infos)

    def forward(self, *args: Any, **kwargs: EveryOption) -> Any:
        arguments = self.contract.bind(args, kwargs)
        call = describe(self.contract.name, self.framework, arguments)
        return pack_outputs(self.contract.results(call), self._forward(arguments))

    def backward(
        self, cotangent: Any, result: Any, *args: Any, needs: tuple[str, ...], **kwargs: EveryOption
    ) -> dict[str, Array]:
        arguments = self.contract.bind(args, kwargs)
        gradients = self._backward({**arguments, "cotangent": cotangent, "needs": needs})
        return {path: gradients[index] for index, path in enumerate(needs)}

    def _results(self, arguments: Arguments) -> Arrays:
        return tuple(arrays_of({"results": self.reference.forward(**arguments)}).values())

    def _result_infos(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        call = describe(self.contract.name, self.framework, arguments)
        return tuple(arrays_of(self.contract.results(call)).values())

    def _gradients(self, arguments: Arguments) -> Arrays:
        return tuple(self.reference.backward(result=None, **arguments).values())

    def _gradient_infos(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        arrays = arrays_of(arguments)
        return [self.framework.describe(arrays[path]) for path in arguments["needs"]]
