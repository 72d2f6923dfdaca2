"""Swapping the parts of a loaded model for opspec's operators.

Models name their parts alike but vary what those compute. So a part is replaced only if it gives
the same values and gradients as its replacement on a small input.

A pickle of a patched model names the functions that replace `forward`, so never rename those.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.private_api import (
    has_global_hooks,
    has_hooks,
    own_buffers,
    own_modules,
    own_parameters,
)
from opspec_torch.transformers import loss, probing, rotary
from opspec_torch.transformers.probing import sample

_OPERATORS = {
    name: opspec.get(name) for name in ("rms_norm", "layer_norm", "gelu", "swiglu", "dropout")
}
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_RANKS = (1, 2, 3, 4, 5)

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Patch:
    replaced: dict[str, str]
    """The operator that now runs each part, by the part's name in the model."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each part that looks like one of opspec's operators stays as it was."""

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        parts = ", ".join(f"{op} ({count})" for op, count in counts.items())
        return f"opspec now runs: {parts}." if parts else "opspec replaced nothing."


def patch(model: nn.Module, *, keep_logits: bool = True) -> Patch:
    """Run `model`'s norms, activations, dropout and loss on opspec, in place.

    Its parameters and their names stay as they are, and no other model changes.

    Args:
        keep_logits: If false, a training step with `labels` never holds its logits, and returns
            empty ones.
    """
    check_model(model)
    replaced, skipped = {}, {}
    for name, module in model.named_modules():
        if candidates := _candidates(module):
            try:
                replaced[name], forward = _find_match(module, candidates)
                module.forward = partial(_on_its_input, forward, module)
                vars(module)["_runs_opspec"] = True
            except _CannotPatch as reason:
                skipped[name] = str(reason)
        loss_op, left = loss.replace(module, keep_logits)
        if loss_op:
            replaced[f"{name}.loss_function".lstrip(".")] = loss_op
        skipped |= {f"{name}.{part}".lstrip("."): why for part, why in left.items()}
    return Patch(replaced, skipped)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place. Attention stays as the model was loaded."""
    check_model(model)
    for module in model.modules():
        loss.restore(module)
        if _is_patched(module):
            del module.forward
            vars(module).pop("_runs_opspec", None)
        elif "_runs_opspec" in vars(module):  # Another library has since wrapped the replacement.
            vars(module)["_runs_opspec"] = False


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model)}. Load it first.")


def _is_patched(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) in (_on_its_input, rotary._forward)


class _CannotPatch(Exception):
    pass


def _candidates(module: nn.Module) -> list[tuple[str, Forward]]:
    """The operators that `module` may be, by its name and its parts."""
    kind, children = type(module).__name__.lower(), dict(module.named_children())
    if type(module) is nn.Dropout and module.p > 0 and not module.inplace:
        return [("dropout", _dropout)]
    if "norm" in kind and not children and _is_a_vector(getattr(module, "weight", None)):
        rms = [("rms_norm", partial(_rms_norm, offset=offset)) for offset in (0.0, 1.0)]
        return [*rms, ("layer_norm", _layer_norm)]
    if "gelu" in kind and not children:
        return [("gelu", partial(_gelu, approximate=form)) for form in (False, True)]
    if children.keys() == _GATED_PARTS:
        return [("swiglu", partial(_swiglu, activation=children["act_fn"]))]
    return []


