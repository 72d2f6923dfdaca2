"""Casts that round correctly, which Paddle's do not always do on a CPU."""

import paddle
from paddle import Tensor, _C_ops

from opspec_paddle.memory import device_of

DTYPE_NAMES = {
    dtype: name
    for name, dtype in vars(paddle).items()
    if isinstance(dtype, paddle.dtype) and name == dtype.name.lower()
}

_FLUSH = 2.0**90  # Below 2**-60 all underflows, and above 2**-36 nothing is rounded.


def cast(x: Tensor, dtype: str) -> Tensor:
    source = DTYPE_NAMES[x.dtype]
    if source == dtype:
        return x
    if dtype == "float16":
        return _C_ops.cast(_flushed(cast(x, "float32"), 1 / _FLUSH), paddle.float16)
    if dtype == "float8_e4m3fn" and device_of(x) == "cpu":
        return _to_e4m3(cast(x, "float32"))
    if source == "float16" and not x.stop_gradient:  # Its gradient is cast to float16.
        return cast(_flushed(_C_ops.cast(x, paddle.float32), _FLUSH), dtype)
    return _C_ops.cast(x, getattr(paddle, dtype))


def _flushed(x: Tensor, factor: float) -> Tensor:
    """Paddle turns numbers near 2**-80 into float16 ones near 2**-20. This underflows them first.

    A small `factor` does so to `x`, and a large one to its gradient.
    """
    return scaled(scaled(x, factor), 1 / factor)


def constant(value: float, dtype: paddle.dtype) -> Tensor:
    """A 0-d tensor, in a third of the time that `paddle.full` takes."""
    return _C_ops.full((), value, dtype, paddle.framework._current_expected_place())


def scaled(x: Tensor, factor: float) -> Tensor:
    """`x * factor`. Paddle's own adds a zero, and so loses the sign of one."""
    return _C_ops.multiply(x, constant(factor, x.dtype))


def _to_e4m3(x: Tensor) -> Tensor:
    """Paddle turns NaN into 448, and 470 into NaN."""
    nan = constant(470.0, x.dtype)
    return _C_ops.cast(_C_ops.masked_fill(x, paddle.isnan(x), nan), paddle.float8_e4m3fn)
