"""Checks on sizes that a graph learns only when it runs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor


def guarded(arrays: Mapping[str, Any], checks: Sequence[tuple[Tensor, str]]) -> Mapping[str, Any]:
    tensors = {path: x for path, x in arrays.items() if isinstance(x, Tensor)}
    shapes = {
        path: tf.shape(x, tf.int64) for path, x in tensors.items() if not x.shape.is_fully_defined()
    }
    details = [item for path, shape in shapes.items() for item in (f"{path} has shape", shape)]
    passed: list[Any] = []
    for holds, message in checks:
        # Chained, so that the first check to fail is the one that fails in an eager call.
        with tf.control_dependencies(passed):
            asserted = tf.raw_ops.Assert(condition=holds, data=[message, *details], summarize=8)
        with tf.control_dependencies([asserted]):
            passed = [_xla_assert(holds, message, shapes)]
    with tf.control_dependencies(passed):
        return {**arrays, **{path: tf.identity(x) for path, x in tensors.items()}}


def _xla_assert(holds: Tensor, message: str, shapes: Mapping[str, Tensor]) -> Tensor:
    """An assertion that XLA keeps: a reshape that is invalid unless `holds`, named as `message`.

    XLA's error quotes the name and the shape. Any graph may be saved now and compiled later.
    """
    sizes = tf.concat([part for shape in shapes.values() for part in ([0], shape)], 0)
    target = tf.concat([sizes, [0, 1]], 0) * tf.cast(~holds, tf.int64)
    words = f"{message} The shapes of {' and '.join(shapes)} follow between zeros"
    name = re.sub(r"[^\w.]+", "_", words.replace("?", "N"), flags=re.ASCII)
    probe = tf.raw_ops.Reshape(tensor=tf.zeros(0), shape=target, name=name)
    return tf.ensure_shape(probe, [0] * target.shape[0])
