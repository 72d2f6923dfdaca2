"""Calls of the gates and the fused norms."""

import torch

WIDTH = 512


def pair(rows):
    return torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


CALLS = {
    "glu": lambda n: (pair(n), {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}),
    "add_rms_norm": lambda n: ((*pair(n), torch.randn(WIDTH)), {}),
    "gated_rms_norm": lambda n: ((*pair(n), torch.randn(WIDTH)), {"group_size": 128}),
}
