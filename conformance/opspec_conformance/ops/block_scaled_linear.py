import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.block_scaled_linear import CONTRACT, OPERAND_FORMATS
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _packed, _scalars
from opspec_conformance.ops.linear import weight_as
from opspec_conformance.ops.quantize_blocks import magnitudes

EDGE_VALUES = ("codes", "far", "sparse", "nan")
OPERANDS = ("x", "weight")

FACTORS = {
    **_packed.PRODUCT_SIZES,
    "inner": size(160, 32, 64, 128, 256, alone=(0, 96, 544), longest=2**12, typical=[128]),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "x_format": option(*OPERAND_FORMATS, None),
    "weight_format": option(*OPERAND_FORMATS),
    "weight": option("plain", "transposed"),
    "bias": option(None, "normal", alone=["float32"]),
    "tensor_scale": option(1.0, 0.37, alone=(3, 1e-4)),
    "scale_as": option("array", "number", crossed=()),
}


def _both(format: str, **more: Any) -> Choice:
    return {"x_format": format, "weight_format": format, **more}


EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *(_both(format, values="codes") for format in ("mxfp8_e5m2", "mxfp4")),
    *({name: 0, "bias": "normal"} for name in ("rows", "inner", "columns")),
    _both("nvfp4", inner=48, tensor_scale=0.37, bias="normal"),
    _both("nvfp4", values="nan"),
    _both("block_fp8", inner=130, columns=131, rows=2),
    {"x_format": None, "weight_format": "mxfp4", "weight": "transposed", "rank": 3},
    {"weight_format": "mxfp4", "rank": 1},
]
LARGE: list[Choice] = [
    *(_both(format, values=values) for format in OPERAND_FORMATS for values in EDGE_VALUES),
    *(_both(format, rows=128, inner=128, columns=128) for format in ("mxfp8_e4m3", "nvfp4")),
    _both("block_fp8", rows=3, inner=384, columns=300),
    {"rows": 2, "inner": 8192, "columns": 3, "values": "positive"},
]


def _elements(shape: tuple[int, ...], format: str, kind: str, draw: Draw) -> tuple[Values, float]:
    """Their values, and their usual size."""
    element = OPERAND_FORMATS[format].element
    usual = element.largest / 3
    values = draw.normal(shape, usual, usual / 4)
    if kind == "codes":  # Each row keeps to a few neighbouring codes, so that small ones show.
        listed = magnitudes(element)
        first = draw.rng.integers(-2, len(listed), (*shape[:-1], 1))
        first.flat[:1] = 0
        places = (first + draw.rng.integers(8, size=shape)).clip(0, len(listed) - 1)
        values = np.sign(values) * listed[places]
    # Among terms of both signs, an infinity in place of a NaN scale would give NaN as well.
    return draw.stored(abs(values) if kind in ("positive", "nan") else values, element.dtype), usual


