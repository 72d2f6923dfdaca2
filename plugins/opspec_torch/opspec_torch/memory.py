"""Tensors and NumPy arrays over the same memory."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from opspec_torch.cuda import ALIGNMENT
from opspec_torch.private_api import is_lazy_zero

# PyTorch does not know NumPy's extension dtypes, so they cross as integers of the same width.
_EXTENSIONS = {
    getattr(torch, name): name
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
}
_TORCH_EXTENSIONS = {name: dtype for dtype, name in _EXTENSIONS.items()}


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, or a copy of any other.

    `Tensor.numpy` would stop its storage from ever being resized, which is how FSDP frees it.
    """
    owner, dtype = tensor.detach().cpu().resolve_conj().resolve_neg(), _numpy_dtype(tensor.dtype)
    if owner.numel() == 0 or is_lazy_zero(owner):
        return np.zeros(owner.shape, dtype)
    if owner.untyped_storage().nbytes() < (owner.storage_offset() + _span(owner)) * dtype.itemsize:
        raise RuntimeError(
            f"A tensor of shape {tuple(owner.shape)} has had its memory freed or shrunk. Restore "
            "its storage before it is used."
        )
    interface = {
        "version": 3,
        "data": (owner.data_ptr(), False),
        "typestr": f"=u{dtype.itemsize}" if tensor.dtype in _EXTENSIONS else dtype.str,
        "shape": tuple(owner.shape),
        "strides": tuple([stride * dtype.itemsize for stride in owner.stride()]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _EXTENSIONS:
        return np.dtype(str(dtype).removeprefix("torch."))
    import ml_dtypes  # It may take a second to load.

    return np.dtype(getattr(ml_dtypes, _EXTENSIONS[dtype]))


def _span(tensor: Tensor) -> int:
    """The length of storage, in elements, from the tensor's first element to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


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
    """`Tensor.to`, but keeping the strides and the misalignment of slices and broadcasts."""
    if tensor.device == torch.device(device) or tensor.numel() == 0:
        return tensor.to(device)
    span, offset = _span(tensor), tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    moved = torch.empty(offset + span, dtype=tensor.dtype, device=device)
    moved[offset:].copy_(tensor.as_strided((span,), (1,)))
    return moved.as_strided(tensor.shape, tensor.stride(), offset)
