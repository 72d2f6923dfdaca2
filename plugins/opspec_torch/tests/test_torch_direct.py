"""Small calls, whose kernels read the tensors themselves."""

import sys

import pytest
import torch

import opspec

rms_norm = opspec.get("rms_norm")


@pytest.fixture
def no_views(monkeypatch):
    monkeypatch.setattr("opspec_torch.memory.to_numpy", None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_they_give_the_bits_of_numpy_calls(dtype, monkeypatch):
    from opspec_torch.memory import to_numpy

    x = torch.randn(3, 5, 2, 130).to(dtype)[1:, ..., 2::2].transpose(1, 2)
    mask, table = x[0, 0, :, :5] > 0, x[0, 0, :, :9]
    calls = [
        ("attention", (x, x, x), {"mask": mask, "sinks": table[0, :2], "causal": True}),
        ("glu", (x, x[:1].expand_as(x)), {"limit": 1}),
        ("layer_norm", (x, x[0, 0, 0]), {}),
        ("linear", (x[0, 0], x[1, 1].T), {}),
        ("rotary", (x, table, table), {}),
        ("softmax", (x,), {"mask": mask[:, :1]}),
    ]
    monkeypatch.setattr("opspec_torch.memory.to_numpy", None)
    for op, arrays, options in calls * 2:
        views = {k: to_numpy(v) if torch.is_tensor(v) else v for k, v in options.items()}
        expected = opspec.get(op, backend="cpu")(*map(to_numpy, arrays), **views)
        assert to_numpy(opspec.get(op)(*arrays, **options)).tobytes() == expected.tobytes()


def test_the_result_is_an_ordinary_tensor(no_views):
    with torch.device("meta"):
        y = rms_norm(torch.ones(3, 2, 32, device="cpu").transpose(0, 1))
    assert y.is_cpu
    assert y.is_contiguous()
    y.resize_(1000)
    with torch.inference_mode():
        assert rms_norm(torch.ones(2, 3, 32)).is_inference()


def test_no_reference_is_left_behind(no_views):
    x = torch.ones(2, 32)
    rms_norm(x)
    counts = sys.getrefcount(x), sys.getrefcount(rms_norm(x))
    for _ in range(100):
        rms_norm(x)
    assert (sys.getrefcount(x), sys.getrefcount(rms_norm(x))) == counts


def test_a_tensor_whose_memory_is_freed_is_refused(no_views):
    x = torch.ones(2, 32)
    rms_norm(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="memory freed"):
        rms_norm(x)


def test_a_known_family_still_sees_what_has_changed():
    x, weight = torch.randn(2, 32), torch.nn.Parameter(torch.ones(32))
    with torch.no_grad():
        expected = rms_norm(x, weight)
        torch.testing.assert_close(rms_norm(torch._neg_view(x), weight), -expected)
        with pytest.raises(TypeError, match="dense tensors"):
            rms_norm(x.to_sparse(), weight)
    assert rms_norm(x, weight).requires_grad
    assert opspec.get("linear")(x, x.T).dtype == torch.float32
    with torch.autocast("cpu"):
        assert opspec.get("linear")(x, x.T).dtype == torch.bfloat16
