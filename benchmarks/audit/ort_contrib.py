"""onnxruntime's own CPU operators for quantised weights, fused norms, experts and recurrences."""

from functools import partial
from typing import Any

import numpy as np

from opspec_conformance import declare

from .ort import CONTRIB, DTYPES, Array, run_all

run = partial(run_all, domain=CONTRIB, outputs=1)


def joined(x: Array) -> Array:
    """(batch, length, heads, ...) as (batch, length, channels)."""
    return x.reshape(*x.shape[:2], np.prod(x.shape[2:]))


def swapped(x: Array) -> Array:
    return None if x is None else x.mT


def repacked(codes: Array, scales: Array, zeros: Array, bits: int, group_size: int) -> list[Array]:
    """As MatMulNBits stores them: outputs first, in whole groups, and two 4-bit zeros to a byte."""
    (groups, columns), size = scales.shape, group_size * bits // 8
    whole = np.pad(codes, [(0, groups * size - len(codes)), (0, 0)])
    if zeros is not None and zeros.dtype == np.uint8 and bits == 4:
        zeros = zeros[::2] | np.pad(zeros[1::2], [(0, groups % 2), (0, 0)]) << 4
    return [whole.T.reshape(columns, groups, size), scales.T, swapped(zeros)]


@declare(
    op="quantized_linear",
    dtypes=DTYPES,
    fixed={"group_size": [32, 16, 64, 128, 256]},
    leaves_open=["mixed-dtypes"],
)
def matmul_nbits(
    x: Array, codes: Array, scales: Array, zeros: Array = None, bias: Array = None, *, bits: int,
    group_size: int,
) -> Array:  # fmt: skip
    if zeros is not None and zeros.dtype != np.uint8 and bits == 8:
        raise NotImplementedError("it refuses float zeros beside 8 bits")
    sizes: Any = {"K": x.shape[-1], "N": codes.shape[1], "bits": bits, "block_size": group_size}
    weight = repacked(codes, scales, zeros, bits, group_size)
    return run("MatMulNBits", x, *weight, None, bias, stored=True, **sizes)[0]


@declare(op="add_rms_norm", dtypes=DTYPES, sizes={"rank": [2, 3]}, leaves_open=["mixed-dtypes"])
def skip_simplified_layer_normalization(
    x: Array, residual: Array, weight: Array, eps: float = 1e-6
) -> tuple[Array, Array]:
    results = run("SkipSimplifiedLayerNormalization", x, residual, weight, outputs=4, epsilon=eps)
    return results[0], results[3]


@declare(op="gated_rms_norm", dtypes=DTYPES, leaves_open=["mixed-dtypes"])
def gated_rms_norm(
    x: Array, gate: Array, weight: Array, eps: float = 1e-6, activation: str = "silu"
) -> Array:
    return run("GatedRMSNorm", x, weight, gate, epsilon=eps, activation=activation)[0]


@declare(
    op="attention",
    dtypes=DTYPES,
    fixed={"causal": True},
    sizes={"length": [19, 1, 64, 129], "depth": [16, 8, 40, 128], "value_depth": ["same"]},
    leaves_open=["mixed-dtypes"],
)
def group_query_attention_sinks(q: Array, k: Array, v: Array, sinks: Array) -> Array:
    batch, heads, length, depth = q.shape
    lengths = np.full(batch, length - 1, np.int32), np.int32(length)
    packed = (joined(x.swapaxes(1, 2)) for x in (q, k, v))
    arrays = *packed, None, None, *lengths, None, None, None, None, sinks
    y, *_ = run("GroupQueryAttention", *arrays, outputs=3, num_heads=heads, kv_num_heads=k.shape[1])
    return y.reshape(batch, length, heads, depth).swapaxes(1, 2)


@declare(
    op="route",
    dtypes=DTYPES,
    fixed={"score": "sigmoid"},
    precision="relaxed",
    leaves_open=["tiny-sums", "nan"],
)
def moe_group_router(
    logits: Array, bias: Array, k: int, groups: int = 1, keep_groups: int = 1
) -> tuple[Array, Array]:
    options: Any = {"top_k": k, "n_group": groups, "topk_group": keep_groups, "group_topk": 2}
    (logs,) = run("MoEGroupRouter", logits, bias.astype("f4"), router_sentinel=-np.inf, **options)
    experts = np.argsort(logs)[:, -k:]
    chosen = np.exp(np.take_along_axis(logs, experts, 1).astype("f4"))
    return (chosen / chosen.sum(1, keepdims=True)).astype(logits.dtype), experts


@declare(op="causal_conv1d", dtypes=["float32"])
def causal_conv_with_state(
    x: Array, weight: Array, bias: Array = None, state: Array = None, activation: Any = None
) -> tuple[Array, Array]:
    arrays = x.mT, weight.T[:, None], bias, swapped(state)
    y, state = run("CausalConvWithState", *arrays, outputs=2, activation=activation)
    return y.mT, state.mT


@declare(op="gated_delta_rule", dtypes=["float32"])
def linear_attention(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array = None,
    scale: Any = None,
) -> tuple[Array, Array]:  # fmt: skip
    arrays = *map(joined, (q, k, v)), state, joined(log_decay), beta
    options: Any = {"q_num_heads": q.shape[2], "kv_num_heads": v.shape[2], "scale": scale}
    y, state = run("LinearAttention", *arrays, outputs=2, **options)
    return y.reshape(v.shape), state


@declare(op="gated_delta_rule", dtypes=DTYPES, fixed={"normalize": False}, leaves_open=["empty"])
def gated_delta_net(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array = None,
    scale: Any = None,
) -> tuple[Array, Array]:  # fmt: skip
    arrays = q, k, v, None, log_decay, beta, swapped(state)
    y, state = run("GatedDeltaNet", *arrays, outputs=2, scale=scale)
    return y, state.mT


KERNELS = [
    matmul_nbits,
    skip_simplified_layer_normalization,
    gated_rms_norm,
    group_query_attention_sinks,
    moe_group_router,
    causal_conv_with_state,
    linear_attention,
    gated_delta_net,
]
