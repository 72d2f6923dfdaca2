"""TensorFlow as opspec sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow import Tensor
from tensorflow.python.eager import record

from opspec import ArrayInfo, Framework
from opspec.plugin import ArrayNamespace
from opspec_tf import memory, primitives

Tensors: TypeAlias = tuple[Tensor, ...]

_VARIABLES = (tf.Variable, keras.Variable)


class TensorFlowFramework(Framework):
    name = "tf"

    def __init__(self) -> None:
        self._namespace = ArrayNamespace(self, primitives)

    def owns(self, value: object) -> bool:
        return isinstance(value, (Tensor, tf.IndexedSlices, *_VARIABLES))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return memory.to_numpy(self.resolve(array))

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return memory.from_numpy(array)

    def describe(self, array: Any) -> ArrayInfo:
        shape, dtype = tf.TensorShape(array.shape), tf.as_dtype(array.dtype)
        if shape.rank is None:
            raise ValueError("opspec needs each tensor's rank. Declare it with tf.ensure_shape.")
        is_watched = dtype.is_floating and (
            self.in_graph() or record.should_record_backprop([self.resolve(array)])
        )
        return ArrayInfo(tuple(shape), dtype.name, "cpu", None, is_watched)

    def peek(self, array: Any) -> NDArray[Any] | None:
        return None if self.in_graph() else super().peek(array)

    def resolve(self, array: Any) -> Tensor:
        return array if isinstance(array, Tensor) else tf.convert_to_tensor(array)

    def variable(self, array: Tensor) -> tf.Variable:
        return tf.Variable(array)

    def assign(self, target: Any, values: Tensor) -> None:
        target.assign(values)

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, _VARIABLES)

    def namespace(self) -> Any:
        return self._namespace

    def shape(self, array: Any) -> tuple[Any, ...]:
        known = tuple(array.shape)
        if None not in known:
            return known
        sizes = tf.unstack(tf.shape(array, tf.int64))
        return tuple(sizes[axis] if size is None else size for axis, size in enumerate(known))

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array if array.dtype == dtype else tf.cast(array, dtype)

    def draw_seed(self, like: Tensor) -> Tensor:
        return tf.random.uniform((), maxval=2**62, dtype=tf.int64)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        tf.random.set_seed(seed)
        try:
            yield
        finally:
            tf.random.set_seed(None)

    def vjp(
        self, function: Callable[..., Tensors], arrays: Tensors, cotangents: Tensors
    ) -> tuple[Tensors, Tensors]:
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            outputs = function(*arrays)
        used = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None]
        ys, dys = zip(*used, strict=True)
        gradients = tape.gradient(ys, arrays, dys)
        return outputs, tuple(None if g is None else self.resolve(g) for g in gradients)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return tf.stop_gradient(array)

    def custom_gradient(
        self,
        forward: Callable[[Tensors], Tensors],
        backward: Callable[..., Tensors],
        arrays: Tensors,
    ) -> Tensors:
        wanted = [self.describe(array).needs_gradient for array in arrays]

        @tf.custom_gradient
        def function(*inputs: Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
            outputs = forward(inputs)

            def gradients(*cotangents: Any) -> Tensors:
                dense = tuple(None if dy is None else self.resolve(dy) for dy in cotangents)
                watched = [tensor for tensor in (*inputs, *dense) if tensor is not None]
                again = not self.in_graph() and record.should_record_backprop(watched)
                return backward(inputs, outputs, dense, wanted, again)

            return outputs, gradients

        return tuple(function(*arrays))

    def in_graph(self) -> bool:
        return not tf.executing_eagerly()

    def guarded(
        self, arrays: Mapping[str, Any], checks: Sequence[tuple[Tensor, str]]
    ) -> Mapping[str, Any]:
        with tf.control_dependencies([tf.Assert(holds, [message]) for holds, message in checks]):
            return {p: tf.identity(x) if isinstance(x, Tensor) else x for p, x in arrays.items()}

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
