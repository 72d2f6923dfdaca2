"""A kernel's own `backward`, joined to Paddle's autograd, eagerly and in graphs."""

from collections.abc import Callable
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from opspec_paddle.casts import cast
from opspec_paddle.graphs import sizes
from opspec_paddle.private_api import StaticPyLayerContext, constant

Tensors: TypeAlias = tuple[Tensor, ...]
Forward: TypeAlias = Callable[[Tensors], Tensors]
Backward: TypeAlias = Callable[..., tuple[Tensor | None, ...]]


def apply(
    forward: Forward, backward: Backward, arrays: Tensors, keeps_outputs: bool = True
) -> Tensors:
    """Return `forward(arrays)`, with `backward` as its gradient."""
    if not paddle.in_dynamic_mode():
        return _in_graph(forward, backward, arrays)
    watched = [tensor for tensor in arrays if not tensor.stop_gradient]
    anchor = watched[0] if len(watched) == 1 else _Anchor.apply(*watched)
    outputs = _Eager.apply(forward, backward, keeps_outputs, [anchor, *arrays])
    # On a `PyLayer`'s own output, Paddle runs a gradient hook and then ignores what it returns.
    return tuple(y.view(y.shape) if y.is_floating_point() and y.size else y for y in outputs)


def _in_graph(forward: Forward, backward: Backward, tensors: Tensors) -> Tensors:
    """`static_pylayer` returns no empty tensor, so each result and gradient crosses it padded."""
    ctx, count = StaticPyLayerContext(), len(tensors)
    wanted = [not tensor.stop_gradient for tensor in tensors]
    input_axes = [[] if x.stop_gradient else _may_be_empty(x) for x in tensors]
    output_axes: list[list[int]] = []

    def run(*inputs: Tensor) -> Tensors:
        outputs = forward(tuple(map(_unpadded, inputs, input_axes)))
        output_axes[:] = map(_may_be_empty, outputs)
        outputs = tuple(map(_padded, outputs, output_axes))
        ctx.save_for_backward(*inputs, *outputs)
        return outputs

    def gradients(*cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = tuple(map(_unpadded, ctx.saved_tensor(), input_axes + output_axes))
        cotangents = tuple(map(_unpadded, cotangents, output_axes))
        found = backward(saved[:count], saved[count:], cotangents, wanted, False)
        return tuple(map(_padded, found, input_axes))

    inputs = list(map(_padded, tensors, input_axes))
    outputs = paddle.utils.flatten(paddle.static.nn.static_pylayer(run, inputs, gradients))
    for output in outputs:  # Paddle infers the flag from `forward`, which may be opaque.
        output.stop_gradient = False
    return tuple(map(_unpadded, outputs, output_axes))


def _may_be_empty(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size <= 0]


def _padded(x: Any, axes: list[int]) -> Any:
    """With one more slice of zeros on each of `axes`."""
    if x is None or not axes:
        return x
    if x.dtype == paddle.bfloat16:  # On a CPU, its `concat` has no gradient for an empty part.
        return cast(_padded(cast(x, "float32"), axes), "bfloat16")
    for axis in axes:
        shape = [1 if other == axis else size for other, size in enumerate(sizes(x))]
        x = paddle.concat([x, paddle.zeros(shape, x.dtype)], axis)
    return x


def _unpadded(x: Any, axes: list[int]) -> Any:
    return x if x is None or not axes else paddle.slice(x, axes, [0] * len(axes), [-1] * len(axes))


class _Anchor(paddle.autograd.PyLayer):
    """A tensor that depends on all of `tensors`, and passes no gradient to any.

    `paddle.grad` raises if a `PyLayer` returns a gradient that was not asked for, yet does not say
    which were. In a list of inputs it checks only the first tensor, so the anchor leads the list.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.count = len(tensors)
        ctx.set_materialize_grads(False)
        return constant(0.0, paddle.float32)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * ctx.count


class _Eager(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, keeps: bool, anchored: list[Tensor]
    ) -> Tensors:
        tensors = tuple(anchored[1:])
        outputs = forward(tensors)
        ctx.run_backward = backward
        ctx.wanted = [not tensor.stop_gradient for tensor in tensors]
        saved = (*tensors, *outputs) if keeps else tensors
        ctx.versions = [tensor.inplace_version for tensor in saved]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[list[Tensor | None]]:
        saved, count = ctx.saved_tensor(), len(ctx.wanted)
        # Paddle makes this check for its own operators, but not for a `PyLayer`.
        if any(t.inplace_version > was for t, was in zip(saved, ctx.versions, strict=True)):
            raise RuntimeError(
                "An input or a result of an opspec operator was changed in place before its "
                "gradient was taken. Change a clone, or change it after the backward pass."
            )
        inputs, outputs, differentiable = saved[:count], saved[count:], paddle.is_grad_enabled()
        if not differentiable:  # They come with either flag, and a recognizer knows only one.
            cotangents = tuple(None if c is None else c.detach() for c in cotangents)
        gradients = ctx.run_backward(inputs, outputs, cotangents, ctx.wanted, differentiable)
        return ([None, *gradients],)


def recorded(
    function: Callable[..., Tensors], arrays: Tensors, keeps_graph: bool
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """`function(*arrays)`, and a function from its cotangents to the gradients of `arrays`."""
    # Aliases, so that the caller's tensors keep their flags yet show any write to them.
    leaves = [array.detach() for array in arrays]
    for leaf in leaves:
        leaf.stop_gradient = False
    with paddle.enable_grad():
        outputs = function(*leaves)

    def pull(cotangents: Tensors) -> Tensors:
        pairs = zip(outputs, cotangents, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and not y.stop_gradient]
        if not used:
            return (None,) * len(leaves)
        ys, dys = zip(*used, strict=True)
        return tuple(paddle.grad(ys, leaves, dys, keeps_graph, allow_unused=True))

    return tuple(y.detach() for y in outputs), pull
