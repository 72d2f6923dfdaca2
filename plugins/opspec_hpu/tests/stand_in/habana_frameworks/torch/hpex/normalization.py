import torch
from torch.autograd.function import once_differentiable

from habana_frameworks.torch._chip import require


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False):
        require(data_in.dtype == gamma.dtype, "gamma must have the data's dtype")
        require(data_in.ndim == 3 and data_in.numel() > 0, "it takes three axes, none empty")
        require(gamma.shape == data_in.shape[-1:], "gamma must be (width,)")
        x = data_in.float()
        inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        if fast_math:
            inverse = inverse.bfloat16().float()
        ctx.save_for_backward(data_in, gamma, inverse)
        return (x * inverse * gamma.float()).to(data_in.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        data_in, gamma, inverse = ctx.saved_tensors
        unit, scaled = data_in.float() * inverse, grad.float() * gamma.float()
        ddata = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
        dgamma = (grad.float() * unit).sum((0, 1))
        return ddata.to(grad.dtype), dgamma.to(grad.dtype), None, None, None, None
