"""Comparing a model on opspec with the same model without it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from opspec_torch import private_api
from opspec_torch.transformers.attention import declares_sdpa
from opspec_torch.transformers.loss import leaves_out_logits
from opspec_torch.transformers.patching import check_model, unpatch
from opspec_torch.transformers.probing import sample, trial

_MOST_SHOWN = 5
_NEGLIGIBLE = 0.01  # Of the largest gradient. Some, such as a key bias's, are only rounding.
_MASKED = -1e4  # A logit this low has been ruled out, and says nothing of the others' size.
_NUDGES = 3  # Each is tried both ways, since only one way can tip a near tie.
_LEAST_NUDGE = 4 * torch.finfo(torch.float32).eps  # A float32 sum gathers several roundings.
_ALIKE = 4  # Errors within this factor of each other are of one size.


@dataclass(frozen=True)
class Verification:
    """True if every output and gradient agrees with the stock model's."""

    errors: dict[str, float]
    """Each one's RMS error over its RMS, by a name such as "logits" or "d(lm_head.weight)"."""
    tolerance: float
    rounding: dict[str, float] = field(default_factory=dict)
    """After a failure, how far each of the stock model's moves if its weights are rounded."""

    @property
    def is_inconclusive(self) -> bool:
        """Whether it is false, but rounding alone moves the stock model about as far."""
        failures = self._failures()
        return bool(failures) and all(
            self.errors[name] <= _ALIKE * self.rounding.get(name, 0) < math.inf for name in failures
        )

    def __bool__(self) -> bool:
        return not self._failures()

    def __str__(self) -> str:
        if not (failures := self._failures()):
            return f"{len(self.errors)} outputs and gradients agree with the stock model's."
        lines = [f"  {name}: off by {self.errors[name]:.2g}" for name in failures[:_MOST_SHOWN]]
        counts = f"{len(failures)} of {len(self.errors)} outputs and gradients"
        if self.is_inconclusive:
            lines.append(
                "Rounding the stock model's weights moves it about as far, so this call cannot "
                "tell. Try other inputs, or fewer layers."
            )
        return "\n".join([f"{counts} differ by over {self.tolerance:.2g}. The worst:", *lines])

    def _failures(self) -> list[str]:
        failing = (name for name, error in self.errors.items() if error > self.tolerance)
        return sorted(failing, key=self.errors.__getitem__, reverse=True)


def verify(model: nn.Module, inputs: Mapping[str, Any]) -> Verification:
    """Compare `model(**inputs)` and its parameters' gradients with those of the stock model.

    Both run in eval mode, as copies, so `model` stays as it is.
    Positions that `attention_mask` pads are left out.
    """
    check_model(model)
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must be the keyword arguments of one call, got a {type(inputs).__name__}. "
            'Pass a dict, such as {"input_ids": ids}.'
        )
    ours = _run(model, inputs, None)

    def against(stock: _Run) -> Verification:
        if not any(y.isfinite().any() for y in stock.values.values()):
            raise ValueError(
                "The stock model gives no finite floating-point value outside the padding, so "
                "nothing can be compared. Check its weights and the inputs."
            )
        # Eager attention takes its softmax in float32, even in a float64 model.
        dtypes = [d for d in (torch.float32, *stock.dtypes) if d.itemsize > 1]
        return Verification(_errors(ours, stock), max(torch.finfo(d).eps for d in dtypes) ** 0.5)

    verdicts = {"eager": against(_run(model, inputs, "eager"))}
    # The two differ on a row that sees no key, and on a boolean mask, which eager attention adds.
    if not verdicts["eager"] and any(map(declares_sdpa, _configs(model))):
        with suppress(ValueError):  # It refuses some options, such as soft-capping.
            verdicts["sdpa"] = against(_run(model, inputs, "sdpa"))
    attention = min(verdicts, key=lambda name: len(verdicts[name]._failures()))
    return verdicts[attention] or _with_rounding(verdicts[attention], model, inputs, attention)


def _with_rounding(
    verdict: Verification, model: nn.Module, inputs: Mapping[str, Any], attention: str
) -> Verification:
    """Measure how far rounding moves the stock model, as it may if deep or near a tie."""
    stock = _run(model, inputs, attention)
    size = max(verdict.tolerance**2, _LEAST_NUDGE)
    for seed, sign in itertools.product(range(_NUDGES), (1, -1)):
        nudge = partial(_nudge, size=sign * size, seed=seed)
        moves = _errors(_run(model, inputs, attention, nudge), stock)
        largest = {name: max(move, verdict.rounding.get(name, 0)) for name, move in moves.items()}
        verdict = replace(verdict, rounding=largest)
        if verdict.is_inconclusive:
            break
    return verdict


