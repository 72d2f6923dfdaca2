"""The adapter through which opspec reaches TensorFlow's tensors."""

import functools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow import Tensor

from opspec import ArrayInfo, Framework
from opspec.plugin import ArrayNamespace, Engine
from opspec_tf import autograd, guards, memory, module_state, primitives, private_api
from opspec_tf.autograd import Backward, Forward, Tensors

_REFUSED = {
    keras.KerasTensor: "Call it in the `call` of a layer, or in a keras.layers.Lambda.",
    tf.SparseTensor: "Convert it with tf.sparse.to_dense.",
    tf.RaggedTensor: "Pad it with its to_tensor method.",
}
_OWNED = (Tensor, tf.Variable, keras.Variable, tf.IndexedSlices, *_REFUSED)
_SEED_BITS = 62


class TensorFlowFramework(Framework):
    name = "tf"
    mixes_devices = True

    from_numpy = staticmethod(memory.from_numpy)
    resolve = staticmethod(autograd.dense)
    shape = staticmethod(primitives.sizes)
    seeded = staticmethod(private_api.seeded)
    guarded = staticmethod(guards.guarded)
    state = staticmethod(module_state.tensors_of)
    swapping_state = staticmethod(module_state.swapping)

    def __init__(self) -> None:
        self._namespace = ArrayNamespace(self, primitives)

    def owns(self, value: object) -> bool:
        return isinstance(value, _OWNED)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return memory.to_numpy(self.resolve(array))

    def describe(self, array: Any) -> ArrayInfo:
        if type(array) in _REFUSED:
            got, remedy = type(array).__name__, _REFUSED[type(array)]
            raise TypeError(f"opspec takes dense tensors and variables, got a {got}. {remedy}")
        shape, dtype = array.shape, _dtype_name(array.dtype)
        if shape.rank is None:
            raise ValueError("opspec needs each tensor's rank. Declare it with tf.ensure_shape.")
        needs_gradient = "float" in dtype and autograd.may_be_differentiated(array)
        return ArrayInfo(tuple(shape), dtype, self._device(array), None, needs_gradient)

    def _device(self, array: Any) -> str:
        """A tensor that a graph has not placed yet will go to an accelerator, if there is one."""
        place = getattr(private_api.underlying(array), "device", None)
        return _device_name(place or "") or self.devices()[-1]

    def peek(self, array: Any) -> NDArray[Any] | None:
        return None if self.in_graph() else super().peek(array)

    def variable(self, array: Tensor) -> tf.Variable:
        with tf.device(array.device):
            return tf.Variable(array)

    def assign(self, target: Any, values: Tensor) -> None:
        """Each replica writes its own copy. `Variable.assign` might add up the replicas' values."""
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        must_run = private_api.control_outputs()
        if not is_replica and must_run is None:
            target.assign(values)
            return
        handle = private_api.underlying(target).handle
        write = tf.raw_ops.AssignVariableOp(resource=handle, value=values)
        if must_run is not None:
            must_run.append(write)

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, (tf.Variable, keras.Variable))

    def identity(self, array: Any) -> int:
        return id(private_api.underlying(array))

    def devices(self) -> Sequence[str]:
        return ("cpu", "gpu") if tf.config.get_visible_devices("GPU") else ("cpu",)

    def to_device(self, array: Tensor, device: str) -> Tensor:
        if self.in_graph() or self._device(array) in (device, f"{device}:0"):
            return array
        with self.placed_on(device):
            return tf.identity(array)

    def placed_on(self, device: str) -> AbstractContextManager[Any]:
        """By default TensorFlow runs an operation on a GPU, even if its operands are on the CPU."""
        kind, _, index = device.partition(":")
        return tf.device(f"/device:{kind.upper()}:{index or '*'}")

    def replica_max(self, array: Tensor, group: Any) -> Tensor:
        if group is not None:
            raise ValueError(f"TensorFlow has no groups of replicas, got group={group!r}. Omit it.")
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return array
        return tf.reduce_max(context.all_gather(array[tf.newaxis], axis=0), axis=0)

    def synchronize(self, device: str) -> None:
        tf.test.experimental.sync_devices()

    def device_name(self, device: str) -> str:
        first = tf.config.get_visible_devices(device.upper())[0]
        return tf.config.experimental.get_device_details(first).get("device_name", device)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)

    def rounds_products(self, device: str) -> str | None:
        if device == "gpu" and tf.config.experimental.tensor_float_32_execution_enabled():
            return "call tf.config.experimental.enable_tensor_float_32_execution(False)"
        return None

    @contextmanager
    def exact_products(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def namespace(self) -> Any:
        return self._namespace

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        if _dtype_name(array.dtype) == dtype:
            return array
        return tf.raw_ops.Cast(x=array, DstT=getattr(tf, dtype, dtype))

    def scan(
        self, step: Callable[..., Tensor], first: Tensor, arrays: Tensors, reverse: bool
    ) -> Tensor:
        loop = primitives.scan if self.in_graph() else super().scan
        return loop(step, first, arrays, reverse)

    def take_rows(self, array: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(array, indices)

    def draw_seed(self, like: Tensor) -> Tensor:
        if self.in_graph():
            return tf.random.uniform((), maxval=2**_SEED_BITS, dtype=tf.int64)
        # Once a seed is set, each eager random operation builds a kernel that is never freed.
        generator = private_api.seeded_generator() or secrets.SystemRandom()
        return tf.constant(generator.getrandbits(_SEED_BITS), tf.int64)

    def vjp(
        self, function: Callable[..., Tensors], arrays: Tensors, cotangents: Tensors
    ) -> tuple[Tensors, Tensors]:
        outputs, pull = autograd.recorded(function, arrays, keeps_graph=False)
        return outputs, pull(cotangents)

    def pullback(
        self, function: Callable[..., Tensors], arrays: Tensors
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        return autograd.recorded(function, arrays, keeps_graph=True)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return tf.stop_gradient(array) if autograd.may_be_differentiated(array) else array

    def custom_gradient(
        self, forward: Forward, backward: Backward, arrays: Tensors, keeps_outputs: bool = True
    ) -> Tensors:
        return autograd.apply(forward, backward, arrays)

    def in_graph(self) -> bool:
        return not tf.executing_eagerly()

    def engine(self) -> Engine:
        from opspec_tf.engine import TensorFlowEngine

        return TensorFlowEngine()

    def trace(
        self, function: Callable[..., Tensors], open_axes: Sequence[Sequence[int]]
    ) -> Callable[..., Tensors]:
        graph = tf.function(function)

        def spec(array: Any, axes: Sequence[int]) -> Any:
            shape = [None if axis in axes else size for axis, size in enumerate(array.shape)]
            return tf.TensorSpec(shape, array.dtype) if isinstance(array, Tensor) else array

        return lambda *arrays: graph.get_concrete_function(*map(spec, arrays, open_axes))(*arrays)

    def compile(self, function: Callable[..., Tensors]) -> Callable[..., Tensors]:
        return tf.function(function, jit_compile=True)

    def thread_count(self) -> int | None:
        return tf.config.threading.get_intra_op_parallelism_threads() or None  # 0 is every core.


@functools.cache
def _dtype_name(dtype: tf.DType | str) -> str:
    return tf.as_dtype(dtype).name


@functools.cache
def _device_name(place: str) -> str | None:
    """Every logical CPU is "cpu"; any other device is like "gpu:1"."""
    spec = tf.DeviceSpec.from_string(place)
    kind = spec.device_type and spec.device_type.lower()
    return kind if kind in (None, "cpu") else f"{kind}:{spec.device_index or 0}"
