"""What users stored with a release opens in every later one. The samples never change."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from opspec._base.trees import arrays_of
from opspec_conformance._cases.case import Case

SAMPLES = Path(__file__).parent / "samples"
KERNEL = "import numpy as np\nsoftmax = lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)\n"
CASES = " ".join(f"--case softmax/float32/{c}" for c in ("plain", "values=high", "mask=bool"))
CONFORM = f"conform k.py:softmax {CASES} --jobs 1"
BENCH = "bench cpu --work tiny --rounds 2"


@pytest.fixture
def opspec_in(run_python, tmp_path):
    (tmp_path / "k.py").write_text(KERNEL)

    def run(command):
        script = f"""
            import os
            from opspec_conformance._cli import app
            os.chdir({str(tmp_path)!r})
            print(app({command.split()}, standalone_mode=False))
        """
        return int(run_python(script).stdout.split()[-1])

    return run


def fields(value, path=""):
    """Each place in a document that holds a value, with its kind."""
    if isinstance(value, dict) and not path.endswith(".packages"):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    return set() if value is None else {(path, type(value))}


@pytest.mark.parametrize(
    ("sample", "command"), [("report-1.json", CONFORM), ("bench-1.json", BENCH)]
)
def test_a_reader_of_an_old_report_can_read_a_new_one(opspec_in, tmp_path, sample, command):
    opspec_in(f"{command} --json new.json")
    old, new = (json.loads(path.read_text()) for path in (SAMPLES / sample, tmp_path / "new.json"))
    assert new["format"] == old["format"]
    assert fields(old) - fields(new) == set()


def test_an_old_expect_file_still_excuses_its_cases(opspec_in):
    assert opspec_in(CONFORM) == 1
    assert opspec_in(f"{CONFORM} --expect {SAMPLES / 'expect-1.txt'}") == 0


def digest(case_id):
    inputs = Case.parse(case_id).build()
    arrays = [*arrays_of(inputs.arguments).values(), *inputs.cotangents.values()]
    data = b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)
    options, contract = inputs.call.options, inputs.contract
    for name in contract.later_options:  # The call is the same while these have their defaults.
        if name in options and options[name] == contract.defaults[name]:
            del options[name]
    return hashlib.sha256(repr(options).encode() + data).hexdigest()[:12]


def test_an_old_case_id_builds_the_same_call():
    stored = dict(line.split() for line in (SAMPLES / "cases-1.txt").read_text().splitlines())
    assert {case_id: digest(case_id) for case_id in stored} == stored
