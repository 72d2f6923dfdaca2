"""Seeded values and codes, for the tests of the quantised operators and the converters."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(high, size=shape).astype(np.uint8)
