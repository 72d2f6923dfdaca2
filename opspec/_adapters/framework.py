"""`Framework`, the adapter to one framework, composed of one small interface for each job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.recording import Recorder
from opspec._base.call import ArrayInfo
from opspec._base.trees import Arguments, Array

Arrays: TypeAlias = tuple[Array, ...]


class _ArrayAccess(ABC):
    """Recognising, reading and overwriting arrays. The other interfaces build on this one."""

    name: str
    mixes_devices = False
    """If true, its operations fetch arrays from other devices, so a call need not be on one."""

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether `value` is one of this framework's arrays."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """The array's values, with the same dtype; bfloat16 is that of `ml_dtypes`."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Array:
        """An array of the same values. Keep the strides, if possible, so that they are tested."""

    def describe(self, array: Array) -> ArrayInfo:
        """The array's metadata, with `None` for a size that a graph does not know yet.

        The default goes through `to_numpy`: override it for speed.
        """
        values = self.to_numpy(array)
        return ArrayInfo(values.shape, values.dtype.name)

    def peek(self, array: Array) -> NDArray[Any] | None:
        """The array's values if they can be read at no cost: on the CPU, and outside any graph."""
        return self.to_numpy(array) if self.describe(array).device == "cpu" else None

    def shape(self, array: Array) -> tuple[Any, ...]:
        """The array's sizes, with a 0-d int64 array for each that `describe` gives as `None`."""
        return tuple(array.shape)

    def resolve(self, array: Array) -> Array:
        """The plain array behind a variable. A kernel gets the variable only to update it."""
        return array

    def variable(self, array: Array) -> Array:
        """`array` in a form that `assign` can overwrite."""
        return array

    def assign(self, target: Array, values: Array) -> None:
        """Overwrite `target`, unseen by autograd, for an operator that works in place."""
        target[...] = values

    def is_writable(self, array: Array) -> bool:
        return True

    def identity(self, array: Array) -> Hashable:
        """A key that only this array has."""
        return id(array)


class _Operations(_ArrayAccess):
    """What the fallback kernels and the layers compute with."""

    def namespace(self) -> Any:
        """An Array-API namespace. Provides `opspec.namespace` and the fallback kernels."""
        raise NotImplementedError(f"The {self.name} adapter has no Array-API namespace.")

    def cast(self, array: Array, dtype: str) -> Array:
        xp = self.namespace()
        return xp.astype(array, getattr(xp, dtype), copy=False)

    def take_rows(self, array: Array, indices: Array) -> Array:
        """`array[indices]` for a vector of int64. It should copy or widen no other row."""
        return self.namespace().take(array, indices, axis=0)

    def erf(self, array: Array) -> Array:
        """The error function, which the Array API lacks."""
        return self.namespace().erf(array)

    def scan(
        self, step: Callable[..., Array], first: Array, arrays: Arrays, reverse: bool
    ) -> Array:
        """The state that enters each step of `state = step(state, *slices)`, stacked.

        The slices are those of `arrays` along their first axis, which is not empty. With `reverse`
        the last comes first. `step` keeps the state's shape. The default is a Python loop, which a
        graph unrolls unless the adapter has `opaque`. In a graph it needs no gradient.
        """
        xp = self.namespace()
        # The gradient of each `x[index]` would be as large as `x`.
        unstack = getattr(xp, "unstack", lambda x: [x[i, ...] for i in range(x.shape[0])])
        order = slice(None, None, -1 if reverse else 1)
        states = [first]
        for slices in list(zip(*map(unstack, arrays), strict=True))[order][:-1]:
            states.append(step(states[-1], *slices))
        return xp.stack(states[order])

    def autocast_dtype(self, device: str) -> str | None:
        """The dtype that autocast now lowers to on this kind of device, if it is on."""
        return None

    def plain_arithmetic(self, device: str) -> AbstractContextManager[Any]:
        """A context in which operations compute in their operands' dtype, without warnings."""
        return nullcontext()

    def rounds_products(self, device: str) -> str | None:
        """If a setting lets float32 matrix products run in TF32, how to turn it off: "call ..."."""
        return None

    def draw_seed(self, like: Array) -> Array:
        """A 0-d integer array from the framework's generator, for `seed=None`."""
        return self.from_numpy(np.asarray(np.random.randint(2**31 - 1, dtype=np.int32)))

    def replica_max(self, array: Array, group: Any) -> Array:
        """The elementwise maximum over the replicas in `group`, or over all if that is `None`."""
        return array


