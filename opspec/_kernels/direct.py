"""Eager calls that reach a SIMD kernel on a framework's own arrays, without NumPy views.

Such a kernel's function has a private attribute, `direct(call, framework)`, and so has its
`backward`. It gives a stand-in for the function, or `None`. A stand-in raises `ValueError` for
values that break one of the contract's `value_rules`, so those need not run first.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opspec._adapters.framework import Arrays
from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Arguments, with_arrays
from opspec._kernels.passes import AutogradNode, KernelPasses

_Function = Callable[..., Any]


def direct_of(function: _Function | None) -> _Function | None:
    """A wrapper may have copied the attribute, but must not be bypassed."""
    return None if hasattr(function, "__wrapped__") else getattr(function, "direct", None)


class DirectPasses:
    """A stand-in that also joins autograd, for calls that differ from `call` only in size.

    Its arrays all come by position, and its backward pass reads no result.
    """

    def __init__(
        self, passes: KernelPasses, call: Call, forward: _Function, backward: _Function
    ) -> None:
        contract = passes.contract
        self._passes, self._forward, self._backward = passes, forward, backward
        self._dtypes = {name: info.dtype for name, info in call.arrays.items()}
        self._places = [contract.positional.index(name) for name in call.arrays]
        self._needs = tuple(filter(contract.has_gradient, call.needs_gradient))
        constants = set(call.needs_gradient) - set(self._needs)
        self._constants = [index for index, name in enumerate(call.arrays) if name in constants]
        self._has_one_result = len(contract.results(call)) == 1
        self._recognizer: Callable[..., bool] | None = None

    def __call__(self, *given: Any, **options: Any) -> Any:
        framework, arrays = self._passes.framework, [given[place] for place in self._places]
        for index in self._constants:
            arrays[index] = framework.stop_gradient(arrays[index])
        shapes = [array.shape for array in arrays]

        def forward(arrays: Arrays) -> Arrays:
            results = self._forward(*given, **options)
            outputs = (results,) if self._has_one_result else results
            shapes.extend([output.shape for output in outputs])  # A usual cotangent is like these.
            if self._recognizer is None:
                self._recognizer = framework.recognizer((*arrays, *outputs))
            return outputs

        def backward(
            arrays: Arrays,
            outputs: Arrays,
            cotangents: Arrays,
            wanted: Sequence[bool],
            differentiable: bool,
        ) -> Arrays:
            if differentiable or not self._is_usual(arrays, cotangents, shapes):
                node = self._node(arrays, shapes, options)
                return node.backward(arrays, outputs, cotangents, wanted, differentiable)
            cotangent = cotangents[0] if self._has_one_result else cotangents
            needs = self._needs
            found = self._backward(cotangent, None, *self._placed(arrays), needs=needs, **options)
            return tuple([found[name] if name in needs else None for name in self._dtypes])

        outputs = framework.custom_gradient(forward, backward, tuple(arrays), False)
        return outputs[0] if self._has_one_result else outputs

    def _is_usual(self, arrays: Arrays, cotangents: Arrays, shapes: list[Any]) -> bool:
        """Kernels index raw memory, and a saved array's `.data` may have been reassigned."""
        assert self._recognizer is not None
        if self._passes.framework.modes() is None or not self._recognizer(*arrays, *cotangents):
            return False
        return [array.shape for array in (*arrays, *cotangents)] == shapes

    def _placed(self, arrays: Arrays) -> list[Any]:
        given = [None] * len(self._passes.contract.positional)
        for place, array in zip(self._places, arrays, strict=True):
            given[place] = array
        return given

    def _node(self, arrays: Arrays, shapes: list[Any], options: Arguments) -> AutogradNode:
        """The general backward pass, as the forward pass would have left it."""
        contract, kinds = self._passes.contract, zip(self._dtypes.items(), shapes, strict=False)
        arguments = contract.bind(self._placed(arrays), options)
        infos = {name: ArrayInfo(tuple(shape), dtype) for (name, dtype), shape in kinds}
        call = Call(contract.name, with_arrays(arguments, infos))
        return AutogradNode(self._passes, arguments, call)
