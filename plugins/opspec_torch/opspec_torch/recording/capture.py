"""Writing a tape, and refusing whatever would leave it incomplete."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from opspec.plugin import Unrecordable
from opspec_torch import private_api
from opspec_torch.recording import operators
from opspec_torch.recording.expansions import EXPANSIONS
from opspec_torch.recording.operators import is_inexact
from opspec_torch.recording.source import users_line
from opspec_torch.recording.tape import (
    Arguments,
    Step,
    Storage,
    Tape,
    View,
    by_name,
    leaves,
    mapped,
    written_by,
)

_USE_OPERATORS = "Write that part with PyTorch's own operators."
_EXPORTS = {
    Tensor.tolist: "tolist",
    Tensor.numpy: "numpy",
    Tensor.__array__: "NumPy",
    Tensor.__dlpack__: "DLPack",
    Tensor.__reduce_ex__: "pickle",
    Tensor.apply_: "apply_",
    Tensor.map_: "map_",
}
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_LIBRARIES: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)


class _Reached(Exception):
    """Raised at a step, so that its traceback gives the step's source line."""


class Capture(private_api.DispatchMode):
    """Records one call. With `expands`, composite operators become their expansions."""

    def __init__(self, expands: bool, stop_at: int | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self._expands, self._stop_at = expands, stop_at
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._uninitialised: set[int] = set()
        self._refusal: tuple[Unrecordable, str] | None = None
        self._enabled = [library.enabled for library in _LIBRARIES]

    def run(self, call: Callable[[], Mapping[str, Tensor]]) -> Tape:
        try:
            with _plain_operators(), _Exports(self), self:
                outputs = call()
            self.tape.outputs = {name: self._read(y) for name, y in outputs.items()}
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal:  # Even if the reference caught it.
            error, remedy = self._refusal
            what = f"{error}{users_line(error)}".rstrip(",")
            raise Unrecordable(f"The reference {what}. {remedy}", error.kind)
        return self.tape

    def line_reached(self, call: Callable[[], Mapping[str, Tensor]]) -> str:
        """The source line of the step at which this capture stops."""
        try:
            self.run(call)
        except _Reached as reached:
            return users_line(reached)
        return ""

    def refuse(
        self, act: str, remedy: str = _USE_OPERATORS, kind: Literal["random", "unseen"] = "unseen"
    ) -> NoReturn:
        self._refusal = self._refusal or (Unrecordable(act, kind), remedy)
        raise self._refusal[0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.name_of(func)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        with self:
            result = self._expanded(func, args, kwargs)
            if result is NotImplemented and name not in operators.LISTED:
                result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.namespace != "aten":
            self.refuse(f"calls the custom operator {func}, whose steps cannot be seen,")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self._record(func, by_name(func, args, kwargs))

    def _expanded(self, operator: Any, args: Any, kwargs: Arguments) -> Any:
        expansion = EXPANSIONS.get(operator.__name__) if self._expands else None
        if expansion is None or operator.namespace != "aten":
            return NotImplemented
        is_ordinary = all(x.numel() and not x.is_complex() for x in leaves(args[:2], Tensor))
        return expansion(*args, **kwargs) if is_ordinary else NotImplemented

    def _record(self, operator: Any, arguments: Arguments) -> Any:
        name, written = operators.name_of(operator), written_by(operator)
        if len(self.tape.steps) == self._stop_at:
            raise _Reached
        for tensor in leaves([arguments.get(key) for key in written], Tensor):
            self._uninitialised.discard(self._view(tensor).storage)
        reads = name not in operators.ALLOCATIONS and name not in operators.FILLS
        operands = {self._read(x).storage for x in leaves(arguments, Tensor) if reads}
        result = self._run(operator, arguments)

        def described(x: Any, is_new: bool = False) -> Any:
            return self._view(x, is_new) if isinstance(x, Tensor) else x

        returned = [described(y, is_new=True) for y in leaves(result, object)]
        is_view = all(isinstance(y, View) and y.storage in operands for y in returned)
        if is_view and not written:  # Though its schema does not say so.
            return result
        if name in operators.ALLOCATIONS:
            self._uninitialised.add(returned[0].storage)
        views = _with_rounded_constant(name, mapped(described, arguments))
        written = tuple(key for key in written if key in arguments)
        running = private_api.running_node()
        node = private_api.newest_node() if running is None else running
        self.tape.steps.append(Step(operator, views, returned, written, node, running is not None))
        return result

    def _run(self, operator: Any, arguments: Arguments) -> Any:
        if operators.name_of(operator) in operators.PRODUCTS:  # They are slow without.
            with _libraries_enabled(self._enabled):
                return operator(**arguments)
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(**arguments)
        before = _generator_states(arguments)
        result = operator(**arguments)
        if not all(map(torch.equal, before, _generator_states(arguments))):
            remedy = "Call eval() on a module with dropout, or pass the numbers in as an argument."
            self.refuse(
                f"draws random numbers, with {operators.name_of(operator)},", remedy, "random"
            )
        return result

    def _read(self, tensor: Tensor) -> View:
        view = self._view(tensor)
        if view.storage in self._uninitialised and tensor.numel():
            self.refuse("reads memory that no PyTorch operator has written")
        return view

    def _view(self, tensor: Tensor, is_new: bool = False) -> View:
        is_subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_subclass or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
            self.refuse("uses a tensor that is not a plain dense one", "Convert it to one.")
        memory, storages = tensor.untyped_storage(), self.tape.storages
        dtype = tensor.dtype.to_real()
        number = self._numbers.setdefault(memory, len(storages))
        if number == len(storages):
            storages.append(Storage(dtype, 0))
            if not is_new:
                whole = torch.empty(0, dtype=dtype, device=tensor.device).set_(memory)
                self.tape.given[number] = whole.clone()
        held = storages[number].dtype
        if held != dtype and (is_inexact(held) or is_inexact(dtype)):
            self.refuse(f"reads the bits of {held} as {dtype}", "Use arithmetic instead.")
        storages[number] = Storage(held, memory.nbytes() // held.itemsize)
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(number, tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())


class _Exports(TorchFunctionMode):
    """Watches the ways for values to leave PyTorch without calling an operator."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            return self._watch_backward(*args, **kwargs)
        if func is Tensor.data_ptr:
            self._capture.refuse("takes a tensor's address, as a compiled kernel does,")
        if func in _EXPORTS:
            self._export(args[0], _EXPORTS[func])
        elif func in _CONSTRUCTORS:
            for x in leaves([data for data in args if isinstance(data, list | tuple)], Tensor):
                self._export(x, func.__name__)
        return func(*args, **kwargs)

    def _export(self, x: Tensor, way: str) -> None:
        if is_inexact(x.dtype):
            self._capture.refuse(f"takes floating-point values out of PyTorch, through {way},")
        # This puts a step on the tape, at which any playback with other values stops.
        torch.equal(x, torch.tensor(x.tolist(), dtype=x.dtype, device=x.device).view(x.shape))

    def _watch_backward(self, outputs: Any, inputs: Any, **options: Any) -> Any:
        """PyTorch turns this mode off in a call on tensors, but not in one on their edges."""
        tensors = list(leaves([outputs, inputs], object))
        has_cotangents = options.get("grad_outputs") is not None
        if not (has_cotangents and all(isinstance(x, Tensor) for x in tensors)):
            return torch.autograd.grad(outputs, inputs, **options)
        ys, xs = ([get_gradient_edge(x) for x in group] for group in (outputs, inputs))
        with self:
            return torch.autograd.grad(ys, xs, **options)


def _with_rounded_constant(name: str, arguments: Arguments) -> Arguments:
    """PyTorch finds `x == 0.1` true where x is the nearest value that its dtype has."""
    if name not in ("eq", "ne") or type(arguments["other"]) is not float:
        return arguments
    dtype = arguments["self"].dtype
    rounded = torch.tensor(arguments["other"], dtype=dtype if dtype.is_floating_point else None)
    return arguments | {"other": rounded.item()}


def _generator_states(arguments: Arguments) -> list[Tensor]:
    if generator := arguments.get("generator"):
        return [generator.get_state()]
    devices = {x.device for x in leaves(arguments, Tensor)} | set(leaves(arguments, torch.device))
    accelerators = (device for device in devices if device.type != "cpu")
    states = (torch.get_device_module(device).get_rng_state(device) for device in accelerators)
    return [torch.get_rng_state(), *states]


@contextmanager
def _libraries_enabled(flags: list[bool]) -> Iterator[None]:
    with ExitStack() as restore:
        for library, flag in zip(_LIBRARIES, flags, strict=True):
            restore.callback(setattr, library, "enabled", library.enabled)
            library.enabled = flag
        yield


@contextmanager
def _plain_operators() -> Iterator[None]:
    """Keep PyTorch from choosing fused operators, which hide their steps and lack float64."""
    cuda: Any = torch.backends.cuda
    with ExitStack() as stack:
        stack.enter_context(_libraries_enabled([False] * len(_LIBRARIES)))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # Attention that is written out in 16 bits stores its scores, and is correct.
        allow = cuda.allow_fp16_bf16_reduction_math_sdp
        stack.callback(allow, cuda.fp16_bf16_reduction_math_sdp_allowed())
        allow(True)
        stack.enter_context(uncompiled())
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """A reference under `torch.compile` runs eagerly, so that its operators can be seen."""
    is_possible = private_api.DYNAMO in sys.modules
    return torch.compiler.set_stance("force_eager") if is_possible else nullcontext()
