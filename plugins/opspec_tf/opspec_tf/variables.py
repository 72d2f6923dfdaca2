"""TensorFlow's and Keras's variables, alone or mirrored."""

from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf


def is_variable(array: Any) -> bool:
    return isinstance(array, (tf.Variable, keras.Variable))


def underlying(array: Any) -> Any:
    """The TensorFlow variable in a Keras one. `value` would cast it, in a mixed-precision layer."""
    return array._value if isinstance(array, keras.Variable) else array


def assign(variable: Any, values: tf.Tensor) -> None:
    """Each replica writes to its own copy. `Variable.assign` might add up the replicas' values."""
    is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    kept = _kept_writes()
    if not is_replica and kept is None:
        variable.assign(values)
        return
    write = tf.raw_ops.AssignVariableOp(resource=underlying(variable).handle, value=values)
    if kept is not None:
        kept.append(write)


def after_writes() -> AbstractContextManager[Any]:
    """A context whose operations wait for what `assign` has put in this graph so far."""
    return tf.control_dependencies(_kept_writes() or [])


def _kept_writes() -> list[tf.Operation] | None:
    """The operations that must run, if this graph neither keeps nor orders writes by itself.

    Such is the backward graph of a `tf.function` that is called under a tape.
    """
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    return None if graph._add_control_dependencies else getattr(graph, "control_outputs", None)


def replica_max(values: tf.Tensor, group: Any) -> tf.Tensor:
    if group is not None:
        raise ValueError(f"TensorFlow has no groups of replicas, got group={group!r}. Omit it.")
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return values
    return tf.reduce_max(context.all_gather(values[tf.newaxis], axis=0), axis=0)
