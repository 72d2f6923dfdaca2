import math
from typing import Literal, TypeAlias

from opspec._base.formats import BLOCK_FORMATS, FORMATS, Format
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import _packed

BlockFormatName: TypeAlias = Literal["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "nvfp4"]
ScaleRounding: TypeAlias = Literal["up", "down", "even", "ceil"]

ROUNDINGS = ("up", "down", "even", "ceil")
_SMALLEST_NORMAL = FORMATS["float32"].smallest_normal
_E4M3 = FORMATS["float8_e4m3fn"]


def quantize_blocks(
    xp: Namespace,
    x: Array,
    *,
    format: BlockFormatName,
    rounding: ScaleRounding = "up",
    tensor_scale: float | Array | None = None,
) -> tuple[Array, Array]:
    """Quantise to MXFP8, MXFP4 or NVFP4, with a scale for each block of the last axis.

        codes = x / scale, clipped to the element's largest value M and rounded to nearest even

        format        block  element  M      codes                     scales
        "mxfp8_e4m3"  32     e4m3     448    float8_e4m3fn (..., n)    uint8 (..., n / 32)
        "mxfp8_e5m2"  32     e5m2     57344  float8_e5m2 (..., n)      uint8 (..., n / 32)
        "mxfp4"       32     e2m1     6      uint8 (..., n / 2)        uint8 (..., n / 32)
        "nvfp4"       16     e2m1     6      uint8 (..., n / 2)        float8_e4m3fn (..., n / 16)

    `x` is (..., n), in whole blocks. Two e2m1 codes share a byte, the first in its low half. Codes
    0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 more is negative. A code has the sign of its
    element, even if it rounds to zero.

    An MX scale is 2**e, stored as the byte e + 127. With a block's largest magnitude a, and
    E = floor(log2(M)), `rounding` chooses e, which is then clipped to [-127, 127]:

        "up"    ceil(log2(a / M)), so that no code saturates
        "down"  floor(log2(a)) - E, the rule of the OCP's specification
        "even"  as "down", once a is rounded to the element's precision
        "ceil"  ceil(log2(a)) - E

    "nvfp4" takes no `rounding`. Its `tensor_scale` t is a positive number or a 0-d float32 array:
    1 by default, and usually max(abs(x)) / (448 * 6).

        scales = e4m3(clip(a / 6 / t, 2**-6, 448))        scale = scales * t

    A block with a NaN has a NaN scale, which for MX is the byte 255. There are no gradients.

    MX results are judged bit for bit. An fp8 code of a float64 is rounded to float32 first. An
    "nvfp4" scale or code within a few float32 roundings of a midpoint may go either way, and codes
    are judged on the kernel's own scale.

    Left open: the codes of a block with a NaN; a block with an infinity, which here gets a NaN
    scale; the finite scale of a block of zeros; whether an element below 2**-126 counts as a zero,
    of either sign; whether "nvfp4" scales go below 2**-6, and the codes under a scale of zero.
    """
    element, block, _ = BLOCK_FORMATS[format]
    *leading, width = xp.shape(x)
    blocks = xp.reshape(x, (_packed.count(leading) * (width // block), block))
    sizes = xp.abs(blocks)
    amax = xp.max(sizes, axis=-1, keepdims=True)
    is_open = ~xp.isfinite(amax)

    if format == "nvfp4":
        tensor_scale = 1.0 if tensor_scale is None else tensor_scale
        scales = _e4m3_scales(xp, amax, tensor_scale)
        scaled, is_open = sizes / tensor_scale / scales, is_open | (scales == 0)
    else:
        scales, inverse = _e8m0_scales(xp, amax, element, rounding)
        scaled = xp.exact((sizes if element.width == 4 else blocks) * inverse)

    def may_differ(is_zero: Array) -> Array:
        return is_open | (is_zero & (sizes < _SMALLEST_NORMAL))

    if element.width == 4:
        codes = xp.chosen("magnitudes", _e2m1_codes(xp, scaled)) + 8 * _sign_bits(xp, blocks)
        codes = xp.chosen("codes", codes, lambda own: may_differ(own % 8 == 0))
        codes = xp.reshape(codes[:, 0::2] + 16 * codes[:, 1::2], (*leading, width // 2))
    else:
        codes = xp.fp8(scaled, 1.0, format.removeprefix("mxfp8_"))
        codes = xp.chosen("codes", codes, lambda own: may_differ(own == 0))
        codes = xp.reshape(codes, (*leading, width))
    return codes, xp.reshape(scales, (*leading, width // block))


def _limit(element: Format, rounding: str) -> float:
    """Each rule takes the least scale under which a block keeps within a limit."""
    top = 2.0 ** (math.frexp(element.largest)[1] - 1)
    limits = {"up": element.largest, "ceil": top, "down": 2 * top}
    return limits.get(rounding, (2 - element.roundoff) * top)


def _e8m0_scales(xp: Namespace, amax: Array, element: Format, rounding: str) -> tuple[Array, Array]:
    """The scales' bytes and their reciprocals.

    No logarithm is exact everywhere. But the nearest integer to one is right or one too low, and
    a product with a power of two tells which.
    """

    def inverse(scales: Array) -> Array:
        return xp.exact(_packed.looked_up(xp, _packed.E8M0, 254 - scales, amax.dtype))

    limit, is_finite = _limit(element, rounding), xp.isfinite(amax)
    logs = xp.log(xp.where(is_finite, xp.clip(amax, _SMALLEST_NORMAL, None), 1.0))
    guess = xp.exact(logs / math.log(2) + (127.5 - math.log2(limit)))
    guess = xp.astype(xp.clip(guess, 0.0, 253.0), xp.int32)
    peak = xp.exact(amax * inverse(guess))
    is_short = peak > limit if rounding in ("up", "ceil") else peak >= limit
    scales = guess + xp.astype(is_short, xp.int32)

    def allows(own: Array) -> Array:
        return xp.isinf(amax) | ((amax < _SMALLEST_NORMAL) & (own < 255))

    return xp.chosen("scales", xp.where(is_finite, scales, 255), allows), inverse(scales)


def _e4m3_scales(xp: Namespace, amax: Array, tensor_scale: float | Array) -> Array:
    wanted = xp.clip(amax / 6.0 / tensor_scale, None, _E4M3.largest)
    wanted = xp.where(xp.isfinite(amax), wanted, math.nan)
    scales = xp.fp8(xp.clip(wanted, _E4M3.smallest_normal, None), 1.0, "e4m3")

    def allows(own: Array) -> Array:
        is_as_near = xp.abs(own - wanted) <= xp.abs(scales - wanted)
        keeps_block = (own > 0) | ((own == 0) & (wanted <= _E4M3.tiny))
        return xp.isinf(amax) | ((amax < _SMALLEST_NORMAL) & (own >= 0)) | is_as_near & keeps_block

    return xp.chosen("scales", scales, allows)


def _e2m1_codes(xp: Namespace, sizes: Array) -> Array:
    """How many midpoints each size is past. On one, it goes to the even code."""
    codes = 0
    for code in range(1, 8):
        middle = (_packed.E2M1[code - 1] + _packed.E2M1[code]) / 2
        codes = codes + xp.astype(sizes > middle if code % 2 else sizes >= middle, xp.int32)
    return codes


def _sign_bits(xp: Namespace, x: Array) -> Array:
    # Only its reciprocal shows the sign of a zero.
    return xp.astype((x < 0) | (xp.exact(1.0 / x) < -1), xp.int32)


def validate(call: Call) -> None:
    width = check.floating(call, "x", "..., n").shape[-1]
    format = check.word(call, "format", tuple(BLOCK_FORMATS))
    block, rounding = BLOCK_FORMATS[format].block, check.word(call, "rounding", ROUNDINGS)
    check.require(
        call,
        width % block == 0,
        lambda: (
            f'the last axis of x must be a multiple of {block}, the block of "{format}"; '
            f"got shape {call['x'].shape}. Pad it with zeros."
        ),
    )
    if format == "nvfp4" and rounding != "up":
        problem = f'rounding is for MX scales, got "{rounding}" with "nvfp4". Leave it out.'
        check.refuse(call, problem)
    if call["tensor_scale"] is not None:
        if format != "nvfp4":
            got = f'{check.describe(call["tensor_scale"])} with "{format}"'
            check.refuse(call, f'tensor_scale is for "nvfp4", got {got}. Leave it out.')
        check.scale(call, "tensor_scale")


def results(call: Call) -> dict[str, ArrayInfo]:
    *leading, width = call["x"].shape
    element, block, scale = BLOCK_FORMATS[call["format"]]
    return {
        "codes": ArrayInfo((*leading, width // (8 // element.width)), _packed.holder(element)),
        "scales": ArrayInfo((*leading, width // block), _packed.holder(scale)),
    }


CONTRACT = Contract(
    quantize_blocks,
    validate=validate,
    results=results,
    value_rules=check.positive_scales("tensor_scale"),
)
