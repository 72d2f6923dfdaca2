import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import opspec
from opspec._dispatch import registry

attention = opspec.get("attention")
softmax = opspec.get("softmax")


def test_outputs_and_gradients(case):
    case.check()


def test_strided_inputs_and_an_expanded_cotangent(case):
    def strided(x):
        return torch.randn(*reversed(x.shape), 2)[..., 0].permute(*reversed(range(x.ndim)))

    shape = case(*case.inputs).shape
    cotangent = torch.randn(shape[-1]).expand(shape)
    case.check(inputs=[strided(x).requires_grad_() for x in case.inputs], cotangent=cotangent)


def test_expanded_inputs(case):
    case.check(inputs=[x[:1].expand(x.shape) for x in case.inputs])


def test_one_input_alone_needs_a_gradient(case, near):
    *constants, last = case.inputs
    inputs = [*(x.detach() for x in constants), last]
    got, expected = case(*inputs), case.exact(*inputs)
    cotangent = torch.randn_like(got)
    near(*(torch.autograd.grad(y, last, cotangent) for y in (got, expected)))


def test_inference_mode_and_no_grad(case, near):
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            got = case(*[x.clone() for x in case.inputs])
        assert not got.requires_grad
        near(got, case.exact(*case.inputs))


def test_meta_tensors(case):
    inputs = [x.detach().to("meta").requires_grad_() for x in case.inputs]
    got = case(*inputs)
    assert (got.device.type, got.shape) == ("meta", case.exact(*case.inputs).shape)
    assert [dx.shape for dx in torch.autograd.grad(got.sum(), inputs)] == [x.shape for x in inputs]


def test_second_derivatives(case, near):
    cotangent = torch.randn_like(case(*case.inputs))

    def penalty_gradients(function):
        loss = (function(*case.inputs).square() * cotangent).sum()
        gradients = torch.autograd.grad(loss, case.inputs, create_graph=True)
        return torch.autograd.grad(sum(dx.square().sum() for dx in gradients), case.inputs)

    near(penalty_gradients(case), penalty_gradients(case.exact), 1e-4)


def test_second_derivatives_drop_what_the_forward_pass_dropped(make_case, near):
    q, k, v = make_case("attention-simd").inputs

    def penalty_gradients(*qkv):
        loss = attention(*qkv, dropout=0.3, seed=2**63 + 5).square().sum()
        (dq,) = torch.autograd.grad(loss, q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), (q, k, v))

    wide = q.double(), k.double(), v.double()
    assert opspec.explain("attention", q, k, v, dropout=0.3).chosen == "torch/simd"
    assert opspec.explain("attention", *wide, dropout=0.3).chosen == "torch/reference"
    near(penalty_gradients(q, k, v), penalty_gradients(*wide), 1e-4)