def operand(
    shape: tuple[int, ...], format: str, size: float, kind: str, draw: Draw, tile: bool = False
) -> tuple[Values, Values]:
    """Codes and scales, in blocks along the last axis, that decode to about `size`."""
    element, block, scale = OPERAND_FORMATS[format]
    codes, usual = _elements(shape, format, kind, draw)
    leading = (-(-shape[0] // block),) if tile else shape[:-1]
    scales = size / usual * 2 ** draw.normal((*leading, -(-shape[-1] // block)))
    if kind == "sparse" and not tile:  # Blocks of zeros have the least scale.
        is_zero = draw.placed(draw.chance(scales.shape, 0.3))
        scales = np.where(is_zero, 0.0, scales)
        codes[is_zero.repeat(block, -1)[..., : shape[-1]]] = 0
    if kind == "nan":
        scales = draw.inject(scales, math.nan)
    if scale.dtype == "float8_e8m0fnu":
        exponents = np.rint(np.log2(np.maximum(scales, 2.0**-127)))
        scales = np.where(np.isnan(scales), 255, exponents + 127).astype(np.uint8)
    else:
        scales = draw.stored(scales, scale.dtype)
    return _packed.packed(codes.view(np.uint8)) if element.width == 4 else codes, scales


def build(c: Choice, draw: Draw) -> Arguments:
    kind, x_format, weight_format = c["values"], c["x_format"], c["weight_format"]
    shape = (*_packed.leading_shape(c), c["inner"])
    # Scales far beyond float16's range, whose products are ordinary.
    apart = 2.0**60 if kind == "far" and x_format not in (None, "nvfp4") else 1.0
    if x_format is None:
        x = draw.normal(shape, mean=0.25)
        x, x_scales = draw.stored(abs(x) if kind == "positive" else x), None
    else:
        x, x_scales = operand(shape, x_format, apart, "positive" if kind == "nan" else kind, draw)
    size, tile = max(c["inner"], 1) ** -0.5 / apart, weight_format == "block_fp8"
    stored = operand((c["columns"], c["inner"]), weight_format, size, kind, draw, tile)
    weight, weight_scales = (a.T if c["weight"] == "transposed" else a.T.copy() for a in stored)
    scale = c["tensor_scale"]
    return {
        "x": x,
        "x_scales": x_scales,
        "weight": weight,
        "weight_scales": weight_scales,
        "bias": c["bias"] and weight_as(c["bias"], draw.normal((c["columns"],)), draw),
        "x_format": x_format,
        "weight_format": weight_format,
        "tensor_scale": np.asarray(scale, np.float32)
        if c["scale_as"] == "array" and scale != 1
        else scale,
        "dtype": draw.dtype,
    }


def valid(c: Choice) -> bool:
    """Matrix units take operands with one size of block."""
    block = OPERAND_FORMATS[c["weight_format"]].block
    return (
        1 <= c["rank"] <= 4
        and OPERAND_FORMATS[c["x_format"] or c["weight_format"]].block == block
        and (c["weight_format"] == "block_fp8" or c["inner"] % block == 0)
        and 1e-20 < c["tensor_scale"] < 1e20
    )


# Kernels


def _values(codes: Values, format: str | None) -> Values:
    if format is None or OPERAND_FORMATS[format].element.width == 8:
        return codes
    return _packed.unpacked(codes).view("float4_e2m1fn").astype(np.float32)


def _factors(scales: Values) -> Values:
    return scales.view("float8_e8m0fnu").astype(np.float32) if scales.dtype == np.uint8 else scales


def block_by_block(
    xp: Any,
    x: Values,
    x_scales: Any,
    weight: Values,
    weight_scales: Values,
    bias: Any,
    kept: Callable[[Values], Values] = np.asarray,
    **o: Any,
) -> Values:
    """As matrix units do it: multiply the codes of one block, and then scale their sum."""
    block = OPERAND_FORMATS[o["weight_format"]].block
    x, weight = _values(x, o["x_format"]), _values(weight.T, o["weight_format"]).T
    weight_scales = _factors(weight_scales)
    if o["weight_format"] == "block_fp8":
        weight_scales = weight_scales.repeat(block, 1)[:, : weight.shape[1]]
    total = x[..., :0] @ weight[:0]
    for index, scale in enumerate(weight_scales):
        part = slice(index * block, (index + 1) * block)
        scale = scale if x_scales is None else _factors(x_scales[..., index, None]) * scale
        total = kept(total + (x[..., part] @ weight[part]) * scale)
    return total * np.float32(o["tensor_scale"]) + (0 if bias is None else bias)


def _in_14_bits(total: Values) -> Values:
    return (np.asarray(total, np.float32).view(np.int32) & -(2**10)).view(np.float32)


def _of_nibbles(change: Callable[[Values, int], Values], names: tuple[str, ...]) -> Arguments:
    def changed(a: Arguments) -> Arguments:
        a = dict(a)
        for name in names:
            if a[name].dtype == np.uint8:
                block = OPERAND_FORMATS[a[f"{name}_format"]].block
                a[name] = change(a[name], block) if name == "x" else change(a[name].T, block).T
        return a

    return {"arguments": changed}


def _of_scales(change: Callable[[Values], Values]) -> Callable[[Arguments], Arguments]:
    """`change` sees each operand's scales with the blocks along their last axis."""
    return lambda a: (
        a
        | {
            "x_scales": None if a["x_scales"] is None else change(a["x_scales"]),
            "weight_scales": change(a["weight_scales"].T).T,
        }
    )


def _scaling_bias(a: Arguments) -> Arguments:
    if a["bias"] is None:
        return a
    return a | {"bias": a["bias"].astype(np.float32) * np.float32(a["tensor_scale"])}


FAULTS = [
    *_packed.nibble_faults(partial(_of_nibbles, names=OPERANDS), is_read=True),
    _packed.TENSOR_SCALE_INVERTED,
    Fault(
        "tensor-scale-twice",
        "`tensor_scale` is applied to each operand. It is the product of theirs: apply it once.",
        arguments=lambda a: a | {"tensor_scale": a["tensor_scale"] ** 2},
        is_convention=True,
    ),
    Fault(
        "tensor-scale-on-bias",
        "`tensor_scale` multiplies the bias too. Add the bias after it.",
        arguments=_scaling_bias,
    ),
    Fault(
        "scale-layout:tiled",
        "Scales are read in tiles of 128 by 4, as matrix units take them. They are not tiled.",
        arguments=_of_scales(partial(_packed.tiled, is_read=True)),
        is_convention=True,
    ),
    Fault(
        "scale-layout:transposed",
        "The weight's scales are read as (out, blocks). They are (blocks, out).",
        arguments=lambda a: (
            a | {"weight_scales": (s := a["weight_scales"]).reshape(s.shape[::-1]).T}
        ),
        is_convention=True,
    ),
    Fault(
        "scale-of-first-block",
        "Every block gets the first one's scale. Move on to the next scale with each block.",
        arguments=_of_scales(lambda scales: np.broadcast_to(scales[..., :1], scales.shape)),
    ),
    Fault(
        "scale-exponent-bias",
        "An e8m0 byte b is read as 2**(b - 128), which suits ggml's doubled codes. It is "
        "2**(b - 127).",
        arguments=_of_scales(lambda s: s - ((s > 0) & (s < 255)) if s.dtype == np.uint8 else s),
    ),
    Fault(
        "narrow-accumulator:14-bits",
        "The running sum keeps 14 bits, as in Hopper's fp8 units. Add each block to a float32 sum.",
        forward=partial(block_by_block, kept=_in_14_bits),
        is_convention=True,
    ),
    _scalars.narrowed_as_array("tensor_scale"),
]

CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("block-by-block", forward=block_by_block)]
CASES = Cases(
    FACTORS,
    build,
    cost=_packed.product_cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[
        _both(f, rows=130, inner=2048, columns=576, weight="transposed") for f in OPERAND_FORMATS
    ],
    shrinkable=("rows",),
    open_axes=dict.fromkeys(["x", "x_scales"], slice(-1)),
    narrowing='fixed={"x_format": "mxfp4", "weight_format": "mxfp4"}',
    faults=[
        *faults.general_faults(CONTRACT, ["bias", "tensor_scale"]),
        *faults.REDUCTION_FAULTS,
        *FAULTS,
    ],
)
