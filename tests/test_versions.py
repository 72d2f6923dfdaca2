"""Both ends of the declared ranges: the frameworks, NumPy, Python and all the rest."""

import json
import os
import subprocess
import sys
from pathlib import Path
from shutil import rmtree

import pytest

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parent.parent
UV = Path(sys.executable).with_name("uv")
PROJECTS = [
    ".",
    *(
        f"plugins/opspec_{name}"
        for name in ("cpu", "torch[transformers]", "tf[cpu]", "paddle[cpu]")
    ),
]
# Pinned, so that another project's release fails no commit.
# docs/reference/platforms.md lists both ends.
NEWEST = [
    *("numpy==2.5.5", "numba==0.68.1", "torch==2.16.0"),
    *("tensorflow-cpu==2.22.0", "keras==3.16.0", "paddlepaddle==3.3.1", "transformers==5.27.1"),
]
ENDS = {"oldest": ("3.11", ["--resolution", "lowest-direct"]), "newest": ("3.13", NEWEST)}
# The optimisers build on their frameworks' classes, which change most from version to version.
OPTIMISER_TESTS = sorted(map(str, ROOT.glob("plugins/*/tests/test_*_optim*.py")))
OTHER_TESTS = [
    "conformance/tests/against/test_recording.py",
    "plugins/opspec_torch/tests/models",
    "tests/test_stored_formats.py::test_an_old_case_id_builds_the_same_call",
]


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "venv"
    rmtree(tmp_path / "venv")  # These versions of PyTorch bring 4 GB of CUDA.


@pytest.mark.parametrize("end", ENDS)
def test_the_quick_level_passes(end, venv, tmp_path):
    python, options = ENDS[end]
    run(f"python{python}", "-m", "venv", "--without-pip", venv, PYENV_VERSION=python)
    editable = [word for project in PROJECTS for word in ("-e", project)]
    wanted = *options, *editable, "pebble>=5.1"  # The sweep of architectures needs it.
    run(UV, "pip", "install", "--quiet", "--no-cache", "--python", venv, *wanted)

    conform = (venv / "bin/opspec", "conform", "--level", "quick", "torch", "tf", "paddle")
    run(*conform, "reference", "cpu", "--jobs", "1", "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    simd = {result["backend"] for result in report["results"] if result["kernel"] == "simd"}
    assert simd == {"cpu", "torch", "tf", "paddle"}
    assert report["environment"]["packages"]["torch"].startswith(
        "2.11." if end == "oldest" else "2.16."
    )
    run(*conform, "--scenario", "all")
    run(
        venv / "bin/pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not extended",
        *OPTIMISER_TESTS,
        *OTHER_TESTS,
    )
