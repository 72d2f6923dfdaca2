"""Liger-Kernel's Triton kernels. Without a GPU, add `--interpret`."""

import torch
from liger_kernel.transformers import functional as L
from torch import Tensor

from opspec_conformance import declare


@declare(op="rms_norm", overwrites=["cotangent"])
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0
) -> Tensor:
    return L.liger_rms_norm(x, weight, eps, offset)


@declare(op="layer_norm")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return L.liger_layer_norm(x, weight, bias, eps)


@declare(op="swiglu", sizes={"rank": [2, 1, 3]}, overwrites=["gate", "up"])
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return L.liger_swiglu(gate, up)


@declare(op="softmax")
def softmax(x: Tensor) -> Tensor:
    return L.liger_softmax(x)


@declare(op="rotary", precision="relaxed", overwrites=["x", "cotangent"], leaves_open=["empty"])
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    keys = torch.zeros_like(x[:, :1])
    return L.liger_rope(x, keys, cos, sin, rotary_dim=2 * cos.shape[-1])[0]


@declare(
    op="cross_entropy",
    sizes={"rank": 2},
    overwrites=["logits"],
    leaves_open=["empty", "huge-scores"],
)
def cross_entropy(logits: Tensor, labels: Tensor, **options: object) -> Tensor:
    return L.liger_cross_entropy(logits, labels, **options)


@declare(
    op="linear_cross_entropy",
    sizes={"rank": 2},
    result_dtypes={"loss": "float32"},
    leaves_open=["empty", "mixed-dtypes", "huge-scores", "bad-labels"],
)
def fused_linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, **options: object
) -> Tensor:
    return L.liger_fused_linear_cross_entropy(x, weight.T, labels, **options)


KERNELS = [rms_norm, layer_norm, swiglu, softmax, rope, cross_entropy, fused_linear_cross_entropy]
