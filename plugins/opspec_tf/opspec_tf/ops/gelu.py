import math

import tensorflow as tf
from tensorflow import Tensor

from opspec_tf.native import as_dtype, native_kernel, number, widened

# (1 + tanh(u)) / 2 is sigmoid(2 * u), and 2 * u is x * (_LINEAR + _CUBIC * x**2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 10.0


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    wide = widened(x)
    return as_dtype(wide * _gate(wide, approximate), x.dtype)


def backward(dy: Tensor, y: Tensor, x: Tensor, *, approximate: bool) -> dict[str, Tensor]:
    """Autograd would multiply zero by a power of `x` that overflows."""
    wide = widened(x)
    gate = _gate(wide, approximate)  # A graph reuses the forward pass's gate.
    if approximate:
        slope = _square(wide) * number(3 * _CUBIC, wide) + number(_LINEAR, wide)
        bend = tf.raw_ops.SigmoidGrad(y=gate, dy=wide) * slope
    else:
        density = tf.exp(tf.square(wide) * number(-0.5, wide))
        bend = density * wide * number((2 * math.pi) ** -0.5, wide)
    return {"x": as_dtype((bend + gate) * widened(dy), x.dtype)}


def _gate(x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        return tf.sigmoid((_square(x) * number(_CUBIC, x) + number(_LINEAR, x)) * x)
    return tf.math.erfc(x * number(-math.sqrt(0.5), x)) * number(0.5, x)


def _square(x: Tensor) -> Tensor:
    return tf.minimum(tf.square(x), number(_SATURATED**2, x))


KERNELS = [native_kernel("gelu", gelu, backward=backward)]
