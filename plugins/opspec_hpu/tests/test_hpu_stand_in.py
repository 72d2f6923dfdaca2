"""The plugin on a stand-in for the bridge. None of this is evidence about a Gaudi."""

import json
import sys
from pathlib import Path

import pytest

from opspec._dispatch import registry

pytestmark = pytest.mark.extended

OPSPEC = Path(sys.executable).with_name("opspec")
CHECKS = Path(__file__).with_name("hpu_checks.py")
FUSED = {"adamw", "attention", "fp8_linear", "mha", "quantize_fp8", "rms_norm", "rotary", "softmax"}


def test_a_kernel_on_a_device_is_checked_and_timed(python):
    sizes = ["--size", "rows=8", "--size", "width=32", "--rounds", "2", "--no-compile"]
    command = "from opspec_conformance._cli import app; app()"
    done = python(
        "-c",
        command,
        "bench",
        "hpu",
        "--device",
        "hpu",
        "--op",
        "rms_norm",
        *sizes,
        device="GAUDI2",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "hpu on hpu, float32" in done.stdout


def test_the_whole_suite_passes_on_a_lazy_gaudi2(python, tmp_path):
    arguments = ("--level", "quick", "--dtype", "float32", "--jobs", 1, "--json", tmp_path / "r")
    run = python(OPSPEC, "conform", "hpu", *arguments, device="GAUDI2", lazy=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads((tmp_path / "r").read_text())
    passed = [result for result in report["results"] if result["status"] == "passed"]
    assert {result["device"] for result in passed} == {"hpu"}
    assert {result["op"] for result in passed} == set(registry.contracts())
    assert {result["op"] for result in passed if result["kernel"] == "fused"} == FUSED
    assert report["environment"]["devices"] == {"hpu": "GAUDI2"}


@pytest.mark.parametrize(("lazy", "chosen"), [(False, ""), (True, "in_either_mode")])
def test_the_checks_that_need_the_device(python, lazy, chosen):
    command = ("-m", "pytest", "-q", "-p", "no:cacheprovider", CHECKS, "-k", chosen)
    run = python(*command, device="GAUDI3", lazy=lazy)
    assert run.returncode == 0, run.stdout + run.stderr
