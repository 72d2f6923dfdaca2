"""Paddle's accelerators: GPUs, XPUs and the custom devices of other vendors."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import paddle

_TF32 = "FLAGS_cublas_allow_tf32"


@functools.cache
def accelerators() -> tuple[str, ...]:
    """The kinds of accelerator that this machine has, such as "gpu"."""
    kinds = [device.partition(":")[0] for device in paddle.device.get_available_device()]
    return tuple(kind for kind in dict.fromkeys(kinds) if kind != "cpu")


def current() -> str:
    """Where Paddle makes new tensors, such as "gpu:1"."""
    return paddle.get_device() if accelerators() else "cpu"


def placed_on(device: str) -> AbstractContextManager[Any]:
    """Make new tensors on this kind of device. A constant on another would move results."""
    is_place_to_compute = device in ("cpu", *accelerators())  # Unlike pinned memory.
    if current().partition(":")[0] == device or not is_place_to_compute:
        return nullcontext()
    return paddle.device.device_guard(device)


def rounding(device: str) -> str | None:
    """How to stop float32 products on this kind of device from running in TF32, if they do."""
    with suppress(ValueError):  # Only GPU builds have the flag.
        if device == "gpu" and paddle.get_flags(_TF32)[_TF32]:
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
