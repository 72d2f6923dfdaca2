from opspec._base.formats import FLOAT_DTYPES
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import _packed, linear


def quantized_linear(
    xp: Namespace,
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    bias: Array | None = None,
    *,
    bits: int = 4,
    group_size: int,
) -> Array:
    """`linear` with a weight of 4-bit or 8-bit integers, which groups of its rows scale.

        weight[k, n] = (codes[k, n] - zeros[k // group_size, n]) * scales[k // group_size, n]
        y = x @ weight + bias

    `x` is (..., in). Codes are unsigned, and `codes` is uint8. With `bits=8` it is (in, out). With
    `bits=4` it is (in / 2, out): row r holds row 2r in its low halves, and row 2r + 1 in its high.

    `scales` and `zeros` are (ceil(in / group_size), out), so the last group may be short. Scales
    are floats of either sign. Zeros are uint8, one to a byte, or floats; they default to
    2**(bits - 1). `bias` is (out,), in the dtype of `x` or float32. `opspec.converters` makes these
    arguments from GPTQ's, AWQ's and GGUF's.

    A kernel may round the scales and the decoded weight to the dtype of `x`, and whatever `linear`
    allows. In float32 it may multiply codes and zeros apart, and subtract afterwards. It may not
    quantise `x`.

    Gradients: `x` and `bias`.

    Left open: a scale, weight, bias, product or gradient that overflows when it is so rounded;
    whether an infinity in `x` gives an infinity or NaN.
    """
    return linear.linear(xp, x, _decoded(xp, codes, scales, zeros, bits, group_size), bias)


def _decoded(
    xp: Namespace, codes: Array, scales: Array, zeros: Array | None, bits: int, group_size: int
) -> Array:
    codes = xp.astype(_packed.unpacked(xp, codes, axis=0) if bits == 4 else codes, scales.dtype)

    def of_rows(of_groups: Array) -> Array:
        return _packed.spread(xp, of_groups, group_size, codes, axis=0)

    zeros = 2.0 ** (bits - 1) if zeros is None else of_rows(xp.astype(zeros, scales.dtype))
    # The two terms may be scaled, and summed over a group, before they cancel.
    steps = xp.slack(codes, 2, terms=min(group_size, 2**10)) - zeros
    return xp.stored(steps * of_rows(xp.stored(scales)))


def gradient(
    xp: Namespace,
    dy: Array,
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    bias: Array | None,
    *,
    bits: int,
    group_size: int,
) -> dict[str, Array]:
    weight = _decoded(xp, codes, scales, zeros, bits, group_size)
    gradients = {"x": xp.matmul(dy, xp.matrix_transpose(weight))}
    if bias is not None:
        gradients["bias"] = xp.stored(xp.sum(linear.as_rows(xp, dy), axis=0))
    return gradients


def validate(call: Call) -> None:
    width = check.floating(call, "x", "..., in").shape[-1]
    bits = check.integer(call, "bits", 0)
    group_size = check.integer(call, "group_size", 1, 2**62, "For one group, pass the width of x.")
    if bits not in (4, 8):
        check.refuse(call, f"bits must be 4 or 8, got {bits}. Store the codes in one of those.")
    codes = check.array(call, "codes", "in, out")
    if codes.dtype != "uint8":
        packing = f"{_packed.HOW_TO_PACK} " if bits == 4 else ""
        problem = (
            f"codes must have dtype uint8, got {codes.dtype}. Add 2**(bits - 1) to signed codes. "
            f"{packing}For a checkpoint's own layout, see opspec.converters."
        )
        check.refuse(call, problem, TypeError)
    rows, columns = codes.shape
    check.require(
        call,
        rows * (8 // bits) == width,
        lambda: (
            f"codes must be ({'in / 2' if bits == 4 else 'in'}, out) for bits={bits}, with in = "
            f"{width}, the width of x; got shape {codes.shape}. Transpose, pack or pad it."
        ),
    )
    groups = _packed.block_count(width, group_size)
    because = "a row for each `group_size` inputs and a column for each output"
    check.floating(call, "scales")
    check.shape(call, "scales", (groups, columns), because)
    if call["zeros"] is not None:
        check.of_dtype(call, "zeros", ("uint8", *FLOAT_DTYPES))
        check.shape(call, "zeros", (groups, columns), because)
    if call["bias"] is not None:
        check.parameter(call, "bias")
        check.shape(call, "bias", (columns,), "one value for each column of codes")


def results(call: Call) -> dict[str, ArrayInfo]:
    return {"y": ArrayInfo((*call["x"].shape[:-1], call["codes"].shape[1]), call.dtype)}


CONTRACT = Contract(
    quantized_linear,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "bias"),
    autograd=False,  # Autograd would keep every layer's decoded weight until its backward pass.
    autocast=("x", "bias"),
)
