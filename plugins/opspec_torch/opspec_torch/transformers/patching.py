"""Swapping the parts of a loaded model for opspec's operators.

Models name their parts alike but vary what those compute. So a part is replaced only if it gives
the same values as its replacement on a small input.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.transformers import loss
from opspec_torch.transformers.probing import agree, has_hooks, sample

_OPERATORS = {
    name: opspec.get(name) for name in ("rms_norm", "layer_norm", "gelu", "swiglu", "dropout")
}
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}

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
                replaced[name], forward = _tried(module, candidates)
                module.forward = partial(_on_its_input, forward, module)
            except _Stays as reason:
                skipped[name] = str(reason)
        if loss_op := loss.replace(module, keep_logits):
            replaced[f"{name}.loss_function".lstrip(".")] = loss_op
    return Patch(replaced, skipped)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place. Attention stays as the model was loaded."""
    check_model(model)
    for module in model.modules():
        loss.restore(module)
        if _is_patched(module):
            del module.forward


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model)}. Load it first.")


def _is_patched(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _on_its_input


class _Stays(Exception):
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


def _tried(module: nn.Module, candidates: list[tuple[str, Forward]]) -> tuple[str, Forward]:
    """The candidate that gives what `module` does. The trial leaves no trace on the model."""
    if "forward" in vars(module):
        raise _Stays(f"{'opspec' if _is_patched(module) else 'another library'} has patched it")
    if type(module) is nn.Dropout:
        return candidates[0]
    if len(inspect.signature(module.forward).parameters) != 1:
        raise _Stays("it takes more than one input")
    activation = getattr(module, "act_fn", None)
    if isinstance(activation, nn.Module) and (has_hooks(activation) or activation.state_dict()):
        raise _Stays("its activation has hooks or state")
    if any(True for _ in module.buffers(recurse=False)):
        raise _Stays("it has buffers")
    model, x = _small_copy(module)
    for op, forward in candidates:
        trial = partial(_gated, model) if op == "swiglu" else partial(forward, model)
        if agree(model.forward, trial, x):
            return op, forward
    operators = " or ".join(dict.fromkeys(op for op, _ in candidates))
    raise _Stays(f"on a small input, it does not give what {operators} does")


def _on_its_input(forward: Forward, module: nn.Module, *args: Tensor, **named: Tensor) -> Tensor:
    """Each model has its own name for that."""
    return forward(module, *args, *named.values())


def _is_a_vector(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.ndim == 1


def _small_copy(module: Any) -> tuple[nn.Module, Tensor]:
    """`module` on the CPU with random weights, and an input whose rows range from tiny to large."""
    model = copy.copy(module)
    model.training = True  # So that any dropout in it shows.
    model._parameters = {
        name: None if parameter is None else sample(*parameter.shape, seed=seed)
        for seed, (name, parameter) in enumerate(module._parameters.items(), 1)
    }
    if module._modules:
        names = enumerate(sorted(_GATED_PARTS))
        maps = {name: partial(torch.matmul, other=sample(8, 8, seed=seed)) for seed, name in names}
        model._modules = {**maps, "act_fn": copy.copy(module.act_fn).forward}
    width = len(module.weight) if "weight" in module._parameters else 8
    return model, sample(2, 5, width) * torch.logspace(-3, 2, 5)[:, None]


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


def _swiglu(module: Any, x: Tensor, *, activation: nn.Module) -> Tensor:
    if module.act_fn is not activation or has_hooks(activation):  # Either may have come since.
        return type(module).forward(module, x)
    return _gated(module, x)


def _gated(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_OPERATORS["swiglu"](module.gate_proj(x), module.up_proj(x)))
