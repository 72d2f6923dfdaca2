"""Number formats and precision classes, as data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

Values: TypeAlias = NDArray[Any]

TESTED_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Format:
    bits: int
    """The significand's bits, including the hidden one."""
    tiny: float
    """The absolute error near zero: half a subnormal, or a normal where hardware may flush."""
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits

    def nearest(self, values: Values, grid: float = 1.0) -> Values:
        """Round to this format, stretched by `grid`, with no overflow."""
        scaled = values * grid
        step = np.maximum(np.ldexp(1.0, np.frexp(scaled)[1] - self.bits), 2 * self.tiny * grid)
        return np.rint(scaled / step) * step / grid


FORMATS = {
    "float64": Format(53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": Format(24, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "bfloat16": Format(8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float16": Format(11, 2.0**-25, 65504.0),
}


@dataclass(frozen=True)
class PrecisionClass:
    """The roundings that a kernel of this class may make."""

    name: str
    operand_bits: int
    """How many significand bits of a float32 operand a matrix product keeps."""
    accumulator_bits: int
    fp8_accumulator_bits: int
    stores_anywhere: bool
    """Whether any intermediate may be rounded to the storage dtype, or only those marked."""


STRICT = PrecisionClass("strict", 24, 24, 24, stores_anywhere=False)
RELAXED = PrecisionClass("relaxed", 11, 24, 14, stores_anywhere=True)
PRECISIONS = {precision.name: precision for precision in (STRICT, RELAXED)}
