"""Tensors and NumPy arrays over the same memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# PyTorch does not know NumPy's extension dtypes, so they cross as integers of the same width.
_EXTENSIONS = {getattr(torch, name): name for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")}
_TORCH_EXTENSIONS = {name: dtype for dtype, name in _EXTENSIONS.items()}
_INTEGERS = {1: torch.uint8, 2: torch.uint16}
_WIDEST_LOAD = 16  # Bytes. No GPU asks for more alignment than this.


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, or a copy of any other."""
    extension = _EXTENSIONS.get(tensor.dtype)
    if extension is None:
        return tensor.numpy(force=True)
    import ml_dtypes  # It takes a second to load.

    bits = tensor.detach().resolve_neg().view(_INTEGERS[tensor.itemsize])
    return bits.numpy(force=True).view(getattr(ml_dtypes, extension))


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A view of `array`, or a copy if PyTorch cannot express its layout."""
    array = np.asarray(array)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    extension = _TORCH_EXTENSIONS.get(array.dtype.type.__name__)
    if extension is not None:
        array = array.view(f"u{array.itemsize}")
    tensor = torch.from_numpy(array if array.flags.writeable else _writeable_alias(array))
    return tensor if extension is None else tensor.view(extension)


def _writeable_alias(array: NDArray[Any]) -> NDArray[Any]:
    """PyTorch has no read-only tensors, and warns of that. No kernel writes to its inputs."""
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def to_device(tensor: Tensor, device: str) -> Tensor:
    """Like `Tensor.to`, which would close a slice's gaps, fill out a broadcast and align both."""
    if tensor.device == torch.device(device) or tensor.numel() == 0:
        return tensor.to(device)
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    offset = tensor.data_ptr() % _WIDEST_LOAD // tensor.itemsize
    moved = torch.empty(offset + span, dtype=tensor.dtype, device=device)
    moved[offset:].copy_(tensor.as_strided((span,), (1,)))
    return moved.as_strided(shape, strides, offset)
