"""Calls whose kernels read the tensors themselves."""

import numpy as np
import paddle
import pytest

import opspec
from opspec._dispatch import registry

pytestmark = pytest.mark.usefixtures("empty_dispatch_caches")


def tensor(*shape, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_view_gives_what_numpy_does(rows):
    x, weight = tensor(40, 7, 2)[2::2, 1 : 1 + rows].transpose([2, 1, 0]), tensor(19, seed=1)
    expected = opspec.get("rms_norm")(x.numpy(), weight.numpy())
    for _ in range(2):
        np.testing.assert_array_equal(opspec.get("rms_norm")(x, weight).numpy(), expected)


def test_gradients_follow_a_change_of_size_and_of_what_trains():
    for rows, trains in [(2, True), (3, True), (3, False), (4, True)]:
        x, weight, cotangent = tensor(rows, 8), tensor(8, seed=1), tensor(rows, 8, seed=2)
        x.stop_gradient, weight.stop_gradient = False, not trains
        leaves = [x, weight] if trains else [x]
        plain = x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
        got = paddle.grad(opspec.get("rms_norm")(x, weight, eps=1e-6), leaves, cotangent)
        for mine, theirs in zip(got, paddle.grad(plain, leaves, cotangent), strict=True):
            np.testing.assert_allclose(mine.numpy(), theirs.numpy(), atol=1e-5)


def test_a_long_list_is_checked_again_where_one_tensor_differs():
    lists = [[paddle.ones([3]) for _ in range(12)] for _ in range(4)]
    step = paddle.zeros([], "int64")
    for _ in range(2):
        opspec.get("adamw")(*lists, step)
    for last, problem in [(paddle.ones([4]), "shape"), (lists[2][0], "one array")]:
        with pytest.raises(ValueError, match=problem):
            opspec.get("adamw")([*lists[0][:-1], last], *lists[1:], step)
    assert int(step) == 2
    assert lists[0][-1].inplace_version == 2


@pytest.mark.parametrize("rows", [4, 2**14])
def test_a_hook_may_replace_the_cotangent(rows):
    x = tensor(rows, 64)
    x.stop_gradient = False
    y = opspec.get("rms_norm")(x)
    y.register_hook(lambda cotangent: 0 * cotangent)
    y.sum().backward()
    assert not x.grad.numpy().any()


def test_small_training_calls_make_no_views(monkeypatch):
    x = tensor(4, 64)
    x.stop_gradient = False
    monkeypatch.setattr(registry.framework("paddle"), "to_numpy", None)
    opspec.get("rms_norm")(x).sum().backward()
    assert x.grad.numpy().any()


def test_a_cotangent_of_another_shape_is_refused():
    x = tensor(4, 64)
    x.stop_gradient = False
    with pytest.raises(Exception, match="shape"):
        paddle.grad(opspec.get("rms_norm")(x), x, tensor(2, 64))
