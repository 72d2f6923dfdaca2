"""What the native kernels would ask of CUDA, seen on the CPU and on tensors with no memory."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import opspec
from opspec_conformance import check
from opspec_torch import memory
from opspec_torch.ops import adamw, attention, fp8_linear


class Calls(TorchFunctionMode):
    """Records the arguments of one function."""

    def __init__(self, function):
        self.function, self.seen = function, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is self.function:
            self.seen.append((args, kwargs))
        return function(*args, **kwargs or {})


def fused_calls(**options):
    q = torch.empty(2, 2, 32, 8, dtype=torch.float16, device="meta")
    with Calls(scaled_dot_product_attention) as calls:
        assert attention.attention(q, q, q, **options).shape == q.shape
    return [args for args, _ in calls.seen]


def test_a_fused_attention_gets_an_additive_mask_with_every_key():
    [(q, _, _, mask)] = fused_calls(mask=torch.empty(32, 1, dtype=torch.bool, device="meta"))
    assert (mask.dtype, mask.shape, mask.stride(3)) == (q.dtype, (1, 1, 32, 32), 1)
    q = torch.empty(1, 1, 2, 8)
    added = attention._for_cuda(torch.tensor([[[[True], [False]]]]), q, q)
    assert added.flatten().tolist() == [0, 0, -math.inf, -math.inf]


@pytest.mark.parametrize("options", [{"scale": -1.0}, {"scale": 0.0}, {"dropout": 1.0}])
def test_attention_is_unfused_where_cuda_would_be_wrong(options):
    assert fused_calls(**options) == []


def unaligned(layout):
    match layout:
        case "padded":
            return torch.empty(2, 2, 32, 11, device="meta")[..., :8]
        case "offset":
            return torch.empty(1 + 2 * 2 * 32 * 8, device="meta")[1:].view(2, 2, 32, 8)
        case "stepped":
            return torch.empty(2, 2, 32, 16, device="meta")[..., ::2]


def is_aligned(x):
    steps = [x.storage_offset(), *x.stride()[:-1]]
    return x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps)


@pytest.mark.parametrize("layout", ["padded", "offset", "stepped"])
def test_a_fused_attention_gets_aligned_rows_in_both_passes(layout):
    x, cotangents = unaligned(layout).requires_grad_(), []
    mask = torch.empty(1 + 32 * 32, device="meta")[1:].view(32, 32)
    assert not is_aligned(x)
    with Calls(scaled_dot_product_attention) as calls:
        output = attention.attention(x, x, x, mask=mask)
    [(operands, _)] = calls.seen
    assert all(map(is_aligned, operands))
    output.grad_fn.register_prehook(cotangents.extend)
    output.backward(unaligned(layout))
    assert is_aligned(cotangents[0])


def test_aligned_views_are_not_copied():
    q, k, v = torch.empty(2, 32, 3, 2, 8, device="meta").permute(2, 0, 3, 1, 4)
    with Calls(scaled_dot_product_attention) as calls:
        attention.attention(q, k, v)
    assert [x.stride() for x in calls.seen[0][0][:3]] == [q.stride()] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_finite_mask_survives_a_change_to_base_two(dtype):
    most = torch.finfo(dtype).max
    ordinary = torch.tensor([-math.inf, -1e30, -1e9, -3.0, 0.0, 1e-30, 1e30], dtype=dtype)
    huge = torch.tensor([-most, -most / 2, -most / 4, most / 2, most], dtype=dtype)
    assert torch.equal(attention._shrink_huge(ordinary), ordinary)
    in_base_two = attention._shrink_huge(huge).float() * math.log2(math.e)
    assert in_base_two.isfinite().all()
    assert (in_base_two.diff() > 0).all()


def test_the_suite_keeps_a_views_gaps_and_misalignment_on_a_device():
    view = torch.zeros(3, 40, dtype=torch.bfloat16)[:, 3:35]
    moved = memory.to_device(memory.from_numpy(memory.to_numpy(view)), "meta")
    assert (moved.shape, moved.stride(), moved.storage_offset()) == (view.shape, (40, 1), 3)


def test_adamw_declines_a_float64_rate_on_a_gpu():
    def reason(dtype):
        lr = opspec.ArrayInfo((), dtype, "cuda:0", ())
        return adamw.declines(opspec.Call("adamw", {"lr": lr}))

    assert "float32" in reason("float64")
    assert reason("float32") is None


def test_fp8_linear_conforms_and_keeps_the_rules_of_cublas():
    sizes = {"rows": [16, 5], "inner": [16, 64], "columns": [48]}
    with Calls(torch._scaled_mm) as calls:
        report = check(replace(fp8_linear.KERNEL, devices=["cpu"]), sizes=sizes, level="quick")
    assert report.ok, report
    assert {a.dtype for (a, *_), _ in calls.seen} == {torch.float8_e4m3fn, torch.float8_e5m2}
    for (a, b, a_scale, b_scale, bias), options in calls.seen:
        assert (a.stride(1), b.stride(0), b.shape[0] % 16, b.shape[1] % 16) == (1, 1, 0, 0)
        assert torch.float8_e4m3fn in (a.dtype, b.dtype)
        assert a_scale.dtype == b_scale.dtype == torch.float32
        assert bias is None or bias.dtype == options["out_dtype"] != torch.float32


@pytest.mark.parametrize(
    ("capability", "rows", "inner", "reason"),
    [
        ((8, 9), 32, 64, None),
        ((9, 0), 32, 64, None),
        ((8, 6), 32, 64, "it needs an NVIDIA GPU of sm_89 or later"),
        ((9, 0), 32, 40, "it needs a weight whose sizes 16 divides"),
        ((9, 0), 30, 64, "the weight's gradient needs a number of rows that 16 divides"),
    ],
)
def test_fp8_linear_declines_what_the_gpu_cannot_do(monkeypatch, capability, rows, inner, reason):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"cuda:1": capability}.get)
    x = opspec.ArrayInfo((rows, inner), "bfloat16", "cuda:1")
    weight = opspec.ArrayInfo((inner, 16), "bfloat16", "cuda:1", needs_gradient=True)
    assert fp8_linear.declines(opspec.Call("fp8_linear", {"x": x, "weight": weight})) == reason
