"""Calls of the recurrences."""

import torch


def steps(rows, *shape):
    return torch.randn(2, max(rows // 64, 4), *shape) / 4


CALLS = {
    "causal_conv1d": lambda n: (
        (steps(n, 16), torch.randn(3, 16), torch.randn(16)),
        {"activation": "silu"},
    ),
    "selective_scan": lambda n: (
        (steps(n, 4, 8), steps(n, 4), -torch.rand(4), steps(n, 2, 6), steps(n, 2, 6)),
        {"softplus": True},
    ),
    "gated_delta_rule": lambda n: (
        (steps(n, 2, 8), steps(n, 2, 8), steps(n, 4, 6), -steps(n, 4).abs(), steps(n, 4).abs()),
        {"normalize": True},
    ),
}
