"""The ways in for a kernel's author: a function in a file, `opspec new`, and pytest."""

import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest

from opspec_conformance._cli import scaffold

KERNELS = """
import numpy as np
from neighbour import SHIFTS

def my_softmax(x):
    wide = x.astype(np.float32)
    powers = np.exp(wide - SHIFTS * wide.max(-1, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)

mystery = my_softmax
"""
QUICK = ("--level", "quick", "--dtype", "float32", "--jobs", "1")


@pytest.mark.parametrize(
    ("shifts", "arguments", "status", "message"),
    [
        (1, ["src/k.py:my_softmax"], 0, "Not tested: mask, bias, scale, axis"),
        (
            0,
            ["src/k.py:mystery", "--op", "softmax"],
            1,
            "Replay: opspec conform src/k.py:mystery --case",
        ),
        (1, ["src/k.py:mystery"], 2, "Add --op NAME"),
        (1, ["src/k.py:my_sofmax"], 2, "Did you mean 'my_softmax'?"),
        ("1 +", ["src/k.py:my_softmax"], 2, "SyntaxError"),
        ("1; raise SystemExit(0)", ["src/k.py:my_softmax"], 2, "it raised SystemExit(0)"),
        ("1; raise TimeoutError('slow')", ["src/k.py:my_softmax"], 2, "raised TimeoutError"),
        (1, ["src/k.py"], 2, "Write src/k.py:NAME"),
        (1, ["k.py:my_softmax"], 2, "there is no file k.py"),
    ],
)
def test_a_function_in_a_file_is_judged(installation, shifts, arguments, status, message):
    (installation.folder / "src").mkdir()
    (installation.folder / "src/k.py").write_text(KERNELS)
    (installation.folder / "src/neighbour.py").write_text(f"SHIFTS = {shifts}")
    got, output = installation.run("conform", *arguments, *QUICK)
    assert (got, message in output) == (status, True), output


def announce(installation, project):
    """What installing would do. `tests/test_packages.py` does install one."""
    ((name, module),) = tomllib.loads((project / "pyproject.toml").read_text())["project"][
        "entry-points"
    ]["opspec"].items()
    info = installation.folder / f"{module}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[opspec]\n{name} = {module}\n")
    (installation.folder / module).symlink_to(project / module)


@pytest.mark.extended
def test_a_new_plugin_conforms_on_every_framework(installation):
    names = {f"my-{framework}": framework for framework in ("numpy", "torch", "tf", "paddle")}
    for name, framework in names.items():
        announce(installation, scaffold.create(name, framework, installation.folder))
    status, output = installation.run("conform", *names, "--jobs", "1")
    assert status == 0, output
    assert all(f"{name} swiglu" in output for name in names)


def test_new_never_overwrites_and_refuses_a_bad_name(installation):
    assert installation.run("new", "chip")[0] == 0
    readme = installation.folder / "opspec-chip/README.md"
    readme.write_text("mine")
    assert installation.run("new", "chip") == (
        2,
        "Error: opspec-chip already exists. Choose another name, or move it.",
    )
    assert readme.read_text() == "mine"
    for name, message in {"../up": "lower-case letters", "torch": "is taken"}.items():
        with pytest.raises(ValueError, match=message):
            scaffold.create(name, "numpy", installation.folder)


def test_pytest_runs_a_backend_on_workers_and_repeats_its_failures(installation):
    project = scaffold.create("chip", "numpy", installation.folder)
    announce(installation, project)
    kernels = project / "opspec_chip/kernels.py"
    kernels.write_text(kernels.read_text().replace("wide * _sigmoid(wide) *", "_sigmoid(wide) *"))

    def run(*flags):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--junitxml=out.xml",
            "-k",
            "float32 and (rank or rows)",
            *flags,
        ]
        done = subprocess.run(
            command, cwd=project, env=installation.environment, capture_output=True, text=True
        )
        suite = ElementTree.parse(project / "out.xml").find("testsuite")
        return int(suite.get("tests")), int(suite.get("failures")), done.stdout

    tests, failures, output = run("--dist=load", "--tx=2*popen")
    assert 0 < failures < tests
    assert "This is GLU" in output
    assert "Replay: opspec conform chip --case swiglu/float32/" in output
    assert run("--lf")[:2] == (failures, failures)


def test_an_operator_of_a_plugin_brings_its_own_cases(installation):
    (installation.folder / "cube_cases.py").write_text(
        "from opspec_conformance.cases import Cases, size\n"
        "build = lambda c, draw: {'x': draw.stored(draw.normal((c['n'],)))}\n"
        "CASES = Cases({'n': size(9, 0, 64)}, build)"
    )
    installation.add(
        "cubes",
        """
        def cube(xp, x):
            return x * x * x

        @hookimpl
        def opspec_contracts():
            rules = {"validate": lambda call: None, "results": lambda call: {"y": call["x"]}}
            return [opspec.Contract(cube, **rules, cases="cube_cases")]

        where = {"framework": "numpy", "devices": None, "dtypes": ["float32"]}
        kernels = [
            opspec.Kernel("cube", function, **where, name=name)
            for name, function in {"right": lambda x: x**3, "wrong": lambda x: abs(x) ** 3}.items()
        ]
        """,
    )
    status, output = installation.run("conform", "cubes", "--jobs", "1")
    assert status == 1
    assert "FAILED cube, cubes/wrong" in output
    assert "FAILED cube, cubes/right" not in output