def test_another_kernels_backward_is_used_and_its_dropout_is_not_guessed():
    def keep_all(q, k, v, *, dropout, seed):
        return v.detach() * 2

    def backward(cotangent, result, q, k, v):
        return {"v": cotangent * 3}

    kernel = opspec.Kernel(
        "attention", keep_all, framework="torch", devices=None, dtypes="float32", backward=backward
    )
    bound = registry.bind(kernel, "vendor")
    q, v = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2, requires_grad=True)
    y = bound.run(bound.contract.bind((q, q, v), {"dropout": 0.5}))
    assert torch.autograd.grad(y.sum(), v, retain_graph=True)[0].unique().tolist() == [3]
    with pytest.raises(NotImplementedError, match=r"vendor/keep_all .* dropout"):
        torch.autograd.grad(y.sum(), v, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        bound.run(bound.contract.bind((q, q, forward_ad.make_dual(q, q + 1)), {}))


def test_func_grad_and_vmap(case, near):
    first, *others = (x.detach() for x in case.inputs)
    batch = torch.randn(2, *first.shape)

    def per_item(function):
        def loss(x):
            return function(x, *others).square().sum()

        return torch.func.vmap(torch.func.grad_and_value(loss))(batch)

    near(per_item(case), per_item(case.exact))


def test_backward_through_vmap(case, near):
    first, *others = case.inputs
    batch = torch.randn(*first.shape, 2, requires_grad=True)

    def gradients(function):
        mapped = torch.func.vmap(lambda x: function(x, *others), in_dims=-1)(batch)
        return torch.autograd.grad(mapped.square().sum(), (batch, *others))

    near(gradients(case), gradients(case.exact))


def test_batched_cotangents(case, near):
    def gradients(function, cotangents):
        return torch.func.vmap(torch.func.vjp(function, *case.inputs)[1])(cotangents)

    cotangents = torch.randn(2, *case(*case.inputs).shape)
    near(gradients(case, cotangents), gradients(case.exact, cotangents))


def test_forward_mode(case, near):
    primals = tuple(x.detach() for x in case.inputs)
    tangents = tuple(map(torch.randn_like, primals))
    expected = torch.func.jvp(case.exact, primals, tangents)
    near(torch.func.jvp(case, primals, tangents), expected)
    with forward_ad.dual_level():
        near(forward_ad.unpack_dual(case(*map(forward_ad.make_dual, primals, tangents))), expected)


@pytest.mark.parametrize("name", ["softmax-simd", "attention-simd", "attention-native"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writing_to_the_output_raises_or_leaves_the_gradient_right(make_case, name, dtype):
    case = make_case(name)

    def doubled_and_halved(*inputs):
        return case(*[x.to(dtype) for x in inputs]).mul_(2) / 2

    if name == "attention-native" and dtype == torch.bfloat16:  # The output is a rounded copy.
        case.check(doubled_and_halved, tolerance=3e-2)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            case.check(doubled_and_halved, tolerance=3e-2)


def test_gradients_of_x_and_bias_accumulate_apart(near):
    x, bias = (torch.randn(512, 512, requires_grad=True) for _ in range(2))
    cotangent = torch.randn(512, 512)
    for _ in range(2):
        softmax(x, bias=bias).backward(cotangent)
    (once,) = torch.autograd.grad((x + bias).softmax(-1), x, cotangent)
    near((x.grad, bias.grad), (2 * once, 2 * once))


@pytest.mark.parametrize("name", ["attention-simd", "attention-native", "attention-reference"])
def test_a_float_mask_has_no_gradient(make_case, name):
    q, k, v = make_case(name).inputs
    mask = torch.randn(q.shape[2], requires_grad=True)
    for output in (attention(q, k, v, mask=mask), softmax(q @ k.mT, mask=mask)):
        assert torch.autograd.grad(output.square().sum(), mask, allow_unused=True) == (None,)


def test_the_gradient_of_lse_alone(make_case, near):
    q, k, v = make_case("attention-simd").inputs
    _, lse = attention(q, k, v, return_lse=True)
    expected = (q @ k.mT / math.sqrt(8)).logsumexp(-1)
    near(lse, expected)
    dq, dk, dv = torch.autograd.grad(lse.sum(), (q, k, v))
    near((dq, dk), torch.autograd.grad(expected.sum(), (q, k)))
    assert not dv.any()


@pytest.mark.parametrize("name", ["attention-simd", "attention-reference"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_drops_the_same_weights_again(make_case, name, reentrant):
    inputs = make_case(name).inputs
    function = functools.partial(attention, dropout=0.5)

    def gradients(function):
        torch.manual_seed(1)
        copies = [x.detach().requires_grad_() for x in inputs]
        function(*copies).square().sum().backward()
        return [x.grad for x in copies]

    checkpointed = functools.partial(checkpoint, function, use_reentrant=reentrant)
    torch.testing.assert_close(gradients(checkpointed), gradients(function), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["attention-simd", "attention-reference"])
def test_manual_seed_repeats_dropout(make_case, name):
    inputs = make_case(name).inputs
    torch.manual_seed(7)
    first, second = (attention(*inputs, dropout=0.5) for _ in range(2))
    torch.manual_seed(7)
    assert torch.equal(attention(*inputs, dropout=0.5), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(case, dtype):
    def under_autocast(*inputs):
        with torch.autocast("cpu", dtype):
            output = case(*inputs)
        assert output.dtype == (torch.float32 if case.op == "softmax" else dtype)
        return output

    case.check(under_autocast, tolerance=6 * torch.finfo(dtype).eps)


def test_autocast_does_not_reach_inside_a_kernel(make_case):
    case = make_case("attention-reference")
    with torch.autocast("cpu", torch.bfloat16):
        got = case(*case.inputs)
    assert torch.equal(got, case(*[x.bfloat16() for x in case.inputs]))
