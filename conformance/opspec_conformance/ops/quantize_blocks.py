import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec._base.formats import BLOCK_FORMATS, FORMATS, Format
from opspec._base.trees import Arguments
from opspec.ops.quantize_blocks import CONTRACT, ROUNDINGS
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._judge.prepared_case import InputKind, Outputs
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _packed, _scalars

EDGE_VALUES = ("ties", "thresholds", "binades", "tiny", "sparse", "negative", "nan", "inf")

FACTORS = {
    "rank": size(2, 1, 3, 4, longest=0),
    "rows": size(5, 1, 2, 8, 17, alone=(0, 64, 129), longest=2**8),
    "width": size(96, 32, 64, 128, 160, alone=(0, 224, 512, 2880), longest=2**14),
    "values": option("normal", "spread", alone=(*EDGE_VALUES, "zeros")),
    "format": option("mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", "nvfp4"),
    "rounding": option(*ROUNDINGS),
    "tensor_scale": option(None, 0.37, alone=(0.25, 3, 1e-4, 1e20)),
    "scale_as": option("array", "number", needs="tensor_scale"),
}
_MX = [format for format in BLOCK_FORMATS if format != "nvfp4"]
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *({"values": v, "format": f} for v in ("ties", "nan") for f in ("mxfp8_e4m3", "nvfp4")),
    *({"values": "thresholds", "rounding": r, "rows": 17} for r in ROUNDINGS),
    {"values": "ties", "rounding": "down", "rows": 2},
    {"values": "ties", "format": "mxfp8_e5m2", "rounding": "down"},
    {"format": "nvfp4", "tensor_scale": 0.37, "width": 48},
    {"rows": 0},
    {"rank": 3, "layout": "transposed"},
]
LARGE: list[Choice] = [
    *({"values": v, "format": f, "rows": 17} for v in EDGE_VALUES for f in BLOCK_FORMATS),
    *(
        {"values": "thresholds", "format": format, "rounding": rounding, "rows": 17, "width": 160}
        for format in _MX
        for rounding in ROUNDINGS
    ),
    *({"values": v, "format": "nvfp4", "tensor_scale": 0.37} for v in ("ties", "thresholds")),
    *({"rows": 128, "width": 128, "format": format} for format in ("mxfp4", "nvfp4")),
    {"rows": 17, "width": 4096},
]


def magnitudes(element: Format) -> Values:
    """Every finite value from 0 up, in the order of its code."""
    values = np.arange(2 ** (element.width - 1), dtype=np.uint8).view(element.dtype)
    return values.astype(np.float64)[np.isfinite(values.astype(np.float32))]


def _nudged(x: Values, draw: Draw) -> Values:
    """Each element as it is, or one of its two neighbours in the case's dtype."""
    x = draw.stored(x)
    bits = x.view(f"i{x.itemsize}")
    moved = (bits + draw.rng.integers(-1, 2, x.shape) * (x != 0)).astype(bits.dtype)
    return moved.view(x.dtype).astype(np.float64)


