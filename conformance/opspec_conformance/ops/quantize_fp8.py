import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._base.formats import FP8_FORMATS
from opspec._base.trees import Arguments
from opspec.ops.quantize_fp8 import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _rows, _scalars

EDGE_VALUES = ("codes", "ties", "beyond", "inf", "nan", "zeros", "subnormal", "negative", "last")

FACTORS = {
    **_rows.ELEMENTWISE,
    "values": option("normal", "spread", alone=(*EDGE_VALUES, "binades")),
    "scale": option(1.0, 37.3, 0.25, alone=(3, 1 / 3, 1e-30, 1e36)),
    "scale_as": option("array", "number"),
    "format": option("e4m3", "e5m2"),
}
EDGES: list[Choice] = [
    *_rows.EDGES,
    *({"values": v, "format": f, "width": 160} for v in EDGE_VALUES for f in FP8_FORMATS),
    *({"values": "ties", "format": f, "width": 160, "scale": 37.3} for f in FP8_FORMATS),
    {"values": "nan", "rank": 1, "width": 3},
    {"values": "nan", "width": 1025},
    {"rank": 0},
]


def magnitudes(format: str) -> Values:
    """Every finite value from 0 up, in the order of its code."""
    values = np.arange(128, dtype=np.uint8).view(FP8_FORMATS[format].dtype).astype(np.float64)
    return values[np.isfinite(values)]


def ties(format: str, dtype: str) -> Values:
    """Each midpoint between two codes, and its two neighbours in `dtype`."""
    codes = magnitudes(format)
    middles = ((codes[1:] + codes[:-1]) / 2).astype(dtype)
    beside = [np.nextafter(middles, np.asarray(end, dtype)) for end in (0, math.inf)]
    return np.concatenate([middles, *beside]).astype(np.float64)


def build(c: Choice, draw: Draw) -> Arguments:
    shape, largest = _rows.shape(c), FP8_FORMATS[c["format"]].largest
    x = draw.normal(shape, 3)
    match c["values"]:
        case "spread":
            x = np.sign(x) * 2 ** draw.rng.uniform(-18, 17, shape)
        case "binades":  # Each of float32's, the subnormal ones too, in both signs.
            powers = np.ldexp([[1.0], [-1.0]], np.arange(-149, 128)).T
            x = np.resize(powers, shape) * draw.rng.uniform(1, 2, shape)
        case "codes" | "ties" as kind:
            listed = magnitudes(c["format"]) if kind == "codes" else ties(c["format"], draw.dtype)
            x = np.resize(np.concatenate([listed, -listed]), shape) / c["scale"]
        case "beyond":
            x = np.sign(x) * np.resize(
                np.r_[np.linspace(1, 1.15, 85), 2, 1e3, 1e30] * largest, shape
            )
        case "inf":
            x = draw.inject(draw.inject(x, math.inf), -math.inf)
        case "nan":
            x = draw.inject(x, math.nan)
        case "zeros":
            x = x * 0
        case "subnormal":
            x = x * magnitudes(c["format"])[1]
        case "negative":
            x = -abs(x)
        case "last":
            x.flat[-1:] = -40
    scale = np.asarray(c["scale"], np.float32) if c["scale_as"] == "array" else c["scale"]
    return {"x": draw.stored(_decided(x, c["scale"])), "scale": scale, "format": c["format"]}


def _decided(x: Values, scale: float) -> Values:
    """`x` with zeros for float32's subnormal numbers, if flushing those would change a result."""
    is_subnormal = abs(x) < 2.0**-126
    matter = is_subnormal.all() or scale * 2.0**-126 >= 2.0**-17  # Half of e5m2's smallest.
    return np.where(is_subnormal, np.copysign(0, x), x) if matter else x


def casting(cast: Callable[[Any, Values, str], Values]) -> dict[str, Any]:
    """An `xp.fp8` that casts the product in its own way."""
    return {"fp8": lambda xp, x, scale, format: cast(xp, np.asarray(x * scale, np.float32), format)}


def by_search(xp: Any, z: Values, format: str, ties_up: bool = False) -> Values:
    """Find the nearest code in the list of all."""
    codes, size = magnitudes(format), abs(z).astype(np.float64)
    above = np.searchsorted(codes, size).clip(1, len(codes) - 1)
    middle = (codes[above] + codes[above - 1]) / 2
    goes_up = (size > middle) | ((size == middle) & ((above % 2 == 0) | ties_up))
    return np.where(np.isnan(z), z, np.copysign(codes[above - 1 + goes_up], z)).astype(np.float32)


