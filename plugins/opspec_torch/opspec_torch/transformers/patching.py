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
from transformers import GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss

import opspec
from opspec_torch.transformers import rotary
from opspec_torch.transformers.probing import agree, sample

_OPERATORS = {
    name: opspec.get(name) for name in ("rms_norm", "layer_norm", "gelu", "swiglu", "cross_entropy")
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


def patch(model: nn.Module) -> Patch:
    """Run `model`'s norms, activations, rotary embedding and loss on opspec, in place.

    Its parameters and their names stay as they are, and no other model changes.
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
        if _has_the_usual_loss(module):
            module.loss_function = causal_lm_loss
            replaced[f"{name}.loss_function".lstrip(".")] = "cross_entropy"
    return Patch(replaced)


def _replacements(module: nn.Module) -> Iterator[tuple[str, Forward]]:
    if forward := rotary.replacement(module):
        yield "rotary", forward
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


def _swiglu(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_OPERATORS["swiglu"](module.gate_proj(x), module.up_proj(x)))


def _has_the_usual_loss(module: Any) -> bool:
    if not isinstance(module, GenerationMixin):
        return False
    calls_it = "loss_function" in inspect.unwrap(type(module).forward).__code__.co_names
    return calls_it and module.loss_function is ForCausalLMLoss


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, but 0 and not NaN if every label is ignored."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = _OPERATORS["cross_entropy"](
        logits.float().reshape(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    return (
        loss
        if num_items_in_batch is None
        else loss / torch.as_tensor(num_items_in_batch).to(loss.device)
    )