def _blocks(c: Choice, draw: Draw, count: int) -> Values:
    element, block, _ = BLOCK_FORMATS[c["format"]]
    is_half, is_mx = draw.dtype == "float16", c["format"] != "nvfp4"
    x, each, rng = draw.normal((count, block), 3), (count, 1), draw.rng
    peak = np.arange(block) == rng.integers(block, size=each)
    top = 2.0 ** math.floor(math.log2(element.largest))
    match c["values"]:
        case "spread":  # Codes of every size, under scales of many.
            return x * 2 ** (
                rng.uniform(-1, 0, x.shape) * element.width**1.5 + rng.uniform(-8, 8, each)
            )
        case "ties":  # The largest element fixes the scale, under every rule but "ceil".
            codes = magnitudes(element)
            x = _nudged(np.sign(x) * rng.choice((codes[1:] + codes[:-1]) / 2, x.shape), draw)
            x = np.where(peak, element.largest, x) * 2.0 ** rng.integers(-4, 1, each)
            return x * (c["tensor_scale"] or 1)
        case "thresholds":  # The largest element is where some rule changes the scale.
            if is_mx:
                powers = rng.integers(-10, 15, each) if is_half else rng.integers(-100, 127, each)
                steps = [1, element.largest / top, 2 - element.roundoff]
                amax = rng.choice(steps, each) * 2.0**powers
            else:
                scales = magnitudes(FORMATS["float8_e4m3fn"])
                amax = rng.choice(scales[1:] + scales[:-1], each) * 3 * (c["tensor_scale"] or 1)
            return _nudged(amax, draw) * np.where(peak, np.sign(x), np.tanh(x / 3) * 0.9)
        case "binades":  # Up to the dtype's largest, which `stored` keeps to.
            return x * 2.0 ** np.linspace(*((14, -14) if is_half else (126, -100)), count)[:, None]
        case "tiny":  # Subnormal elements, and scales at the end of their range.
            return (
                x * 2.0 ** np.linspace(*((-14, -26) if is_half else (-110, -135)), count)[:, None]
            )
        case "sparse":
            return draw.sparse(x) * np.sign(x)
        case "negative":
            return -abs(x)
    return x * (c["values"] != "zeros") * 2.0 ** rng.integers(-2, 3, each)


