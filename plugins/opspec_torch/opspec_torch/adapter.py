"""The `Framework` adapter for PyTorch."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from opspec import ArrayInfo, Framework
from opspec.plugin import Engine, Recorder
from opspec_torch import autograd, memory, modes, module_state, private_api, products
from opspec_torch.custom_ops import HostFunction, Results, as_custom_op
from opspec_torch.namespace import NAMESPACE
from opspec_torch.native import as_dtype

_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
# Only some allocators raise `OutOfMemoryError`. The others raise with these messages.
_NO_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "Allocation failed")
_WORKER_MEMORY = 4 * 2**30  # A context, its libraries, and the largest case that is not huge.


class TorchFramework(Framework):
    name = "torch"
    plain_types = (Tensor, torch.nn.Parameter)
    compiles_quickly = False  # A trace takes a second, and Inductor several.

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        return memory.to_numpy(array)

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        return memory.from_numpy(array)

    def describe(self, array: Tensor) -> ArrayInfo:
        # The compiler refuses sparse tensors itself, and bans `layout` in a backward pass.
        if array.is_nested or not (torch.compiler.is_compiling() or array.layout == torch.strided):
            kind = "nested" if array.is_nested else str(array.layout)
            raise TypeError(
                f"opspec takes dense tensors, got a {kind} one. Convert it with to_dense() or "
                "to_padded_tensor()."
            )
        return ArrayInfo(
            tuple(array.shape),
            _DTYPE_NAMES[array.dtype],
            "cpu" if array.is_cpu else str(array.device),
            array.stride(),
            modes.may_be_differentiated(array),
            modes.is_plain(array),
        )

    def peek(self, array: Tensor) -> NDArray[Any] | None:
        if torch.compiler.is_compiling() or modes.in_transform():
            return None
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return None
        return memory.to_numpy(array) if type(array) in self.plain_types and array.is_cpu else None

    def fingerprint(self, array: Tensor) -> Hashable:
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.device,
            array.requires_grad,
            array.layout,
            array.is_neg(),
        )

    def recognizer(self, arrays: tuple[Tensor, ...], exactly: bool = False) -> Callable[..., bool]:
        return (private_api.exact_guard if exactly else private_api.tensor_guard)(arrays)

    modes = staticmethod(modes.eager_state)

    def devices(self) -> Sequence[str]:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return ("cpu",) if accelerator is None else ("cpu", accelerator.type)

    def to_device(self, array: Tensor, device: str) -> Tensor:
        return memory.to_device(array, device)

    def synchronize(self, device: str) -> None:
        torch.get_device_module(device).synchronize()

    def device_name(self, device: str) -> str:
        module = torch.get_device_module(device)
        return module.get_device_name() if hasattr(module, "get_device_name") else device

    def device_processes(self, device: str) -> int:
        if device != "cuda":  # A Gaudi, for one, belongs to the first process that uses it.
            return 1
        return max(torch.cuda.get_device_properties(0).total_memory // _WORKER_MEMORY, 1)

    def peak_memory(self, step: Callable[[], object], device: str) -> int | None:
        module = torch.get_device_module(device)
        if not hasattr(module, "max_memory_allocated"):
            return super().peak_memory(step, device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        step()
        return module.max_memory_allocated() - before

    def is_out_of_memory(self, error: Exception) -> bool:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        return isinstance(error, RuntimeError) and any(s in str(error) for s in _NO_MEMORY)

    def rounds_products(self, device: str) -> str | None:
        return products.rounding(device)

    def exact_products(self) -> AbstractContextManager[Any]:
        return products.exact()

    def replica_max(self, array: Tensor, group: Any) -> Tensor:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            array = array.clone()
            torch.distributed.all_reduce(array, torch.distributed.ReduceOp.MAX, group)
        return array

    def namespace(self) -> Any:
        return NAMESPACE

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return as_dtype(array, getattr(torch, dtype))

    def assign(self, target: Tensor, values: Tensor) -> None:
        with torch.no_grad():
            target.copy_(values)

    def is_writable(self, array: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return True
        return torch.is_inference_mode_enabled() or not array.is_inference()

    def identity(self, array: Tensor) -> Tensor:
        return array  # `id` would tie a compiled graph to this one tensor.

    def autocast_dtype(self, device: str) -> str | None:
        return _DTYPE_NAMES[torch.get_autocast_dtype(device)] if modes.autocasts(device) else None

    def plain_arithmetic(self, device: str) -> AbstractContextManager[Any]:
        return torch.autocast(device, enabled=False) if modes.autocasts(device) else nullcontext()

    def draw_seed(self, like: Tensor) -> Tensor:
        # From the generator of the data's device, which activation checkpointing restores.
        return torch.randint(2**62, (), device=like.device)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        kind = self.devices()[-1]
        count = 0 if kind == "cpu" else torch.accelerator.device_count()
        with torch.random.fork_rng(range(count), device_type=kind):
            torch.manual_seed(seed)
            yield

    def vjp(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        arrays: tuple[Tensor, ...],
        cotangents: tuple[Tensor | None, ...],
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
        outputs, pull = autograd.recorded(function, arrays, keeps_graph=False)
        return outputs, pull(cotangents)

    def pullback(
        self, function: Callable[..., tuple[Tensor, ...]], arrays: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor, ...], autograd.Pullback]:
        return autograd.recorded(function, arrays, keeps_graph=True)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def overwritable(self, array: Tensor) -> Tensor:
        return array.detach().copy_(array)  # The copy moves nothing, and its result is no leaf.

    def custom_gradient(
        self,
        forward: autograd.Forward,
        backward: autograd.Backward,
        arrays: tuple[Tensor, ...],
        keeps_outputs: bool = True,
    ) -> tuple[Tensor, ...]:
        return autograd.apply(forward, backward, arrays, keeps_outputs)

    def in_graph(self) -> bool:
        return modes.is_traced()

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def trace(
        self, function: Callable[..., tuple[Tensor, ...]], open_axes: Sequence[Sequence[int]]
    ) -> Callable[..., tuple[Tensor, ...]]:
        torch.compiler.reset()
        graph = torch.compile(function, backend="aot_eager")

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            for tensor, axes in zip(tensors, open_axes, strict=True):
                private_api.mark_dynamic(tensor, axes)
            return graph(*tensors)

        return run

    def compile(
        self, function: Callable[..., tuple[Tensor, ...]]
    ) -> Callable[..., tuple[Tensor, ...]]:
        torch.compiler.reset()
        return torch.compile(function)

    def engine(self) -> Engine:
        from opspec_torch.engine import TorchEngine

        return TorchEngine()

    def state(self, function: object) -> dict[str, Tensor]:
        return module_state.tensors_of(function)

    def swapping_state(
        self, function: object
    ) -> AbstractContextManager[Callable[[Mapping[str, Tensor]], None]]:
        return module_state.swapping(function)

    def recorder(self) -> Recorder:
        from opspec_torch.recording.recorder import TorchRecorder

        return TorchRecorder()

    def opaque(self, name: str, function: HostFunction, results: Results) -> HostFunction:
        return as_custom_op(name, function, results)

    def mark_written(self, arrays: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def empty(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(size=shape)  # By position, it takes half as long again.

    def thread_count(self) -> int:
        return torch.get_num_threads()
