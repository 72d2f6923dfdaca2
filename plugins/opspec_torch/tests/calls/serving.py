"""Calls of attention on a paged cache, and of the merging of its parts."""

import torch


def normal(*shape):
    return torch.randn(shape) / 2


def paged(n, *widths):
    """Decoding, for a sequence of up to 8 keys for each 16 rows."""
    batch = max(n // 16, 4)
    table = torch.randperm(2 * batch).reshape(batch, 2)
    return *(normal(2 * batch, 4, *width) for width in widths), table, torch.randint(9, (batch,))


def queries(n, depth):
    return normal(max(n // 16, 4), 4, depth)


CALLS = {
    "merge_attention": lambda n: ((normal(2, n, 4, 32), normal(2, n, 4)), {}),
    "paged_attention": lambda n: ((queries(n, 32), *paged(n, (2, 32), (2, 16))), {}),
    "latent_attention": lambda n: (
        (queries(n, 32), queries(n, 8), *paged(n, (32,), (8,))),
        {"scale": 0.2},
    ),
}
