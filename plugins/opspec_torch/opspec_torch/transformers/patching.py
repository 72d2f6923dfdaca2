"""Swapping the parts of a loaded model for opspec's operators.

Models name their parts alike but vary what those compute. So a part is replaced only if it gives
the same values and gradients as its replacement on a small input.

A pickle of a patched model names the functions that replace `forward`, so never rename those.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.private_api import own_modules, own_parameters
from opspec_torch.transformers import experts, linear, loss, probing, rotary, routers, slots
from opspec_torch.transformers.probing import CannotPatch, sample

_OPERATORS = {
    name: opspec.get(name)
    for name in ("rms_norm", "layer_norm", "gated_rms_norm", "gelu", "swiglu", "dropout")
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
    """Run `model`'s linear layers, norms, activations, experts and more on opspec, in place.

    Its parameters and their names stay as they are, and no other model changes.

    Args:
        keep_logits: If false, a training step with `labels` never holds its logits, and returns
            empty ones.
    """
    check_model(model)
    replaced, skipped = {}, {}
    for name, module in model.named_modules():
        for part, replace in _replacements(module):
            path = f"{name}.{part}".strip(".")
            try:
                with probing.trial(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
                    replaced[path] = replace()
            except CannotPatch as reason:
                skipped[path] = str(reason)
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
        experts.restore_gate(module)
        slots.restore(module)
        if _is_patched(module):
            del module.forward
            vars(module).pop("_runs_opspec", None)
        elif "_runs_opspec" in vars(module):  # Another library has since wrapped the replacement.
            vars(module)["_runs_opspec"] = False


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model)}. Load it first.")


def _is_patched(module: nn.Module) -> bool:
    wrappers = _on_its_input, _on_its_inputs, rotary._forward, *linear.FORWARDS.values()
    return getattr(vars(module).get("forward"), "func", None) in wrappers


def _replacements(module: nn.Module) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each part's name within `module`, and a function that replaces it and names the operator."""
    if type(module) in linear.FORWARDS:
        if not loss.projects(module):  # That calls `linear.forward` itself.
            yield "", partial(_replace_linear, module)
    elif routers.is_router(module):
        yield "", partial(_replace_forward, module, routers.match)
    elif experts.is_experts(module):
        yield "", partial(_replace_forward, module, experts.match)
        if _is_patched(module) and module.has_gate:  # Its own forward may not call the gate.
            yield "gate", partial(experts.replace_gate, module)
    elif candidates := _candidates(module):
        yield "", partial(_replace_forward, module, partial(_find_match, candidates=candidates))
    yield from slots.replacements(module)


def _replace_linear(module: nn.Module) -> str:
    if "forward" in vars(module):
        raise CannotPatch.patched(by_opspec=_is_patched(module))
    module.forward = partial(linear.FORWARDS[type(module)], module)
    vars(module)["_runs_opspec"] = True
    return "linear"


def _replace_forward(module: nn.Module, match: Callable[[Any], tuple[str, Forward]]) -> str:
    if "forward" in vars(module):
        raise CannotPatch.patched(by_opspec=_is_patched(module))
    op, forward = match(module)
    if len(names := probing.input_names(module)) == 1:
        module.forward = partial(_on_its_input, forward, module)
    else:
        module.forward = partial(_on_its_inputs, forward, names, module)
    vars(module)["_runs_opspec"] = True
    return op


def _candidates(module: nn.Module) -> list[tuple[str, Forward]]:
    """The operators that `module` may be, by its name and its parts."""
    kind, children = type(module).__name__.lower(), dict(module.named_children())
    if type(module) is nn.Dropout and module.p > 0 and not module.inplace:
        return [("dropout", _dropout)]
    if "norm" in kind and not children and _is_a_vector(getattr(module, "weight", None)):
        if probing.input_names(module)[1:] == ("gate",):
            forms = itertools.product((False, True), ("silu", "sigmoid"))
            return [("gated_rms_norm", partial(_gated_rms_norm, *form)) for form in forms]
        rms = [("rms_norm", partial(_rms_norm, offset=offset)) for offset in (0.0, 1.0)]
        return [*rms, ("layer_norm", _layer_norm)]
    if "gelu" in kind and not children:
        return [("gelu", partial(_gelu, approximate=form)) for form in (False, True)]
    if children.keys() == _GATED_PARTS:
        return [("swiglu", partial(_swiglu, activation=children["act_fn"]))]
    return []


