"""Small calls, whose kernels read the tensors themselves."""

import functools
import sys
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspec
from opspec._dispatch import operators
from opspec._kernels.bound import BoundKernel

pytestmark = pytest.mark.usefixtures("empty_dispatch_caches")

rms_norm = opspec.get("rms_norm")


@pytest.fixture
def no_views(monkeypatch):
    monkeypatch.setattr("opspec_torch.memory.to_numpy", None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_they_give_the_bits_of_numpy_calls(dtype, monkeypatch):
    from opspec_torch.memory import to_numpy

    x = torch.randn(3, 5, 2, 130).to(dtype)[1:, ..., 2::2].transpose(1, 2)
    mask, table = x[0, 0, :, :5] > 0, x[0, 0, :, :9]
    pages = torch.tensor([[1, 9], [0, 1]], dtype=torch.int32), torch.tensor([1, 3])
    calls = [
        ("attention", (x, x, x), {"mask": mask, "sinks": table[0, :2], "causal": True}),
        ("glu", (x, x[:1].expand_as(x)), {"limit": 1}),
        ("layer_norm", (x, x[0, 0, 0]), {}),
        ("linear", (x[0, 0], x[1, 1].T), {}),
        ("paged_attention", (x[0], x, x, *pages), {"window": (1, 0), "k_scale": 0.5}),
        ("rotary", (x, table, table), {}),
        ("softmax", (x,), {"mask": mask[:, :1]}),
    ]
    for op, arrays, options in calls:  # A first call reads its indices, to check them in full.
        opspec.get(op)(*arrays, **options)
    monkeypatch.setattr("opspec_torch.memory.to_numpy", None)
    for op, arrays, options in calls:
        views = {k: to_numpy(v) if torch.is_tensor(v) else v for k, v in options.items()}
        expected = opspec.get(op, backend="cpu")(*map(to_numpy, arrays), **views)
        assert to_numpy(opspec.get(op)(*arrays, **options)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_known_family_still_refuses_a_stray_page_or_length(dtype):
    q, pool = torch.randn(2, 4, 16), torch.randn(3, 8, 2, 16)

    def attend(table, lengths):
        indices = (torch.tensor(each, dtype=dtype) for each in (table, lengths))
        return opspec.get("paged_attention")(q, pool, pool, *indices)

    expected = attend([[0, 1], [2, 0]], [16, 8])
    assert torch.equal(attend([[0, 1], [2, -7]], [16, 8]).detach_(), expected)  # It is no view.
    for page in (-1, 3):
        with pytest.raises(ValueError, match=rf"page_table\[1, 1\] must .* got {page}"):
            attend([[0, 1], [2, page]], [16, 9])
    for length in (-1, 17):
        with pytest.raises(ValueError, match=f"key_lengths must .* got {length}"):
            attend([[0, 1], [2, 0]], [16, length])


@pytest.mark.parametrize("op", ["attention", "paged_attention"])
def test_threads_may_split_the_keys_of_one_query(op):
    q, pool = torch.randn(1, 2, 16), torch.randn(300, 16, 1, 16)
    keys = pool.view(1, 1, -1, 16)
    paged = q, pool, pool, torch.arange(300)[None], torch.tensor([4800])
    expected = torch.softmax(q @ keys[0].mT / 4, -1) @ keys[0]
    for _ in range(2):
        got = opspec.get(op)(*((q[:, :, None], keys, keys) if op == "attention" else paged))
        torch.testing.assert_close(got.view_as(q), expected)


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


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def training_calls(rows, dtype):
    x, other, weight = (trained(*shape, dtype=dtype) for shape in [(2, 1, rows, 40)] * 2 + [(40,)])
    table, wide = trained(rows, 12, dtype=dtype), trained(2**14, dtype=dtype)
    return [
        ("add_rms_norm", (x, other, weight), {}),
        ("cross_entropy", (x, torch.randint(40, (2, 1, rows))), {"label_smoothing": 0.1}),
        ("cross_entropy", (x, torch.randint(40, (2, 1, rows))), {"reduction": "none"}),
        ("gated_rms_norm", (x, other.detach(), weight), {"group_size": 10}),
        ("gelu", (x,), {}),
        ("glu", (x, x), {"limit": 1.0}),
        ("layer_norm", (trained(rows, 2**14, dtype=dtype).detach(), None, wide), {}),
        ("rms_norm", (x, weight), {"offset": 1.0}),
        ("rotary", (x, table, table), {}),
    ]


def gradients(operator, arrays, options, **how):
    outputs = operator(*arrays, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [x for x in arrays if x is not None and x.requires_grad]
    cotangents = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype) for y in outputs]
    return torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, **how)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_at_new_sizes_needs_no_views_and_gives_their_bits(dtype, monkeypatch):
    for call in training_calls(3, dtype):
        gradients(opspec.get(call[0]), *call[1:])
    calls = training_calls(5, dtype)
    with monkeypatch.context() as patched:
        patched.setattr("opspec_torch.memory.to_numpy", None)
        found = [gradients(opspec.get(op), arrays, options) for op, arrays, options in calls]
    monkeypatch.setattr(operators, "observers", [id])  # Then no call is cached.
    monkeypatch.setattr(BoundKernel, "direct_function", lambda *_: None)
    for (op, arrays, options), got in zip(calls, found, strict=True):
        expected = gradients(opspec.get(op), arrays, options)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_an_unusual_backward_pass_takes_the_general_path():
    x, residual, weight = trained(3, 40), trained(3, 40), trained(40)

    def outcomes(norm):
        y, total = norm(x, residual, weight)
        grad = functools.partial(torch.autograd.grad, inputs=x, retain_graph=True)
        cotangents = torch.linspace(-1, 1, 240).view(2, 3, 40)
        (first,) = grad(y.square().sum(), create_graph=True)
        return [
            grad(y, grad_outputs=cotangents[0]),
            grad(total, grad_outputs=cotangents[0]),
            grad((y, total), grad_outputs=(torch._neg_view(cotangents[0]), cotangents[1])),
            grad((y, total), grad_outputs=(cotangents, cotangents), is_grads_batched=True),
            grad(first.square().sum()),
        ]

    def plain(x, residual, weight):
        return torch.rms_norm(x + residual, (40,), weight, 1e-6), x + residual

    ours = functools.partial(opspec.get("add_rms_norm"), eps=1e-6)
    for _ in range(2):
        torch.testing.assert_close(outcomes(ours), outcomes(plain), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("data", [torch.ones(8), torch.ones(40).half()])
def test_a_saved_array_that_is_given_other_data_is_refused(data):
    for _ in range(2):
        weight = trained(40)
        y = rms_norm(trained(2, 40), weight)
        weight.data = data
        with pytest.raises(RuntimeError, match="another shape or dtype since the forward pass"):
            y.sum().backward()


def test_checkpointing_frees_the_input():
    inner = []

    def block(x):
        inner.append(weakref.ref(doubled := 2 * x))
        return rms_norm(doubled)

    for _ in range(2):
        y = checkpoint(block, x := trained(2, 40), use_reentrant=False)
        assert inner[-1]() is None
        expected = torch.autograd.grad(block(x)[0, 0], x)
        torch.testing.assert_close(torch.autograd.grad(y[0, 0], x), expected)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bad_label_is_refused_after_good_ones(needs_gradient, reduction):
    loss = functools.partial(opspec.get("cross_entropy"), reduction=reduction)
    logits = torch.randn(3, 40, requires_grad=needs_gradient)
    loss(logits, torch.tensor([0, -100, 39]))
    for label in (40, -1):
        with pytest.raises(ValueError, match=f"labels must be from 0 to 39.*got {label}"):
            loss(logits, torch.tensor([0, 1, label]))


@pytest.mark.parametrize(("sizes", "problem"), [([2, 2], "add up to 4"), ([-1, 2], "negative")])
def test_bad_group_sizes_are_refused_after_good_ones(sizes, problem):
    product = functools.partial(opspec.get("grouped_linear"), torch.ones(3, 4), torch.ones(2, 4, 1))
    assert product(torch.tensor([0, 2])).tolist() == [[4], [4], [0]]
    with pytest.raises(ValueError, match=problem):
        product(torch.tensor(sizes))


def test_a_long_list_is_checked_again_where_one_tensor_differs():
    lists, step = [[torch.ones(2, 3) for _ in range(12)] for _ in range(4)], torch.tensor(0)
    with torch.inference_mode():
        read_only = torch.ones(2, 3)

    def update(last):
        opspec.get("adamw")([*lists[0][:-1], last], *lists[1:], step, lr=0.5)

    update(lists[0][-1])
    with torch.inference_mode():
        update(read_only)
    refused = [
        (torch.ones(3, 2), "shape"),
        (torch.ones(2, 3).half(), "float16"),
        (torch.ones(3).expand(2, 3), "broadcast"),
        (lists[2][0], "one array"),
        (read_only, "read-only"),
    ]
    before = lists[0][0].clone()
    for last, problem in refused:
        with pytest.raises((TypeError, ValueError), match=problem):
            update(last)
    assert torch.equal(lists[0][0], before)
    with_gaps = lists[0][0].repeat_interleave(2, 1)[:, ::2]
    update(with_gaps)
    assert torch.equal(with_gaps, lists[0][0])
    assert step == 3


def test_a_cotangent_that_has_no_memory_or_too_little():
    x = trained(4, 40)
    for _ in range(2):
        assert not torch.autograd.grad(rms_norm(x).sgn().sum(), x)[0].any()
    y = rms_norm(x)
    y.register_hook(lambda cotangent: setattr(cotangent, "data", cotangent[:2].clone()))
    with pytest.raises(RuntimeError, match="another shape or dtype"):
        y.square().sum().backward()
