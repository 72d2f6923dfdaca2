"""The plugin on a machine with no Gaudi."""

import sys
import warnings

import pytest
import torch
from typer.testing import CliRunner

import opspec
from opspec._dispatch import registry
from opspec_conformance._cli import app
from opspec_hpu import fused_softmax, fused_softmax_bias


def test_it_is_unavailable_with_a_reason():
    with pytest.raises(RuntimeError, match=r"hpu is unavailable: .*bridge .* is not installed"):
        opspec.get("softmax", backend="hpu")
    assert "never run on this hardware" in registry.backends()["hpu"].note


def test_conform_exits_2(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    result = CliRunner().invoke(app, ["conform", "hpu", "--jobs", "1"])
    assert result.exit_code == 2
    assert "hpu is unavailable" in result.output


def test_importing_it_loads_no_framework(python):
    script = "import sys, opspec_hpu; print({'torch', 'habana_frameworks'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"


def test_a_call_on_a_cpu_neither_warns_nor_loads_its_kernels(caplog):
    x = torch.ones(2, 3)
    with warnings.catch_warnings(action="error"):
        opspec.get("softmax")(x)
    assert "hpu" not in str(opspec.explain("softmax", x))
    assert "opspec_hpu.backend" not in sys.modules
    assert not caplog.records


@pytest.mark.parametrize("dim", [-1, 2])
def test_the_fused_softmaxes_run_anywhere_and_leave_x_alone(dim):
    torch.manual_seed(0)
    x, mask, bias = torch.randn(1, 3, 2, 4, 5), torch.randn(1, 3, 1, 1, 5), torch.randn(2, 4, 5)
    before = x.clone()
    torch.testing.assert_close(fused_softmax(x, mask, dim), (x + mask).softmax(dim))
    torch.testing.assert_close(
        fused_softmax_bias(x, mask, bias, dim), (x + mask + bias).softmax(dim)
    )
    assert torch.equal(x, before)


def test_a_boolean_mask_is_refused():
    with pytest.raises(TypeError, match="mask is added to x, but it is boolean"):
        fused_softmax(torch.ones(3), torch.ones(3, dtype=torch.bool), -1)
