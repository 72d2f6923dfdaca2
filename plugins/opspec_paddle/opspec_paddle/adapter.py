"""The adapter through which opspec reaches Paddle's tensors."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.pir import Value

from opspec import ArrayInfo, Framework
from opspec.plugin import ArrayNamespace, Engine
from opspec_paddle import (
    autograd,
    casts,
    devices,
    graphs,
    layer_state,
    memory,
    primitives,
    private_api,
)
from opspec_paddle.autograd import Tensors
from opspec_paddle.to_static import compiled, traced

_KIND = attrgetter("dtype", "stop_gradient", "ndim")
_LAYOUT = attrgetter("dtype", "stop_gradient", "shape", "strides")


class PaddleFramework(Framework):
    name = "paddle"
    plain_types = (Tensor, paddle.nn.Parameter)

    to_numpy = staticmethod(memory.to_numpy)
    from_numpy = staticmethod(memory.from_numpy)
    mark_written = staticmethod(private_api.mark_written)
    empty = staticmethod(private_api.empty)
    placed_on = staticmethod(devices.placed_on)
    rounds_products = staticmethod(devices.rounding)
    exact_products = staticmethod(devices.exact_products)
    cast = staticmethod(casts.cast)
    custom_gradient = staticmethod(autograd.apply)
    shape = staticmethod(graphs.sizes)
    guarded = staticmethod(graphs.guarded)
    trace = staticmethod(traced)
    compile = staticmethod(compiled)
    state = staticmethod(layer_state.tensors_of)
    swapping_state = staticmethod(layer_state.swapping)

    def __init__(self) -> None:
        modules = (casts, devices, graphs, memory, primitives, private_api)
        private_api.skip_bytecode_tracing(ArrayNamespace, PaddleFramework, *modules)
        self._namespace = ArrayNamespace(self, primitives)

    def owns(self, value: object) -> bool:
        return isinstance(value, (Tensor, Value))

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
        layout = (*array.shape, *array.strides, array.is_dense())
        return layout, array.dtype, memory.device_of(array), array.stop_gradient

    def recognizer(self, arrays: Tensors, exactly: bool = False) -> Callable[..., bool]:
        def read(tensors: Tensors) -> list[Any]:
            found = [*map(_LAYOUT if exactly else _KIND, tensors), *map(Tensor.is_dense, tensors)]
            if exactly:  # The place where each is last listed.
                places = dict(zip(map(id, tensors), range(len(tensors)), strict=True))
                found += map(places.get, map(id, tensors))
            return [*found, *map(memory.device_of, tensors)] if devices.accelerators() else found

        types, known = [*map(type, arrays)], read(arrays)
        return lambda *others: [*map(type, others)] == types and read(others) == known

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
        if not isinstance(array, Value):
            return id(array)
        # Shape inference uses one value for all the tensors of a shape and dtype.
        return object() if private_api.is_inferring_shapes() else array.id

    def devices(self) -> Sequence[str]:
        return ("cpu", *devices.accelerators())

    def to_device(self, array: Any, device: str) -> Any:
        return array if self.in_graph() else memory.to_device(array, device)

    def synchronize(self, device: str) -> None:
        if device != "cpu":
            paddle.device.synchronize(device)

    def device_name(self, device: str) -> str:
        return paddle.device.cuda.get_device_name() if device == "gpu" else device

    def replica_max(self, array: Any, group: Any) -> Any:
        if paddle.distributed.is_initialized():
            array = array.clone()
            paddle.distributed.all_reduce(array, paddle.distributed.ReduceOp.MAX, group)
        return array

    def namespace(self) -> Any:
        return self._namespace

    def scan(self, step: Callable[..., Any], first: Any, arrays: Tensors, reverse: bool) -> Any:
        loop = graphs.scan if self.in_graph() else super().scan
        return loop(step, first, arrays, reverse)

    def take_rows(self, array: Any, indices: Any) -> Any:
        is_view = not (self.in_graph() or array.is_contiguous())
        if is_view and array.stop_gradient and array.place.is_cpu_place():
            # Paddle would first copy all of it.
            return memory.from_numpy(memory.to_numpy(array)[memory.to_numpy(indices)])
        if casts.DTYPE_NAMES[array.dtype] not in ("float16", "float8_e4m3fn", "float8_e5m2"):
            return paddle.index_select(array, indices)
        # On a CPU, Paddle gathers none of these. Only eager code can view them as integers.
        if self.in_graph() or 0 in (*array.shape, *indices.shape):
            return paddle.index_select(casts.cast(array, "float32"), indices)
        # A view as a narrower dtype would multiply the array's offset, and read other memory.
        carrier = "int16" if array.dtype == paddle.float16 else "uint8"
        return paddle.gather(array.contiguous().view(carrier), indices).view(array.dtype)

    def autocast_dtype(self, device: str) -> str | None:
        return paddle.get_autocast_dtype() if paddle.is_autocast_enabled() else None

    def plain_arithmetic(self, device: str) -> AbstractContextManager[Any]:
        return (
            _without_autocast(device) if paddle.is_autocast_enabled() else devices.placed_on(device)
        )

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
        outputs, pull = autograd.recorded(function, arrays, keeps_graph=False)
        return outputs, pull(cotangents)

    def pullback(
        self, function: Callable[..., Tensors], arrays: Tensors
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        return autograd.recorded(function, arrays, keeps_graph=True)

    def stop_gradient(self, array: Any) -> Any:
        return array if array.stop_gradient else array.detach()

    def in_graph(self) -> bool:
        return not paddle.in_dynamic_mode()

    def engine(self) -> Engine:
        from opspec_paddle.engine import PaddleEngine

        return PaddleEngine()


@contextmanager
def _without_autocast(device: str) -> Iterator[None]:
    with devices.placed_on(device), paddle.amp.auto_cast(False):
        yield
