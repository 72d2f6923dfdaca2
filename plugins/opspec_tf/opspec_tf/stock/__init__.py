"""The backend `tf-stock`: TensorFlow and Keras as a user would call them, with nothing repaired.

A binding translates layouts and spellings, and declines only what their call cannot express.
"""

from opspec import Kernel
from opspec_tf.stock import attention, layers, losses, training


def kernels() -> list[Kernel]:
    return [kernel for module in (attention, layers, losses, training) for kernel in module.KERNELS]
