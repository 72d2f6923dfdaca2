"""The backend `paddle-stock`: Paddle's operators as a user would call them, with nothing repaired.

A binding translates layouts and spellings, and declines only what Paddle's call cannot express.
"""

from opspec import Kernel
from opspec_paddle.stock import attention, layers, training


def kernels() -> list[Kernel]:
    return [*attention.KERNELS, *layers.KERNELS, *training.KERNELS]
