"""Custom gradients."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from opspec_torch import modes

Tensors: TypeAlias = tuple[Tensor, ...]
Forward: TypeAlias = Callable[[Tensors], Tensors]
Backward: TypeAlias = Callable[..., tuple[Tensor | None, ...]]


def apply(forward: Forward, backward: Backward, tensors: Tensors, keeps_outputs: bool) -> Tensors:
    """Return `forward(tensors)`, with `backward` as its gradient."""
    if torch.compiler.is_compiling():
        tensors = _distinct(tensors)
    elif modes.in_forward_mode():
        return _InForwardMode.apply(forward, backward, keeps_outputs, *tensors)  # type: ignore[no-untyped-call]
    function: Any = _UnderTransforms if modes.in_transform() else _Plain
    return function.apply(forward, backward, keeps_outputs, *tensors)


def _distinct(tensors: Tensors) -> Tensors:
    """The compiler refuses a `Function` that is given one tensor twice, as in `q, q, q`."""
    return tuple(
        tensor.view_as(tensor) if any(tensor is other for other in tensors[:index]) else tensor
        for index, tensor in enumerate(tensors)
    )


def _save(ctx: Any, backward: Backward, tensors: Tensors, outputs: Tensors) -> None:
    ctx.run_backward = backward
    ctx.input_count = len(tensors)
    ctx.save_for_backward(*tensors, *outputs)
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


def _gradients(ctx: Any, cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    tensors, outputs = saved[: ctx.input_count], saved[ctx.input_count :]
    wanted = ctx.needs_input_grad[3:]
    differentiable = modes.differentiates_backward()
    gradients = ctx.run_backward(tensors, outputs, cotangents, wanted, differentiable)
    return None, None, None, *gradients


class _Plain(torch.autograd.Function):
    """Neither this class nor the next defines `jvp`, which would stop compilation."""

    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, keeps: bool, *tensors: Tensor
    ) -> Tensors:
        outputs = forward(tensors)
        _save(ctx, backward, tensors, outputs if keeps else ())
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, cotangents)


class _UnderTransforms(torch.autograd.Function):
    """The form that `torch.func` needs, which costs three times as much to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(forward: Forward, backward: Backward, keeps: bool, *tensors: Tensor) -> Tensors:
        return forward(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[1], inputs[3:], output if inputs[2] else ())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, cotangents)


class _InForwardMode(_UnderTransforms):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        raise NotImplementedError(
            "opspec has no jvp of fp8_linear, whose gradient is quantised, or "
            "of a kernel with its own backward. Use reverse mode, or linear for fp8_linear."
        )


def twice_differentiable(
    output: Tensor, plain: Callable[..., Tensor], inputs: Tensors, *constants: Tensor | None
) -> Tensor:
    """A fused kernel's `output`, with the second derivatives of `plain(*inputs, *constants)`."""
    if torch.compiler.is_compiling() or not output.requires_grad or modes.is_exporting():
        return output
    return _TwiceDifferentiable.apply(output, plain, len(inputs), *inputs, *constants)  # type: ignore[no-untyped-call]


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes the cotangent on to the fused kernel, unless the gradient must have a gradient."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, plain: Callable[..., Tensor], count: int, *tensors: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.plain, ctx.count, ctx.total = plain, count, len(tensors)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return cotangent, None, None, *[None] * ctx.total
        saved = ctx.saved_tensors
        inputs, constants = saved[: ctx.count], saved[ctx.count :]
        pull_back = torch.func.vjp(lambda *inputs: ctx.plain(*inputs, *constants), *inputs)[1]
        return None, None, None, *pull_back(cotangent), *[None] * len(constants)


Pullback: TypeAlias = Callable[[tuple[Tensor | None, ...]], tuple[Tensor | None, ...]]


def recorded(
    function: Callable[..., tuple[Tensor, ...]], arrays: tuple[Tensor, ...], keeps_graph: bool
) -> tuple[tuple[Tensor, ...], Pullback]:
    """`function(*arrays)`, and a function from its cotangents to the gradients of `arrays`."""
    # Aliases, so that the caller's tensors keep their flags yet show any write to them.
    leaves = [array.detach().requires_grad_(array.is_floating_point()) for array in arrays]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    with torch.enable_grad():
        outputs = function(*leaves)

    def pull(cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        pairs = zip(outputs, cotangents, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        if not (used and wanted):
            return (None,) * len(leaves)
        ys, dys = zip(*used, strict=True)
        gradients = torch.autograd.grad(ys, wanted, dys, keeps_graph, allow_unused=True)
        found = dict(zip(map(id, wanted), gradients, strict=True))
        return tuple(found.get(id(leaf)) for leaf in leaves)

    return tuple(y.detach() for y in outputs), pull
