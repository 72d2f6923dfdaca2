"""What an editor shows for `opspec.get`."""

import runpy
from pathlib import Path

from mypy import api

ROOT = Path(__file__).parent.parent


def test_the_stub_is_that_of_todays_contracts():
    script = runpy.run_path(str(ROOT / "scripts" / "write_signatures.py"))
    assert script["STUB"].read_text() == script["stub"](), "Run `make signatures`."


def test_a_type_checker_knows_each_operators_options(monkeypatch):
    monkeypatch.chdir(ROOT)
    program = "import opspec\nopspec.get('softmax')(1, axis=0)\nopspec.get('softmax')(1, dim=0)"
    printed, _, _ = api.run(["--config-file=", "-c", program])
    errors = [
        line for line in printed.splitlines() if line.startswith("<string>") and "error" in line
    ]
    assert len(errors) == 1
    assert errors[0].startswith('<string>:3: error: Unexpected keyword argument "dim"')
