"""The behaviour that the plugin relies on in each private interface. The bridge is a stand-in."""

import pytest

PROGRAM = """
import torch
from opspec_hpu import private_api
"""


@pytest.fixture
def passes(python):
    def run(body, lazy=False):
        done = python("-c", PROGRAM + body, device="GAUDI2", lazy=lazy)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("lazy", [False, True])
def test_is_lazy_follows_the_bridges_mode(passes, lazy):
    passes(f"assert private_api.IS_LAZY is {lazy}", lazy)


def test_autograd_allows_a_write_to_an_unsafe_view(passes):
    passes("""
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: private_api.unsafe_view(x * 2, (2, 1)))
    backward = staticmethod(lambda ctx, dy: dy.reshape(2) * 2)

x = torch.ones(2, requires_grad=True)
Double.apply(x).mul_(3).sum().backward()
assert x.grad.tolist() == [6, 6]
""")


def test_the_compiler_runs_a_marked_function_without_tracing_it(passes):
    passes("""
@private_api.constant_when_compiled
def name():
    torch._dynamo.graph_break()  # An error if it is traced.
    return "GAUDI2"

compiled = torch.compile(lambda x: x + len(name()), backend="eager", fullgraph=True)
assert compiled(torch.zeros(())) == 6
""")
