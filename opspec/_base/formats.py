"""The formats in which numbers are stored. NumPy's arrays of them are those of `ml_dtypes`.

The figures are written out because a compiler must see constants, and `ml_dtypes` is slow to load.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Format:
    """The range and precision of one dtype."""

    dtype: str
    width: int
    """The bits that an element needs. Two of width 4 share a byte, the first in its low half."""
    bits: int
    """The significand's bits, including the hidden one. An integer has 0."""
    lowest: float
    largest: float
    smallest_normal: float = 1.0

    @property
    def is_integer(self) -> bool:
        return self.bits == 0

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal number."""
        return 2.0**-self.bits

    @property
    def tiny(self) -> float:
        """The absolute error near zero: half a subnormal, or a normal where hardware may flush."""
        may_flush = self.smallest_normal <= 2.0**-126
        return self.smallest_normal * (1 if may_flush else self.roundoff)

    def nearest(self, values: NDArray[Any], grid: float = 1.0) -> NDArray[Any]:
        """Round floats to this format, stretched by `grid`, with no overflow."""
        scaled = values * grid
        step = np.maximum(np.ldexp(1.0, np.frexp(scaled)[1] - self.bits), 2 * self.tiny * grid)
        return np.rint(scaled / step) * step / grid


def _float(dtype: str, width: int, bits: int, largest: float, least_exponent: int) -> Format:
    return Format(dtype, width, bits, -largest, largest, 2.0**least_exponent)


FORMATS = {
    format.dtype: format
    for format in (
        _float("float64", 64, 53, (2 - 2.0**-52) * 2.0**1023, -1022),
        _float("float32", 32, 24, (2 - 2.0**-23) * 2.0**127, -126),
        _float("bfloat16", 16, 8, (2 - 2.0**-7) * 2.0**127, -126),
        _float("float16", 16, 11, 65504.0, -14),
        _float("float8_e4m3fn", 8, 4, 448.0, -6),
        _float("float8_e5m2", 8, 3, 57344.0, -14),
        _float("float4_e2m1fn", 4, 2, 6.0, 0),
        Format("float8_e8m0fnu", 8, 1, 2.0**-127, 2.0**127, 2.0**-127),
        Format("int8", 8, 0, -128, 127),
        Format("uint8", 8, 0, 0, 255),
        Format("int4", 4, 0, -8, 7),
        Format("uint4", 4, 0, 0, 15),
    )
}

FLOAT_DTYPES = tuple(dtype for dtype, format in FORMATS.items() if format.width > 8)
"""Those that frameworks compute in."""
HALF_DTYPES = tuple(dtype for dtype in FLOAT_DTYPES if FORMATS[dtype].width == 16)
NARROW_DTYPES = tuple(dtype for dtype in FORMATS if dtype not in FLOAT_DTYPES)
"""Those that only hold quantised values."""
ALL_FLOAT_DTYPES = tuple(dtype for dtype, format in FORMATS.items() if not format.is_integer)

FP8_FORMATS = {"e4m3": FORMATS["float8_e4m3fn"], "e5m2": FORMATS["float8_e5m2"]}
"""By the names that the option `format` has for them."""


class BlockFormat(NamedTuple):
    """Each `block` neighbouring elements share a scale."""

    element: Format
    block: int
    scale: Format


BLOCK_FORMATS = {
    "mxfp8_e4m3": BlockFormat(FORMATS["float8_e4m3fn"], 32, FORMATS["float8_e8m0fnu"]),
    "mxfp8_e5m2": BlockFormat(FORMATS["float8_e5m2"], 32, FORMATS["float8_e8m0fnu"]),
    "mxfp4": BlockFormat(FORMATS["float4_e2m1fn"], 32, FORMATS["float8_e8m0fnu"]),
    "nvfp4": BlockFormat(FORMATS["float4_e2m1fn"], 16, FORMATS["float8_e4m3fn"]),
}


def wide_dtype(dtype: str) -> str:
    """The dtype in which data stored as `dtype` is computed."""
    return "float32" if dtype in HALF_DTYPES else dtype


def computing_dtype(dtype: str) -> str:
    """The dtype of every float in a reference, for a call of `dtype`."""
    return "float64" if dtype == "float64" else "float32"
