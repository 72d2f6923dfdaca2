"""Calls of the operators of sampling."""

import torch

CALLS = {
    "filter_logits": lambda n: (
        (torch.randn(n, 64),),
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    ),
}
