"""Running a kernel inside its framework's graphs, which are another code path."""

from collections.abc import Callable, Mapping
from typing import Any

from opspec import Framework
from opspec._adapters.framework import Arrays
from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays, root, with_arrays
from opspec._contracts.contract import name_results, pack_outputs
from opspec._dispatch.arguments import validated
from opspec._kernels.bound import BoundKernel
from opspec_conformance._judge.errors import Declined
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.inputs import Inputs

_METHODS = {"traced": "trace", "compiled": "compile"}


def graph_kinds(framework: Framework) -> list[str]:
    return [kind for kind, method in _METHODS.items() if framework.provides(method)]


class Graphs:
    """The graphs of one kernel on one case. Calls that differ only in their values share one."""

    def __init__(self, kernel: BoundKernel, case: PreparedCase) -> None:
        self._kernel, self._kind = kernel, case.inputs.calls
        self._open_axes = case.checks.open_axes or {kernel.contract.parameters[0]: slice(-1)}
        self._graphs: dict[str, Callable[..., Arrays]] = {}
        self._reason: str | None = None

    def run(self, inputs: Inputs, arguments: Arguments) -> Any:
        """What the kernel returns for `arguments`, which are the framework's copy of `inputs`."""
        framework = self._kernel.framework
        if self._kind not in graph_kinds(framework):
            raise Declined(f"{framework.name} has no {self._kind} calls")
        key = repr(map_arrays(lambda _, x: (x.shape, x.dtype), inputs.arguments))
        if key not in self._graphs:
            function = self._as_function(inputs)
            self._graphs[key] = (
                framework.compile(function)
                if self._kind == "compiled"
                else framework.trace(function, _unknown_axes(inputs, self._open_axes))
            )
        outputs = self._graphs[key](*arrays_of(arguments).values())
        if self._reason is not None:
            raise Declined(self._reason)
        if inputs.contract.in_place:
            return None
        return pack_outputs(inputs.results, outputs)

    def _as_function(self, inputs: Inputs) -> Callable[..., Arrays]:
        kernel, contract = self._kernel, inputs.contract
        template, names = inputs.call.arguments, tuple(inputs.results)
        paths = tuple(inputs.call.arrays)

        @unconverted
        def function(*arrays: Array) -> Arrays:
            given = with_arrays(template, dict(zip(paths, arrays, strict=True)))
            arguments, call = validated(contract, kernel.framework, given)
            self._reason = kernel.declines(call)
            returned = None if self._reason else kernel.run(arguments, call)
            if returned is None:
                return ()
            return tuple(arrays_of(name_results(names, returned)).values())

        return function


def _unknown_axes(inputs: Inputs, chosen: Mapping[str, slice]) -> list[range]:
    return [
        range(info.ndim)[chosen.get(root(path), slice(0))]
        for path, info in inputs.call.arrays.items()
    ]
