"""Whether a weight is read so seldom that no cache would still hold it the next time.

A model that generates reads each weight once a token. Kept out of the caches, the weights leave the
model's own code and objects there, which are most of a small model's time.
"""

import numpy as np

from opspec_cpu.arrays import data_address
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.memory import exchange, fetch_and_add

_LAST_CACHE = 32 << 20  # Bytes. The most that a core shares, on all but a few processors.
_SLOTS = 1021  # A prime, since weights are aligned. Two that share a slot lose only some speed.

# The bytes streamed so far, and then for each slot what that count was at its last read.
_history = np.zeros(1 + _SLOTS, np.int64)
HISTORY = data_address(_history)


@inline
def is_seldom_read(history: int, address: int, size: int) -> bool:
    """Note a read of `size` bytes from `address` on."""
    now = fetch_and_add(history, size)
    return now - exchange(history + 8 * (1 + address % _SLOTS), now) > _LAST_CACHE
