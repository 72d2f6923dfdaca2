"""Plays the Gaudi PyTorch bridge 1.24.1 on the CPU, from its documented signatures and quirks.

It knows nothing of opspec, and refuses any call outside the forms that the bridge documents.
Where the bridge promises nothing, it gives the least helpful answer that would be reasonable.

    STAND_IN_DEVICE     GAUDI, GAUDI2 or GAUDI3; empty for a machine with no driver
    PT_HPU_LAZY_MODE    0, the default, or 1; read once, as the bridge does
"""

from habana_frameworks.torch import _device, _operators, core, hpu  # noqa: F401

_device.register(hpu)
