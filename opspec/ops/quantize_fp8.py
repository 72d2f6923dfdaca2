from typing import Literal, TypeAlias

from opspec._adapters.symbolic_sizes import is_certain
from opspec._base.formats import FP8_FORMATS
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check

Fp8Format: TypeAlias = Literal["e4m3", "e5m2"]


def quantize_fp8(
    xp: Namespace, x: Array, scale: float | Array, *, format: Fp8Format = "e4m3"
) -> tuple[Array, Array]:
    """Scale an array and cast it to fp8. Also return its largest magnitude.

        y = cast(float32(x * scale))
        amax = max(abs(x))

    The cast rounds to nearest even, keeps the sign of zero, keeps NaN, and saturates: anything
    beyond 448 ("e4m3") or 57344 ("e5m2"), infinity too, becomes that value. `y` has the dtype
    float8_e4m3fn or float8_e5m2. `scale` is a positive number or a 0-d float32 array. A number is
    first rounded to float32, unless `x` is float64.

    `amax` is a 0-d float32 array, from `x` before scaling. It is NaN if any element is, and 0
    for an empty `x`.

    Both results are judged bit for bit. There are no gradients.

    Left open: whether an element below 2**-126 counts as a zero, as it does in TensorFlow.
    """
    is_empty = any(is_certain(size == 0) for size in x.shape)
    # A graph may find `x` empty only when it runs, and its maximum is then -inf.
    amax = xp.sum(x) if is_empty else xp.clip(xp.max(xp.abs(x)), 0.0, None)
    return xp.fp8(x, scale, format), amax


def validate(call: Call) -> None:
    check.floating(call, "x")
    check.scale(call, "scale")
    check.word(call, "format", tuple(FP8_FORMATS))


def results(call: Call) -> dict[str, ArrayInfo]:
    dtype = FP8_FORMATS[call["format"]].dtype
    return {"y": ArrayInfo(call["x"].shape, dtype), "amax": ArrayInfo((), "float32")}


CONTRACT = Contract(quantize_fp8, validate=validate, results=results)
