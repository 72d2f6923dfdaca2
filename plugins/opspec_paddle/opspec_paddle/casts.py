"""Casts that round correctly, which Paddle's do not always do on a CPU."""

import paddle
from paddle import Tensor

from opspec_paddle.memory import device_of
from opspec_paddle.private_api import constant, masked_fill

DTYPE_NAMES = {
    dtype: name
    for name, dtype in vars(paddle).items()
    if isinstance(dtype, paddle.dtype) and name == dtype.name.lower()
}

_FLUSH = 2.0**90  # Dividing by it zeroes all below 2**-60, and is exact above 2**-36.


def cast(array: Tensor, dtype: str) -> Tensor:
    source = DTYPE_NAMES[array.dtype]
    if source == dtype:
        return array
    if dtype == "float16":
        return paddle.cast(_flushed(cast(array, "float32"), 1 / _FLUSH), paddle.float16)
    if dtype == "float8_e4m3fn" and device_of(array) == "cpu":
        return _to_e4m3(cast(array, "float32"))
    if source == "float16" and not array.stop_gradient:  # Its gradient is cast to float16.
        return cast(_flushed(paddle.cast(array, paddle.float32), _FLUSH), dtype)
    return paddle.cast(array, getattr(paddle, dtype))


def _flushed(x: Tensor, factor: float) -> Tensor:
    """Paddle turns numbers near 2**-80 into float16 ones near 2**-20, so flush them to zero.

    A small `factor` flushes `x`, and a large one flushes its gradient.
    """
    return scaled(scaled(x, factor), 1 / factor)


def scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor`. Paddle's `*` also adds 0, which turns -0 into +0."""
    return paddle.multiply(x, constant(factor, x.dtype))


def _to_e4m3(x: Tensor) -> Tensor:
    """Paddle's cast turns NaN into 448 but 470 into NaN, so each NaN is first replaced by 470."""
    nan = constant(470.0, x.dtype)
    return paddle.cast(masked_fill(x, paddle.isnan(x), nan), paddle.float8_e4m3fn)
