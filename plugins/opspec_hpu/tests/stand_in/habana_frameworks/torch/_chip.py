"""The state of the make-believe card, and how it holds numbers."""

import os

import torch

NAME = os.environ["STAND_IN_DEVICE"]
IS_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

is_acquired = False
"""A card belongs to one process, from its first use."""
queued = 0
"""Operations that lazy mode would still be holding back."""
adamw_graphs = set()
"""The betas and epsilon are constants of a compiled graph, so each new value costs another."""


def largest(dtype):
    return 240.0 if (NAME, dtype) == ("GAUDI2", torch.float8_e4m3fn) else torch.finfo(dtype).max


def hold(values):
    """Reduce `values`, in place, to what the card can store."""
    if NAME == "GAUDI" and values.dtype in (torch.float16, *FP8):
        raise RuntimeError(f"{values.dtype} needs Gaudi2 or later")
    if values.dtype == torch.float64:
        values.copy_(values.float())
    elif values.dtype == torch.float8_e4m3fn:
        limit = largest(values.dtype)
        values.copy_(values.float().clamp(-limit, limit))


def require(condition, message):
    if not condition:
        raise RuntimeError(f"stand-in bridge: {message}")
