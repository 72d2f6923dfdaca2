"""References as kernels, on any framework that has an Array-API namespace."""

from collections.abc import Sequence
from typing import Any

from opspec import _registry
from opspec._call import FLOAT_DTYPES, Call, wide_dtype
from opspec._contract import Contract, name_results, pack_results
from opspec._dropout import with_seed
from opspec._framework import Framework
from opspec._kernel import Kernel
from opspec._sizes import describe
from opspec._trees import Arguments, Array, arrays_of, map_arrays
from opspec._xp import ReferenceNamespace

FALLBACK = "reference"
"""The name of every fallback kernel."""


def fallback_kernels(framework: str) -> list[Kernel]:
    """Every contract's reference as a kernel of the lowest priority on `framework`'s arrays."""
    adapter = _registry.framework(framework)
    return [Fallback(contract, adapter).kernel() for contract in _registry.contracts().values()]


class Fallback:
    """Runs a reference in at least float32, without autocast, and rounds each result once."""

    def __init__(self, contract: Contract, framework: Framework) -> None:
        self.contract = contract
        self.framework = framework
        self.xp = ReferenceNamespace(framework)

    def kernel(self) -> Kernel:
        uses_autograd = self.contract.autograd and self.framework.provides("vjp")
        needs_backward = self.contract.gradient and not uses_autograd
        return Kernel(
            self.contract.name,
            self.forward,
            framework=self.framework.name,
            devices=None,
            dtypes=FLOAT_DTYPES,
            priority=-1000,
            backward=self.backward if needs_backward else None,
            reads_result=False,
            name=FALLBACK,
            has_run_on=lambda device: device == "cpu",
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = with_seed(self.framework, self.contract.bind(args, kwargs))
        call = describe(self.contract.name, self.framework, arguments)
        expected = self.contract.results(call)
        infos = arrays_of(expected)
        with self.framework.plain_arithmetic(call.device):
            returned = self.xp.run(self.contract.reference, **self._operands(arguments, call))
            results = name_results(list(expected), returned)
            results = map_arrays(lambda path, x: self.framework.cast(x, infos[path].dtype), results)
        if not self.contract.in_place:
            return pack_results(results)
        targets = arrays_of(arguments)
        for path, values in arrays_of(results).items():
            self.framework.assign(targets[path], values)
        return None

    def backward(
        self, cotangent: Any, result: Any, *args: Any, needs: Sequence[str], **kwargs: Any
    ) -> dict[str, Array]:
        assert self.contract.gradient is not None
        arguments = self.contract.bind(args, kwargs)
        call = describe(self.contract.name, self.framework, arguments)
        with self.framework.plain_arithmetic(call.device):
            wide = wide_dtype(call.dtype)
            cotangent = map_arrays(lambda _, x: self.framework.cast(x, wide), {"": cotangent})[""]
            operands = self._operands(arguments, call)
            gradients = self.xp.run(self.contract.gradient, cotangent, **operands)
            return {p: self.framework.cast(gradients[p], call.arrays[p].dtype) for p in needs}

    def _operands(self, arguments: Arguments, call: Call) -> Arguments:
        framework = self.framework

        def operand(path: str, array: Array) -> Array:
            array = framework.resolve(array)
            if call.arrays[path].dtype not in FLOAT_DTYPES:
                return array
            if not self.contract.has_gradient(path):  # Autograd would reach a float mask.
                array = framework.stop_gradient(array)
            return framework.cast(array, wide_dtype(call.dtype))

        return map_arrays(operand, arguments)
