from opspec._contracts import Array, Call, Contract, Namespace, check, like_input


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
    validate_dropout(call, "rate")


def validate_dropout(call: Call, rate: str) -> None:
    check.number(call, rate, 0, 1)
    if "seed" in call.arrays:
        check.integers(call, "seed")
        check.shape(call, "seed", (), "a single integer")
    elif call["seed"] is not None:
        check.integer(call, "seed", -(2**63), 2**64 - 1)


CONTRACT = Contract(
    dropout,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x",),
    seed="seed",
    dropout_rate="rate",
)
