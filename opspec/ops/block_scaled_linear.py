from typing import Any, Literal, TypeAlias

from opspec._base.formats import BLOCK_FORMATS, FLOAT_DTYPES, FORMATS, BlockFormat
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import _packed, linear

OperandFormat: TypeAlias = Literal["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "nvfp4", "block_fp8"]

OPERAND_FORMATS = BLOCK_FORMATS | {
    "block_fp8": BlockFormat(FORMATS["float8_e4m3fn"], 128, FORMATS["float32"])
}


def block_scaled_linear(
    xp: Namespace,
    x: Array,
    x_scales: Array | None,
    weight: Array,
    weight_scales: Array,
    bias: Array | None = None,
    *,
    x_format: OperandFormat | None,
    weight_format: OperandFormat,
    tensor_scale: float | Array = 1.0,
    dtype: Literal["float32", "bfloat16", "float16", "float64"],
) -> Array:
    """`linear` on operands that have a scale for each block of the summed axis.

        y = tensor_scale * (x * x_scales) @ (weight * weight_scales) + bias

    `x` is (..., in) and `x_scales` is (..., in / block), as `quantize_blocks` gives them. `weight`
    is (in, out) and `weight_scales` is (in / block, out): the transposes of what it gives for a
    weight stored as (out, in). With 4-bit elements, the `in` axis has in / 2 bytes. An MX scale is
    a uint8 or a float8_e8m0fnu, and its byte 255 is NaN.

    "block_fp8" is DeepSeek's format: float8_e4m3fn, with float32 scales. A block is 1 by 128 in
    `x` and 128 by 128 in the weight, and the last ones may be short. So `x_scales` is
    (..., ceil(in / 128)), and `weight_scales` is (ceil(in / 128), ceil(out / 128)).

    With `x_format=None`, `x` is an ordinary array of floats and `x_scales` is `None`.

    `tensor_scale` is a positive number or a 0-d float32 array. Where each operand has one, pass
    their product. `y` is (..., out) and has `dtype`, under autocast too. `bias` is (out,), in
    `dtype` or float32. There are no gradients.

    Tolerances start from the decoded operands, so quantising earns no allowance. Sums are in
    float32. A kernel may round the scaled product and the bias to `dtype`; with `x_format=None`,
    also `x` and the decoded weight, with or without `tensor_scale` in it.

    Left open: a scale, a decoded element or a product of two that overflows float32, or is below
    2**-126; what overflows when it is rounded to `dtype`.
    """
    wide = xp.float64 if dtype == "float64" else xp.float32
    weight = _decoded(xp, weight, weight_scales, weight_format, wide, axis=0)
    rows = linear.as_rows(xp, x)
    if x_format is None:
        product = xp.matmul(xp.stored(rows), xp.stored(weight * tensor_scale))
    else:
        rows = _decoded(xp, rows, linear.as_rows(xp, x_scales), x_format, wide, axis=1)
        product = xp.matmul(rows, weight) * tensor_scale
    y = xp.reshape(xp.stored(product), (*xp.shape(x)[:-1], xp.shape(weight)[1]))
    return y if bias is None else y + xp.slack(xp.stored(bias), 1, terms=xp.shape(weight)[0])


def _decoded(
    xp: Namespace, codes: Array, scales: Array, format: str, wide: Any, axis: int
) -> Array:
    """A matrix whose blocks run along `axis`."""
    element, block, _ = OPERAND_FORMATS[format]
    if element.width == 4:
        codes = _packed.looked_up(xp, _packed.E2M1, _packed.unpacked(xp, codes, axis), wide)
    if scales.dtype == xp.uint8:
        scales = _packed.looked_up(xp, _packed.E8M0, xp.astype(scales, xp.int32), wide)
    if format == "block_fp8" and axis == 0:
        scales = _packed.spread(xp, scales, block, codes, axis=1)
    values = codes * _packed.spread(xp, scales, block, codes, axis)
    return values if format == "block_fp8" else xp.exact(values)


def _validate_operand(call: Call, name: str, axes: str, axis: int) -> Any:
    """Check an operand and its scales, and return the length of its summed axis."""
    format = check.word(call, f"{name}_format", tuple(OPERAND_FORMATS))
    element, block, scale = OPERAND_FORMATS[format]
    codes = _of_format(call, name, format, (_packed.holder(element),), axes)
    _of_format(call, f"{name}_scales", format, (_packed.holder(scale), scale.dtype))
    shape, length = list(codes.shape), codes.shape[axis] * (8 // element.width)
    hint = " If it is stored as (out, in), pass its transpose." if name == "weight" else ""
    if format != "block_fp8":
        check.require(
            call,
            length % block == 0,
            lambda: (
                f'{name} must have whole blocks of {block} along `in` for "{format}"; got shape '
                f"{codes.shape}, which has {length} elements there.{hint or ' Pad it with zeros.'}"
            ),
        )
    elif name == "weight":
        shape[1] = _packed.block_count(shape[1], block)
    shape[axis] = _packed.block_count(length, block)
    check.shape(call, f"{name}_scales", tuple(shape), f"one for each block of {block} of {name}")
    return length


def _of_format(
    call: Call, name: str, format: str, dtypes: tuple[str, ...], axes: str | None = None
) -> ArrayInfo:
    """`check.of_dtype`, whose advice to cast would change the meaning of codes."""
    info = check.array(call, name, axes)
    if info.dtype not in dtypes:
        remedy = "Quantise it, name its own format, or view its bytes as that dtype."
        if info.dtype == "float4_e2m1fn":
            remedy = _packed.HOW_TO_PACK
        problem = f'{name} must have dtype {dtypes[0]} for "{format}", got {info.dtype}.'
        check.refuse(call, f"{problem} {remedy}", TypeError)
    return info


def validate(call: Call) -> None:
    if not isinstance(call["dtype"], str):
        problem = f'dtype must be a name, such as "bfloat16"; got {check.describe(call["dtype"])}.'
        check.refuse(call, problem, TypeError)
    check.word(call, "dtype", FLOAT_DTYPES)
    if call["x_format"] is not None:
        width = _validate_operand(call, "x", "..., in", -1)
    elif call["x_scales"] is not None:
        got = check.describe(call["x_scales"])
        check.refuse(call, f"x_scales is {got}, but x_format is None. Name it, or pass None.")
    else:
        width = check.floating(call, "x", "..., in").shape[-1]
    rows = _validate_operand(call, "weight", "in, out", 0)
    check.require(
        call,
        rows == width,
        lambda: (
            f"weight must be (in, out) with in = {width} elements, the width of x; got shape "
            f"{call['weight'].shape}, with {rows}. If it is (out, in), pass its transpose."
        ),
    )
    if call["bias"] is not None:
        check.parameter(call, "bias")
        check.shape(call, "bias", call["weight"].shape[1:], "one value for each column of weight")
    check.scale(call, "tensor_scale")


CONTRACT = Contract(
    block_scaled_linear,
    validate=validate,
    results=linear.results,
    value_rules=check.positive_scales("tensor_scale"),
    dtype_from="dtype",
    multiplies_matrices=True,
)
