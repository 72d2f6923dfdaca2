"""An empty stand-in for logits, which notes how the model scales and caps them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opspec_torch import modes

NEEDS_LOGITS = (
    "The logits are used outside the model's loss, or changed by more than a scale and a soft cap, "
    "so they cannot be left out. Call unpatch(model), and patch it with keep_logits=True."
)

_PRODUCTS = torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__
_QUOTIENTS = torch.div, Tensor.div, Tensor.__truediv__
_COPIES = Tensor.float, Tensor.to, Tensor.contiguous


class Formula(NamedTuple):
    """softcap * tanh(scale * head(hidden) / softcap), or without a cap scale * head(hidden)."""

    hidden: Tensor
    head: nn.Linear
    scale: float = 1.0
    softcap: float | None = None


class _StandIn(Tensor):
    formula: Formula | None = None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]
        source = args[0] if args else None
        if isinstance(source, cls) and source.formula is not None and not kwargs:
            formula = _after(func, source.formula, args[1:])
            if formula is not None and result.is_floating_point():
                modes.require_unwritten(source, NEEDS_LOGITS)
                result.formula = formula
        return result


def _after(func: Callable[..., Any], formula: Formula, others: Sequence[Any]) -> Formula | None:
    """The formula of `func`'s result, if it still has one."""
    hidden, head, scale, softcap = formula
    if func in _COPIES:
        return formula
    if func in (torch.tanh, Tensor.tanh):
        return Formula(hidden, head, scale, 1.0) if softcap is None else None
    if func in (*_PRODUCTS, *_QUOTIENTS) and isinstance(others[0], int | float) and others[0] > 0:
        factor = others[0] if func in _PRODUCTS else 1 / others[0]
        return Formula(hidden, head, scale * factor, None if softcap is None else softcap * factor)
    return None


def stand_in(hidden: Tensor, head: nn.Linear) -> Tensor:
    empty = hidden.new_empty(*hidden.shape[:-1], 0)
    if hidden.requires_grad and not modes.is_traced():
        # A further loss on the logits would otherwise count for nothing.
        empty = empty.requires_grad_().clone()
        empty.register_hook(_refuse_gradient)  # type: ignore[no-untyped-call]
    logits = empty.as_subclass(_StandIn)
    logits.formula = Formula(hidden, head)
    return logits


def _refuse_gradient(cotangent: Tensor | None) -> None:
    if cotangent is not None:
        raise NotImplementedError(NEEDS_LOGITS)


def take_formula(logits: Tensor) -> Formula:
    """What a stand-in stands for. It lets go of that, since the model returns it."""
    if not isinstance(logits, _StandIn) or logits.formula is None:
        raise NotImplementedError(NEEDS_LOGITS)
    modes.require_unwritten(logits, NEEDS_LOGITS)
    formula, logits.formula = logits.formula, None
    return formula
