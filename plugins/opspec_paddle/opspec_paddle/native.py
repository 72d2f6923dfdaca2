"""Kernels made of Paddle's own operators, for graphs and small inputs.

They compute 16-bit data in float32. Softmax, attention and cross entropy are not here, because
on a CPU Paddle's softmax is wrong for any score more than 64 below the largest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional
from paddle.pir import Value

from opspec import Call, Kernel
from opspec.plugin import FLOAT_DTYPES
from opspec_paddle.casts import DTYPE_NAMES, cast
from opspec_paddle.private_api import adamw_, constant, where

native_kernel: Callable[..., Kernel] = functools.partial(
    Kernel, framework="paddle", devices=None, dtypes=FLOAT_DTYPES, name="native"
)
# On a CPU, few of Paddle's operators take 16 bits, and the stock kernels do not widen them.
stock_kernel = functools.partial(native_kernel, dtypes=("float64", "float32"))

_SATURATED = 10.0
_LARGEST_EPS = 1e-3


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, given its arrays in at least float32, and with its result rounded back."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Tensor:
        dtype = DTYPE_NAMES[args[0].dtype]
        wide = "float64" if dtype == "float64" else "float32"

        def widen(x: Any) -> Any:
            return cast(x, wide) if isinstance(x, (Tensor, Value)) else x

        result = function(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        return cast(result, dtype)

    return run


@_widened
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Paddle would copy a transposed view, but takes a flag for one.
    flips = paddle.in_dynamic_mode() and weight.strides == [1, weight.shape[0]]
    y = paddle.matmul(x, weight.T if flips else weight, False, flips)
    return y if bias is None else paddle.add(y, bias)


@_widened
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    if weight is None or x.stop_gradient:
        return functional.layer_norm(x, x.shape[-1], weight, bias, eps)
    # Paddle's gradient of `x` ignores the weight, unless the weight's gradient is computed too.
    if not paddle.in_dynamic_mode():  # A graph computes it for any value not marked to stop.
        weight = paddle.assign(weight)
        weight.stop_gradient = False
        return functional.layer_norm(x, x.shape[-1], weight, bias, eps)
    y = paddle.multiply(functional.layer_norm(x, x.shape[-1], None, None, eps), weight)
    return y if bias is None else paddle.add(y, bias)


def declines_layer_norm(call: Call) -> str | None:
    if call["x"].ndim == 1:
        return "Paddle's layer_norm needs two axes"
    if call["eps"] > _LARGEST_EPS:
        return f"Paddle's layer_norm takes an eps of at most {_LARGEST_EPS}"
    return None


@_widened
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    # For a large |x|, the erf form's result overflows, and so does the tanh form's gradient.
    near = functional.gelu(functional.hardtanh(x, -_SATURATED, _SATURATED), approximate)
    return where(paddle.greater_equal(x, constant(_SATURATED, x.dtype)), x, near)


@_widened
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.swiglu(gate, up)


@_widened
def dropout(x: Tensor, *, rate: float) -> Tensor:
    if rate == 0:
        return paddle.assign(x)
    # Paddle's own factor comes from a float32 rate, and so loses digits as that nears 1.
    kept = functional.dropout(x, rate, mode="downscale_in_infer")
    return kept * (1 / (1 - rate) if rate < 1 else 0.0)


def adamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    step: Tensor,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float | Sequence[float],
) -> None:
    rate = paddle.full((1,), lr, "float32")
    count = cast(step, "float64").reshape((1,)) + 1
    # In place of a count, Paddle keeps each beta to the power of the coming step.
    powers = [cast(paddle.full((1,), beta, "float64") ** count, "float32") for beta in betas]
    decays = weight_decay if isinstance(weight_decay, Sequence) else [weight_decay] * len(params)
    for p, g, m, v, decay in zip(params, grads, exp_avgs, exp_avg_sqs, decays, strict=True):
        tensors = (p, g, rate, m, v, None, *powers, None, None)
        numbers = map(float, (*betas, eps, 1, decay))
        # With decay; not lazy; no master copy; leave the powers as they are; not AMSGrad.
        adamw_(*tensors, *numbers, True, False, 1000, False, True, False)
    paddle.assign(step + 1, step)


def _declines_linear(call: Call) -> str | None:
    is_empty = 0 in (*call["x"].shape, *call["weight"].shape)
    return "Paddle cannot differentiate one operand of an empty product" if is_empty else None


def _declines_adamw(call: Call) -> str | None:
    is_dense = all(info.strides in (None, _dense(info.shape)) for info in call.arrays.values())
    return None if is_dense else "it takes only contiguous tensors"


def _dense(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


KERNELS = [
    native_kernel("linear", linear, declines=_declines_linear),
    native_kernel("layer_norm", layer_norm, declines=declines_layer_norm),
    native_kernel("gelu", gelu),
    native_kernel("swiglu", swiglu),
    native_kernel("dropout", dropout),
    native_kernel("adamw", adamw, declines=_declines_adamw, dtypes=("float32",)),
]
