"""Programs written against a release must work in every later one."""

import subprocess
import sys
from pathlib import Path

from mypy import api

ROOT = Path(__file__).parent.parent


def test_public_names_the_stub_and_the_reference_are_as_pinned():
    command = [sys.executable, ROOT / "scripts/generate.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_type_checker_knows_each_operators_options(monkeypatch):
    monkeypatch.chdir(ROOT)
    program = "import opspec\nopspec.get('softmax')(1, axis=0)\nopspec.get('softmax')(1, dim=0)"
    printed, _, _ = api.run(["--config-file=", "-c", program])
    errors = [
        line for line in printed.splitlines() if line.startswith("<string>") and "error" in line
    ]
    assert len(errors) == 1
    assert errors[0].startswith('<string>:3: error: Unexpected keyword argument "dim"')
