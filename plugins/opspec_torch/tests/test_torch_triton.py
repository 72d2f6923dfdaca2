"""The Triton kernels without a GPU: in Triton's interpreter, and compiled ahead of time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("triton_programs")
OPSPEC = Path(sys.executable).with_name("opspec")
OPERATORS = {"cross_entropy", "quantize_fp8", "rms_norm", "rotary", "softmax", "swiglu"}


def run(*command, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernels_conform_and_decline_only_the_later_options(tmp_path, dtype):
    report = tmp_path / "report.json"
    options = ("--level", "quick", "--dtype", dtype, "--jobs", "1", "--json", report)
    run(OPSPEC, "conform", "triton", *options, TRITON_INTERPRET="1")
    results = json.loads(report.read_text())["results"]
    assert {result["op"] for result in results} == OPERATORS
    for result in results:
        is_later = any(
            f"{name}=" in result["case"] for name in ("logit_scale", "softcap", "z_loss")
        )
        assert result["status"] == ("declined" if is_later else "passed"), result["case"]


@pytest.mark.extended
def test_in_the_interpreter():
    run(sys.executable, "-m", "pytest", "-q", PROGRAMS / "interpreted.py", TRITON_INTERPRET="1")


@pytest.mark.extended
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_to_wide_loads_and_spill_nothing(tmp_path, capability):
    program = PROGRAMS / "ahead_of_time.py"
    compiled = json.loads(run(sys.executable, program, str(capability), TRITON_HOME=str(tmp_path)))
    forward = {f"_{op}" for op in OPERATORS}
    backward = {f"{name}_backward" for name in forward - {"_rotary", "_quantize_fp8"}}
    assert {facts["kernel"] for facts in compiled} == {*forward, *backward, "_wide_statistics"}
    for facts in compiled:
        instructions = " ".join(facts["instructions"])
        assert facts["target"].startswith(f"sm_{capability}")
        assert facts["spilled"] == 0, facts
        assert facts["shared"] <= 99 * 1024, facts  # What sm_86 and sm_89 allow.
        assert "ld.global.v4.b32" in instructions, facts
        assert not any(name.startswith(("atom", "red")) for name in facts["instructions"]), facts
        if facts["kernel"] == "_quantize_fp8":
            direct = f"cvt.rn.satfinite.{facts['call']}x2.f32"  # One rounding, and no infinity.
            assert (direct in instructions) == (capability == 90), facts


def test_a_cpu_imports_no_triton_and_says_why():
    program = """
import sys, opspec, torch

opspec.get("softmax")(torch.ones(3, requires_grad=True)).sum().backward()
try:
    opspec.get("softmax", backend="triton")
except RuntimeError as error:
    print(error)
assert "triton" not in sys.modules
"""
    assert "triton is unavailable: PyTorch sees no NVIDIA GPU" in run(sys.executable, "-c", program)
