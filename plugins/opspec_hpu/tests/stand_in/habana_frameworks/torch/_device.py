"""Real tensors on a device called "hpu", whose storage is host memory under another label."""

import functools

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from habana_frameworks.torch import _chip

aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_BETWEEN_DEVICES = (aten._copy_from.default, aten._copy_from_and_resize.default)
_library, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
# For speed alone: PyTorch would split each of these into an allocation and a second operator.
_COMMON = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default exp.default sqrt.default bmm.default
    mm.default sum.dim_IntList amax.default eq.Scalar clone.default
"""


def register(module):
    torch.autograd.set_multithreading_enabled(False)
    _setup_privateuseone_for_python_backend("hpu", module)
    _library.fallback(_run, "PrivateUse1")
    _aten.impl("_to_copy", _to_copy, "PrivateUse1")
    for name in _COMMON.split():
        op = functools.reduce(getattr, name.split("."), aten)
        _aten.impl(op, functools.partial(_run, op), "PrivateUse1")


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def _point(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _on_device(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _run(op, *args, **kwargs):
    """Every operator: run the CPU's kernel on the same memory."""
    _chip.require(_chip.NAME, "there is no device")
    _chip.is_acquired = True
    if op.is_view:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if op in _BETWEEN_DEVICES:
        return _copy(*args[:2])
    given = {}

    def lend(tensor):
        _chip.require(not tensor.is_cpu or tensor.ndim == 0, f"{op} got a tensor on the CPU")
        host = _on_host(tensor)
        given[id(host)] = tensor, host
        return host

    def take(host):
        if not op.name().startswith("aten::empty"):
            _chip.hold(host)
        if id(host) not in given:
            return _on_device(host)
        tensor = given[id(host)][0]
        is_resized = tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr()
        return _point(tensor, host) if is_resized else tensor

    args, kwargs = _each(lend, args), {name: _each(lend, kwargs[name]) for name in kwargs}
    if op.name().endswith(".Tensor_out") and isinstance(args[1], int):
        args = args[0], torch.tensor(args[1])  # It was a tensor until it reached Python.
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    if op.overloadpacket in (aten.gelu, aten.gelu_backward):  # The bridge's default, for any call.
        kwargs["approximate"] = "tanh"
    result = _each(take, op(*args, **kwargs))
    _chip.queued = 0 if op is aten._local_scalar_dense.default else _chip.queued + _chip.IS_LAZY
    return result


def _each(convert, value):
    if isinstance(value, list | tuple):
        return tuple(_each(convert, item) for item in value)
    return convert(value) if isinstance(value, torch.Tensor) else value


def _to_copy(source, **options):
    """`Tensor.to`, in one step."""
    is_leaving = (options.pop("device", None) or source.device).type == "cpu"
    host = aten._to_copy.default(_on_host(source), **options)
    if is_leaving:
        _chip.queued = 0
        return host
    _chip.hold(host)
    _chip.queued += _chip.IS_LAZY
    return _on_device(host)


def _copy(source, target):
    host = _on_host(target).copy_(_on_host(source))
    if target.is_cpu:
        _chip.queued = 0
    else:
        _chip.hold(host)
        _chip.queued += _chip.IS_LAZY
    return target
