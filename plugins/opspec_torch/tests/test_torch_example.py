import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "distilgpt2_attention.py"


@pytest.mark.extended
def test_distilgpt2_runs_on_the_simd_kernel_and_agrees_with_transformers():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if "torch/" in line]
    assert [row[:2] for row in rows] == [[str(block), "torch/simd"] for block in range(6)]
    assert all(0 < float(error) < 1e-4 for row in rows for error in row[2:])
