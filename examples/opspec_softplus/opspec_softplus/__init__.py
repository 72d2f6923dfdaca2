"""A new operator. Its reference runs on every framework: `opspec.get("softplus")(x)`."""

from typing import Any

from opspec import ArrayInfo, Call, Contract, validation
from opspec.plugin import hookimpl


def softplus(xp: Any, x: Any, *, beta: float = 1.0) -> Any:
    """A smooth ReLU, element by element.

        y = log(1 + exp(beta * x)) / beta

    Gradients: `x`. Left open: an infinity.
    """
    # The reference is also the fallback kernel, so it must not overflow in float32.
    return xp.where(x < 0, 0.0, x) + xp.log(1 + _decay(xp, x, beta)) / beta


def gradient(xp: Any, dy: Any, x: Any, *, beta: float) -> dict[str, Any]:
    decay = _decay(xp, x, beta)
    return {"x": dy * (xp.where(x < 0, decay, 1.0) / (1 + decay))}


def _decay(xp: Any, x: Any, beta: float) -> Any:
    return xp.exp(xp.where(x < 0, x, -x) * beta)


def validate(call: Call) -> None:
    validation.floating(call, "x")
    validation.number(call, "beta", low=2.0**-126)


@hookimpl
def opspec_contracts() -> list[Contract]:
    contract = Contract(
        softplus,
        validate=validate,
        results=lambda call: {"y": ArrayInfo(call["x"].shape, call.dtype)},
        gradient=gradient,
        differentiable=["x"],
        cases="opspec_softplus.cases",
    )
    return [contract]
