"""Seeds from the generator that `tf.random.set_seed` sets, whose state has no public name."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from tensorflow.python.eager import context

_BITS = 62


def draw() -> tf.Tensor:
    if not tf.executing_eagerly():
        return tf.random.uniform((), maxval=2**_BITS, dtype=tf.int64)
    # Once a seed is set, each eager random operation builds a kernel, and keeps it for good.
    is_set = context.global_seed() is not None
    bits = context.context()._rng.getrandbits(_BITS) if is_set else secrets.randbits(_BITS)
    return tf.constant(bits, tf.int64)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    state = vars(context.context())
    before = {name: state.get(name) for name in ("_seed", "_rng")}
    state.update(_seed=seed, _rng=_Restarting(seed))
    try:
        yield
    finally:
        state.update(before)


class _Restarting(random.Random):
    """Restarts TensorFlow's random kernels when the first of them asks for its seed.

    `set_seed` does so at once. That drops every kernel, and each then takes 1 ms to build again.
    """

    _has_restarted = False

    def randint(self, a: int, b: int) -> int:
        if not self._has_restarted:
            context.context().clear_kernel_cache()
            self._has_restarted = True
        return super().randint(a, b)
