"""Filling the slots that a layer has for kernels, where a probe shows that opspec's fits."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opspec_torch.private_api import kernel_slots
from opspec_torch.transformers import probing, recurrences
from opspec_torch.transformers.probing import CannotPatch, sample

_Function = Callable[..., Any]
_Probe = Callable[[_Function, _Function], bool]

_BATCH, _LENGTH, _HEADS, _GROUPS, _WIDTH, _DEPTH, _TAPS = 2, 7, 4, 2, 3, 5, 4
_WHOLE_LAYER = "mamba_split_conv1d_scan_combined"


def replacements(module: nn.Module) -> Iterator[tuple[str, Callable[[], str]]]:
    """The name of each slot that opspec may fill, and a function that fills it."""
    return ((name, partial(_fill, module, name)) for name in kernel_slots(module) if name in _SLOTS)


def restore(module: nn.Module) -> None:
    for slot in filter(_is_filled, kernel_slots(module).values()):
        del slot.forward


def _is_filled(slot: nn.Module) -> bool:
    return getattr(vars(slot).get("forward"), "__module__", None) == recurrences.__name__


def _fill(module: nn.Module, name: str) -> str:
    slots, (op, function, probe) = kernel_slots(module), _SLOTS[name]
    slot = slots[name]
    if "forward" in vars(slot):
        raise CannotPatch.patched(by_opspec=_is_filled(slot))
    ours = MethodType(function, slot)
    if not _takes_the_arguments(ours, slot.forward):
        raise CannotPatch(f"it has arguments that {op} is not given")
    if not probe(slot.forward, ours):
        raise CannotPatch.unlike(op)
    slot.forward = ours
    whole = slots.get(_WHOLE_LAYER)
    if whole is not None and "forward" not in vars(whole):
        whole.forward = MethodType(recurrences.unfused, whole)
    return op


def _takes_the_arguments(ours: _Function, theirs: _Function) -> bool:
    """A probe cannot show what an argument does that it knows nothing of."""
    own, stock = (
        [p for p in inspect.signature(f).parameters.values() if p.kind is not p.VAR_KEYWORD]
        for f in (ours, theirs)
    )
    return len(stock) <= len(own) and all(
        mine.name == other.name and other.default in (other.empty, mine.default)
        for mine, other in zip(own, stock, strict=False)
    )


def _samples(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [sample(*shape, seed=seed) for seed, shape in enumerate(shapes, 2)]


def _agree(
    call: _Function, theirs: _Function, ours: _Function, inputs: list[Tensor], **options: bool
) -> bool:
    return probing.agree(partial(call, theirs), partial(call, ours), inputs, [], **options)


def _convolves(theirs: _Function, ours: _Function) -> bool:
    def call(f: _Function, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        return f(x, weight, bias, activation="silu"), f(x, weight)

    inputs = _samples((_BATCH, _WIDTH, _LENGTH), (_WIDTH, _TAPS), (_WIDTH,))
    return _agree(call, theirs, ours, inputs)


def _convolves_a_step(theirs: _Function, ours: _Function) -> bool:
    def call(f: _Function, x: Tensor, state: Tensor, *filters: Tensor) -> tuple[Tensor, ...]:
        return f(x, state, *filters, activation="silu"), f(x, state, filters[0]), state

    inputs = _samples((_BATCH, _WIDTH, 1), (_BATCH, _WIDTH, _TAPS), (_WIDTH, _TAPS), (_WIDTH,))
    return _agree(call, theirs, ours, inputs)


def _follows_the_delta_rule(theirs: _Function, ours: _Function, *, by_row: bool = False) -> bool:
    def call(f: _Function, *arrays: Tensor) -> tuple[Tensor, ...]:
        q, k, v, g, beta, state = arrays
        rule = partial(f, q, k / 3, v, g=-g.sigmoid(), beta=beta.sigmoid(), output_final_state=True)
        return *rule(initial_state=state, use_qk_l2norm_in_kernel=True), *rule(initial_state=None)

    steps = _BATCH, _LENGTH, _HEADS
    keys, state = (*steps, _DEPTH), (_BATCH, _HEADS, _DEPTH, _WIDTH)
    inputs = _samples(keys, keys, (*steps, _WIDTH), keys if by_row else steps, steps, state)
    inputs[0][:, 0] *= 1e-3  # So small that the norm's epsilon counts.
    return _agree(call, theirs, ours, inputs)


def _scan_inputs(*steps: int) -> list[Tensor]:
    """x, dt, log(-a), b, c, d, dt_bias and the state."""
    groups, heads = (*steps, _GROUPS, _DEPTH), (_HEADS,)
    x, state = (*steps, _HEADS, _WIDTH), (_BATCH, _HEADS, _WIDTH, _DEPTH)
    return [each / 2 for each in _samples(x, x[:-1], heads, groups, groups, heads, heads, state)]


def _scans(theirs: _Function, ours: _Function) -> bool:
    def call(f: _Function, *arrays: Tensor) -> tuple[Tensor, ...]:
        x, dt, a, b, c, d, bias, state = arrays
        scan = partial(f, x, dt, -a.exp(), b, c, chunk_size=4, dt_bias=bias, dt_softplus=True)
        return *scan(D=d, initial_states=state, return_final_states=True), scan(dt_limit=(0.5, 1))

    return _agree(call, theirs, ours, _scan_inputs(_BATCH, _LENGTH))


def _scans_a_step(theirs: _Function, ours: _Function) -> bool:
    def call(f: _Function, *arrays: Tensor) -> tuple[Tensor, ...]:
        x, dt, a, b, c, d, bias, state = arrays
        dt, d, bias = (each[..., None].expand(*each.shape, _WIDTH) for each in (dt, d, bias))
        a = torch.broadcast_to(-a.exp()[:, None, None], state.shape[1:])
        return f(state, x, dt, a, b, c, d, dt_bias=bias, dt_softplus=True), state

    # It overwrites the state that its gradients would need.
    return _agree(call, theirs, ours, _scan_inputs(_BATCH), has_gradients=False)


_by_row = partial(_follows_the_delta_rule, by_row=True)
_SLOTS: dict[str, tuple[str, _Function, _Probe]] = {
    "causal_conv1d_fn": ("causal_conv1d", recurrences.convolve, _convolves),
    "causal_conv1d_update": ("causal_conv1d", recurrences.convolve_step, _convolves_a_step),
    "chunk_gated_delta_rule": ("gated_delta_rule", recurrences.delta_rule, _follows_the_delta_rule),
    "fused_recurrent_gated_delta_rule": (
        "gated_delta_rule",
        recurrences.delta_rule_step,
        _follows_the_delta_rule,
    ),
    "chunk_kda": ("gated_delta_rule", recurrences.delta_rule, _by_row),
    "fused_recurrent_kda": ("gated_delta_rule", recurrences.delta_rule_step, _by_row),
    "mamba_chunk_scan_combined": ("selective_scan", recurrences.scan, _scans),
    "selective_state_update": ("selective_scan", recurrences.scan_step, _scans_a_step),
}
