"""A kernel and its peers, each as a function that takes one step of a workload."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from opspec import Backend, Call, Framework
from opspec._adapters.framework import Arrays
from opspec._backends.fallback import is_fallback
from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Array, arrays_of, map_arrays, root, with_arrays
from opspec._contracts.contract import name_results
from opspec._dispatch import registry
from opspec._dispatch.arguments import resolved
from opspec._kernels.bound import BoundKernel
from opspec_conformance._bench.workloads import Data, Workload
from opspec_conformance._judge.step import with_autograd, with_own_backward
from opspec_conformance._oracles.inputs import Inputs, numpy_call


def inputs_of(workload: Workload, dtype: str, gradients: bool) -> Inputs:
    contract, data = registry.contract(workload.op), Data(dtype)
    arguments = contract.bind((), workload.build(SimpleNamespace(**workload.sizes), data))
    arguments = map_arrays(lambda _, array: array, arguments)  # Lists become tuples.
    call = numpy_call(contract, arguments)
    contract.validate(call)
    needs = tuple(filter(contract.has_gradient, call.arrays)) if gradients else ()
    results = arrays_of(contract.results(call)) if needs else {}
    cotangents = {name: data.normal(*r.shape, dtype=r.dtype) for name, r in results.items()}
    return Inputs(contract, arguments, needs, cotangents)


class Problem:
    """A workload's inputs on a device."""

    def __init__(self, inputs: Inputs, framework: Framework, device: str) -> None:
        self.inputs, self.framework, self.device = inputs, framework, device
        self.arguments = map_arrays(self._moved, inputs.arguments)
        self.cotangents = {name: self._moved(name, dy) for name, dy in inputs.cotangents.items()}

    def copy(self, **changes: Any) -> "Problem":
        """Fresh arrays with the first values, and with `changes` to the inputs."""
        return Problem(replace(self.inputs, **changes), self.framework, self.device)

    def _moved(self, path: str, values: Any) -> Array:
        is_updated = self.inputs.contract.in_place and root(path) in self.inputs.results
        array = self.framework.from_numpy(_aligned_copy(values))
        array = self.framework.to_device(array, self.device)
        return self.framework.variable(array) if is_updated else array

    def call(self) -> Call:
        """The call that a kernel sees during a step."""

        def describe(path: str, array: Array) -> Any:
            return replace(self.framework.describe(array), needs_gradient=path in self.inputs.needs)

        return Call(self.inputs.contract.name, map_arrays(describe, self.arguments))

    def step_of(self, function: Callable[..., Any], compiled: bool = False) -> "Step":
        """A step of `function`, which takes the operator's arguments by name."""
        inputs, names = self.inputs, tuple(self.inputs.results)
        template, paths = inputs.call.arguments, tuple(inputs.call.arrays)

        def named(returned: Any) -> dict[str, Array]:
            return {} if returned is None else arrays_of(name_results(names, returned))

        @unconverted
        def forward(*arrays: Array) -> Arrays:
            arguments = with_arrays(template, dict(zip(paths, arrays, strict=True)))
            return tuple(named(function(**arguments)).values())

        run = self.framework.compile(forward) if compiled else forward
        arrays, results = arrays_of(self.arguments), list(arrays_of(inputs.results))
        if inputs.needs:
            given = lambda x: run(*x.values()), arrays, self.cotangents, inputs.needs
            return Step(self, partial(with_autograd, self.framework, *given))
        if compiled:
            return Step(
                self, lambda: run(*arrays.values()), lambda y: dict(zip(results, y, strict=False))
            )
        return Step(self, lambda: function(**self.arguments), named)

    def kernel_step(self, kernel: BoundKernel, compiled: bool = False) -> "Step":
        if self.inputs.needs and not self.framework.provides("vjp"):
            given = kernel, self.arguments, self.cotangents, self.inputs.needs
            return Step(self, partial(with_own_backward, *given))
        contract, call = kernel.contract, self.call()
        run = kernel.runner(call)

        def function(**arguments: Any) -> Any:
            return run(resolved(contract, self.framework, arguments, call))

        return self.step_of(function, compiled)


@dataclass(frozen=True)
class Step:
    problem: Problem
    run: Callable[[], Any]
    by_name: Callable[[Any], Mapping[str, Array]] = dict
    """Names the arrays that `run` returns. That is kept out of the timing."""

    def __call__(self, repeats: int = 1) -> None:
        for _ in range(repeats):
            self.run()
        self.problem.framework.synchronize(self.problem.device)

    def outputs(self) -> dict[str, Any]:
        """The results and the gradients of one step, as NumPy arrays."""
        problem = self.problem
        found = {**arrays_of(problem.arguments), **self.by_name(self.run())}
        return {name: problem.framework.to_numpy(found[name]) for name in problem.inputs.outputs}


def is_stock(backend: Backend) -> bool:
    """By convention, the backend FRAMEWORK-stock holds a framework's own operators, unrepaired."""
    return backend.name == f"{backend.framework}-stock"


def peers_of(ours: BoundKernel, call: Call) -> list[BoundKernel]:
    """The framework's own kernels for `call`, or else the reference in its operations."""
    serving = [b for b in registry.backends().values() if b.framework == ours.kernel.framework]

    def accepting(backends: Iterable[Backend]) -> list[BoundKernel]:
        return [
            kernel
            for backend in backends
            for kernel in registry.kernels(backend.name)
            if kernel.kernel.op == call.op and kernel is not ours
            if not (kernel.declines(call) or kernel.defers(call))
        ]

    stock = accepting(filter(is_stock, serving))
    return stock or [kernel for kernel in accepting(serving) if is_fallback(kernel.kernel)][:1]


def _aligned_copy(values: Any) -> Any:
    """A copy aligned to 64 bytes, as a framework would allocate it, with the same strides."""
    memory = np.empty(values.nbytes + 64, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, memory, -memory.ctypes.data % 64, values.strides)
    copy[...] = values
    return copy
