"""Every use that this plugin makes of TensorFlow's and Keras's private interfaces."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor
from tensorflow.python.eager import context, record
from tensorflow.python.ops.gradients_util import PossibleTapeGradientTypes

# Under the public `tf.custom_gradient`, tapes keep every intermediate of the forward pass.
stop_recording, record_operation = record.stop_recording, record.record_operation

# No public function says whether a tape or a forward accumulator is on, or what it watches.
is_recording = record.could_possibly_record


def is_watched(tensor: Tensor) -> bool:
    return PossibleTapeGradientTypes([tensor]) > 0


def pass_gradient_on(variable: tf.Variable, source: Tensor) -> None:
    """Have the tapes take `variable` for a copy of `source`. They do not record an assignment."""
    if variable.dtype.is_floating:
        record_operation("Assigned", [variable.handle], [source], lambda gradient: [gradient])


def in_xla() -> bool:
    """Whether XLA will compile the graph being traced. No public function says."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def control_outputs() -> list[tf.Operation] | None:
    """The operations that the graph must run, or `None` if it keeps and orders writes by itself.

    The backward graph of a `tf.function` called under a tape does not, and has no public flag.
    """
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    return None if graph._add_control_dependencies else getattr(graph, "control_outputs", None)


def seeded_generator() -> random.Random | None:
    """The generator that `tf.random.set_seed` made, if a seed is set. It has no public name."""
    return None if context.global_seed() is None else context.context()._rng


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`tf.random.set_seed`, undone on exit. No public function restores the generator."""
    state = vars(context.context())
    before = {name: state.get(name) for name in ("_seed", "_rng")}
    state.update(_seed=seed, _rng=_LazyReset(seed))
    try:
        yield
    finally:
        state.update(before)


class _LazyReset(random.Random):
    """A generator that resets TensorFlow's random kernels only when one of them draws a seed.

    A reset drops every cached kernel, and each then takes 1 ms to build again.
    """

    _has_reset = False

    def randint(self, a: int, b: int) -> int:
        if not self._has_reset:
            context.context().clear_kernel_cache()
            self._has_reset = True
        return super().randint(a, b)


def underlying(array: Any) -> Any:
    """The TensorFlow variable in a Keras one. Under mixed precision, `value` is a cast copy."""
    return array._value if isinstance(array, keras.Variable) else array


def own_attributes(module: Any) -> dict[str, Any]:
    """In the order in which they were set, with the lists in which Keras tracks them last.

    The public `variables` has no paths, and a `tf.Module` sorts it by name.
    """
    attributes = {key: x for key, x in vars(module).items() if not key.startswith("_self_")}
    tracking = ("_trainable_variables", "_non_trainable_variables", "_layers")
    return {key: attributes[key] for key in sorted(attributes, key=tracking.__contains__)}


def keras_mask(x: Any) -> Tensor | None:
    """The mask that Keras attached to `x`. The public way adds parameters to a layer's `call`."""
    mask = getattr(x, "_keras_mask", None)
    return None if mask is None else tf.cast(mask, tf.bool)


class FusedOptimizer(keras.optimizers.Optimizer):
    """An optimiser whose `_fused_step` clips, decays and updates all the variables at once.

    The public `update_step` gets one variable at a time, after Keras has clipped and decayed.
    """

    def _fused_step(self, updates: list[tuple[int, Any, Tensor]], learning_rate: Any) -> None:
        """Apply each (position in `build`, variable, gradient summed over the replicas)."""
        raise NotImplementedError

    def _clip(self, grads: list[Tensor]) -> list[Tensor]:
        return super()._clip_gradients(grads)

    def _key(self, variable: Any) -> Any:
        """A key that is the same for a Keras variable, its TensorFlow one and their replicas."""
        return self._var_key(variable)

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        pass

    def _clip_gradients(self, grads: list[Tensor]) -> list[Tensor]:
        return grads

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        summed = self._all_reduce_sum_gradients(list(zip(grads, variables, strict=True)))
        self._fused_step([(self._get_variable_index(v), v, g) for g, v in summed], learning_rate)
