import re
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import opspec
from opspec_torch.adapter import TorchFramework

adapter = TorchFramework()

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_share_memory_and_keep_strides(dtype):
    array = (np.arange(24) % 7).astype(dtype).reshape(4, 6)[1:, ::2].T
    tensor = adapter.from_numpy(array)
    assert adapter.describe(tensor) == opspec.ArrayInfo((3, 3), array.dtype.name, "cpu", (2, 6))
    assert tensor.double().tolist() == array.astype(np.float64).tolist()
    back = adapter.to_numpy(tensor)
    assert (back.dtype, back.strides) == (array.dtype, array.strides)
    assert back.ctypes.data == tensor.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_read_only_broadcast_is_shared_without_a_warning(dtype):
    array = np.broadcast_to(np.array([1, 2, 3], dtype), (2, 3))
    with warnings.catch_warnings(action="error"):
        tensor = adapter.from_numpy(array)
    assert (tensor.stride(), tensor.data_ptr()) == ((0, 1), array.ctypes.data)
    del array
    assert tensor.tolist() == [[1, 2, 3]] * 2


def test_negative_strides_scalars_and_empty_arrays_convert():
    assert adapter.from_numpy(np.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert adapter.from_numpy(np.asarray(1.5, ml_dtypes.bfloat16)).item() == 1.5
    assert adapter.to_numpy(torch.tensor(1.5, dtype=torch.bfloat16)) == 1.5
    assert adapter.from_numpy(np.broadcast_to(np.float32(1), (0, 3))).shape == (0, 3)


def test_to_device_keeps_gaps_and_broadcasts():
    tensor = torch.zeros(4, 1, 6)[1:, :, ::2].expand(3, 5, 3)
    moved = adapter.to_device(tensor, "meta")
    assert (moved.device.type, moved.shape, moved.stride()) == ("meta", (3, 5, 3), (6, 0, 2))


def test_needs_gradient_honours_no_grad():
    x = torch.ones(2, requires_grad=True)
    assert adapter.describe(x).needs_gradient
    with torch.no_grad():
        assert not adapter.describe(x).needs_gradient


def test_vjp_leaves_its_tensors_alone_and_passes_over_what_is_unused():
    x, unused, index = torch.tensor([1.0, 2.0]), torch.ones(1), torch.tensor([1])
    outputs, gradients = adapter.vjp(
        lambda x, unused, index: (x * x, x.sum(), x.detach(), index + 1),
        (x, unused, index),
        (torch.tensor([1.0, 10.0]), None, torch.ones(2), None),
    )
    assert [y.tolist() for y in outputs] == [[1, 4], 3, [1, 2], [2]]
    assert gradients[0].tolist() == [2, 40]
    assert gradients[1:] == (None, None)
    assert (x.requires_grad, x.grad) == (False, None)
    assert adapter.vjp(lambda x: (x.detach(),), (x,), (x,))[1] == (None,)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        ("softmax", [ones(2, 3)], {"mask": ones(2, 4, dtype=bool)}),
        ("softmax", [ones(2, 3, dtype=np.int64)], {}),
        ("softmax", [ones(2, 3)], {"axis": 2}),
        ("softmax", [ones(2, 3)], {"scale": ones()}),
        ("linear", [ones(2, 3), ones(4, 3)], {}),
        ("linear", [ones(2, 3), ones(3, 4, dtype=ml_dtypes.bfloat16)], {}),
        ("attention", [ones(1, 2, 3, 4), ones(1, 2, 5, 4), ones(1, 2, 5, 4)], {"causal": True}),
        ("attention", [ones(1, 3, 3, 4), ones(1, 2, 5, 4), ones(1, 2, 5, 4)], {}),
        ("attention", [ones(1, 2, 3, 4)] * 3, {"dropout": 1.5}),
    ],
)
def test_errors_are_those_of_numpy(op, args, kwargs):
    def convert(value):
        return adapter.from_numpy(value) if isinstance(value, np.ndarray) else value

    with pytest.raises((TypeError, ValueError), match=op) as on_numpy:
        opspec.get(op)(*args, **kwargs)
    with pytest.raises(on_numpy.type, match=f"^{re.escape(str(on_numpy.value))}$"):
        opspec.get(op)(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})


def test_mixed_frameworks_devices_and_sparse_tensors_are_refused():
    softmax, x = opspec.get("softmax"), torch.ones(2, 3)
    with pytest.raises(TypeError, match="x is a torch array, but bias is a numpy array"):
        softmax(x, bias=ones(3))
    with pytest.raises(ValueError, match="x is on cpu, but bias is on meta"):
        softmax(x, bias=x.to("meta"))
    with pytest.raises(TypeError, match=r"sparse_coo.*to_dense"):
        softmax(x.to_sparse())


def test_discovery_imports_no_torch(run_python):
    program = """
        import sys, numpy, opspec
        print(opspec.get("softmax", backend="reference")(numpy.zeros(2)))
        print("opspec_torch" in sys.modules, "torch" in sys.modules)
    """
    assert run_python(program) == "[0.5 0.5]\nTrue False\n"


def test_the_backend_works_when_the_cpu_plugin_cannot_be_imported(run_python):
    program = """
        import sys
        sys.modules["opspec_cpu"] = None
        import opspec, torch
        x = torch.zeros(4096, 256)
        print(opspec.explain("softmax", x).chosen, opspec.get("softmax")(x)[0, 0].item() * 256)
    """
    assert run_python(program) == "torch/native 1.0\n"
