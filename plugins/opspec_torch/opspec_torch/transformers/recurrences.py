"""The convolution and the recurrences, in the slots that transformers has for their kernels.

Each layer has slots of its own, and keeps its cache itself. A function here takes a slot and then
the arguments of transformers' function, under the same names.

A pickle of a patched model names these functions, so never rename them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

import opspec
from opspec_torch.transformers.operands import beside

_causal_conv1d, _gated_delta_rule, _selective_scan = map(
    opspec.get, ("causal_conv1d", "gated_delta_rule", "selective_scan")
)

_UNLIMITED = 0.0, math.inf


def _stock(slot: nn.Module, *args: Any, **named: Any) -> Any:
    """What the slot held before. Its class would send a compiled call back to the replacement."""
    return type(slot)().forward(*args, **named)


def _is_packed(others: dict[str, Any]) -> bool:
    """The operators take no packed sequences. The stock function has a kernel, or it raises."""
    return others.get("cu_seqlens") is not None or others.get("seq_idx") is not None


def _as_state(data: Tensor, state: Tensor | None) -> Tensor | None:
    return None if state is None else state.to(torch.promote_types(data.dtype, torch.float32))


def convolve(
    slot: nn.Module,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    if dilation != 1 or _is_packed(others):
        return _stock(slot, hidden_states, weight, bias, activation, dilation=dilation, **others)
    return _convolved(hidden_states, None, weight, bias, activation)


def convolve_step(
    slot: nn.Module,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    held, taps = conv_state.shape[-1], weight.shape[-1]
    steps = torch.cat([conv_state, hidden_states], -1)
    conv_state.copy_(steps[..., -held:])
    return _convolved(hidden_states, steps[..., held + 1 - taps : held], weight, bias, activation)


def _convolved(
    x: Tensor, past: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """transformers has the channels before the length."""
    is_silu = activation in ("silu", "swish")
    y, _ = _causal_conv1d(
        x.mT.to(weight.dtype),
        weight.T,
        beside(weight, bias),
        state=None if past is None else past.mT.to(weight.dtype),
        activation="silu" if is_silu else None,
    )
    return (y if is_silu or activation is None else ACT2FN[activation](y)).mT.to(x.dtype)


def delta_rule(
    slot: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    options = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return delta_rule_step(slot, query, key, value, g, beta, *options, **others)


def delta_rule_step(
    slot: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    if _is_packed(others):
        others |= {"g": g, "beta": beta, "initial_state": initial_state}
        others |= {"output_final_state": output_final_state}
        return _stock(
            slot, query, key, value, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **others
        )
    y, state = _gated_delta_rule(
        query,
        key.to(query.dtype),
        value.to(query.dtype),
        beside(query, g),
        beside(query, beta),
        state=_as_state(query, initial_state),
        normalize=use_qk_l2norm_in_kernel,
    )
    return y.to(query.dtype).contiguous(), state if output_final_state else None


def scan(
    slot: nn.Module,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _UNLIMITED,
    return_final_states: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    if _is_packed(others) or others.get("z") is not None:
        others |= {"D": D, "dt_bias": dt_bias, "initial_states": initial_states}
        others |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit}
        others |= {"return_final_states": return_final_states}
        return _stock(slot, hidden_states, dt, A, B, C, chunk_size, **others)
    if not dt_softplus or tuple(dt_limit) != _UNLIMITED:  # The operator's step has no limits.
        dt = dt.float() if dt_bias is None else dt.float() + dt_bias
        dt = (nn.functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
        dt_bias, dt_softplus = None, False
    y, state = _scanned(hidden_states, dt, A, B, C, D, dt_bias, dt_softplus, initial_states)
    return (y, state) if return_final_states else y


def scan_step(
    slot: nn.Module,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **others: Any,
) -> Tensor:
    # Mamba-2 has one value of each of these for a head, which it expands to every channel.
    repeated = [x for x in (dt, A, A.mT, D, dt_bias) if x is not None]
    is_by_head = all(x.stride(-1) == 0 or x.shape[-1] == 1 for x in repeated)
    if not is_by_head or z is not None or _is_packed(others):
        others |= {"z": z, "dt_bias": dt_bias, "dt_softplus": dt_softplus}
        return _stock(slot, state, hidden_states, dt, A, B, C, D, **others)
    d, bias = (None if x is None else x[:, 0] for x in (D, dt_bias))
    x, step, b, c = (each[:, None] for each in (hidden_states, dt[..., 0], B, C))
    y, last = _scanned(x, step, A[:, 0, 0], b, c, d, bias, dt_softplus, state)
    state.copy_(last)
    return y[:, 0]


def _scanned(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    dt_bias: Tensor | None,
    softplus: bool,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    y, last = _selective_scan(
        x,
        beside(x, dt),
        beside(x, a),
        b.to(x.dtype),
        c.to(x.dtype),
        d=beside(x, d),
        dt_bias=beside(x, dt_bias),
        softplus=softplus,
        state=_as_state(x, state),
    )
    return y.contiguous(), last


def unfused(slot: nn.Module, *args: Any, **named: Any) -> Tensor | None:
    """Decline to run a whole Mamba-2 layer in one kernel, which would bypass all the others."""
    return _stock(slot, *args, **named) if _is_packed(named) else None
