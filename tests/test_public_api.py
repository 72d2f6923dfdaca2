"""Programs written against a release must work in every later one."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from mypy import api

from opspec.plugin import CompositionalOptions, CompositionalPlan, MultiHeadOptions, MultiHeadPlan

ROOT = Path(__file__).parent.parent


def test_public_names_the_stub_and_the_reference_are_as_pinned():
    command = [sys.executable, ROOT / "scripts/generate.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_type_checker_knows_each_operators_options_and_results(monkeypatch):
    monkeypatch.chdir(ROOT)
    program = """import opspec
opspec.get("softmax")(1, axis=0)
opspec.get("softmax")(1, dim=0)
class Tensor: ...
x = Tensor()
reveal_type(opspec.get("attention")(x, x, x, causal=True))
reveal_type(opspec.get("attention")(x, x, x, return_lse=True))
"""
    printed, _, _ = api.run(["--config-file=", "-c", program])
    error, *notes = (line for line in printed.splitlines() if line.startswith("<string>"))
    assert error.startswith('<string>:3: error: Unexpected keyword argument "dim"')
    revealed = [note.split('"')[1].replace("__main__.", "") for note in notes if "Revealed" in note]
    assert revealed == ["Tensor", "tuple[Tensor, Tensor]"]
    assert not any("error" in note for note in notes)


@pytest.mark.parametrize(
    ("plan", "options"),
    [(MultiHeadPlan, MultiHeadOptions), (CompositionalPlan, CompositionalOptions)],
)
def test_the_types_of_a_layers_options_are_those_of_its_plan(plan, options):
    assert options.__annotations__ == {f.name: f.type for f in fields(plan) if f.kw_only}
