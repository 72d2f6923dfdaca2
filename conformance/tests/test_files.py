"""`opspec conform FILE.py:NAME` on files as people write them, and the same kernels in pytest."""

import json
import shlex
import subprocess
import sys
import textwrap
from importlib import metadata

import pytest

CASE = ("--case", "softmax/float32/width=17", "--jobs", "1")
GOOD = """import numpy as np
def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
"""
ZEROS = "def softmax(x):\n    return x * 0\n"
DECLARED = """
from opspec_conformance import declare
from impl import softmax

@declare(op="softmax", dtypes=["float32"], sizes={"width": [5, 9]}, overwrites=["x"],
         leaves_open=["empty"])
def rows(x):
    if x.shape[-1] == 9:
        raise NotImplementedError("nine")
    assert x.size
    x[...] = softmax(x)
    return x
"""


def write(installation, files):
    for name, text in files.items():
        path = installation.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def run(installation, *arguments):
    status, output = installation.run("conform", *arguments, "--json", "report.json")
    return status, output, json.loads((installation.folder / "report.json").read_text())


def by_backend(report):
    return {result["backend"]: result["status"] for result in report["results"]}


def test_each_file_has_its_own_neighbours(installation):
    shell = "def softmax(x):\n    import impl\n    return impl.softmax(x)\n"
    write(installation, {"a/k.py": shell, "a/impl.py": GOOD, "b/k.py": shell, "b/impl.py": ZEROS})
    status, _, report = run(installation, "a/k.py:softmax", "b/k.py:softmax", *CASE)
    assert status == 1
    assert by_backend(report) == {"a/k.py:softmax": "passed", "b/k.py:softmax": "failed"}


def test_files_load_inside_packages_and_as_scripts(installation):
    files = {
        "src/pkg/ops/relative.py": "from ..impl import softmax\n",
        "src/pkg/absolute.py": "from pkg.impl import softmax\n",
        "src/pkg/__init__.py": "from .absolute import softmax\n",
        "loose/relative.py": "from .impl import softmax\n",
        "broken/alone.py": "from impl import softmax\n",
        "script.py": "import argparse\nargparse.ArgumentParser().parse_args()\n" + GOOD,
    }
    others = dict.fromkeys(["src/pkg/impl.py", "loose/impl.py", "broken/impl.py"], GOOD)
    others |= {"src/pkg/ops/__init__.py": "", "broken/__init__.py": "import no_such_library\n"}
    write(installation, files | others)
    names = [f"{name}:softmax" for name in files]
    status, output, report = run(installation, *names, *CASE)
    assert by_backend(report) == dict.fromkeys(names, "passed"), output
    assert status == 0


def test_a_file_that_does_not_load_fails_the_run_with_its_line(installation):
    files = {
        "exits.py": "import sys\nsys.exit()\n" + GOOD,
        "raises.py": GOOD + "import tiles\n",
        "syntax.py": GOOD + "def (\n",
        "good.py": GOOD,
    }
    write(installation, files | {"tiles.py": "\nTILE = {}['tile']\n"})
    status, _, report = run(installation, *(f"{name}:softmax" for name in files), *CASE)
    assert (status, report["ok"], by_backend(report)) == (1, False, {"good.py:softmax": "passed"})
    exits, raises, syntax = report["errors"]
    assert "SystemExit" in exits
    assert 'exits.py", line 2' in exits
    assert 'raises.py", line 5' in raises
    assert 'tiles.py", line 2' in raises
    assert "KeyError('tile')" in raises
    assert 'syntax.py", line 5' in syntax


def test_a_file_that_declines_everything_is_no_pass_beside_another(installation):
    write(
        installation, {"good.py": GOOD, "shy.py": "def softmax(x):\n    raise NotImplementedError"}
    )
    status, output, _ = run(installation, "good.py:softmax", "shy.py:softmax", *CASE)
    assert status == 1
    assert "Not all judged" in output


SHY = """
import numpy as np
from opspec import Kernel
from opspec_conformance import declare
from good import softmax

def stub(x):
    raise NotImplementedError("no CUDA")

@declare(op="softmax", dtypes=["float32"])
def only_empty(x):
    return stub(x) if x.size else x.copy()

def on(device, function):
    return Kernel("softmax", function, framework="numpy", devices=[device], dtypes=["float32"])

listed = [on("cpu", softmax), on("cpu", stub)]
on_gpu = on("cuda", softmax)
"""


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("listed", "No value of stub was judged: NotImplementedError: no CUDA."),
        ("only_empty", "No value of only_empty was judged"),
        ("on_gpu", "has no kernel for this machine's devices"),
    ],
)
def test_every_kernel_that_is_named_must_have_values_judged(installation, name, said):
    write(installation, {"good.py": GOOD, "shy.py": SHY})
    empty = ["--case", "softmax/float32/rows=0", "--junit", "out.xml"]
    status, output, _ = run(installation, "good.py:softmax", f"shy.py:{name}", *CASE, *empty)
    assert status == 1
    assert said in output
    assert 'errors="1"' in (installation.folder / "out.xml").read_text()