def _nudge(model: nn.Module, *, size: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.itemsize > 1:  # Float8 has no arithmetic.
                noise = torch.randn(weight.shape, generator=generator, device="cpu")
                weight.addcmul_(weight, noise.to(weight), value=size)


class _Run(NamedTuple):
    values: dict[str, Tensor]
    gradients: dict[str, Tensor | None]
    dtypes: set[torch.dtype]
    """Of the stock layers' outputs. They show an autocast that the model turns on itself."""


def _run(
    model: nn.Module,
    inputs: Mapping[str, Any],
    attention: str | None,
    change: Callable[[nn.Module], None] | None = None,
) -> _Run:
    """Run a copy of `model`: as it is or, given a stock `attention`, without opspec."""
    run = _Run({}, {}, {p.dtype for p in model.parameters() if p.is_floating_point()})
    devices = {parameter.device for parameter in model.parameters()}
    with trial(devices):  # Some models draw random numbers even in eval mode.
        twin = _copy(model)
        if change:
            change(twin)
        without_logits = list(filter(leaves_out_logits, twin.modules()))
        if attention is not None:
            _make_stock(twin, attention, run.dtypes)
        _step(twin, model, inputs, run, "")
        if without_logits and inputs.get("labels") is not None:
            for part in without_logits:
                part.training = True  # Its layers stay in eval mode, without dropout.
            _step(twin, model, inputs, run, " without logits")
    return run


def _copy(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode. A call may write to the parameters, and they may have hooks."""
    held = (x for module in model.modules() for x in vars(module).values())
    # `deepcopy` refuses a tensor that has been computed, such as the weight of `weight_norm`.
    computed = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    return copy.deepcopy(model, computed).eval()


def _make_stock(model: nn.Module, attention: str, dtypes: set[torch.dtype]) -> None:
    def note_dtype(module: nn.Module, args: Any, y: Any) -> None:
        if isinstance(y, Tensor) and y.is_floating_point():
            dtypes.add(y.dtype)

    unpatch(model)
    for module in model.modules():
        if not private_api.own_modules(module) and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(note_dtype)
    for config in _configs(model):  # As in a stock load, each tower has `sdpa` only if it can.
        own = attention if declares_sdpa(config) else "eager"
        private_api.replace_attention(config, "opspec", own)
        if private_api.experts_of(config) == "opspec":
            private_api.set_experts(config, "eager")


def _configs(model: nn.Module) -> Iterator[PreTrainedConfig]:
    """The configs of all the model's parts, and those inside them, each once."""
    holders: list[object] = [*model.modules()]
    seen = set()
    for holder in holders:
        for config in vars(holder).values():
            if isinstance(config, PreTrainedConfig) and id(config) not in seen:
                seen.add(id(config))
                holders.append(config)
                yield config


def _step(
    model: nn.Module, original: nn.Module, inputs: Mapping[str, Any], run: _Run, suffix: str
) -> None:
    """Add the outputs to `run`, and the gradients of one fixed random mix of them."""
    sources: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    given = {}
    for name, x in inputs.items():  # A call may write to them, as it does to its cache.
        given[name] = x.detach().clone() if isinstance(x, Tensor) else copy.deepcopy(x)
        if isinstance(x, Tensor) and x.requires_grad and "mask" not in name:
            sources[name] = given[name].requires_grad_()
    found = _tensors(model(**given), "")
    # Only eager attention gives its weights.
    outputs = {n: _unpadded(n, y, inputs) for n, y in found if "attentions" not in n}
    if suffix:
        outputs = dict([next(iter(outputs.items()))])  # The loss comes first.
    run.values.update({name + suffix: y.detach() for name, y in outputs.items()})
    ends = [y for y in outputs.values() if y.requires_grad]
    if not ends or not sources:
        return
    mix = [sample(*y.shape, seed=seed).to(y) for seed, y in enumerate(ends)]
    wanted = [*sources.values(), *(p for p in original.parameters() if p.requires_grad)]
    gradients = torch.autograd.grad(ends, wanted, mix, allow_unused=True)
    if any(gradient is not None for gradient in gradients[len(sources) :]):
        raise ValueError(
            "A copy of the model still calls the model itself, through a closure that wraps a "
            "forward, so there is no stock model to compare with. Verify it before wrapping it."
        )
    run.gradients.update(zip((f"d({name}){suffix}" for name in sources), gradients, strict=False))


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


def _errors(ours: _Run, stock: _Run) -> dict[str, float]:
    largest = max((_rms(g) for g in stock.gradients.values() if g is not None), default=0)
    errors = {
        name: _error(ours.values.get(name), stock.values.get(name), 0)
        for name in stock.values | ours.values
    }
    for name in stock.gradients | ours.gradients:
        pair = ours.gradients.get(name), stock.gradients.get(name)
        if pair[0] is None or pair[1] is None:  # However small, a lost gradient trains nothing.
            errors[name] = float(any(g is not None and _rms(g) > 0 for g in pair))
        else:
            errors[name] = _error(*pair, _NEGLIGIBLE * largest)
    return errors


def _error(got: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if got is None or expected is None or got.shape != expected.shape:
        return math.inf
    got, expected = got.to_dense().float(), expected.to_dense().float()
    differs = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
    if not differs.any():
        return 0.0
    gaps = (got - expected).where(differs, 0)
    size = max(_rms(expected.where(differs | (expected > _MASKED), 0)), floor)
    return _rms(gaps) / size if size > 0 and gaps.isfinite().all() else math.inf


def _rms(x: Tensor) -> float:
    """The root mean square, with non-finite elements taken as 0."""
    x = x.to_dense().float().nan_to_num(0, 0, 0)
    largest = x.abs().max().item() if x.numel() else 0
    return largest and largest * (x / largest).square().mean().sqrt().item()
