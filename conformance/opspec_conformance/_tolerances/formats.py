"""The formats that kernels compute in, and the precision classes, as data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy names such as "bfloat16".
from numpy.typing import NDArray

from opspec._base.formats import FLOAT_DTYPES, FORMATS

Values: TypeAlias = NDArray[Any]

TESTED_DTYPES = ("float32", "bfloat16", "float16")


FLOAT_FORMATS = {dtype: FORMATS[dtype] for dtype in FLOAT_DTYPES}
"""Those whose results have a tolerance, and that intermediates may be stored in."""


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
