"""`experts_implementation="opspec"`, which `patch` also gives to each layer of experts.

A pickle of a patched model names `experts` and `_gate`, so never rename those.
"""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch import private_api
from opspec_torch.native import as_dtype
from opspec_torch.transformers import probing
from opspec_torch.transformers.operands import beside
from opspec_torch.transformers.probing import CannotPatch, sample

_grouped_linear, _glu, _swiglu = map(opspec.get, ("grouped_linear", "glu", "swiglu"))

_TOKENS, _WIDTH, _INNER = 5, 8, 6


def experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's `chosen` experts by their `weights`. An index past the last means none."""
    count, (tokens, k) = len(module.down_proj), chosen.shape
    owners, order = chosen.flatten().long().clamp(max=count).sort(stable=True)
    # The length of a `bincount` depends on the data, which would break a graph.
    sizes = owners.new_zeros(count + 1).index_add(0, owners, torch.ones_like(owners))[:-1]

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        bias = beside(weight, getattr(module, f"{name}_bias")) if module.has_bias else None
        matrices = weight if module.is_transposed else weight.mT
        return _grouped_linear(as_dtype(rows, weight.dtype), matrices, sizes, bias)

    rows = project(x.index_select(0, order // k), _first_projection(module))
    rows = private_api.gate_of(module)(rows) if module.has_gate else module.act_fn(rows)
    rows = project(rows, "down_proj")
    if module.has_post_expert_norm:
        rows = private_api.norm_after_experts(module)(rows, owners.clamp(max=count - 1))
    # A sum over each token's rows is repeatable and works in float32, unlike `index_add`.
    by_token = rows.index_select(0, order.argsort()).view(tokens, k, rows.shape[1])
    return as_dtype((by_token * weights.unsqueeze(-1)).sum(1), x.dtype)


def _first_projection(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def match(module: Any) -> tuple[str, Callable[..., Tensor]]:
    if "has_post_expert_norm" not in vars(module):
        raise CannotPatch("it does not use transformers' interface for experts")
    probing.check_inputs(module, 3)
    probing.check_activation(module)
    shapes = _small_shapes(module)
    others = private_api.own_modules(module).keys() - {"act_fn"}
    if others or probing.plain_tensors(module) != shapes.keys():
        raise CannotPatch("it has other parts than its projections and an activation")
    if not all(_agrees(module, shapes, training=mode) for mode in (True, False)):
        raise CannotPatch.unlike("grouped_linear")
    return "grouped_linear", experts


def _small_shapes(module: Any) -> dict[str, tuple[int, ...]]:
    count, shapes = module.num_experts, dict[str, tuple[int, ...]]()
    first = _WIDTH, _INNER * (2 if module.has_gate else 1)
    for name, sides in ((_first_projection(module), first), ("down_proj", (_INNER, _WIDTH))):
        shapes[name] = count, *(sides if module.is_transposed else sides[::-1])
        if module.has_bias:
            shapes[f"{name}_bias"] = count, sides[1]
    return shapes


def _agrees(module: Any, shapes: dict[str, tuple[int, ...]], *, training: bool) -> bool:
    """Compare `experts` with the layer's own loop, on a narrow copy."""
    tensors = {name: sample(*shapes[name], seed=seed) / 3 for seed, name in enumerate(shapes, 2)}
    layer = probing.with_tensors(module, tensors)
    layer.training, layer.config = training, copy.copy(module.config)
    private_api.set_experts(layer.config, "eager")
    chosen = sample(_TOKENS, module.num_experts).argsort()[:, :2]
    with probing.watching(layer):
        return probing.agree(
            lambda x, weights: layer.forward(x, chosen, weights),
            lambda x, weights: experts(layer, x, chosen, weights),
            [sample(_TOKENS, _WIDTH), sample(*chosen.shape, seed=1)],
            [*layer.parameters()],
        )


def replace_gate(module: Any) -> str:
    """Run the step between the two projections on `swiglu` or `glu`, if it has SiLU."""
    if (own := vars(module).get(private_api.GATE)) is not None:
        raise CannotPatch.patched(by_opspec=getattr(own, "func", None) is _gate)
    probing.check_activation(module)
    layer = probing.with_tensors(module, {})
    rows = sample(8, 2 * _INNER) * torch.logspace(-3, 4, 8)[:, None]
    for options in _gate_options(module):
        theirs, ours = private_api.gate_of(layer), partial(_gated, options, layer)
        with probing.watching(layer):
            agrees = probing.agree(theirs, ours, [rows], [])
        if agrees:
            probed = getattr(module, "act_fn", None), _gate_settings(module)
            vars(module)[private_api.GATE] = partial(_gate, options, *probed, module)
            return "glu" if options else "swiglu"
    raise CannotPatch.unlike("swiglu or glu")


def restore_gate(module: nn.Module) -> None:
    if getattr(vars(module).get(private_api.GATE), "func", None) is _gate:
        del vars(module)[private_api.GATE]


def _gate_settings(module: nn.Module) -> tuple[Any, Any]:
    own = vars(module)
    return own.get("limit", own.get("swiglu_limit")), own.get("alpha", own.get("swiglu_alpha"))


def _gate_options(module: nn.Module) -> list[dict[str, float]]:
    limit, alpha = _gate_settings(module)
    forms = itertools.product(dict.fromkeys([alpha or 1.0, 1.0]), (1.0, 0.0))
    limited = [{"limit": limit, "alpha": slope, "up_offset": offset} for slope, offset in forms]
    return [{}] if limit is None else [*limited, {}]


def _gate(
    options: dict[str, float], activation: Any, settings: tuple[Any, Any], module: Any, x: Tensor
) -> Tensor:
    if probing.still_has(module, activation) and _gate_settings(module) == settings:
        return _gated(options, module, x)
    return private_api.gate_of(type(module))(module, x)


def _gated(options: dict[str, Any], module: Any, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1) if module.is_concatenated else (x[..., ::2], x[..., 1::2])
    return _glu(gate, up, **options) if options else _swiglu(gate, up)
