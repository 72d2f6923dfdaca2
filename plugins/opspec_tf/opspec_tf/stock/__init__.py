"""The backend `tf-stock`: TensorFlow and Keras as a user would call them, with nothing repaired.

A binding translates layouts and spellings, and declines only what the stock call cannot express.
"""

from opspec import Kernel
from opspec_tf.stock import attention, layers, training


def kernels() -> list[Kernel]:
    return [*attention.KERNELS, *layers.KERNELS, *training.KERNELS]
