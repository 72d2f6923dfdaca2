"""Kernels and shorthands that the tests of `check_against` share."""

import torch
from torch.nn import functional as F


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def said(report):
    return " ".join(repr(report).split())


def failed_cases(report):
    return [result.case.rpartition("/")[2] for result in report.failures]


def gated_norm(x, gate, weight, eps=1e-6):
    y = x.float() * F.silu(gate.float())
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return y.to(x.dtype) * weight


def gated_norm_inputs(dtype=torch.float32):
    return (
        randn(6, 128, dtype=dtype),
        randn(128, 6, dtype=dtype).T.contiguous(),
        torch.ones(128).to(dtype),
    )


def rewritten(x, gate, weight, eps=1e-6):
    y = x.float() * gate.float() * torch.sigmoid(gate.float())
    size = torch.linalg.vector_norm(y, dim=-1, keepdim=True)
    return (y / (size * size / x.shape[-1] + eps).sqrt() * weight.float()).to(x.dtype)


def with_backward(forward, backward):
    """A kernel of one argument, with a hand-written gradient."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, dy):
            return backward(*context.saved_tensors, dy)

    return Kernel.apply
