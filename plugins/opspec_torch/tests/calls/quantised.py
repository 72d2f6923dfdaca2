"""Calls of the operators on block-quantised arrays."""

import torch

WIDTH = 128


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def mxfp4(rows):
    return random_bytes(rows, WIDTH // 2), random_bytes(rows, WIDTH // 32, low=122, high=128)


CALLS = {
    "quantize_blocks": lambda n: ((torch.randn(n, WIDTH),), {"format": "mxfp4"}),
    "block_scaled_linear": lambda n: (
        (*mxfp4(n), *(x.T for x in mxfp4(16))),
        {"x_format": "mxfp4", "weight_format": "mxfp4", "dtype": "float32"},
    ),
    "quantized_linear": lambda n: (
        (
            torch.randn(n, WIDTH),
            random_bytes(WIDTH // 2, 16),
            torch.rand(2, 16) / 50,
            random_bytes(2, 16, high=16),
        ),
        {"group_size": WIDTH // 2},
    ),
}
