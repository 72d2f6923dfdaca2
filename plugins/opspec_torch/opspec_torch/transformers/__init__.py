"""Hugging Face transformers on opspec's kernels."""

from opspec_torch.transformers.patching import patch, unpatch
from opspec_torch.transformers.registration import register
from opspec_torch.transformers.verification import verify

__all__ = ["patch", "register", "unpatch", "verify"]
