"""Running a kernel on NumPy inputs, through its framework's adapter."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opspec import Call
from opspec._arguments import resolved
from opspec._bound import BoundKernel
from opspec._contract import name_results, pack_results
from opspec._sizes import describe
from opspec._trees import Arguments, Array, arrays_of, map_arrays, with_arrays
from opspec_conformance._devices import settle
from opspec_conformance._findings import Finding, Misbehaved
from opspec_conformance._graphs import Declined, Graphs
from opspec_conformance._inputs import Inputs, gradient_name
from opspec_conformance._layouts import GuardedCopy, same_bits
from opspec_conformance._precision import FORMATS
from opspec_conformance._tracked import Values

COTANGENT = "the cotangent of "


def has_gradients(kernel: BoundKernel) -> bool:
    return kernel.backward is not None or kernel.framework.provides("vjp")


class Execution:
    """One call of a kernel, on fresh copies of the inputs."""

    def __init__(
        self, kernel: BoundKernel, inputs: Inputs, device: str, graphs: Graphs | None = None
    ) -> None:
        self.kernel, self.inputs, self.device, self._graphs = kernel, inputs, device, graphs
        self._given: dict[str, tuple[Values, GuardedCopy | None, Array]] = {}
        self.unreached: list[str] = []
        """The gradients that autograd found no path to. They are read as zeros."""
        self.arguments = map_arrays(self._hand_over, inputs.arguments)
        self.cotangents = {
            name: self._hand_over(COTANGENT + name, values)
            for name, values in inputs.cotangents.items()
        }

    def _hand_over(self, label: str, values: Values) -> Array:
        framework, repeats = self.kernel.framework, self.inputs.repeats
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
        with _blamed_on_kernel("`declines` "):
            return self.kernel.declines(Call(call.op, infos))

    def run(self, needs: tuple[str, ...] = ()) -> dict[str, Values]:
        """The results, and the gradients of the arrays at `needs`."""
        gradients: Mapping[str, Array]
        framework = self.kernel.framework
        is_strict = self.kernel.kernel.precision == "strict"
        products = framework.exact_products() if is_strict else nullcontext()
        with _blamed_on_kernel(), framework.plain_arithmetic(self.device), products:
            if self.inputs.calls == "refilled":
                self._call_before_refilling()
            if not needs:
                results, gradients = self._named(self._call(self.arguments)), {}
            elif self.kernel.backward is not None and self._graphs is None:
                results, gradients = self._with_backward(needs)
            else:
                results, gradients = self._with_autograd(needs)
            settle(framework, self.device)
            outputs = results | {gradient_name(path): gradients[path] for path in needs}
            return {name: self._read(name, array) for name, array in outputs.items()}

    def _with_backward(
        self, needs: tuple[str, ...]
    ) -> tuple[dict[str, Array], Mapping[str, Array]]:
        kernel = self.kernel
        arguments = kernel.for_backward(self._plain(self.arguments))
        names = list(
            kernel.contract.results(describe(kernel.contract.name, kernel.framework, arguments))
        )
        returned = kernel.forward(arguments)
        results = self._named(returned, names)
        self._interleave()
        cotangent = pack_results(dict.fromkeys(names) | self.cotangents)
        return results, kernel.gradients(cotangent, returned, arguments, needs)

    def _with_autograd(
        self, needs: tuple[str, ...]
    ) -> tuple[dict[str, Array], Mapping[str, Array]]:
        names = list(arrays_of(self.inputs.results))

        def function(*arrays: Array) -> tuple[Array, ...]:
            arguments = with_arrays(self.arguments, dict(zip(needs, arrays, strict=True)))
            results = self._named(self._call(arguments))
            self._interleave()
            return tuple(results.values())

        arrays = tuple(map(arrays_of(self.arguments).get, needs))
        cotangents = tuple(self.cotangents.get(name) for name in names)
        results, gradients = self.kernel.framework.vjp(function, arrays, cotangents)
        return dict(zip(names, results, strict=True)), dict(zip(needs, gradients, strict=True))

    def _decoy(self) -> "Execution":
        """The same call on other values."""
        arguments = map_arrays(lambda _, x: _other_values(x), self.inputs.arguments)
        return Execution(self.kernel, Inputs(self.inputs.contract, arguments, (), {}), self.device)

    def _interleave(self) -> None:
        if self.inputs.calls == "interleaved":
            self._decoy().run()

    def _call_before_refilling(self) -> None:
        """As an optimiser changes a weight between two steps. A cache keyed by it goes stale."""
        framework = self.kernel.framework
        if framework.name != "numpy" and not framework.provides("assign"):
            return
        arrays, true = arrays_of(self.arguments), Execution(self.kernel, self.inputs, self.device)

        def fill(source: Execution) -> None:
            for path, values in arrays_of(source.arguments).items():
                framework.assign(arrays[path], values)

        fill(self._decoy())
        self._call(self.arguments)
        fill(true)

    def _named(self, returned: Any, names: list[str] | None = None) -> dict[str, Array]:
        """The results that the case asks for, checked before any gradient is taken from them."""
        names = names or list(self.inputs.results)
        if self.kernel.contract.in_place:
            returned = pack_results({name: self.arguments[name] for name in names})
        if len(names) > 1 and not (
            isinstance(returned, tuple | list) and len(returned) == len(names)
        ):
            got = type(returned).__name__
            raise Misbehaved("type", f"expected a tuple ({', '.join(names)}), got a {got}")
        named = name_results(names, returned)
        arrays = arrays_of(named)
        wanted = arrays_of(self.inputs.results)
        return {path: self._checked(path, arrays.get(path, named.get(path))) for path in wanted}

    def _checked(self, name: str, array: Array) -> Array:
        if isinstance(array, np.generic):  # NumPy's arithmetic unwraps 0-d arrays.
            array = np.asarray(array)
        framework, wanted, repeats = (
            self.kernel.framework,
            self.inputs.outputs[name],
            self.inputs.repeats,
        )
        if not framework.owns(array):
            got = type(array).__name__
            raise Misbehaved("type", f"expected a {framework.name} array, got a {got}", name)
        info = framework.describe(array)
        shape = tuple(map(repeats.full_size, wanted.shape)) if repeats else wanted.shape
        facts = (
            ("shape", info.shape, shape),
            ("dtype", info.dtype, wanted.dtype),
            ("device", info.device.partition(":")[0], self.device.partition(":")[0]),
        )
        for fact, actual, expected in facts:
            if actual != expected:
                raise Misbehaved(fact, f"its {fact} is {actual}, expected {expected}", name)
        return array

    def _read(self, name: str, array: Array | None) -> Values:
        if array is None:
            wanted = self.inputs.outputs[name]
            self.unreached.append(name)
            zeros = np.zeros(wanted.shape, wanted.dtype)
            return self.inputs.repeats.expand(zeros) if self.inputs.repeats else zeros
        return self.kernel.framework.to_numpy(self._checked(name, array))

    def damage(self) -> Iterator[Finding]:
        """What the call has changed that it must not."""
        repeats = self.inputs.repeats
        for label, (values, guarded, array) in self._given.items():
            now = self.kernel.framework.to_numpy(array)
            tiles = (tile for _, tile in repeats.tiles(now, values.shape)) if repeats else [now]
            if not self._is_updated(label) and not all(same_bits(tile, values) for tile in tiles):
                yield Finding("input changed", f"the kernel changed {label}")
            elif guarded and not guarded.is_intact():
                yield Finding("stray write", f"the kernel wrote to memory beside {label}")


def _other_values(values: Values) -> Values:
    if values.dtype.name not in FORMATS:
        return values
    return np.asarray(np.roll(values, 1) / 2).astype(values.dtype)


@contextmanager
def _blamed_on_kernel(part: str = "") -> Iterator[None]:
    try:
        yield
    except (Misbehaved, Declined):
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        message = f"{part}raised {type(error).__name__} at {place}: {error}"
        raise Misbehaved("raised", message) from error
