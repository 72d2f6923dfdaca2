"""A contract's reference, run on any framework that has an Array-API namespace."""

from collections.abc import Sequence
from typing import Any

from opspec._adapters.framework import Framework
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import Call
from opspec._base.formats import ALL_FLOAT_DTYPES, computing_dtype
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays
from opspec._contracts.contract import Contract, EveryOption, name_results, pack_results
from opspec._contracts.dropout import with_seed
from opspec._contracts.primitives import ReferenceNamespace


class Reference:
    """Runs a reference in at least float32, without autocast, and rounds each result once."""

    def __init__(self, contract: Contract, framework: Framework) -> None:
        self.contract = contract
        self.framework = framework
        self.xp = ReferenceNamespace(framework)

    def forward(self, *args: Any, **kwargs: EveryOption) -> Any:
        arguments = with_seed(self.contract, self.framework, self.contract.bind(args, kwargs))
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
            wide = computing_dtype(call.dtype)
            cotangent = map_arrays(lambda _, x: self.framework.cast(x, wide), {"": cotangent})[""]
            operands = self._operands(arguments, call)
            gradients = self.xp.run(self.contract.gradient, cotangent, **operands)
            return {p: self.framework.cast(gradients[p], call.arrays[p].dtype) for p in needs}

    def _operands(self, arguments: Arguments, call: Call) -> Arguments:
        framework = self.framework

        def operand(path: str, array: Array) -> Array:
            array = framework.resolve(array)
            if call.arrays[path].dtype not in ALL_FLOAT_DTYPES:
                return array
            if not self.contract.has_gradient(path):  # Autograd would reach a float mask.
                array = framework.stop_gradient(array)
            if path in self.contract.pools:
                return array
            return framework.cast(array, computing_dtype(call.dtype))

        return map_arrays(operand, arguments)
