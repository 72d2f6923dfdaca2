import math

import torch
from torch.autograd.function import once_differentiable

from habana_frameworks.torch._chip import require


class FusedSDPA(torch.autograd.Function):
    """A row that hides every key gives NaN, and the mask gets no gradient."""

    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        window_size=(-1, -1),
        sink=None,
    ):
        require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
        require(min(q.numel(), k.numel(), v.numel()) > 0, "an input is empty")
        require(type(is_causal) is bool and type(dropout_p) is not bool, "options are out of order")
        require(q.numel() > 1 or dropout_p > 0, "a q of one element is taken for the seed")
        require(softmax_mode != "fp32" or q.dtype == torch.bfloat16, "that mode is for bfloat16")
        is_plain = valid_seq_len is None and sink is None and window_size == (-1, -1)
        require(is_plain and softmax_mode in ("None", "fp32"), "the stand-in lacks that option")
        (batch, heads, length, depth), keys = q.shape, k.shape[2]
        ctx.scale = 1 / math.sqrt(depth) if scale is None else scale
        scores = q.float() @ _for_each_head(k, heads).mT * ctx.scale
        if attn_mask is not None:
            shapes = [(batch, 1, 1, keys), (batch, 1, length, keys), (batch, heads, length, keys)]
            require(not is_causal, "is_causal takes no mask")
            require(attn_mask.dtype == q.dtype, "the mask must be additive, in q's dtype")
            require(attn_mask.shape in shapes, "the mask has another shape")
            scores = scores + attn_mask.float()
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
        if softmax_mode != "fp32":  # The bridge then keeps each row's maximum in q's dtype.
            scores = scores.to(q.dtype).float()
        weights = scores.softmax(-1)
        keep = torch.ones_like(weights)
        if dropout_p > 0:
            require(dropout_p < 1, "dropout_p must be below 1")
            keep = (torch.rand(weights.shape, device=q.device) >= dropout_p) / (1 - dropout_p)
        ctx.save_for_backward(q, k, v, weights, keep)
        return ((weights * keep).to(q.dtype).float() @ _for_each_head(v, heads)).to(q.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, dout):
        q, k, v, weights, keep = ctx.saved_tensors
        heads, dout = q.shape[1], dout.float()
        dweights = dout @ _for_each_head(v, heads).mT * keep
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) * ctx.scale
        dq = dscores @ _for_each_head(k, heads)
        dk, dv = dscores.mT @ q.float(), (weights * keep).mT @ dout
        dk, dv = (full.unflatten(1, (k.shape[1], -1)).sum(2) for full in (dk, dv))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), *[None] * 12


def _for_each_head(tensor, heads):
    groups = tensor.float()[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1)
    return groups.flatten(1, 2)


class RotaryPosEmbeddingHelperV2(torch.autograd.Function):
    """Blockwise, on (B, H, S, E). If any of its inputs is float32, so is the result."""

    @staticmethod
    def forward(ctx, p, cos, sin, position_ids):
        dtype = torch.float32 if torch.float32 in (cos.dtype, sin.dtype) else p.dtype
        p, cos, sin = p.to(dtype), cos.to(dtype), sin.to(dtype)
        return torch.ops.hpu.rotary_pos_embedding(p, sin, cos, position_ids, 0, 0)

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError("The stand-in lacks this backward pass.")


class RotaryPosEmbeddingHelperV3(torch.autograd.Function):
    """Pairwise, on (S, B, H, E). The cache is (S, B or 1, pairs, 2), with the cosine first."""

    @staticmethod
    def forward(ctx, p, rope_cache):
        length, width = p.shape[0], 2 * rope_cache.shape[-2]
        require(rope_cache.shape[-1] == 2, "the cache must end in (pairs, 2)")
        cache = rope_cache[:length].reshape(length, -1, 1, width // 2, 2).to(p.dtype)
        cos, sin = (torch.stack([half, half], -1).flatten(-2) for half in cache.unbind(-1))
        turned = torch.ops.hpu.rotary_pos_embedding(p[..., :width], sin, cos, None, 0, 1)
        return torch.cat([turned, p[..., width:]], -1)

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError("The stand-in lacks this backward pass.")