def build(c: Choice, draw: Draw) -> Arguments:
    shape = (*_packed.leading_shape(c), c["width"])
    x = _blocks(c, draw, math.prod(shape) // BLOCK_FORMATS[c["format"]].block).reshape(shape)
    if c["values"] in ("nan", "inf"):
        x = draw.inject(x, float(c["values"]))
    scale = c["tensor_scale"]
    if scale is not None and c["scale_as"] == "array":
        scale = np.asarray(scale, np.float32)
    options = {name: c[name] for name in ("format", "rounding")}
    return {"x": draw.stored(x), "tensor_scale": scale, **options}


def valid(c: Choice) -> bool:
    is_nvfp4 = c["format"] == "nvfp4"
    return (
        1 <= c["rank"] <= 4
        and c["width"] % BLOCK_FORMATS[c["format"]].block == 0
        and (c["rounding"] == "up" if is_nvfp4 else c["tensor_scale"] is None)
        and (c["tensor_scale"] is None or 1e-30 < c["tensor_scale"] < 1e30)
    )


def choices(a: Arguments, got: Outputs) -> Outputs:
    element, block, _ = BLOCK_FORMATS[a["format"]]
    found = {"scales": got["scales"].reshape(-1, 1).astype(np.float32)}
    if element.width == 8:
        return found | {"codes": got["codes"].reshape(-1, block).astype(np.float32)}
    codes = _packed.unpacked(got["codes"]).reshape(-1, block)
    return found | {"codes": codes, "magnitudes": codes & 7}


# Kernels

Encode = Callable[[Values, Format], Values]
"""From scaled values to the codes' bits."""


def by_cast(scaled: Values, element: Format) -> Values:
    return scaled.clip(element.lowest, element.largest).astype(element.dtype).view(np.uint8)


def by_search(
    scaled: Values, element: Format, ties: str = "even", threshold: float = 0.5
) -> Values:
    """A size goes up from the code below it once it is `threshold` of the way to the next."""
    values, sizes = magnitudes(element), abs(scaled).astype(np.float64)
    below = np.searchsorted(values, sizes, side="right").clip(1, len(values) - 1) - 1
    middle = values[below] + threshold * (values[below + 1] - values[below])
    tie_goes_up = {"even": below % 2 == 1, "away": True, "zero": False}[ties]
    codes = below + ((sizes > middle) | ((sizes == middle) & tie_goes_up))
    return np.asarray(codes + np.signbit(scaled) * 2 ** (element.width - 1), np.uint8)


def _exponents(amax: Values, element: Format, rounding: str) -> Values:
    """From the fields of `amax`."""
    fraction, exponent = np.frexp(amax)
    top_fraction, top_exponent = math.frexp(element.largest)
    bumped = {
        "down": False,
        "up": fraction > top_fraction,
        "even": fraction >= 1 - element.roundoff / 2,
        "ceil": fraction > 0.5,
    }
    return np.where(amax == 0, -127, exponent - top_exponent + bumped[rounding]).clip(-127, 127)


def from_fields(
    xp: Any,
    x: Values,
    *,
    format: str,
    rounding: str,
    tensor_scale: Any,
    encode: Encode = by_cast,
    peak: Callable[[Values], Values] = abs,
    least_divisor: int = -127,
    least_scale: float = 2.0**-6,
    rounds_scale_first: bool = True,
) -> tuple[Values, Values]:
    """As fused kernels do it: exponents are read off, and quotients are by reciprocals."""
    element, block, _ = BLOCK_FORMATS[format]
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    amax = abs(peak(blocks).max(-1, keepdims=True))
    if format == "nvfp4":
        inverse = 1 / x.dtype.type(tensor_scale or 1)
        wanted = (amax * (inverse / 6)).clip(least_scale, 448)
        scales = wanted.astype("float8_e4m3fn").astype(np.float32)
        scaled = blocks * (inverse / (scales if rounds_scale_first else wanted))
    else:
        exponents = _exponents(amax, element, rounding)
        scales = np.where(np.isnan(amax), 255, exponents + 127)
        scaled = np.ldexp(blocks, -np.maximum(exponents, least_divisor))
    codes = encode(scaled, element).reshape(x.shape)
    codes = _packed.packed(codes) if element.width == 4 else codes.view(element.dtype)
    return codes, scales[..., 0]


def _flushing(a: Arguments) -> Arguments:
    return a | {"x": np.where(abs(a["x"].astype(np.float64)) < 2.0**-126, a["x"] * 0, a["x"])}


def _without_negative_zero(scaled: Values, element: Format) -> Values:
    codes = by_cast(scaled, element)
    return codes * (codes != 2 ** (element.width - 1))


def _without_subnormals(scaled: Values, element: Format) -> Values:
    codes = by_cast(scaled, element)
    is_normal = abs(codes.view(element.dtype).astype(np.float32)) >= element.smallest_normal
    return np.where(is_normal, codes, codes & 2 ** (element.width - 1))


def _of_nibbles(change: Callable[[Values, int], Values]) -> Arguments:
    def changed(results: Arguments, a: Arguments) -> Arguments:
        element, block, _ = BLOCK_FORMATS[a["format"]]
        if element.width != 4:
            return results
        return results | {"codes": change(results["codes"].astype(np.uint8), block)}

    return {"results": changed}


def _of_scales(change: Callable[[Values], Values]) -> Callable[[Arguments, Arguments], Arguments]:
    return lambda results, a: results | {"scales": change(results["scales"])}


def _mistaken(name: str, mistake: str, is_convention: bool = False, **how: Any) -> Fault:
    return Fault(name, mistake, forward=partial(from_fields, **how), is_convention=is_convention)


_RULES = {
    "up": "ceil(log2(amax / M))",
    "down": "floor(log2(amax)) - E, the OCP's rule and torchao's default",
    "even": "floor(log2(amax)) - E, of an amax rounded to the element's precision",
    "ceil": "ceil(log2(amax)) - E",
}


def _always_rounding(rounding: str) -> Fault:
    return Fault(
        f"scale-rounding:{rounding}",
        f'The scale\'s exponent is always {_RULES[rounding]}. That is rounding="{rounding}".',
        arguments=lambda a: a | {"rounding": rounding},
        fixed={"rounding": rounding},
        is_convention=True,
    )


FAULTS = [
    *map(_always_rounding, ROUNDINGS),
    *_packed.nibble_faults(_of_nibbles, is_read=False),
    _packed.TENSOR_SCALE_INVERTED,
    _mistaken(
        "code-ties:toward-zero",
        "Ties round towards zero, as in gguf. They must round to the even code.",
        is_convention=True,
        encode=partial(by_search, ties="zero"),
    ),
    _mistaken(
        "code-ties:away",
        "Ties round away from zero. They must round to the even code.",
        is_convention=True,
        encode=partial(by_search, ties="away"),
    ),
    _mistaken(
        "zero-sign-dropped",
        "A negative element that rounds to zero gets the code of +0, as in gguf. Keep its sign.",
        is_convention=True,
        encode=_without_negative_zero,
    ),
    _mistaken(
        "truncation:codes",
        "Codes are truncated. Round to nearest even.",
        encode=partial(by_search, ties="away", threshold=1.0),
    ),
    _mistaken(
        "fp8-overflow-mode",
        "Values beyond the largest fp8 number become NaN or infinity. Clip before casting.",
        encode=lambda scaled, element: scaled.astype(element.dtype).view(np.uint8),
    ),
    _mistaken(
        "code-subnormals-flushed",
        "The element's subnormal values, such as e2m1's 0.5, are flushed to zero.",
        encode=_without_subnormals,
    ),
    _mistaken(
        "amax-signed",
        "A block's scale comes from max(x). It must come from max(abs(x)).",
        peak=lambda blocks: blocks,
    ),
    _mistaken(
        "smallest-scale-wrong",
        "Under the scale 2**-127, elements are divided by 2**-126. Multiply them by 2**127.",
        least_divisor=-126,
    ),
    _mistaken(
        "scale-unrounded",
        "Elements are divided by a scale that is not yet e4m3. Divide by the one that is stored.",
        rounds_scale_first=False,
    ),
    Fault(
        "scale-layout:tiled",
        "Scales are in tiles of 128 by 4, as matrix units read them. They must be row-major.",
        results=_of_scales(partial(_packed.tiled, is_read=False)),
        is_convention=True,
    ),
    Fault(
        "scale-layout:transposed",
        "Scales are written column by column. They must be row-major.",
        results=_of_scales(lambda scales: scales.T.reshape(scales.shape)),
        is_convention=True,
    ),
    _scalars.narrowed_as_array("tensor_scale"),
]


def _tiny_blocks(inputs: Inputs) -> Outputs:
    x, (element, block, _) = inputs.arguments["x"], BLOCK_FORMATS[inputs.arguments["format"]]
    blocks = abs(x.astype(np.float64)).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    amax = blocks.max(-1)
    is_tiny = (amax > 0) & (amax < 2.0**-126 * element.largest)
    return {"codes": is_tiny.repeat(block * element.width // 8, -1), "scales": is_tiny}


INPUT_KINDS = [
    InputKind(
        "tiny-blocks",
        "A block so small that its scale may be 2**-127, which is subnormal in float32.",
        occurs=lambda inputs: bool(_tiny_blocks(inputs)["scales"].any()),
        decides=_tiny_blocks,
    )
]
CORRECT = [
    TestKernel("high-logarithm", xp={"log": lambda xp, x: xp.log(x) + 0.3}),
    TestKernel("low-logarithm", xp={"log": lambda xp, x: xp.log(x) - 0.3}),
    TestKernel("from-fields", forward=from_fields),
    TestKernel(
        "flushing-search",
        forward=partial(from_fields, encode=by_search, least_scale=0.0),
        arguments=_flushing,
    ),
]
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: math.prod(_packed.leading_shape(c)) * c["width"],
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[{"rows": 256, "width": 7168, "format": format} for format in BLOCK_FORMATS],
    shrinkable=("rows",),
    choices=choices,
    narrowing='fixed={"format": "mxfp4"}',
    faults=[
        *faults.without(faults.general_faults(CONTRACT, ["tensor_scale"]), "truncation"),
        *FAULTS,
    ],
)
