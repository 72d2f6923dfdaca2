import tensorflow as tf
from tensorflow import Tensor

from opspec_tf.native import as_dtype, native_kernel, widened


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return as_dtype(tf.nn.silu(widened(gate)) * widened(up), gate.dtype)


KERNELS = [native_kernel("swiglu", swiglu)]
