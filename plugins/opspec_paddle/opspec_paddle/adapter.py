"""Paddle as opspec sees it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base.framework import EagerParamBase
from paddle.pir import Value

from opspec import ArrayInfo, Framework
from opspec.plugin import ArrayNamespace, Engine
from opspec_paddle import autograd, casts, devices, graphs, memory, primitives, to_static
from opspec_paddle.autograd import Tensors


class PaddleFramework(Framework):
    name = "paddle"
    plain_types = (Tensor, EagerParamBase)

    def __init__(self) -> None:
        graphs.leave_unread(
            ArrayNamespace, PaddleFramework, casts, devices, graphs, memory, primitives
        )
        self._namespace = ArrayNamespace(self, primitives)

    def owns(self, value: object) -> bool:
        return isinstance(value, (Tensor, Value))

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return memory.to_numpy(array)

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return memory.from_numpy(array)

    def describe(self, array: Any) -> ArrayInfo:
        dtype, device = casts.DTYPE_NAMES[array.dtype], memory.device_of(array)
        if self.in_graph():
            shape = tuple(None if size < 0 else size for size in array.shape)
            return ArrayInfo(shape, dtype, device, None, not array.stop_gradient)
        if not array.is_dense():
            raise TypeError(
                "opspec takes dense tensors, got a sparse one. Convert it with to_dense()."
            )
        is_watched = not array.stop_gradient and paddle.is_grad_enabled()
        return ArrayInfo(tuple(array.shape), dtype, device, tuple(array.strides), is_watched)

    def fingerprint(self, array: Tensor) -> Hashable:
        place = memory.device_of(array)
        return (
            *array.shape,
            *array.strides,
            array.dtype,
            place,
            array.stop_gradient,
            array.is_dense(),
        )

    def modes(self) -> Hashable:
        if self.in_graph() or paddle.is_autocast_enabled():
            return None
        return paddle.is_grad_enabled(), devices.current()

    def peek(self, array: Any) -> NDArray[Any] | None:
        return None if self.in_graph() else super().peek(array)

    def resolve(self, array: Any) -> Any:
        return graphs.in_current_program(array) if isinstance(array, Value) else array

    def assign(self, target: Any, values: Any) -> None:
        memory.overwrite(self.resolve(target), values)

    def identity(self, array: Any) -> Hashable:
        return graphs.identity(array) if isinstance(array, Value) else id(array)

    def devices(self) -> Sequence[str]:
        return ("cpu", *devices.accelerators())

    def to_device(self, array: Any, device: str) -> Any:
        return array if self.in_graph() else memory.to_device(array, device)

    def placed_on(self, device: str) -> AbstractContextManager[Any]:
        return devices.placed_on(device)

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            paddle.device.synchronize(device)

    def device_name(self, device: str) -> str:
        return paddle.device.cuda.get_device_name() if device == "gpu" else device

    def rounds_products(self, device: str) -> str | None:
        return devices.rounding(device)

    def exact_products(self) -> AbstractContextManager[Any]:
        return devices.exact_products()

    def replica_max(self, array: Any, group: Any) -> Any:
        if paddle.distributed.is_initialized():
            array = array.clone()
            paddle.distributed.all_reduce(array, paddle.distributed.ReduceOp.MAX, group)
        return array

    def namespace(self) -> Any:
        return self._namespace

    def shape(self, array: Any) -> tuple[Any, ...]:
        return graphs.sizes(array)

    def cast(self, array: Any, dtype: str) -> Any:
        return casts.cast(array, dtype)

    def autocast_dtype(self, device: str) -> str | None:
        return paddle.get_autocast_dtype() if paddle.is_autocast_enabled() else None

    def plain_arithmetic(self, device: str) -> AbstractContextManager[Any]:
        return _uncast_on(device) if paddle.is_autocast_enabled() else devices.placed_on(device)

    def draw_seed(self, like: Any) -> Any:
        return paddle.randint(0, 2**31 - 1, ())

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = paddle.get_rng_state()
        paddle.seed(seed)
        try:
            yield
        finally:
            paddle.set_rng_state(state)

    def vjp(
        self, function: Callable[..., Tensors], arrays: Tensors, cotangents: Tensors
    ) -> tuple[Tensors, Tensors]:
        # Aliases, so that the caller's tensors keep their flags yet show any write to them.
        leaves = [array.detach() for array in arrays]
        for leaf in leaves:
            leaf.stop_gradient = False
        with paddle.enable_grad():
            outputs = function(*leaves)
        pairs = zip(outputs, cotangents, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and not y.stop_gradient]
        gradients = [None] * len(leaves)
        if used:
            ys, dys = zip(*used, strict=True)
            gradients = paddle.grad(ys, leaves, dys, allow_unused=True)
        return tuple(y.detach() for y in outputs), tuple(gradients)

    def stop_gradient(self, array: Any) -> Any:
        return array if array.stop_gradient else array.detach()

    def custom_gradient(
        self,
        forward: autograd.Forward,
        backward: autograd.Backward,
        arrays: Tensors,
        keeps_outputs: bool = True,
    ) -> Tensors:
        return autograd.apply(forward, backward, arrays, keeps_outputs)

    def in_graph(self) -> bool:
        return not paddle.in_dynamic_mode()

    def guarded(
        self, arrays: Mapping[str, Any], checks: Sequence[tuple[Any, str]]
    ) -> Mapping[str, Any]:
        return graphs.guarded(arrays, checks)

    def engine(self) -> Engine:
        from opspec_paddle.engine import PaddleEngine

        return PaddleEngine()

    def trace(
        self, function: Callable[..., Tensors], open_axes: Sequence[Sequence[int]]
    ) -> Callable[..., Tensors]:
        return to_static.traced(function, open_axes)

    def compile(self, function: Callable[..., Tensors]) -> Callable[..., Tensors]:
        return to_static.compiled(function)

    def mark_written(self, arrays: Sequence[Tensor]) -> None:
        for array in arrays:
            array._bump_inplace_version()


@contextmanager
def _uncast_on(device: str) -> Iterator[None]:
    with devices.placed_on(device), paddle.amp.auto_cast(False):
        yield
