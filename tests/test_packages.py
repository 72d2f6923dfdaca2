"""The distributions and the example packages, installed as a user would: outside the checkout."""

import os
import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path
from shutil import copytree

import pytest

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parent.parent
PROJECTS = [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))]
QUICK = "--level quick --dtype float32 --jobs 1"


@pytest.fixture
def dist():
    assert (ROOT / "dist").is_dir(), "Run `make dist`."
    return ROOT / "dist"


class Environment:
    def __init__(self, folder, dist, python=sys.executable, **variables):
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
        self.variables["PATH"] = f"{folder}/venv/bin{os.pathsep}{os.environ['PATH']}"
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.pip = f"pip install --quiet --no-compile --find-links {shlex.quote(str(dist))}"
        self.run(f"{shlex.quote(python)} -m venv venv")

    def run(self, command, status=0):
        done = subprocess.run(
            command, shell=True, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return " ".join(done.stdout.split())

    def install_example(self, name):
        copytree(ROOT / "examples" / name, self.folder / name)  # A build leaves files behind.
        self.run(f"{self.pip} ./{name}")


@pytest.mark.parametrize("project", PROJECTS, ids=lambda project: project.name)
def test_each_distribution_has_its_types_and_licence(dist, project):
    about = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    package = about["name"].replace("-", "_")
    stem = f"{package}-{about['version']}"
    with zipfile.ZipFile(dist / f"{stem}-py3-none-any.whl") as wheel:
        assert wheel.read(f"{stem}.dist-info/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
        tops = {name.partition("/")[0] for name in wheel.namelist()} - {f"{stem}.dist-info"}
        assert tops == ({"opspec", "opspec_conformance"} if project == ROOT else {package})
        assert all(f"{top}/py.typed" in wheel.namelist() for top in tops)
    with tarfile.open(dist / f"{stem}.tar.gz") as sdist:
        assert sdist.getmember(f"{stem}/LICENSE").isfile()


def test_the_core_alone_at_its_oldest_requirements_takes_three_plugins(tmp_path, dist):
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    venv = Environment(tmp_path, dist)
    venv.run(f"{venv.pip} opspec {' '.join(r.replace('>=', '==') for r in requirements)}")
    assert "Conforms" in venv.run(f"opspec conform --op softmax --op mha {QUICK} --html r.html")

    venv.run("opspec new chip")
    venv.run(f"{venv.pip} ./opspec-chip")
    assert "passed" in venv.run("pytest opspec-chip -k float32")

    venv.install_example("opspec_c")
    assert "Not tested" not in venv.run("opspec conform c --jobs 1")

    venv.install_example("opspec_softplus")
    assert "softplus reference" in venv.run("opspec conform --op softplus --jobs 1")
    (tmp_path / "naive.py").write_text(
        "import numpy as np\nsoftplus = lambda x: np.log1p(np.exp(x))"
    )
    assert "spread=1000" in venv.run(f"opspec conform naive.py:softplus {QUICK}", status=1)


def test_the_newest_python_takes_a_fifth_framework(tmp_path, dist):
    venv = Environment(tmp_path, dist, "python3.13", PYENV_VERSION="3.13")
    venv.install_example("opspec_jax")
    cases = [
        "attention/float32/causal=true,dropout=0.3,seed=7",
        "cross_entropy/bfloat16/plain",
        "fp8_linear/float32/plain",
    ]
    flags = " ".join(f"--case {case}" for case in cases)
    assert "Conforms: 6 passed." in venv.run(f"opspec conform {flags} --jobs 1")
    program = "import jax, opspec; print(jax.jit(jax.grad(opspec.get('gelu')))(0.0))"
    assert venv.run(f'python -c "{program}"') == "0.5"


def test_the_pytorch_plugin_installs_from_files_and_from_git(tmp_path, dist):
    venv = Environment(tmp_path, dist)
    conform = f"opspec conform --op swiglu {QUICK}"
    venv.run(f"{venv.pip} opspec-torch torch==2.13.0")
    assert "torch simd" in venv.run(conform)

    venv.run("pip uninstall --yes opspec opspec-cpu opspec-torch")
    (command,) = re.findall(
        r"^pip install (?:.*\\\n)*.*git\+.*$", (ROOT / "README.md").read_text(), re.M
    )
    venv.run(f"URL={shlex.quote(ROOT.as_uri())}; {command}")
    assert "torch simd" in venv.run(conform)
