"""The references lean on nothing that frameworks or processors do in their own way."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opspec
from opspec._dispatch import registry
from opspec.plugin import fallback_kernels
from opspec_conformance import check
from opspec_conformance._cases.suite import suite_for
from opspec_torch.namespace import NAMESPACE

EXACT = [
    name for name, contract in registry.contracts().items() if suite_for(contract).cases.is_exact
]
INEXACT_ON_SOME_DEVICES = {
    *("div", "true_divide", "reciprocal", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log2", "pow"),
}


class OneUnitOff(TorchDispatchMode):
    def __init__(self, towards):
        super().__init__()
        self.towards = towards

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__.rstrip("_")
        if name in INEXACT_ON_SOME_DEVICES and result.is_floating_point():
            result.nextafter_(torch.full_like(result, self.towards))
        return result


@pytest.mark.parametrize("towards", [-math.inf, math.inf])
@pytest.mark.parametrize("op", EXACT)
def test_exact_results_need_no_exact_division_root_or_exponential(op, towards):
    kernels = [b.kernel for b in registry.kernels("torch") if b.kernel.op == op]
    assert kernels
    with OneUnitOff(towards):
        assert torch.tensor(448.0) / torch.tensor(7.0) != 64
        for kernel in kernels:
            report = check(kernel, level="quick", dtypes=["float32"])
            assert report.ok, report


@pytest.mark.parametrize(("format", "largest"), [("e4m3", 448), ("e5m2", 57344)])
@pytest.mark.parametrize(
    ("framework", "calls"),
    [
        *((framework, "eager") for framework in ("numpy", "torch", "tf", "paddle")),
        *(("tf", "traced"), ("tf", "compiled"), ("paddle", "traced")),
        pytest.param("torch", "compiled", marks=pytest.mark.extended),
    ],
)
def test_the_fp8_scale_is_the_correctly_rounded_quotient(framework, calls, format, largest):
    rng, adapter = np.random.default_rng(0), registry.framework(framework)
    binades = np.arange(1, 255)[:, None] << 23
    significands = [0, 1, 0x5FFFFF, 0x600000, 0x600001, 0x7FFFFF, *rng.integers(2**23, size=250)]
    amax = (binades + significands).astype(np.uint32).view(np.float32)
    expected = np.minimum(largest / amax.astype(np.float64), np.finfo(np.float32).max)
    operator = opspec.get("update_fp8_scale")

    def update(scale, history):
        return operator(scale, history, format=format)

    if calls != "eager":
        update = adapter.trace(update, [[], []]) if calls == "traced" else adapter.compile(update)
    scale, _ = update(*map(adapter.from_numpy, (np.ones_like(amax), amax[None])))
    np.testing.assert_array_equal(adapter.to_numpy(scale), expected.astype(np.float32))


@pytest.fixture(params=[0.0, 1.0], ids=["flat", "sloped"])
def reference(request, monkeypatch):
    """Finds a fallback kernel whose `clip` has the given slope at its bounds."""

    def clip(x, min=None, max=None):
        bounds = torch.tensor([bound for bound in (min, max) if bound is not None])
        at_bound = x.detach() + (x - x.detach()) * request.param
        return torch.where(torch.isin(x, bounds), at_bound, x.clamp(min, max))

    monkeypatch.setattr(NAMESPACE, "clip", clip)
    return {kernel.op: kernel.function for kernel in fallback_kernels("torch")}.get


@pytest.mark.parametrize("approximate", [False, True])
def test_gelus_slope_where_it_saturates(reference, approximate):
    x = torch.tensor([-10.5, -10.0, -9.5, 9.5, 10.0, 10.5], requires_grad=True)
    reference("gelu")(x, approximate=approximate).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([0.0, 0, 0, 1, 1, 1]))


def test_the_nonlinear_scorer_has_no_slope_at_zero(reference):
    torch.manual_seed(0)
    shapes = {"query": (8, 8), "key": (8, 8), "value": (8, 12), "selection": (8, 6)}
    maps = {name: torch.randn(shape) for name, shape in shapes.items()}
    hidden = torch.zeros(7, 5, requires_grad=True)
    weights = opspec.CompositionalWeights(
        **maps, hidden=hidden, score=torch.randn(5, 1), output=torch.randn(8, 5)
    )
    x = torch.randn(2, 4, 8)
    attend = reference("compositional_attention")
    attend(x, x, x, weights, heads=2, rules=3, scorer="nonlinear").square().sum().backward()
    assert not hidden.grad.any()
