"""Calls of the operators of a mixture of experts."""

import torch

CALLS = {
    "route": lambda n: (
        (torch.randn(n, 16),),
        {"k": 3, "bias": torch.randn(16) / 16, "groups": 4, "keep_groups": 2},
    ),
    "grouped_linear": lambda n: (
        (torch.randn(n, 32), torch.randn(3, 32, 16), torch.tensor([n // 2, 0, n // 4])),
        {"bias": torch.randn(3, 16)},
    ),
}
