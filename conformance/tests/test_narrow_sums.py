"""A 16-bit running sum fails `strict`, whichever single sum of an operator it is."""

from dataclasses import replace

import numpy as np
import pytest

from opspec._dispatch import registry
from opspec_conformance._cases.generation import generate
from opspec_conformance._judge.judge import judge
from opspec_conformance._test_kernels.correct import blocked_matmul, in_order
from opspec_conformance._test_kernels.kernel import TestKernel

LONG = 32


class Sites:
    """Numbers the sums of one pass, on one case's options, and narrows one of them."""

    def __init__(self, narrowed=None):
        self.narrowed, self.lengths = narrowed, {}

    def is_narrowed(self, xp, length):
        site = xp.notes["site"] = xp.notes.get("site", -1) + 1
        self.lengths[self.part, site] = length
        return (self.part, site) == self.narrowed

    def sum(self, xp, x, axis=None, keepdims=False):
        exact = xp.sum(x, axis=axis, keepdims=keepdims)
        if x.dtype.kind == "f" and self.is_narrowed(xp, x.size // max(exact.size, 1)):
            return in_order(x, axis, keepdims, xp.dtype)
        return exact

    def matmul(self, xp, a, b):
        """As a matrix unit does it, with 16 products between two roundings."""
        return blocked_matmul(a, b, 16, xp.dtype) if self.is_narrowed(xp, a.shape[-1]) else a @ b

    def kernel(self, contract):
        def during(part, function):
            def run(*args, **kwargs):
                self.part = part
                return function(*args, **kwargs)

            return run

        recipe = TestKernel("narrow", xp={"sum": self.sum, "matmul": self.matmul})
        recipe = replace(recipe, forward=during("forward", contract.reference))
        recipe = replace(recipe, gradient=during("backward", contract.gradient))
        return registry.bind(recipe.kernel(contract), "test")


# The layers are made of these, and are tested with all their sums narrowed at once.
SUMMING = {
    "softmax": {},
    "attention": {},
    "layer_norm": {"weight": "normal", "bias": "normal"},
    "rms_norm": {"weight": "normal"},
    "linear": {"bias": "normal"},
    "fp8_linear": {"bias": "normal"},
    "cross_entropy": {"label_smoothing": 0.2},
    "linear_cross_entropy": {"bias": "normal"},
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", SUMMING)
def test_each_sum_fails_alone(op, dtype):
    """On the default level of a kernel that takes no other option, so that its sums are fixed."""
    contract = registry.contract(op)
    factors = generate(contract, dtype, "quick")[0].space.factors
    options = {name: [factors[name].baseline] for name in contract.defaults.keys() & factors.keys()}
    options |= {name: [value] for name, value in SUMMING[op].items()}
    cases = generate(contract, dtype, "standard", constraints=options)
    cases = [c for c in cases if c.choice["gradients"] == "all" and c.choice["calls"] == "alone"]
    caught = set()
    for case in sorted(cases, key=lambda case: abs(np.log((case.cost + 1) / 2e4))):
        seen = Sites()
        judge(seen.kernel(contract), case.prepared(), only_once=True)
        sites = set(seen.lengths)
        for site in (site for site in sites - caught if seen.lengths[site] > LONG):
            verdict = judge(Sites(site).kernel(contract), case.prepared(), only_once=True)
            caught |= {site} if verdict.findings else set()
        if sites <= caught:
            break
    assert sorted(sites - caught) == []
