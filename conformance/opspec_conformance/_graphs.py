"""Running a kernel inside its framework's graphs, which are another code path."""

from collections.abc import Callable
from typing import Any

from opspec import Framework
from opspec._arguments import validated
from opspec._bound import BoundKernel
from opspec._contract import name_results, pack_outputs
from opspec._framework import Arrays
from opspec._tracing import unconverted
from opspec._trees import Arguments, Array, arrays_of, map_arrays, root, with_arrays
from opspec_conformance._inputs import Inputs
from opspec_conformance._suite import suite_for

_METHODS = {"traced": "trace", "compiled": "compile"}


def graph_kinds(framework: Framework) -> list[str]:
    return [kind for kind, method in _METHODS.items() if framework.provides(method)]


class Declined(Exception):
    """The kernel takes the call eagerly, but not in a graph."""


class Graphs:
    """The graphs of one kernel on one case. Calls that differ only in their values share one."""

    def __init__(self, kernel: BoundKernel, kind: str) -> None:
        self._kernel, self._kind = kernel, kind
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
                else framework.trace(function, _open_axes(inputs))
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


def _open_axes(inputs: Inputs) -> list[range]:
    contract = inputs.contract
    chosen = suite_for(contract).open_axes or {contract.parameters[0]: slice(-1)}
    return [
        range(info.ndim)[chosen.get(root(path), slice(0))]
        for path, info in inputs.call.arrays.items()
    ]
