"""TensorFlow's and Keras's variables, alone or mirrored."""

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
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        tf.raw_ops.AssignVariableOp(resource=underlying(variable).handle, value=values)
    else:
        variable.assign(values)


def replica_max(values: tf.Tensor, group: Any) -> tf.Tensor:
    if group is not None:
        raise ValueError(f"TensorFlow has no groups of replicas, got group={group!r}. Omit it.")
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return values
    return tf.reduce_max(context.all_gather(values[tf.newaxis], axis=0), axis=0)