class _DispatchCaching(_ArrayAccess):
    """Keys for the dispatch cache, with which a repeated call skips validation and dispatch."""

    plain_types: tuple[type, ...] = ()
    """The exact types that `fingerprint` takes. `resolve` must return such arrays as they are."""

    def fingerprint(self, array: Array) -> Hashable:
        """A cheap value that is equal for two arrays only if `describe` cannot tell them apart."""
        return self.describe(array)

    def recognizer(self, arrays: Arrays, exactly: bool = False) -> Callable[..., bool]:
        """A quick test of whether other arrays differ from these only in shape and strides.

        It gets any objects, and checks their exact types. With `exactly`, they may differ only in
        their values: not in being writable, nor in which of them are one array. Provides quick
        calls at new sizes, and on long lists.
        """
        raise NotImplementedError(
            f"The {self.name} adapter tells arrays apart only by fingerprint."
        )

    def modes(self) -> Hashable:
        """All else that `describe` and the kernels' rules read, such as a gradient mode.

        A call whose arrays, options and modes are those of an earlier one goes straight to the
        same kernel. `None` turns the cache off, as is needed in a graph and under autocast.
        """
        return None


class _Autograd(_ArrayAccess):
    """Taking gradients, and giving a kernel's own `backward` to the framework."""

    def vjp(
        self, function: Callable[..., Arrays], arrays: Arrays, cotangents: Arrays
    ) -> tuple[Arrays, Arrays]:
        """`function(*arrays)` and the gradients of `arrays`. Provides tests of autograd.

        An output whose cotangent is `None` is left out. An unused input's gradient may be `None`.
        """
        raise NotImplementedError(f"The {self.name} adapter has no autograd.")

    def pullback(
        self, function: Callable[..., Arrays], arrays: Arrays
    ) -> tuple[Arrays, Callable[[Arrays], Arrays]]:
        """As `vjp`, with a function from cotangents to gradients, which keeps the graph.

        Provides tests of a second backward pass.
        """
        raise NotImplementedError(f"The {self.name} adapter cannot keep a graph.")

    def stop_gradient(self, array: Array) -> Array:
        return array

    def overwritable(self, array: Array) -> Array:
        """An input of `vjp`'s function, in the same memory, that a kernel may write to."""
        return array

    def custom_gradient(
        self,
        forward: Callable[[Arrays], Arrays],
        backward: Callable[..., Arrays],
        arrays: Arrays,
        keeps_outputs: bool = True,
    ) -> Arrays:
        """`forward(arrays)`, differentiated by `backward`. Provides `Kernel.backward`.

        Call `backward(arrays, outputs, cotangents, wanted, differentiable)` for a gradient or
        `None` for each array. `wanted` has a flag for each array, and an unused output's
        cotangent may be `None`. `differentiable` asks for gradients that can be differentiated
        again, which are slower. Without `keeps_outputs`, `outputs` may be empty. Forward mode must
        raise.
        """
        raise NotImplementedError(f"The {self.name} adapter has no custom gradients.")


class _Graphs(_ArrayAccess):
    """Tracing and compiling, with sizes that may be unknown until the graph runs."""

    compiles_quickly = True
    """If false, the suite's default level traces one case of each operator, and compiles none."""

    def in_graph(self) -> bool:
        """Whether operations are now being recorded, so that arrays may hold no values."""
        return False

    def is_compiling(self) -> bool:
        """Whether a graph is being built to run later, and not only watched while it runs."""
        return self.in_graph()

    def guarded(
        self, arrays: Mapping[str, Array], checks: Sequence[tuple[Array, str]]
    ) -> Mapping[str, Array]:
        """`arrays`, computed only once each 0-d condition holds. Provides unknown sizes.

        A run of the graph in which one is false must fail with its message.
        """
        raise NotImplementedError(f"The {self.name} adapter cannot check sizes in a graph.")

    def trace(
        self, function: Callable[..., Arrays], open_axes: Sequence[Sequence[int]]
    ) -> Callable[..., Arrays]:
        """`function` as a graph, for the suite. Each array's `open_axes` have unknown sizes."""
        raise NotImplementedError(f"The {self.name} adapter has no graphs.")

    def compile(self, function: Callable[..., Arrays]) -> Callable[..., Arrays]:
        """`function` through the framework's compiler, for the suite."""
        raise NotImplementedError(f"The {self.name} adapter has no compiler.")


