from typing import Literal

from opspec._contracts import Array, Call, Contract, Namespace, check, like_input
from opspec.ops import rms_norm
from opspec.ops.glu import activated, activation_gradient
from opspec.ops.layer_norm import sum_of_rows, validate_norm


def gated_rms_norm(
    xp: Namespace,
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    gate_first: bool = False,
    activation: Literal["silu", "sigmoid"] = "silu",
) -> Array:
    """An RMS norm of groups of channels, with a gate after it or before it.

        y = normal(x) * weight * activation(gate)
        y = normal(x * activation(gate)) * weight     if gate_first

    `normal` divides each run of `group_size` channels by sqrt(mean square + eps). By default the
    whole last axis is one run. Qwen3-Next gates last, and Mamba-2 first.

    `gate` has the shape and dtype of `x`. `weight` is (width,), with the dtype of `x` or float32.
    A NaN in what is normalised makes its run NaN.

    Gradients: `x`, `gate` and `weight`. A kernel may round `activation(gate)`, `weight`, the
    result of `normal`, each product of them with `x` or one another, and the gradients to the
    dtype of `x`, but not the mean square.

    Left open: an infinity; a product that overflows when it is so rounded; squares that overflow
    float32; a run of zeros with an `eps` that is 0 in float32.
    """
    opened = activated(xp, gate, activation)
    y = _normal(xp, xp.stored(x * opened) if gate_first else x, eps, group_size)
    y = _weighted(xp, y, weight)
    return y if gate_first else y * opened


def in_groups(xp: Namespace, x: Array, size: int | None) -> Array:
    *leading, width = xp.shape(x)
    return x if size is None else xp.reshape(x, (*leading, width // size, size))


def _normal(xp: Namespace, x: Array, eps: float, size: int | None) -> Array:
    return xp.reshape(rms_norm.rms_norm(xp, in_groups(xp, x, size), eps=eps), xp.shape(x))


def _weighted(xp: Namespace, x: Array, weight: Array | None) -> Array:
    return x if weight is None else xp.stored(x * xp.stored(weight))


def gradient(
    xp: Namespace,
    dy: Array,
    x: Array,
    gate: Array,
    weight: Array | None,
    *,
    eps: float,
    group_size: int | None,
    gate_first: bool,
    activation: str,
) -> dict[str, Array]:
    opened = activated(xp, gate, activation)
    inner = xp.stored(x * opened) if gate_first else x
    normal = _normal(xp, inner, eps, group_size)
    dweighted = dy if gate_first else xp.stored(dy * opened)
    dnormal, runs = (
        in_groups(xp, a, group_size) for a in (_weighted(xp, dweighted, weight), inner)
    )
    druns = rms_norm.gradient(xp, dnormal, runs, None, eps=eps, offset=0.0)["x"]
    dinner = xp.stored(xp.reshape(druns, xp.shape(x)))
    dopened = xp.stored(dinner * x if gate_first else dy * _weighted(xp, normal, weight))
    gradients = {
        "x": dinner * opened if gate_first else dinner,
        "gate": activation_gradient(xp, dopened, gate, activation),
    }
    if weight is not None:
        gradients["weight"] = sum_of_rows(xp, dweighted * normal)
    return gradients


def validate(call: Call) -> None:
    validate_norm(call, "weight")
    check.like_data(call, "gate")
    check.shape(call, "gate", call["x"].shape, "like x")
    if call["group_size"] is not None:
        size = check.integer(call, "group_size", 1, remedy="For the whole row, pass None.")
        width = call["x"].shape[-1]
        check.require(
            call,
            width % size == 0,
            lambda: (
                f"group_size must divide {width}, the width of x; got {size}. "
                "Pass the number of channels in one group."
            ),
        )
    check.flag(call, "gate_first")
    check.word(call, "activation", ("silu", "sigmoid"))


CONTRACT = Contract(
    gated_rms_norm,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x", "gate", "weight"),
)
