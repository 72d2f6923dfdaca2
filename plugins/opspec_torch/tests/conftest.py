import math
import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import opspec


@dataclass
class Case:
    """A call whose size or options select one kernel, and the same mathematics written out."""

    op: str
    kernel: str
    inputs: list[torch.Tensor]
    arguments: Callable
    formula: Callable

    def __call__(self, *inputs):
        args, kwargs = self.arguments(*inputs)
        return opspec.get(self.op)(*args, **kwargs)

    def chosen(self, *inputs):
        args, kwargs = self.arguments(*inputs)
        return opspec.explain(self.op, *args, **kwargs).chosen

    def exact(self, *inputs):
        return self.formula(*[x.double() for x in inputs]).float()

    def check(self, function=None, inputs=None, cotangent=None, tolerance=2e-5):
        """Compare the output and the gradients of `function` with those of the formula."""
        inputs = inputs or self.inputs
        got, expected = (function or self)(*inputs), self.exact(*inputs)
        cotangent = torch.randn_like(expected) if cotangent is None else cotangent
        assert_near(got, expected, tolerance)
        ours = torch.autograd.grad(got, inputs, cotangent.to(got.dtype))
        assert_near(ours, torch.autograd.grad(expected, inputs, cotangent), tolerance)


def assert_near(got, expected, tolerance=2e-5):
    if not isinstance(expected, torch.Tensor):
        for pair in zip(got, expected, strict=True):
            assert_near(*pair, tolerance)
        return
    largest = expected.abs().max().item()
    assert largest > 0
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=tolerance * largest)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def causal_attention(q, k, v, softcap=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def softmax_case(kernel, size):
    def visible(x):
        return torch.arange(x.shape[-1], device=x.device) % 5 != 1

    return Case(
        "softmax",
        kernel,
        leaves((8, size, size + 1), (size, size + 1)),
        lambda x, bias: ((x,), {"bias": bias, "mask": visible(x), "scale": 0.5}),
        lambda x, bias: (x * 0.5 + bias).masked_fill(~visible(x), -math.inf).softmax(-1),
    )


def attention_case(kernel, size):
    softcap = 3.0 if kernel == "reference" else None
    return Case(
        "attention",
        kernel,
        leaves(*[(2, 2, size, 8)] * 3),
        lambda q, k, v: ((q, k, v), {"causal": True, "softcap": softcap}),
        lambda q, k, v: causal_attention(q, k, v, softcap),
    )


def mha_case(kernel, size):
    def arguments(x, qkv, output):
        return (x, opspec.MhaWeights.from_packed(qkv / 4, output)), {"heads": 2, "causal": True}

    def formula(x, qkv, output):
        q, k, v = (x @ qkv / 4).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return causal_attention(q, k, v).transpose(1, 2).flatten(2) @ output

    return Case("mha", kernel, leaves((2, size, 16), (16, 48), (16, 16)), arguments, formula)


def linear_case(kernel, size):
    inputs = leaves((2, size, 8), (8, 5), (5,))
    return Case("linear", kernel, inputs, lambda *arrays: (arrays, {}), lambda x, w, b: x @ w + b)


MAKERS = {
    "softmax": softmax_case,
    "attention": attention_case,
    "mha": mha_case,
    "linear": linear_case,
}
SIZES = {"simd": 259, "native": 17, "reference": 3}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def make_case():
    def make(name, extra=0):
        op, kernel = name.split("-")
        case = MAKERS[op](kernel, SIZES[kernel] + extra)
        assert case.chosen(*case.inputs) == f"torch/{kernel}"
        return case

    return make


@pytest.fixture(
    params=[
        "softmax-simd",
        "softmax-native",
        "attention-simd",
        "attention-native",
        "attention-reference",
        "mha-simd",
        "mha-native",
        "linear-native",
    ]
)
def case(request, make_case):
    return make_case(request.param)


@pytest.fixture
def near():
    return assert_near


@pytest.fixture
def run_python():
    """Run a program in a fresh process, and return what it printed."""

    def run(program):
        command = [sys.executable, "-c", textwrap.dedent(program)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
