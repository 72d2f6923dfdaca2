"""Other values for the example's arrays, which keep what looks like structure."""

import math
import zlib
from collections.abc import Iterator

import numpy as np

from opspec_conformance._against.call import is_float, like
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

Range = tuple[float, float]

ANYWHERE = (-math.inf, math.inf)
DRAWS = ("signed", "large", "tiny", "zeros", "huge", "offset", "zero_row", "minute")
NON_FINITE = {"nan": math.nan, "inf": math.inf, "minus_inf": -math.inf}
STRAINS = {"large": 6.0, "huge": 100.0, "offset": 16.0}
"""How many times less accurate a float32 algorithm may be on these draws.

They look for overflow and cancellation. A sum of logarithms, as in a chunked recurrence, is
correct, though its error grows with its terms.
"""

_DEVIATIONS = {"large": 6.0, "huge": 100.0, "tiny": 1e-3, "minute": 1e-7, "offset": 1.0}
_OFFSETS = {"bfloat16": 16.0, "float16": 32.0}  # A deviation of 1 must survive beside them.
_WIDE_OFFSET = 1024.0
_MASKED = -1e4
_FEW_LEVELS, _ENOUGH = 3, 16


def generator(seed: int, *labels: str) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(label.encode()) for label in labels)])


def is_mask(name: str, x: Values) -> bool:
    """Whether a floating-point array holds a few levels, as a mask or a one-hot label does."""
    flat, is_named = x.astype(np.float32).ravel(), "mask" in name.lower()
    if len(np.unique(flat[:_ENOUGH])) > _FEW_LEVELS:
        return False
    levels = np.unique(flat)
    is_likely = is_named or np.isneginf(levels).any() or (x.size >= _ENOUGH and len(levels) > 1)
    return x.size == 0 or bool(is_likely and len(levels) <= _FEW_LEVELS)


def has_many_zeros(x: Values) -> bool:
    return not is_constant(x) and int(np.count_nonzero(x == 0)) > max(x.size / 50, 1)


def can_shuffle(x: Values) -> bool:
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2]
    return _unordered_axis(x) is not None and not (is_square and x.dtype == np.bool_)


def shuffled(x: Values, rng: np.random.Generator) -> Values:
    axis = _unordered_axis(x)
    return x if axis is None else like(x, rng.permutation(x, axis=axis))


def _unordered_axis(x: Values) -> int | None:
    """The first along which it both rises and falls, unlike offsets, positions or padding."""
    steps = (np.diff(x.astype(np.float64), axis=axis) for axis in range(x.ndim))
    return next((axis for axis, d in enumerate(steps) if (d > 0).any() and (d < 0).any()), None)


def is_constant(x: Values) -> bool:
    return x.size > 0 and bool((x == x.flat[0]).all())


def is_structured(name: str, x: Values) -> bool:
    """Whether its values depend on their places, so that it cannot be made larger."""
    if not is_float(x):
        # Repeating distinct indices would leave a scatter's result undefined.
        return (x.ndim > 1 and x.dtype == np.bool_) or _is_distinct(x)
    return is_mask(name, x) or _is_symmetric(x) or float(np.mean(_fixed_places(x))) > 0.25


def _is_distinct(x: Values) -> bool:
    return x.ndim == 1 and len(np.unique(x)) == x.size > 1


def _is_symmetric(x: Values) -> bool:
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
    return is_square and not is_constant(x) and bool((x == x.swapaxes(-1, -2)).all())


def _fixed_places(x: Values) -> Values:
    """Zeros may be a triangle, and very low values a mask."""
    wide = x.astype(np.float64)
    if is_constant(x):
        return ~np.isfinite(wide)
    lowest = min(wide.min(initial=0), _MASKED)
    return (wide == 0) | ~np.isfinite(wide) | ((wide == lowest) & (np.sum(wide == lowest) > 1))


def ranges_to_try(x: Values) -> Iterator[Range]:
    """From the widest to the example's own, for a reference that is not finite everywhere."""
    yield ANYWHERE
    finite = x.astype(np.float64)[~_fixed_places(x)]
    if finite.size:
        low, high = float(finite.min()), float(finite.max())
        if low >= 0 or high <= 0:
            yield (0.0, math.inf) if low >= 0 else (-math.inf, 0.0)
        if low < high:
            yield low, high
        elif low:
            yield min(low / 2, low), max(low / 2, low)


def drawn(x: Values, kind: str, bounds: Range, rng: np.random.Generator) -> Values:
    wide, fixed = x.astype(np.float64), _fixed_places(x)
    if x.size == 1 and np.isfinite(wide).all():  # A scale or a rate, most likely.
        return _within(shaken(x, rng).astype(np.float64), x, bounds, rng)
    own = 0.0 if fixed.all() else math.sqrt(np.mean(np.square(wide[~fixed])))
    values = np.asarray(rng.standard_normal(x.shape) * _DEVIATIONS.get(kind, own or 1.0))
    if kind == "offset":
        signs = np.resize([-1.0, 1.0], (*x.shape[:-1], 1) if x.ndim else ())
        values += signs * _OFFSETS.get(x.dtype.name, _WIDE_OFFSET)
    elif kind == "zeros":
        values[rng.random(x.shape) < 0.25] = 0
    elif kind == "zero_row" and x.ndim > 1:
        values[(-1,) * (x.ndim - 1)] = 0
    result = _within(values, x, bounds, rng)
    if _is_symmetric(x):
        result[...] = np.where(np.tri(x.shape[-1], dtype=bool), result, result.swapaxes(-1, -2))
    return like(x, np.where(fixed, x, result))


def _within(values: Values, x: Values, bounds: Range, rng: np.random.Generator) -> Values:
    low, high = bounds
    if bounds == ANYWHERE:
        return like(x, values)
    if math.isfinite(low) and math.isfinite(high):
        inside = rng.uniform(low, high, x.shape)
    else:
        inside = low + np.abs(values) if math.isfinite(low) else high - np.abs(values)
    stored = np.where((low <= values) & (values <= high), values, inside).astype(x.dtype)
    rounded = stored.astype(np.float64)
    return like(x, np.where((low <= rounded) & (rounded <= high), stored, x))


def shaken(x: Values, rng: np.random.Generator) -> Values:
    """For a constant array, such as a norm's weight. Unless it is zero, its sign is kept."""
    level, noise = float(x.flat[0]), 0.3 * rng.standard_normal(x.shape)
    return like(x, level * np.exp(noise) if level else noise)


def with_non_finite(x: Values, kind: str) -> Values:
    values = x.copy()
    values[tuple(size // 2 for size in x.shape)] = NON_FINITE[kind]
    return like(x, values)


def cotangent(y: Values, rng: np.random.Generator) -> Values:
    """Its mean is not zero, so that a sum of it is not lost in noise."""
    assert y.dtype.name in FLOAT_FORMATS
    return np.asarray(rng.normal(0.25, 1, y.shape)).astype(y.dtype)
