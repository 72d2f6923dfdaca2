"""The table of formats, against `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

from opspec._base.formats import ALL_FLOAT_DTYPES, FORMATS


@pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
def test_the_figures(format):
    info = (ml_dtypes.iinfo if format.is_integer else ml_dtypes.finfo)(format.dtype)
    assert (format.width, format.lowest, format.largest) == (info.bits, info.min, info.max)
    if not format.is_integer:
        assert (format.bits, format.smallest_normal) == (info.nmant + 1, info.smallest_normal)


@pytest.mark.parametrize("dtype", sorted({*ALL_FLOAT_DTYPES} - {"float64", "float8_e8m0fnu"}))
def test_rounding_to_nearest_even(dtype):
    format, rng = FORMATS[dtype], np.random.default_rng(0)
    fractions = rng.integers(-(2**12), 2**12, 20_000) / 2**12  # Many are ties.
    values = fractions * 2.0 ** rng.integers(-20, 16, fractions.size)
    values = values.clip(format.lowest, format.largest)
    np.testing.assert_array_equal(format.nearest(values), values.astype(dtype).astype(float))