def _find_match(module: nn.Module, candidates: list[tuple[str, Forward]]) -> tuple[str, Forward]:
    """The candidate that gives what `module` does. The trial leaves no trace on the model."""
    if "forward" in vars(module):
        raise _CannotPatch(
            f"{'opspec' if _is_patched(module) else 'another library'} has patched it"
        )
    if type(module) is nn.Dropout:
        return candidates[0]
    if len(inspect.signature(module.forward).parameters) != 1:
        raise _CannotPatch("it takes more than one input")
    activation = getattr(module, "act_fn", None)
    if isinstance(activation, nn.Module):
        if has_hooks(activation) or own_parameters(activation) or own_buffers(activation):
            raise _CannotPatch("its activation has hooks or state")
        if own_modules(activation) or "forward" in vars(activation):
            raise _CannotPatch("its activation is wrapped or patched")
    if any(True for _ in module.buffers(recurse=False)):
        raise _CannotPatch("it has buffers")
    with probing.trial(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for op, forward in candidates:
            agrees = partial(_agrees, module, _gated if op == "swiglu" else forward)
            if agrees(3, training=True) and agrees(3, training=False):
                # A norm may take an image's channels from its second axis.
                ranks = tuple(rank for rank in _RANKS if rank == 3 or agrees(rank, training=True))
                return op, forward if ranks == _RANKS else partial(_at_ranks, ranks, forward)
    operators = " or ".join(dict.fromkeys(op for op, _ in candidates))
    raise _CannotPatch(f"on a small input, it does not give what {operators} does")


def _agrees(module: nn.Module, forward: Forward, rank: int, *, training: bool) -> bool:
    """Compare `forward` with a CPU copy of `module`, on random weights and tiny to huge rows."""
    parts = module, own_modules(module).get("act_fn")
    copies = [probing.shallow_copy(part) for part in parts if part is not None]
    model = copies[0]
    for part in copies:
        part.training = training
    parameters = own_parameters(model)  # A copy of the module's table.
    for seed, (name, parameter) in enumerate(own_parameters(module).items(), 1):
        if parameter is not None:
            parameters[name] = sample(*parameter.shape, seed=seed).requires_grad_()
    if own_modules(module):
        names = enumerate(sorted(_GATED_PARTS))
        maps = {name: partial(torch.matmul, other=sample(8, 8, seed=seed)) for seed, name in names}
        own_modules(model).clear()
        own_modules(model).update(maps, act_fn=copies[1].forward)
    width = len(model.weight) if "weight" in parameters else 8
    rows = sample(2, 8, width) * torch.logspace(-3, 4, 8)[:, None]
    x = rows[0, 3] if rank == 1 else rows[0] if rank == 2 else rows[(None,) * (rank - 3)]
    weights = [weight for weight in parameters.values() if weight is not None]
    before = [probing.snapshot(part) for part in copies]
    agrees = probing.agree(model.forward, partial(forward, model), x, weights)
    if [probing.snapshot(part) for part in copies] != before:
        raise _CannotPatch("it records something at each call")
    return agrees


def _on_its_input(forward: Forward, module: nn.Module, *args: Any, **named: Any) -> Tensor:
    """Call `forward` on the module's one input, whichever keyword the model passes it by."""
    inputs = (*args, *named.values())
    is_dense = len(inputs) == 1 and isinstance(inputs[0], Tensor) and not inputs[0].is_nested
    if is_dense and getattr(module, "_runs_opspec", True):
        return forward(module, *inputs)
    return type(module).forward(module, *args, **named)


def _at_ranks(ranks: tuple[int, ...], forward: Forward, module: nn.Module, x: Tensor) -> Tensor:
    return forward(module, x) if x.ndim in ranks else type(module).forward(module, x)


def _is_a_vector(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.ndim == 1


def _eps(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _rms_norm(module: nn.Module, x: Tensor, *, offset: float) -> Tensor:
    if x.dtype != module.weight.dtype:  # Each model has its own rule for the result's dtype.
        return type(module).forward(module, x)
    return _OPERATORS["rms_norm"](x, module.weight, eps=_eps(module), offset=offset)


def _layer_norm(module: nn.Module, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x)
    bias = getattr(module, "bias", None)
    return _OPERATORS["layer_norm"](x, module.weight, bias, eps=_eps(module))


def _gelu(module: nn.Module, x: Tensor, *, approximate: bool) -> Tensor:
    return _OPERATORS["gelu"](x, approximate=approximate)


def _dropout(module: Any, x: Tensor) -> Tensor:
    return _OPERATORS["dropout"](x, rate=module.p) if module.training else x


def _swiglu(module: Any, x: Tensor, *, activation: nn.Module | None = None) -> Tensor:
    """A pickle of version 0.1.0 names no `activation`, so it runs the model's own."""
    now: nn.Module = module.act_fn
    # The activation may have been swapped, hooked or patched since `patch` checked it.
    if now is not activation or has_hooks(now) or has_global_hooks() or "forward" in now.__dict__:
        return type(module).forward(module, x)
    return _gated(module, x)


def _gated(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_OPERATORS["swiglu"](module.gate_proj(x), module.up_proj(x)))
