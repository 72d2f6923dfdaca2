import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opspec

attention = opspec.get("attention")


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    """Keep small calls from the SIMD kernels. An observer keeps them out of the cache."""
    monkeypatch.setattr("opspec_torch.crossover._is_eager_inference", lambda call: False)
    monkeypatch.setattr("opspec_torch.crossover._rows", lambda call: "it is not under test")
    monkeypatch.setattr("opspec._dispatch.operators.observers", [lambda call: None])


def on_numpy(value):
    if isinstance(value, tuple):
        return tuple(map(on_numpy, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    "options",
    [
        {"causal": "top_left"},
        {"causal": "top_left", "scale": -0.5},
        {"causal": "top_left", "scale": 0.0},
        {"causal": "bottom_right", "key_lengths": torch.tensor([5, 99])},
        {"causal": "bottom_right", "window": (2, 3)},
        {"window": (99, 3), "mask": torch.arange(23) % 3 > 0},
        {"segments": (torch.arange(34).reshape(2, 17) // 4, torch.arange(46).reshape(2, 23) // 9)},
        {"mask": torch.arange(23.0).log(), "bias": torch.arange(17.0)[:, None].cos()},
        {"mask": torch.tensor(False)},
    ],
)
def test_attention_agrees_with_the_reference(options):
    qkv = torch.randn(2, 4, 17, 8), torch.randn(2, 2, 23, 8), torch.randn(2, 2, 23, 8)
    assert opspec.explain("attention", *qkv, **options).chosen == "torch/native"
    expected = opspec.get("attention", backend="reference")(
        *on_numpy(qkv), **{name: on_numpy(value) for name, value in options.items()}
    )
    np.testing.assert_allclose(attention(*qkv, **options), expected, atol=1e-5)


def test_a_huge_mask_across_a_row_leaves_the_gradient_right():
    q, k = torch.zeros(1, 1, 1, 4), torch.zeros(1, 1, 32, 4)
    v = torch.ones(1, 1, 32, 4, requires_grad=True)
    attention(q, k, v, mask=torch.full((32,), -1e9)).sum().backward()
    assert v.grad.unique().tolist() == [1 / 32]


@pytest.mark.parametrize(("length", "keys"), [(1, 1), (2, 7), (2, 40), (16, 16), (17, 17)])
@pytest.mark.parametrize("causal", [False, "top_left"])
def test_a_nan_query_gives_nan(length, keys, causal):
    q, kv = torch.full((1, 1, length, 4), math.nan), torch.ones(1, 1, keys, 4)
    assert attention(q, kv, kv, causal=causal).isnan().all()


@pytest.mark.parametrize("rows", [2, 2**16])
def test_a_row_of_minus_infinity_gives_zeros_at_any_size(rows):
    x = torch.full((rows, 8), -math.inf, requires_grad=True)
    y = opspec.get("softmax")(x)
    y.backward(torch.randn_like(y))
    assert y.unique().tolist() == x.grad.unique().tolist() == [0]


@pytest.mark.parametrize("transposed", [False, True])
def test_linear_hands_the_weight_itself_to_the_product(transposed):
    operands = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                operands.append((args[-1].data_ptr(), args[-1].stride()))
            return function(*args, **kwargs or {})

    x, weight = torch.randn(2, 3, 8), torch.randn(5, 8).T if transposed else torch.randn(8, 5)
    with Spy():
        y = opspec.get("linear")(x, weight, torch.ones(5))
    assert operands == [(weight.data_ptr(), weight.stride())]
    torch.testing.assert_close(y, x @ weight + 1)


def test_rms_norm_adds_its_offset_in_the_precision_of_the_data():
    x, weight = torch.ones(2, dtype=torch.float64), torch.full((2,), 2.0**-40)
    assert opspec.explain("rms_norm", x, weight, offset=1.0).chosen == "torch/native"
    assert opspec.get("rms_norm")(x, weight, eps=0.0, offset=1.0).tolist() == [1 + 2.0**-40] * 2
