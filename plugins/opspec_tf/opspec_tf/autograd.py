"""A kernel's own `backward`, joined to gradient tapes and graphs.

TensorFlow has no public way to ask whether a tensor is watched, so this uses its `record` module.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow import Tensor
from tensorflow.python.eager import record
from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes

from opspec_tf.variables import after_writes

Tensors: TypeAlias = tuple[Tensor, ...]
Forward: TypeAlias = Callable[[Tensors], Tensors]
Backward: TypeAlias = Callable[..., Tensors]


def may_be_differentiated(array: Any) -> bool:
    """Whether a tape or a forward accumulator watches it, or a graph may yet be differentiated."""
    if not tf.executing_eagerly():
        return True
    if not record.could_possibly_record():
        return False
    return PossibleTapeGradientTypes([dense(array)]) > 0  # Tapes watch a variable once it is read.


def dense(array: Any) -> Tensor:
    """The value of a variable or of `IndexedSlices`."""
    return array if array is None or isinstance(array, Tensor) else tf.convert_to_tensor(array)


def apply(forward: Forward, backward: Backward, inputs: Tensors) -> Tensors:
    wanted = [x.dtype.is_floating and may_be_differentiated(x) for x in inputs]
    run = _on_tapes if tf.executing_eagerly() else _in_graph
    return run(forward, backward, inputs, wanted)


def _on_tapes(
    forward: Forward, backward: Backward, inputs: Tensors, wanted: Sequence[bool]
) -> Tensors:
    # Under `tf.custom_gradient`, the tapes would also keep all that `forward` computes on the way.
    with record.stop_recording():
        outputs = tuple(map(tf.identity, forward(inputs)))

    def gradients(*given: Any) -> Tensors:
        cotangents = tuple(map(dense, given))
        # Forward mode watches the cotangents, and `jacobian` calls this in a graph.
        again = any(may_be_differentiated(x) for x in (*inputs, *cotangents) if x is not None)
        return backward(inputs, outputs, cotangents, wanted, again)

    record.record_operation("Opspec", list(outputs), list(inputs), gradients)
    return outputs


def _in_graph(
    forward: Forward, backward: Backward, inputs: Tensors, wanted: Sequence[bool]
) -> Tensors:
    @tf.custom_gradient
    def function(*inputs: Tensor) -> tuple[Tensors, Backward]:
        outputs = forward(inputs)

        def gradients(*cotangents: Any) -> Tensors:
            with after_writes():  # It may update a state, as fp8 layers do.
                return backward(inputs, outputs, tuple(map(dense, cotangents)), wanted, False)

        return outputs, gradients

    return tuple(function(*inputs))


def vjp(
    function: Callable[..., Tensors], arrays: Tensors, cotangents: Tensors
) -> tuple[Tensors, Tensors]:
    with tf.GradientTape() as tape:
        tape.watch(arrays)
        outputs = function(*arrays)
    used = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None]
    if not used:
        return outputs, (None,) * len(arrays)
    ys, dys = zip(*used, strict=True)
    return outputs, tuple(map(dense, tape.gradient(ys, arrays, dys)))
