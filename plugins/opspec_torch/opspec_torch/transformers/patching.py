"""Swapping the parts of a loaded model for opspec's operators.

Models name their parts alike but vary what those compute. So a part is replaced only if it gives
the same values as its replacement on a small input.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.transformers import loss, rotary
from opspec_torch.transformers.probing import agree, sample

_OPERATORS = {
    name: opspec.get(name) for name in ("rms_norm", "layer_norm", "gelu", "swiglu", "dropout")
}
_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Patch:
    replaced: dict[str, str]
    """The operator that now runs each part, by the part's name in the model."""

    def __str__(self) -> str:
        counts = Counter(self.replaced.values())
        parts = ", ".join(f"{op} ({count})" for op, count in counts.items())
        return f"opspec now runs: {parts}." if parts else "opspec replaced nothing."


def patch(model: nn.Module, *, keep_logits: bool = True) -> Patch:
    """Run `model`'s norms, activations, dropout, rotary embedding and loss on opspec, in place.

    Its parameters and their names stay as they are, and no other model changes.

    Args:
        keep_logits: If false, a training step with `labels` never holds its logits, and returns
            empty ones.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model)}. Load it first.")
    replaced = {}
    for name, module in model.named_modules():
        if "forward" in vars(module):  # Patched already, by this or by another library.
            continue
        for op, forward in _replacements(module):
            module.forward = forward
            replaced[name] = op
            break
        if loss_op := loss.replace(module, keep_logits):
            replaced[f"{name}.loss_function".lstrip(".")] = loss_op
    return Patch(replaced)


def _replacements(module: nn.Module) -> Iterator[tuple[str, Forward]]:
    if forward := rotary.replacement(module):
        yield "rotary", forward
    if type(module) is nn.Dropout and module.p > 0 and not module.inplace:
        yield "dropout", partial(_on_its_input, _dropout, module)
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    kind, children = type(module).__name__.lower(), dict(module.named_children())
    candidates: list[tuple[str, Forward]] = []
    if "norm" in kind and not children and _is_a_vector(getattr(module, "weight", None)):
        candidates = [("rms_norm", partial(_rms_norm, offset=offset)) for offset in (0.0, 1.0)]
        candidates.append(("layer_norm", _layer_norm))
    elif "gelu" in kind and not children:
        candidates = [("gelu", partial(_gelu, approximate=form)) for form in (False, True)]
    elif children.keys() == _GATED_PARTS:
        candidates = [("swiglu", _swiglu)]
    if candidates:
        model, x = _small_copy(module)
        for op, forward in candidates:
            if agree(model.forward, partial(forward, model), x):
                yield op, partial(_on_its_input, forward, module)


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
        model._modules = {**maps, "act_fn": module.act_fn}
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


def _swiglu(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_OPERATORS["swiglu"](module.gate_proj(x), module.up_proj(x)))
