"""Adding opspec to the implementations that transformers can load a model with."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from opspec_torch.transformers.attention import attention, mask
from opspec_torch.transformers.experts import experts


def register() -> None:
    """Let models be loaded with "opspec" for `attn_implementation` and `experts_implementation`."""
    AttentionInterface.register("opspec", attention)
    # Without a mask function, transformers would pass no mask, and padding would be ignored.
    AttentionMaskInterface.register("opspec", mask)
    ExpertsInterface.register("opspec", experts)