def native_cast(xp: Any, z: Values, format: str) -> Values:
    return z.astype(FP8_FORMATS[format].dtype).astype(np.float32)


def toward_zero(xp: Any, z: Values, format: str) -> Values:
    codes = magnitudes(format)
    below = codes[np.searchsorted(codes, abs(z), side="right") - 1]
    return np.where(np.isnan(z), z, np.copysign(below, z)).astype(np.float32)


def flushed(xp: Any, z: Values, format: str) -> Values:
    y = xp.fp8(z, 1, format)
    return y * (abs(y) >= FP8_FORMATS[format].smallest_normal)


def amax_as(amax: Callable[[Arguments], Values]) -> Any:
    return lambda results, a: results | {"amax": np.asarray(amax(a), np.float32)}


CAST_FAULTS = (
    Fault(
        "fp8-overflow-mode",
        "Values beyond the largest fp8 number become NaN or infinity. Clip before casting.",
        xp=casting(native_cast),
        is_convention=True,
    ),
    Fault(
        "fp8-overflow-mode:240",
        "e4m3 saturates at 240, as its IEEE-like variant does. float8_e4m3fn reaches 448.",
        xp=casting(lambda xp, z, f: xp.fp8(z.clip(-240, 240) if f == "e4m3" else z, 1, f)),
    ),
    Fault(
        "truncation:fp8",
        "The cast to fp8 truncates. Round to nearest even.",
        xp=casting(toward_zero),
    ),
    Fault(
        "fp8-ties-away",
        "Ties round away from zero. They must round to the even code.",
        xp=casting(lambda xp, z, f: by_search(xp, z, f, ties_up=True)),
    ),
    Fault(
        "fp8-subnormals-flushed",
        "fp8's subnormal numbers are flushed to zero.",
        xp=casting(flushed),
    ),
    Fault(
        "fp8-double-rounding",
        "x * scale is rounded to 16 bits before the cast. Take the product in float32.",
        xp=casting(lambda xp, z, f: xp.fp8(xp.narrow(z), 1, f)),
    ),
)

CORRECT = [ROUNDS_EVERY_STORE, TestKernel("by-search", xp=casting(by_search))]
CASES = Cases(
    FACTORS,
    build,
    cost=_rows.cost,
    valid=lambda c: _rows.valid(c, 0) and c["scale"] > 0,
    edges=EDGES,
    large=[{"values": "binades", "format": format, "width": 333} for format in FP8_FORMATS],
    full=_rows.FULL,
    shrinkable=("rows",),
    is_exact=True,
    faults=[
        *faults.without(faults.general_faults(CONTRACT), "truncation"),
        *CAST_FAULTS,
        Fault(
            "fp8-scale-inverted",
            "x is divided by the scale. It must be multiplied.",
            arguments=lambda a: a | {"scale": 1 / np.float32(a["scale"])},
        ),
        Fault(
            "nan-swallowed:saturated",
            "The clamp turns NaN into a finite code. Keep NaN.",
            xp=casting(lambda xp, z, f: xp.fp8(np.fmin(z, np.float32("inf")), 1, f)),
        ),
        Fault(
            "nan-swallowed:amax",
            "The amax skips NaN. It must be NaN if any element is.",
            results=amax_as(lambda a: np.fmax.reduce(abs(a["x"]), axis=None, initial=0)),
            is_convention=True,
        ),
        Fault(
            "amax-scaled",
            "The amax is taken after scaling. Take it from x itself.",
            results=amax_as(lambda a: abs(a["x"] * a["scale"]).max(initial=0)),
        ),
        Fault(
            "amax-signed",
            "The amax is max(x). It is max(abs(x)).",
            results=amax_as(lambda a: a["x"].max(initial=0)),
        ),
        Fault(
            "option-dropped:format",
            "`format` is ignored: the values are rounded and clipped as for e4m3.",
            xp=casting(lambda xp, z, _: xp.fp8(z, 1, "e4m3")),
        ),
        _scalars.narrowed_as_array("scale"),
    ],
)
