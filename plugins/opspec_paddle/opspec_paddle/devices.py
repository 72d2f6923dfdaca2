"""Paddle's accelerators: GPUs, XPUs and the custom devices of other vendors."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle

_TF32 = "FLAGS_cublas_allow_tf32"


@functools.cache
def accelerators() -> tuple[str, ...]:
    """The kinds that this machine has, such as "gpu"."""
    kinds = [device.partition(":")[0] for device in paddle.device.get_available_device()]
    return tuple(kind for kind in dict.fromkeys(kinds) if kind != "cpu")


def current() -> str:
    """Where Paddle makes new tensors, such as "gpu:1"."""
    return paddle.get_device() if accelerators() else "cpu"


def placed_on(device: str) -> AbstractContextManager[Any]:
    """Make new tensors on this kind of device. A constant elsewhere would draw results there."""
    is_place_to_compute = device in ("cpu", *accelerators())  # Pinned memory is none.
    if current().partition(":")[0] == device or not is_place_to_compute:
        return nullcontext()
    return paddle.device.device_guard(device)


def rounding(device: str) -> str | None:
    """How to stop float32 products on this kind of device from running in TF32, if they do."""
    has_flag = device == "gpu" and _TF32 in paddle.base.core.globals()  # Only GPU builds have it.
    if has_flag and paddle.get_flags(_TF32)[_TF32]:
        return f'call paddle.set_flags({{"{_TF32}": False}})'
    return None


@contextmanager
def exact_products() -> Iterator[None]:
    was_rounding = rounding("gpu")
    if was_rounding:
        paddle.set_flags({_TF32: False})
    try:
        yield
    finally:
        if was_rounding:
            paddle.set_flags({_TF32: True})
