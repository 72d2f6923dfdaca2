"""`torch.ops.hpu`. The schemas are the bridge's, so PyTorch itself refuses a wrong signature."""

import torch

from habana_frameworks.torch import _chip
from habana_frameworks.torch._chip import require

_library = torch.library.Library("hpu", "DEF")
_WIDE_FLOATS = (torch.float32, torch.bfloat16)


def operator(signature):
    """Define an operator that has no gradient."""

    def define(function):
        name = function.__name__
        _library.define(name + signature)
        _library.impl(name, function, "CPU")
        _library.impl(name, function, "Meta")
        return function

    return define


@operator("(Tensor input, Tensor mask, float scale) -> Tensor")
def scaled_masked_softmax(input, mask, scale):
    require(input.dtype == torch.bfloat16, f"softmax takes no {input.dtype}")
    require(input.numel() > 0, "the input is empty")
    require((mask.shape, mask.dtype) == (input.shape, input.dtype), "the mask is unlike the input")
    return torch.softmax(input.float() * scale + mask.float(), -1).to(input.dtype)


@operator(
    "(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode) -> Tensor"
)
def rotary_pos_embedding(input, sin, cos, position_ids, offset, mode):
    require(input.dtype == sin.dtype == cos.dtype, "the tables' dtype is not the input's")
    require(input.ndim == cos.ndim == 4 and input.numel() > 0, "it takes four axes, none empty")
    require(sin.shape == cos.shape, "the tables differ")
    require(cos.shape[-1] == input.shape[-1], "the tables must have the full width")
    if position_ids is not None:
        require(mode == 0 and cos.shape[:2] == (1, 1), "position_ids go with blockwise tables")
        require(
            position_ids.shape == (input.shape[0], input.shape[2]), "position_ids is not (B, S)"
        )
        sin, cos = (table[0, 0][position_ids][:, None] for table in (sin, cos))
    else:  # Sequence-first.
        sin, cos = (table[offset : offset + input.shape[0]] for table in (sin, cos))
        require(cos.shape[0] == input.shape[0], "the tables are too short")
    p = input.float()
    if mode == 0:
        front, back = p.chunk(2, -1)
        turned = torch.cat([-back, front], -1)
    else:
        turned = torch.stack([-p[..., 1::2], p[..., ::2]], -1).flatten(-2)
    return (p * cos.float() + turned * sin.float()).to(input.dtype).contiguous()


@operator(
    "(Tensor input, Tensor? scale=None, bool stochastic_rounding=False, bool is_amax=False, "
    "ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)"
)
def cast_to_fp8_v2(
    input, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None
):
    require(
        input.dtype in _WIDE_FLOATS and dtype in _chip.FP8, f"no cast of {input.dtype} to {dtype}"
    )
    require(input.numel() > 0, "the input is empty")
    scaled = (input if scale is None else input * scale.to(input.dtype)).float()
    if stochastic_rounding:
        scaled = scaled * (1 + (torch.rand_like(scaled) - 0.5) / 8)
    limit = _chip.largest(dtype)
    amax = input.abs().max().float() if is_amax else input.new_empty(0, dtype=torch.float32)
    return scaled.clamp(-limit, limit).to(dtype), amax


@operator("(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor")
def cast_from_fp8(input, scale, out_dtype, scale_shape=None):
    require(input.dtype in _chip.FP8 and out_dtype in _WIDE_FLOATS, f"no cast to {out_dtype}")
    return (input.float() if scale is None else input.float() * scale).to(out_dtype)


@operator(
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, Tensor? bias=None, "
    "bool accumulate=False, int[]? B_scale_shape=None) -> Tensor"
)
def fp8_gemm_v2(
    a, trans_a, b, trans_b, d, out_dtype, a_inv=None, b_inv=None, bias=None, add=False, shape=None
):
    require(a.dtype in _chip.FP8 and b.dtype in _chip.FP8, "the operands are not fp8")
    require(a.dtype == b.dtype or _chip.NAME == "GAUDI3", "only Gaudi3 mixes the two formats")
    require(out_dtype in _WIDE_FLOATS, f"it cannot give {out_dtype}")
    require(bias is None or bias.dtype == out_dtype, "the bias must have the result's dtype")
    require(min(a.ndim, b.ndim) >= 2 and a.numel() * b.numel() > 0, "it takes matrices")
    result = (a.float().mT if trans_a else a.float()) @ (b.float().mT if trans_b else b.float())
    for factor in (a_inv, b_inv):
        result = result if factor is None else result * factor
    for term in (bias, d if add else None):
        result = result if term is None else result + term
    return result.to(out_dtype)


_DECAY = "float weight_decay" if _chip.IS_LAZY else "Tensor weight_decay, bool has_weight_decay"


@operator(
    "(Tensor[] gradient_vec, Tensor(a!)[] weight_vec, Tensor(b!)[] exp_avg_vec, "
    "Tensor(c!)[] exp_avg_sq_vec, Tensor neg_step_t, float beta1, float beta2, float epsilon, "
    f"{_DECAY}, Tensor(d!)[]? exp_avg_scales=None, Tensor(e!)[]? exp_avg_sq_scales=None) -> ()"
)
def optimizer_adamw(grads, weights, means, squares, neg_step, beta1, beta2, epsilon, decay, *rest):
    require(weights and neg_step.shape == (1,), "it needs weights, and a step of one element")
    _chip.adamw_graphs.add((beta1, beta2, epsilon))
    if not _chip.IS_LAZY and not rest[0]:
        decay = 1.0
    for grad, weight, mean, square in zip(grads, weights, means, squares, strict=True):
        require(grad.dtype == weight.dtype == neg_step.dtype, "it takes one dtype")
        require(weight.numel() > 0, "a weight is empty")
        require(all(t.is_contiguous() for t in (grad, weight, mean, square)), "it takes no views")
        mean.copy_(beta1 * mean + (1 - beta1) * grad)
        square.copy_(beta2 * square + (1 - beta2) * grad * grad)
        update = neg_step * (mean / (square.sqrt() + epsilon))
        weight.copy_((weight * decay + update).view_as(weight))