def _find_match(module: nn.Module, candidates: list[tuple[str, Forward]]) -> tuple[str, Forward]:
    """The candidate that gives what `module` does. The trial leaves no trace on the model."""
    if type(module) is nn.Dropout:
        return candidates[0]
    probing.check_inputs(module, 2 if candidates[0][0] == "gated_rms_norm" else 1)
    probing.check_activation(module)
    if any(True for _ in module.buffers(recurse=False)):
        raise CannotPatch("it has buffers")
    for op, forward in candidates:
        agrees = partial(_agrees, module, _gated if op == "swiglu" else forward)
        if agrees(3, training=True) and agrees(3, training=False):
            # A norm may take an image's channels from its second axis.
            ranks = tuple(rank for rank in _RANKS if rank == 3 or agrees(rank, training=True))
            return op, forward if ranks == _RANKS else partial(_at_ranks, ranks, forward)
    raise CannotPatch.unlike(" or ".join(dict.fromkeys(op for op, _ in candidates)))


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
    gates = [3 * sample(*x.shape, seed=2) for _ in probing.input_names(module)[1:]]
    with probing.watching(*copies):
        return probing.agree(model.forward, partial(forward, model), [x, *gates], weights)


def _on_its_input(forward: Forward, module: nn.Module, *args: Any, **named: Any) -> Tensor:
    """Call `forward` on the module's one input, whichever keyword the model passes it by."""
    inputs = (*args, *named.values()) if named else args
    is_dense = len(inputs) == 1 and isinstance(inputs[0], Tensor) and not inputs[0].is_nested
    if is_dense and getattr(module, "_runs_opspec", True):
        return forward(module, *inputs)
    return type(module).forward(module, *args, **named)


def _on_its_inputs(
    forward: Forward, names: tuple[str, ...], module: nn.Module, *args: Any, **named: Any
) -> Tensor:
    """Call `forward` on the module's inputs in their order, if the model passes them all."""
    inputs = (*args, *[named.get(name) for name in names[len(args) :]])
    are_dense = all(isinstance(x, Tensor) and not x.is_nested for x in inputs)
    if are_dense and len(args) + len(named) == len(names) and getattr(module, "_runs_opspec", True):
        return forward(module, *inputs)
    return type(module).forward(module, *args, **named)


def _at_ranks(ranks: tuple[int, ...], forward: Forward, module: nn.Module, *xs: Tensor) -> Tensor:
    return forward(module, *xs) if xs[0].ndim in ranks else type(module).forward(module, *xs)


def _is_a_vector(weight: Any) -> bool:
    return type(weight) is nn.Parameter and weight.ndim == 1


def _eps(module: nn.Module) -> Any:
    eps = probing.optional(module, "variance_epsilon")
    return probing.optional(module, "eps") if eps is None else eps


def _rms_norm(module: nn.Module, x: Tensor, *, offset: float) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype:  # Each model has its own rule for the result's dtype.
        return type(module).forward(module, x)
    return _OPERATORS["rms_norm"](x, weight, eps=_eps(module), offset=offset)


def _layer_norm(module: nn.Module, x: Tensor) -> Tensor:
    weight = module.weight
    if x.dtype != weight.dtype:
        return type(module).forward(module, x)
    return _OPERATORS["layer_norm"](x, weight, probing.optional(module, "bias"), eps=_eps(module))


def _gated_rms_norm(
    gate_first: bool, activation: str, module: Any, x: Tensor, gate: Tensor
) -> Tensor:
    if not x.dtype == gate.dtype == module.weight.dtype or x.shape != gate.shape:
        return type(module).forward(module, x, gate)
    size = getattr(module, "group_size", len(module.weight) // getattr(module, "n_groups", 1))
    options: dict[str, Any] = {"gate_first": gate_first, "activation": activation}
    norm = _OPERATORS["gated_rms_norm"]
    return norm(x, gate, module.weight, eps=_eps(module), group_size=size, **options)


def _gelu(module: nn.Module, x: Tensor, *, approximate: bool) -> Tensor:
    return _OPERATORS["gelu"](x, approximate=approximate)


def _dropout(module: Any, x: Tensor) -> Tensor:
    return _OPERATORS["dropout"](x, rate=module.p) if module.training else x


def _swiglu(module: Any, x: Tensor, *, activation: nn.Module | None = None) -> Tensor:
    """A pickle of version 0.1.0 names no `activation`, so it runs the model's own."""
    if probing.still_has(module, activation):
        return _gated(module, x)
    return type(module).forward(module, x)


def _gated(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(_OPERATORS["swiglu"](module.gate_proj(x), module.up_proj(x)))