def test_a_kernel_that_declines_everything_fails_in_whichever_items_pytest_runs(installation):
    test = """
        from opspec_conformance.pytest_plugin import backend_tests
        from shy import only_empty
        test_it = backend_tests(only_empty, level="quick")
    """
    write(installation, {"good.py": GOOD, "shy.py": SHY, "test_k.py": test})
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "plain"]
    where = {"cwd": installation.folder, "env": installation.environment}
    done = subprocess.run(command, **where, capture_output=True, text=True)
    assert done.returncode == 1
    assert "is judged. This one is declined: NotImplementedError: no CUDA" in done.stdout


def test_a_neighbour_is_found_before_a_namesake_above_the_package(installation):
    files = {"a/impl.py": GOOD, "a/b/__init__.py": "", "a/b/impl.py": ZEROS}
    write(installation, files | {"a/b/k.py": "from impl import softmax"})
    assert run(installation, "a/b/k.py:softmax", *CASE)[0] == 1


def test_a_case_selects_among_files_and_renames_no_declared_kernel(installation):
    other = "from opspec_conformance import declare\nf = declare(op='gelu')(lambda x: x)"
    write(installation, {"good.py": GOOD, "other.py": other})
    assert run(installation, "good.py:softmax", "other.py:f", *CASE)[0] == 0


def test_a_file_that_fails_to_load_leaves_the_known_failures_alone(installation):
    write(installation, {"k.py": "import no_such_library", "known": "failed *\n"})
    assert run(installation, "k.py:softmax", *CASE, "--write-expect", "known")[0] != 0
    assert (installation.folder / "known").read_text() == "failed *\n"


def test_the_command_and_pytest_read_one_declaration(installation):
    test = """
        from opspec_conformance.pytest_plugin import backend_tests
        from k import rows
        test_function = backend_tests(rows, level="quick")
        test_plugin = backend_tests("mine", level="quick")
    """
    write(installation, {"k.py": DECLARED, "impl.py": GOOD, "test_k.py": test})
    installation.add("mine", "from k import rows\nkernels = [kernel(rows)]")
    status, output, report = run(
        installation, "k.py:rows", "mine", "--level", "quick", "--jobs", "1"
    )
    assert status == 0, output
    assert 'rows was judged as @declare(op="softmax"' in output
    assert "Dispatch does not read that" in output
    own, plugin = (
        {r["case"]: r["status"] for r in report["results"] if r["backend"] == backend}
        for backend in ("k.py:rows", "mine")
    )
    assert own == plugin
    assert set(own.values()) == {"passed", "declined", "unjudged"}

    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_k.py"]
    done = subprocess.run(
        command,
        cwd=installation.folder,
        env=installation.environment,
        capture_output=True,
        text=True,
    )
    passed = list(own.values()).count("passed")
    assert f"{2 * passed} passed, {2 * (len(own) - passed)} skipped" in done.stdout


def test_a_flag_wins_over_the_declaration_and_is_replayed(installation):
    write(installation, {"k.py": DECLARED, "impl.py": GOOD})
    flags = ("--overwrites", "cotangent", "--dtype", "float16", "--precision", "relaxed")
    status, _, report = run(installation, "k.py:rows", *flags, "--level", "quick", "--jobs", "1")
    assert status == 1
    assert {result["dtype"] for result in report["results"]} == {"float16"}
    assert 'overwrites=["cotangent", "x"]' in report["remedies"][0]["declaration"]
    assert installation.run(*shlex.split(report["causes"][0]["replay"])[1:])[0] == 1


def test_only_a_replay_prints_the_traceback_and_the_report_has_the_kernels_packages(installation):
    kernel = """
        def helper(x):
            import hypothesis
            return x.no_such_method()

        def softmax(x):
            return helper(x)
    """
    write(installation, {"k.py": kernel})
    quick = ("--level", "quick", "--dtype", "float32", "--jobs", "1")
    _, output, report = run(installation, "k.py:softmax", *quick)
    assert "Traceback" not in output
    packages, imported = (report["environment"][key] for key in ("packages", "imported"))
    assert packages["hypothesis"] == metadata.version("hypothesis")
    assert ("hypothesis" in imported, "torch" in imported) == (True, False)
    _, output = installation.run(*shlex.split(report["causes"][0]["replay"])[1:])
    assert "line 7, in softmax" in output
    assert "return x.no_such_method()" in output
    assert "execution.py" not in output


@pytest.mark.parametrize("verbose", [False, True])
def test_the_closing_table_fits_a_screen_unless_all_is_asked_for(installation, verbose):
    ops = ("softmax", "gelu", "swiglu", "rms_norm", "layer_norm", "rotary", "linear")
    dtypes = ("float32", "bfloat16", "float16")
    installation.add(
        "a_backend_with_quite_a_long_name",
        f"""
        kernels = [
            opspec.Kernel(op, opspec.get(op, backend="reference"), framework="numpy",
                          devices=["cpu"], dtypes={dtypes})
            for op in {ops}
        ]
        """,
    )
    cases = [word for op in ops for dtype in dtypes for word in ("--case", f"{op}/{dtype}/plain")]
    backends = ("reference", "a_backend_with_quite_a_long_name")
    status, _ = installation.run(
        "conform", *backends, *cases, "--jobs", "1", *["--verbose"] * verbose
    )
    rows = [line for line in installation.output.splitlines() if " ok" in line]
    assert status == 0
    assert len(rows) == (14 if verbose else 2)
    assert len(installation.output.splitlines()) <= len(rows) + 6
    assert all(row.count(" ok") == 3 for row in rows)
