from opspec._base.call import Call
from opspec._base.trees import Array
from opspec._contracts import validation as check
from opspec._contracts.contract import Contract, like_input
from opspec._contracts.primitives import Namespace


def dropout(xp: Namespace, x: Array, *, rate: float, seed: int | Array | None = None) -> Array:
    """Zero each element independently with probability `rate`, and scale the rest up.

        y = x / (1 - rate) where kept, else 0

    A rate of 1 gives zeros. Which elements are dropped is the kernel's choice, but it may depend
    only on `seed`, `rate` and the shape and strides of `x`, and the gradient uses the same ones.
    `seed=None` draws from the framework's generator. A kernel may round `1 / (1 - rate)` to the
    dtype of `x`.

    Gradients: `x`.

    Left open: whether a dropped NaN or infinity becomes 0 or NaN.
    """
    if rate == 0:
        return x * 1
    return xp.where(xp.kept(x, rate, seed), x * xp.stored(keep_factor(rate)), 0.0)


def keep_factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def gradient(
    xp: Namespace, dy: Array, x: Array, *, rate: float, seed: int | Array | None
) -> dict[str, Array]:
    return {"x": dropout(xp, dy, rate=rate, seed=seed)}


def validate(call: Call) -> None:
    check.floating(call, "x")
    check.number(call, "rate", 0, 1)
    check.seed(call)


CONTRACT = Contract(
    dropout,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x",),
    seed="seed",
    dropout_rate="rate",
)
