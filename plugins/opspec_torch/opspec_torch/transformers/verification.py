"""Comparing a model on opspec with the same model without it."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opspec_torch.transformers.attention import declares_sdpa
from opspec_torch.transformers.patching import check_model, unpatch
from opspec_torch.transformers.probing import sample

_MOST_SHOWN = 5
_NEGLIGIBLE = 0.01  # Of the largest gradient. Some, such as a key bias's, are only rounding.


@dataclass(frozen=True)
class Verification:
    """True if every output and gradient agrees with the stock model's."""

    errors: dict[str, float]
    """Each one's RMS error over its RMS, by a name such as "logits" or "d(lm_head.weight)"."""
    tolerance: float

    def __bool__(self) -> bool:
        return not self._failures()

    def __str__(self) -> str:
        if not (failures := self._failures()):
            return f"{len(self.errors)} outputs and gradients agree with the stock model's."
        lines = [f"  {name}: off by {self.errors[name]:.2g}" for name in failures[:_MOST_SHOWN]]
        counts = f"{len(failures)} of {len(self.errors)} outputs and gradients"
        return "\n".join([f"{counts} differ by over {self.tolerance:.2g}. The worst:", *lines])

    def _failures(self) -> list[str]:
        failing = (name for name, error in self.errors.items() if error > self.tolerance)
        return sorted(failing, key=self.errors.__getitem__, reverse=True)


def verify(model: nn.Module, inputs: Mapping[str, Any]) -> Verification:
    """Compare `model(**inputs)` and its parameters' gradients with those of the stock model.

    Both run in eval mode, as copies that share the parameters, so `model` stays as it is.
    Positions that `attention_mask` pads are left out.
    """
    check_model(model)
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be the keyword arguments of one call, got a {type(inputs).__name__}. "
            'Pass a dict, such as {"input_ids": ids}.'
        )
    ours = _step(_copy(model), inputs)
    dtypes = [p.dtype for p in model.parameters() if p.is_floating_point()] or [torch.float32]
    if torch.is_autocast_enabled(device := next(iter(ours.values())).device.type):
        dtypes.append(torch.get_autocast_dtype(device))
    # Eager attention takes its softmax in float32, even in a float64 model.
    tolerance = max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)) ** 0.5

    def against(attention: str) -> Verification:
        return Verification(_errors(ours, _step(_stock(model, attention), inputs)), tolerance)

    eager = against("eager")
    if eager or not declares_sdpa(getattr(model, "config", None)):
        return eager
    return against("sdpa") or eager  # The two differ on a row that sees no key.


def _copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(p): p for p in model.parameters()}).eval()


def _stock(model: nn.Module, attention: str) -> nn.Module:
    stock = _copy(model)
    unpatch(stock)
    for module in stock.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "_attn_implementation", None) == "opspec":
            config._attn_implementation = attention
    return stock


def _step(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The outputs, and the gradients of one fixed random mix of them."""
    # A call may change its cache.
    given = {name: x if isinstance(x, Tensor) else copy.deepcopy(x) for name, x in inputs.items()}
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):  # Some draw even in eval mode.
        outputs = dict(_tensors(model(**given), ""))
        if not outputs:
            raise ValueError(
                "The model returns no floating-point tensor, so nothing can be compared."
            )
        # Only eager attention gives its weights.
        outputs = {n: _unpadded(n, y, inputs) for n, y in outputs.items() if "attentions" not in n}
        ends = [y for y in outputs.values() if y.requires_grad]
        trained = {f"d({name})": p for name, p in model.named_parameters() if p.requires_grad}
        if ends and trained:
            mix = [sample(*y.shape, seed=seed).to(y) for seed, y in enumerate(ends)]
            found = torch.autograd.grad(ends, list(trained.values()), mix, materialize_grads=True)
            outputs |= dict(zip(trained, found, strict=True))
    return {name: y.detach() for name, y in outputs.items()}


def _tensors(tree: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        if tree.is_floating_point() and tree.numel():
            yield path or "output", tree
    elif isinstance(tree, Mapping | tuple | list):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _tensors(item, f"{path}.{key}".lstrip("."))


def _unpadded(name: str, y: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    is_decoders = "encoder" not in name and any(key.startswith("decoder_") for key in inputs)
    mask = inputs.get("decoder_attention_mask" if is_decoders else "attention_mask")
    is_padded = isinstance(mask, Tensor) and y.ndim == 3 and mask.shape == y.shape[:2]
    return y[mask.to(y.device) != 0] if is_padded else y  # type: ignore[union-attr]


def _errors(ours: dict[str, Tensor], stock: dict[str, Tensor]) -> dict[str, float]:
    floor = _NEGLIGIBLE * max((_rms(y) for n, y in stock.items() if n.startswith("d(")), default=0)

    def error(name: str) -> float:
        got, expected = ours.get(name), stock.get(name)
        if got is None or expected is None or got.shape != expected.shape:
            return math.inf
        got, expected = got.float(), expected.float()
        differs = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
        if not differs.any():
            return 0.0
        gaps = (got - expected).where(differs, 0)
        size = max(_rms(expected), floor if name.startswith("d(") else 0)
        return _rms(gaps) / size if size > 0 and gaps.isfinite().all() else math.inf

    return {name: error(name) for name in stock | ours}


def _rms(x: Tensor) -> float:
    """Of the finite elements."""
    x = x.float().nan_to_num(0, 0, 0)
    largest = x.abs().max().item() if x.numel() else 0
    return largest and largest * (x / largest).square().mean().sqrt().item()
