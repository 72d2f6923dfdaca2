"""Custom gradients."""

from collections.abc import Callable
from typing import Any, TypeAlias

import paddle
from paddle import Tensor
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

Tensors: TypeAlias = tuple[Tensor, ...]
Forward: TypeAlias = Callable[[Tensors], Tensors]
Backward: TypeAlias = Callable[..., tuple[Tensor | None, ...]]


def apply(forward: Forward, backward: Backward, tensors: Tensors) -> Tensors:
    """Return `forward(tensors)`, with `backward` as its gradient."""
    if paddle.in_dynamic_mode():
        return tuple(_Eager.apply(forward, backward, *tensors))
    return _in_graph(forward, backward, tensors)


def _in_graph(forward: Forward, backward: Backward, tensors: Tensors) -> Tensors:
    ctx, count = StaticPyLayerContext(), len(tensors)
    wanted = [not tensor.stop_gradient for tensor in tensors]

    def run(*inputs: Tensor) -> Tensors:
        outputs = forward(inputs)
        ctx.save_for_backward(*inputs, *outputs)
        return outputs

    def gradients(*cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensor()
        return backward(saved[:count], saved[count:], cotangents, wanted, False)

    outputs = paddle.utils.flatten(paddle.static.nn.static_pylayer(run, list(tensors), gradients))
    for output in outputs:  # Paddle would ask `forward`, which need not be differentiable.
        output.stop_gradient = False
    return tuple(outputs)


class _Eager(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, *tensors: Tensor) -> Tensors:
        outputs = forward(tensors)
        ctx.run_backward = backward
        ctx.wanted = [not tensor.stop_gradient for tensor in tensors]
        ctx.versions = [tensor.inplace_version for tensor in (*tensors, *outputs)]
        ctx.save_for_backward(*tensors, *outputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensor(), len(ctx.wanted)
        # Paddle makes this check for its own operators, but not for a `PyLayer`.
        if any(t.inplace_version > was for t, was in zip(saved, ctx.versions, strict=True)):
            raise RuntimeError(
                "An input or a result of an opspec operator was changed in place before its "
                "gradient was taken. Change a clone, or change it after the backward pass."
            )
        again = paddle.is_grad_enabled()
        return ctx.run_backward(saved[:count], saved[count:], cotangents, ctx.wanted, again)
