"""Running a kernel on NumPy inputs, through its framework's adapter."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from opspec import Call
from opspec._adapters.symbolic_sizes import describe
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays, root, with_arrays
from opspec._contracts.contract import name_results, pack_results
from opspec._dispatch.arguments import resolved
from opspec._kernels.bound import BoundKernel
from opspec_conformance._declaration import COTANGENT
from opspec_conformance._judge.errors import KernelError, WrongDtype, blamed_on_kernel, synchronize
from opspec_conformance._judge.graphs import Graphs
from opspec_conformance._judge.memory import GuardedCopy, same_bits
from opspec_conformance._judge.sharing import buffer_of
from opspec_conformance._judge.step import with_autograd, with_own_backward
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._results import Finding, Rule
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

_COTANGENT = "the cotangent of "


def has_gradients(kernel: BoundKernel) -> bool:
    return kernel.backward is not None or kernel.framework.provides("vjp")


class Execution:
    """One call of a kernel, on fresh copies of the inputs. It may destroy those in `overwrites`."""

    def __init__(
        self,
        kernel: BoundKernel,
        inputs: Inputs,
        device: str,
        graphs: Graphs | None = None,
        overwrites: Collection[str] = (),
    ) -> None:
        self._overwrites = overwrites
        self.kernel, self.inputs, self.device, self._graphs = kernel, inputs, device, graphs
        self._given: dict[str, tuple[Values, GuardedCopy | None, Array]] = {}
        self.unreached: list[str] = []
        """The gradients that autograd found no path to. They are read as zeros."""
        self.overwritten: list[str] = []
        """What `illegal_writes` has found changed, as `overwrites` would name it."""
        shared = self._sharing_memory() if inputs.memory != "own" else {}
        self.arguments = map_arrays(
            lambda path, x: shared[path] if path in shared else self._copy_for_kernel(path, x),
            inputs.arguments,
        )
        self.cotangents = {
            name: self._copy_for_kernel(_COTANGENT + name, values)
            for name, values in inputs.cotangents.items()
        }

    def _copy_for_kernel(self, label: str, values: Values) -> Array:
        framework, repeats = self.kernel.framework, self.inputs.repeats
        if root(label) in self._overwrites and 0 in values.strides:
            values = values.copy()  # No caller would hand a broadcast to be written to.
        if repeats:
            guarded, copy = None, repeats.expand(values)
        else:
            guarded = GuardedCopy(values)
            copy = guarded.array
        array = framework.to_device(framework.from_numpy(copy), self.device)
        if self._is_updated(label) or self.inputs.calls == "refilled":
            array = framework.variable(array)
        self._given[label] = (values, guarded, array)
        return array

    def _sharing_memory(self) -> dict[str, Array]:
        """No caller would share memory that the kernel destroys."""
        framework, arrays = self.kernel.framework, arrays_of(self.inputs.arguments)
        buffer = buffer_of(self.inputs, arrays)
        if buffer is None or self._destroys_inputs or not framework.provides("namespace"):
            return {}
        guarded, views = GuardedCopy(buffer.values), {}
        whole = framework.to_device(framework.from_numpy(guarded.array), self.device)
        for path in buffer.parts:
            view = buffer.view(path, whole, arrays[path], framework)
            view = view[...] if self.inputs.needs else view  # Each has a gradient of its own.
            views[path] = framework.variable(view) if self._is_updated(path) else view
            self._given[path] = (arrays[path], guarded, views[path])
        return views

    @property
    def _destroys_inputs(self) -> bool:
        return any(name != COTANGENT for name in self._overwrites)

    def _earlier_cotangents(self) -> dict[str, Array] | None:
        """For a backward pass before the one that is judged, if the saved inputs survive it."""
        if self.inputs.calls != "twice" or self._destroys_inputs:
            return None
        others = {name: _other_values(x) for name, x in self.inputs.cotangents.items()}
        return self._like(replace(self.inputs, arguments={}, cotangents=others)).cotangents

    def _is_updated(self, label: str) -> bool:
        return self.kernel.contract.in_place and label in self.inputs.outputs

    def _plain(self, arguments: Arguments) -> Arguments:
        return resolved(self.kernel.contract, self.kernel.framework, arguments, self.inputs.call)

    def _call(self, arguments: Arguments) -> Any:
        if self._graphs is not None:
            return self._graphs.run(self.inputs, arguments)
        return self.kernel.run(self._plain(arguments))

    def declined(self, needs: tuple[str, ...]) -> str | None:
        """Why the kernel declines the call when the arrays at `needs` need gradients."""
        call = describe(self.kernel.contract.name, self.kernel.framework, self.arguments)
        infos = map_arrays(lambda p, info: replace(info, needs_gradient=p in needs), call.arguments)
        with blamed_on_kernel("`declines` "):
            return self.kernel.declines(Call(call.op, infos))

    def run(self, needs: tuple[str, ...] = ()) -> dict[str, Values]:
        """The results, and the gradients of the arrays at `needs`."""
        framework = self.kernel.framework
        is_strict = self.kernel.kernel.precision == "strict"
        products = framework.exact_products() if is_strict else nullcontext()
        with blamed_on_kernel(), framework.plain_arithmetic(self.device), products:
            if self.inputs.calls == "refilled":
                self._call_before_refilling()
            outputs = self._step(needs)
            synchronize(framework, self.device)
            return {name: self._read(name, array) for name, array in outputs.items()}

    def _step(self, needs: tuple[str, ...]) -> dict[str, Array]:
        kernel, names = self.kernel, list(self.inputs.results)
        if not needs:
            return self._named(names, self._call(self.arguments))
        earlier = self._earlier_cotangents()
        if kernel.backward is not None and self._graphs is None:
            arguments = self._plain(self.arguments)
            return with_own_backward(
                kernel, arguments, self.cotangents, needs, self._after_forward, earlier
            )

        def forward(arrays: dict[str, Array]) -> tuple[Array, ...]:
            arrays = arrays | {
                path: kernel.framework.overwritable(arrays[path])
                for path in needs
                if root(path) in self._overwrites
            }
            returned = self._call(with_arrays(self.arguments, arrays))
            return tuple(self._after_forward(names, returned).values())

        cotangents = {name: self.cotangents.get(name) for name in arrays_of(self.inputs.results)}
        return with_autograd(
            kernel.framework, forward, arrays_of(self.arguments), cotangents, needs, earlier
        )

    def _after_forward(self, names: list[str], returned: Any) -> dict[str, Array]:
        results = self._named(names, returned)
        if self.inputs.calls == "interleaved":
            self._decoy().run()
        return results

    def _decoy(self) -> "Execution":
        """The same call on other values."""
        arguments = map_arrays(lambda _, x: _other_values(x), self.inputs.arguments)
        return self._like(replace(self.inputs, arguments=arguments, cotangents={}, calls="alone"))

    def _like(self, inputs: Inputs) -> "Execution":
        return Execution(self.kernel, inputs, self.device, overwrites=self._overwrites)

    def _call_before_refilling(self) -> None:
        """Call it first with other values in the same arrays, to catch a result that is cached."""
        framework = self.kernel.framework
        if framework.name != "numpy" and not framework.provides("assign"):
            return
        arrays, real = arrays_of(self.arguments), self._like(self.inputs)

        def fill(source: Execution) -> None:
            for path, values in arrays_of(source.arguments).items():
                framework.assign(arrays[path], values)

        fill(self._decoy())
        self._call(self.arguments)
        fill(real)

    def _named(self, names: list[str], returned: Any) -> dict[str, Array]:
        """The results that the case asks for, checked before any gradient is taken from them."""
        if self.kernel.contract.in_place:
            returned = pack_results({name: self.arguments[name] for name in names})
        if len(names) > 1 and not (
            isinstance(returned, tuple | list) and len(returned) == len(names)
        ):
            got = type(returned).__name__
            raise KernelError(Rule.TYPE, f"expected a tuple ({', '.join(names)}), got a {got}")
        named = name_results(names, returned)
        arrays = arrays_of(named)
        wanted = arrays_of(self.inputs.results)
        return {path: self._checked(path, arrays.get(path, named.get(path))) for path in wanted}

    def _checked(self, name: str, array: Array) -> Array:
        if isinstance(array, np.generic):  # NumPy's arithmetic unwraps 0-d arrays.
            array = np.asarray(array)
        framework, repeats = self.kernel.framework, self.inputs.repeats
        wanted = self.inputs.outputs[name]
        if not framework.owns(array):
            got = type(array).__name__
            raise KernelError(Rule.TYPE, f"expected a {framework.name} array, got a {got}", name)
        info = framework.describe(array)
        shape = tuple(map(repeats.full_size, wanted.shape)) if repeats else wanted.shape
        facts = (
            (Rule.SHAPE, info.shape, shape),
            (Rule.DEVICE, info.device.partition(":")[0], self.device.partition(":")[0]),
        )
        for fact, actual, expected in facts:
            if actual != expected:
                raise KernelError(fact, f"its {fact} is {actual}, expected {expected}", name)
        if info.dtype != wanted.dtype:
            raise WrongDtype(name, info.dtype, wanted.dtype)
        return array

    def _read(self, name: str, array: Array | None) -> Values:
        if array is None:
            wanted = self.inputs.outputs[name]
            self.unreached.append(name)
            zeros = np.zeros(wanted.shape, wanted.dtype)
            return self.inputs.repeats.expand(zeros) if self.inputs.repeats else zeros
        return self.kernel.framework.to_numpy(self._checked(name, array))

    def illegal_writes(self) -> Iterator[Finding]:
        """The call's writes to inputs that it may only read, and to the memory beside any."""
        repeats = self.inputs.repeats
        for label, (values, guarded, array) in self._given.items():
            now = self.kernel.framework.to_numpy(array)
            tiles = (tile for _, tile in repeats.tiles(now, values.shape)) if repeats else [now]
            name = COTANGENT if label.startswith(_COTANGENT) else root(label)
            may_change = self._is_updated(label) or name in self._overwrites
            if not may_change and not all(same_bits(tile, values) for tile in tiles):
                self.overwritten.append(name)
                yield Finding(Rule.INPUT_CHANGED, f"the kernel changed {label}")
            elif guarded and not guarded.is_intact():
                yield Finding(Rule.STRAY_WRITE, f"the kernel wrote to memory beside {label}")


def _other_values(values: Values) -> Values:
    if values.dtype.name not in FLOAT_FORMATS:
        return values
    return np.asarray(np.roll(values, 1) / 2).astype(values.dtype)
