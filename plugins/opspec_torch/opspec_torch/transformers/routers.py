"""A mixture's router on `route`: a linear map, giving (logits, weights, experts).

A pickle of a patched model names `_forward` and `_Recipe`, so never rename those.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.native import as_dtype, widened
from opspec_torch.private_api import own_modules
from opspec_torch.transformers import probing
from opspec_torch.transformers.probing import CannotPatch, sample

_route = opspec.get("route")

_BIAS = "e_score_correction_bias"
_SETTINGS = "top_k", "num_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"
_TOKENS, _WIDTH = 256, 8

_Widens = Literal["nothing", "operands", "product"]
_WeightsLike = Literal["logits", "input", "float32"]


class _Recipe(NamedTuple):
    settings: tuple[Any, ...]
    """The router's own, when it was probed."""
    options: dict[str, Any]
    widens: _Widens = "nothing"
    weights_like: _WeightsLike = "logits"
    ranks: tuple[int, ...] = (2, 3)


def is_router(module: nn.Module) -> bool:
    return "router" in type(module).__name__.lower() and hasattr(module, "top_k")


def match(module: nn.Module) -> tuple[str, Callable[..., Any]]:
    probing.check_inputs(module, 1)
    names = probing.plain_tensors(module)
    if own_modules(module) or not {"weight"} <= names <= {"weight", "bias", _BIAS}:
        raise CannotPatch("it has other parts than a weight and biases")
    for options in _options(module):
        recipe = _Recipe(_settings(module), options)
        if _agrees(module, recipe, 2, training=False) and _agrees(module, recipe, 2, training=True):
            ranks = (2, 3) if _agrees(module, recipe, 3, training=False) else (2,)
            return "route", partial(_forward, _with_dtypes(module, recipe)._replace(ranks=ranks))
    raise CannotPatch.unlike("route")


def _forward(recipe: _Recipe, module: Any, x: Tensor) -> Any:
    if x.ndim not in recipe.ranks or _settings(module) != recipe.settings:
        return type(module).forward(module, x)
    rows, weight, offset = x.flatten(0, -2), module.weight, probing.optional(module, "bias")
    if recipe.widens == "operands":
        rows, weight = rows.float(), weight.float()
        offset = None if offset is None else offset.float()
    logits = nn.functional.linear(rows, weight, offset)
    if recipe.widens == "product":
        logits = logits.float()
    wide, bias = widened(logits), probing.optional(module, _BIAS)
    bias = None if bias is None else as_dtype(bias.detach(), wide.dtype)
    weights, experts = _route(wide, bias=bias, **recipe.options)
    dtypes = {"logits": logits.dtype, "input": x.dtype, "float32": torch.float32}
    return logits, as_dtype(weights, dtypes[recipe.weights_like]), experts


def _settings(module: nn.Module) -> tuple[Any, ...]:
    own = vars(module)
    return tuple([own.get(name) for name in _SETTINGS])


def _options(module: nn.Module) -> Iterator[dict[str, Any]]:
    """What the router may compute, the likeliest first. Some ignore a setting that they hold."""
    k, groups, kept, normalizes, scale = _settings(module)
    scores = ("sigmoid", "softmax") if hasattr(module, _BIAS) else ("softmax", "sigmoid")
    norms = (False, True) if normalizes is False else (True, False)
    groupings = dict.fromkeys([(groups or 1, kept or 1), (1, 1)])
    scales = dict.fromkeys([scale or 1.0, 1.0])
    for score, normalize, grouping, factor in itertools.product(scores, norms, groupings, scales):
        options = {"k": k, "score": score, "normalize": normalize, "scale": factor}
        yield options | {"groups": grouping[0], "keep_groups": grouping[1]}


def _small(module: Any, dtype: torch.dtype = torch.float32) -> tuple[Any, Tensor]:
    """A narrow copy of the router, and tokens for it."""
    count = len(module.weight)
    weight, x = sample(count, _WIDTH, seed=2) / 2, sample(_TOKENS, _WIDTH)
    # The first channel shifts a token's logits, since a guarded divisor shows only in a small sum.
    weight[:, 0], x[:, 0] = 1, torch.linspace(-12, 2, _TOKENS)
    tensors = {"weight": weight.to(dtype), "bias": sample(count, seed=3).to(dtype)}
    # Negative, so that an excluded expert would win if it scored 0.
    router = probing.with_tensors(module, tensors | {_BIAS: sample(count, seed=4) / 8 - 2})
    router.hidden_dim = _WIDTH
    return router, x.to(dtype)


def _agrees(module: nn.Module, recipe: _Recipe, rank: int, *, training: bool) -> bool:
    def in_any_order(forward: Callable[..., Any], x: Tensor) -> tuple[Tensor, ...]:
        logits, weights, experts = forward(x)
        experts, order = experts.sort()
        return logits, weights.gather(-1, order), experts

    router, x = _small(module)
    router.training = training
    theirs = partial(in_any_order, router.forward)
    ours = partial(in_any_order, partial(_forward, recipe, router))
    with probing.watching(router):
        return probing.agree(
            theirs, ours, [x if rank == 2 else x.view(2, -1, _WIDTH)], [*router.parameters()]
        )


def _with_dtypes(module: nn.Module, recipe: _Recipe) -> _Recipe:
    """Find where the router widens its data, which a float32 trial cannot show."""

    def agrees(recipe: _Recipe, autocasts: bool) -> bool:
        router, x = _small(module, torch.float32 if autocasts else torch.bfloat16)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=autocasts):
                theirs, ours = router.forward(x), _forward(recipe, router, x)
        except RuntimeError:  # It needs a weight of another dtype.
            return False
        dtypes = [[y.dtype for y in results] for results in (theirs, ours)]
        return dtypes[0] == dtypes[1] and torch.equal(theirs[0], ours[0])

    for widens, like in itertools.product(get_args(_Widens), get_args(_WeightsLike)):
        candidate = recipe._replace(widens=widens, weights_like=like)
        if agrees(candidate, autocasts=False) and agrees(candidate, autocasts=True):
            return candidate
    raise CannotPatch("in bfloat16 or under autocast, it has a rule of its own for dtypes")
