"""A kernel's own `backward`, joined to gradient tapes and graphs."""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow import Tensor

from opspec_tf import private_api

Tensors: TypeAlias = tuple[Tensor, ...]
Forward: TypeAlias = Callable[[Tensors], Tensors]
Backward: TypeAlias = Callable[..., Tensors]


def may_be_differentiated(array: Any) -> bool:
    """Whether a tape or a forward accumulator watches `array`. In a graph, one always may."""
    if not tf.executing_eagerly():
        return True
    # Tapes watch a variable only once it is read.
    return private_api.is_recording() and private_api.is_watched(dense(array))


def dense(array: Any) -> Tensor:
    """The value of a variable or of `IndexedSlices`."""
    return array if array is None or isinstance(array, Tensor) else tf.convert_to_tensor(array)


def apply(forward: Forward, backward: Backward, inputs: Tensors) -> Tensors:
    """Return `forward(inputs)`, with `backward` as its gradient."""
    wanted = [x.dtype.is_floating and may_be_differentiated(x) for x in inputs]
    run = _on_tapes if tf.executing_eagerly() else _in_graph
    return run(forward, backward, inputs, wanted)


def _on_tapes(forward: Forward, backward: Backward, inputs: Tensors, wanted: list[bool]) -> Tensors:
    with private_api.stop_recording():
        outputs = tuple(map(tf.identity, forward(inputs)))

    def gradients(*given: Any) -> Tensors:
        cotangents = tuple(map(dense, given))
        # Forward mode watches the cotangents, and `jacobian` calls this in a graph.
        tensors = [x for x in (*inputs, *cotangents) if x is not None]
        differentiable = any(map(may_be_differentiated, tensors))
        return backward(inputs, outputs, cotangents, wanted, differentiable)

    private_api.record_operation("Opspec", list(outputs), list(inputs), gradients)
    return outputs


def _in_graph(forward: Forward, backward: Backward, inputs: Tensors, wanted: list[bool]) -> Tensors:
    @tf.custom_gradient
    def function(*inputs: Tensor) -> tuple[Tensors, Backward]:
        outputs = forward(inputs)

        def gradients(*cotangents: Any) -> Tensors:
            # `backward` may update a state, as in an fp8 layer, so it waits for earlier writes.
            with tf.control_dependencies(private_api.control_outputs() or []):
                return backward(inputs, outputs, tuple(map(dense, cotangents)), wanted, False)

        return outputs, gradients

    return tuple(function(*inputs))


def recorded(
    function: Callable[..., Tensors], arrays: Tensors, keeps_graph: bool
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """`function(*arrays)`, and a function from its cotangents to the gradients of `arrays`."""
    with tf.GradientTape(persistent=keeps_graph) as tape:
        tape.watch(arrays)
        outputs = function(*arrays)

    def pull(cotangents: Tensors) -> Tensors:
        used = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None]
        if not used:
            return (None,) * len(arrays)
        ys, dys = zip(*used, strict=True)
        return tuple(map(dense, tape.gradient(ys, arrays, dys)))

    return outputs, pull