class _Harness(_ArrayAccess):
    """The devices and global settings with which the suite tests and times kernels."""

    def devices(self) -> Sequence[str]:
        """The kinds of device that this machine has."""
        return ("cpu",)

    def to_device(self, array: Array, device: str) -> Array:
        return array

    def placed_on(self, device: str) -> AbstractContextManager[Any]:
        """A context in which the suite runs a case, if operations do not follow their operands."""
        return nullcontext()

    def synchronize(self, device: str) -> None:
        """Wait for the work queued on this kind of device, and raise any error that it met."""
        return

    def device_name(self, device: str) -> str:
        """The model of this kind of accelerator, for reports."""
        return device

    def device_processes(self, device: str) -> int:
        """How many of the suite's workers can use this kind of accelerator at once.

        Every worker calls this method, so it must not initialise the device.
        """
        return 1

    def peak_memory(self, step: Callable[[], object], device: str) -> int | None:
        """Run `step`, and return the most bytes that it held on an accelerator, if known."""
        step()
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def exact_products(self) -> AbstractContextManager[Any]:
        """A context with TF32 and the like off, in which the suite runs `strict` kernels."""
        return nullcontext()

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Reset the generator for a while, so that the suite can repeat a call with `seed=None`."""
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)

    def engine(self) -> Any:
        """An `opspec.plugin.Engine`. Provides the suite's scenarios."""
        raise NotImplementedError(f"The {self.name} adapter has no training engine.")


class _Bridge(_ArrayAccess):
    """Running NumPy kernels on the framework's memory."""

    def opaque(
        self,
        name: str,
        function: Callable[[Arguments], Arrays],
        results: Callable[[Arguments], Sequence[ArrayInfo]],
    ) -> Callable[[Arguments], Arrays]:
        """Make `function`, which reads its arrays' memory, callable where they are only traced.

        It takes a dict of arrays, Python constants and tuples of both, and returns new arrays.
        `results` gives their shapes and dtypes from the same dict, and reads no array or float.
        Without this method, bridged kernels decline calls in a graph.
        """
        return function

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Tell autograd of writes through `to_numpy`. Provides bridged updates in place."""
        raise NotImplementedError(f"The {self.name} adapter allows no writes through NumPy.")

    def empty(self, like: Array, shape: tuple[int, ...]) -> Array:
        """A new C-contiguous array with the dtype and device of `like`.

        Provides bridged calls without NumPy views, if the `plain_types` have DLPack's C interface.
        """
        raise NotImplementedError(f"The {self.name} adapter cannot allocate a kernel's result.")

    def thread_count(self) -> int | None:
        """How many threads the framework allows one operation on the CPU."""
        return None


class _UserCode(_ArrayAccess):
    """The user's own functions and modules, as `check_against` runs them."""

    def state(self, function: object) -> dict[str, Array]:
        """A module's parameters and then its buffers, by name. A plain function has none."""
        return {}

    def swapping_state(
        self, function: object
    ) -> AbstractContextManager[Callable[[Mapping[str, Array]], None]]:
        """A context that gives a function, which puts other arrays in place of the `state`.

        Gradients must reach those arrays. At the end, the module is as it was.
        """
        return nullcontext(lambda state: None)

    def recorder(self) -> Recorder:
        """Provides references written in this framework."""
        raise NotImplementedError(f"The {self.name} adapter cannot record a reference.")


class Framework(_Operations, _DispatchCaching, _Autograd, _Graphs, _Harness, _Bridge, _UserCode):
    """Adapts one framework. `owns`, `to_numpy` and `from_numpy` are enough to test its kernels.

    Every other method has a default, or raises `NotImplementedError`. The adapter then goes
    without the feature that the method's docstring says it "provides".
    """

    def provides(self, method: str) -> bool:
        """Whether the adapter defines the optional `method`."""
        return getattr(type(self), method) is not getattr(Framework, method)


_INCOMPLETE = (  # An adapter that defines the first needs the second, or else the third follows.
    ("autocast_dtype", "plain_arithmetic", "autocast lowers the float32 steps of references"),
    ("rounds_products", "exact_products", "the suite may run strict kernels in TF32"),
    ("plain_types", "modes", "every repeated call is validated and dispatched again"),
    ("modes", "plain_types", "every repeated call is validated and dispatched again"),
    ("vjp", "stop_gradient", "gradients reach masks and other arguments that have none"),
    ("guarded", "shape", "a graph's unknown sizes cannot be checked"),
    ("trace", "in_graph", "kernels that read memory are not kept out of graphs"),
    ("devices", "to_device", "the suite tests accelerator kernels on CPU arrays"),
    ("devices", "synchronize", "timings and errors are read before queued work has run"),
    ("to_device", "devices", "the suite tests only on the CPU"),
    ("state", "swapping_state", "a module keeps its own parameters when it is judged"),
    ("mark_written", "custom_gradient", "bridged kernels have no gradients"),
)


def gaps(adapter: Framework) -> list[str]:
    """Each interface that `adapter` implements only in part, and what that costs."""

    def defines(name: str) -> bool:
        return bool(adapter.plain_types) if name == "plain_types" else adapter.provides(name)

    return [
        f"defines `{given}` but not `{needed}`, so {cost}."
        for given, needed, cost in _INCOMPLETE
        if defines(given) and not defines(needed)
    ]
