import math
from typing import Any

from opspec._base.formats import wide_dtype
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.softmax import lse_roundings, normalise


def merge_attention(xp: Namespace, outputs: Array, lses: Array) -> tuple[Array, Array]:
    """Join the results of attention over disjoint sets of keys into that over all of them.

        lse = log(sum(exp(lses)))           both sums are over the parts
        output = sum(exp(lses - lse) * outputs)

    `outputs` is (parts, ..., depth). `lses` is (parts, ...), in natural logarithms, with the dtype
    of `outputs` or float32. The results are `output` and `lse`, which is float32 beside 16-bit
    data. They can be merged again. A sink belongs in one part only.

    A part whose `lses` is -inf adds nothing and gets zero gradients, whatever its `outputs` hold,
    NaN included. If all the parts are so, or there are none, the results are zeros and -inf.

    Gradients: `outputs` and `lses`, from both results. A kernel may compute them from the rounded
    `output`. It may take the weights from a float32 `lse` while that is below 1e4 in magnitude,
    and may add the parts one at a time, in float32.

    Left open: +inf in `lses`; an infinity in the `outputs` of a part that counts.
    """
    weights, parts, lse = _weighed(xp, outputs, lses)
    return xp.sum(weights[..., None] * parts, axis=0), lse


def _weighed(xp: Namespace, outputs: Array, lses: Array) -> tuple[Array, Array, Array]:
    """Each part's weight, the outputs with zeros for the empty parts, and the joint `lse`."""
    weights, lse = normalise(xp, lses, 0)
    # Each part that is added to a running `lse` rounds it again.
    roundings, count = lse_roundings(xp, lse), xp.shape(lses)[0]
    weights = xp.slack(weights, roundings, terms=4 * count)
    parts = xp.where((lses == -math.inf)[..., None], 0.0, outputs)
    return weights, parts, xp.squeeze(xp.slack(lse, 1, terms=4 * count), axis=0)


def gradient(xp: Namespace, cotangent: Any, outputs: Array, lses: Array) -> dict[str, Array]:
    do, dlse = cotangent
    weights, parts, _ = _weighed(xp, outputs, lses)
    output = xp.stored(xp.sum(weights[..., None] * parts, axis=0))
    excess = xp.sum(do * parts, axis=-1) - xp.sum(do * output, axis=-1)
    return {
        "outputs": weights[..., None] * do,
        "lses": weights * (excess if dlse is None else excess + dlse),
    }


def validate(call: Call) -> None:
    outputs = check.floating(call, "outputs", "parts, ..., depth")
    check.parameter(call, "lses")
    check.shape(call, "lses", outputs.shape[:-1], "that of outputs without its last axis")


def results(call: Call) -> dict[str, ArrayInfo]:
    shape = call["outputs"].shape[1:]
    return {
        "output": ArrayInfo(shape, call.dtype),
        "lse": ArrayInfo(shape[:-1], wide_dtype(call.dtype)),
    }


CONTRACT = Contract(
    merge_attention,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("outputs", "lses"),
)
