"""flash-linear-attention's Triton kernels. Without a GPU, add `--interpret`."""

from typing import Any

from fla.modules.causal_conv1d import causal_conv1d as convolve
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.modules.norm.layernorm_gated import rmsnorm_fn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch import Tensor
from torch.nn.functional import pad

from opspec_conformance import declare

Results = tuple[Tensor, Tensor]


@declare(op="gated_delta_rule", fixed={"decays": "head"})
def chunk(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None = None,
    scale: float | None = None, normalize: bool = False,
) -> Results:  # fmt: skip
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    return chunk_gated_delta_rule(q, k, v, log_decay, beta, scale, state, **options)


@declare(op="gated_delta_rule", gradients=False)
def fused_recurrent(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None = None,
    scale: float | None = None, normalize: bool = False,
) -> Results:  # fmt: skip
    decays = (log_decay, None, None) if log_decay.ndim == 3 else (None, log_decay, None)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
    return fused_recurrent_gated_delta_rule(q, k, v, *decays, beta, scale, state, **options)


@declare(op="causal_conv1d", leaves_open=["empty"])
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Any = None, state: Any = None, activation: Any = None
) -> Results:
    first = None if state is None else pad(state.mT, (1, 0))  # Its state has one more step.
    y, last = convolve(x, weight.T, bias, None, first, True, activation)
    return y, last[..., 1:].mT


@declare(op="gated_rms_norm", leaves_open=["empty"])
def fused_norm_gate(
    x: Tensor, gate: Tensor, weight: Any = None, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    return rms_norm_gated(x, gate, weight, None, activation, eps=eps)


@declare(op="gated_rms_norm", leaves_open=["empty"])
def layernorm_gated(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, group_size: int | None = None,
    gate_first: bool = False,
) -> Tensor:  # fmt: skip
    return rmsnorm_fn(x, weight, None, gate, eps, group_size, norm_before_gate=not gate_first)


KERNELS = [chunk, fused_recurrent, causal_conv1d, fused_norm_gate, layernorm_gated]
