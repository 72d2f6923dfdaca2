"""Triton's interpreter is mended for a whole process, so each test starts its own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not (find_spec("triton") and find_spec("torch")), reason="It needs Triton.")
def test_kernels_compute_as_if_compiled():
    kernels = Path(__file__).with_name("interpreted_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", kernels]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_another_version_of_triton_is_refused(tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '2.3.1'")
    program = "from opspec_conformance._interpreter import enable; enable()"
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ValueError: Interpreting kernels needs Triton" in done.stderr
    assert "2.3.1 has other internals" in done.stderr
