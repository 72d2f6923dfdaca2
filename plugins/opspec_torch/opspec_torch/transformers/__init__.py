"""Hugging Face transformers on opspec's kernels."""

from opspec_torch.transformers.attention import register
from opspec_torch.transformers.patching import patch

__all__ = ["patch", "register"]
