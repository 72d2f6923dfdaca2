"""Calls of the operators of a dense transformer, and of its training."""

import torch

import opspec

WIDTH = 512


def normal(*shape):
    return torch.randn(shape) / 2


def matrix(*shape):
    return normal(*shape) / shape[0] ** 0.5


def heads(rows):
    return normal(2, 2, max(rows // 16, 4), 32)


def tokens(rows):
    return normal(2, max(rows // 16, 4), 64)


def compositional_weights():
    shapes = (64, 64), (64, 64), (64, 12), (64, 6), (7, 1), (8, 5)
    return opspec.CompositionalWeights(*(matrix(*shape) for shape in shapes))


CALLS = {
    "softmax": lambda n: ((normal(n, WIDTH),), {"bias": normal(WIDTH)}),
    "attention": lambda n: ((heads(n), heads(n), heads(n)), {"causal": True}),
    "mha": lambda n: (
        (tokens(n), opspec.MhaWeights(*(matrix(64, 64) for _ in range(4)))),
        {"heads": 2, "causal": True},
    ),
    "compositional_attention": lambda n: (
        (tokens(n), tokens(n), tokens(n), compositional_weights()),
        {"heads": 2, "rules": 3},
    ),
    "linear": lambda n: ((normal(n, WIDTH), matrix(WIDTH, 16), normal(16)), {}),
    "fp8_linear": lambda n: ((normal(n, WIDTH), matrix(WIDTH, 16)), {"weight_scale": 64.0}),
    "layer_norm": lambda n: ((normal(n, WIDTH), normal(WIDTH), normal(WIDTH)), {}),
    "rms_norm": lambda n: ((normal(n, WIDTH), normal(WIDTH)), {}),
    "gelu": lambda n: ((normal(n, WIDTH),), {}),
    "swiglu": lambda n: ((normal(n, WIDTH), normal(n, WIDTH)), {}),
    "dropout": lambda n: ((normal(n, WIDTH),), {"rate": 0.25, "seed": 3}),
    "rotary": lambda n: (
        (normal(2, 32, max(n // 16, 4), 128), *(normal(max(n // 16, 4), 64) for _ in range(2))),
        {},
    ),
    "cross_entropy": lambda n: ((normal(n, WIDTH), torch.randint(WIDTH, (n,))), {}),
    "linear_cross_entropy": lambda n: (
        (normal(n, 16), matrix(16, WIDTH), torch.randint(WIDTH, (n,))),
        {},
    ),
    "quantize_fp8": lambda n: ((normal(n, WIDTH), 32.0), {}),
    "unscale_gradients": lambda n: (([normal(n, WIDTH).half()], 8.0), {}),
    "adamw": lambda n: (
        (
            *([normal(n, WIDTH).bfloat16()] for _ in range(2)),
            *([normal(n, WIDTH).square()] for _ in range(2)),
            torch.tensor(3),
        ),
        {"lr": 0.1},
    ),
    "update_fp8_scale": lambda n: ((torch.ones(n), torch.rand(4, n)), {}),
    "update_loss_scale": lambda n: (
        (torch.tensor(8.0), torch.tensor(1999), torch.tensor(0), torch.tensor(False)),
        {},
    ),
}
