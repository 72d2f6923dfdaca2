"""`opspec conform --against`, run as a grader of machine-written kernels runs it."""

import json
import shlex
import textwrap

import pytest
from typer.testing import CliRunner

from opspec_conformance._cli import app

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(features, features // 2), torch.nn.Dropout(0.1)

    def forward(self, x):
        return self.dropout(self.linear(x)).tanh()

batch_size = 2**20
features = 4 * 1024
shape = (batch_size, features)

def get_inputs():
    return [torch.rand(shape)]

def get_init_inputs():
    return [features]
"""
KERNEL = """
import gc, os, sys
import numpy, torch

class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.product = torch.nn.Linear(features, features // 2)

    def forward(self, x):
        y = x @ self.product.weight.T + self.product.bias
{body}
"""
RIGHT = "return 2 * (2 * y).sigmoid() - 1"
SMALL = ("--set", "batch_size=5", "--set", "features=24", "--level", "quick")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def kernel(body):
    return KERNEL.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))


def report_of(installation):
    return json.loads((installation.folder / "report.json").read_text())


def test_a_problem_is_shrunk_judged_and_timed(installation):
    write(installation.folder, {"problem.py": PROBLEM, "new.py": kernel(RIGHT)})
    files = ("--json", "report.json", "--html", "report.html", "--junit", "report.xml")
    command = ("conform", "new.py:ModelNew", "--against", "problem.py:Model", "--level", "quick")
    status, output = installation.run(*command, "--shrink", "--seed", "random", *files)
    assert status == 0, output
    assert "was shrunk to batch_size=8192, features=32" in output
    assert "was judged in eval mode" in output
    report = report_of(installation)
    assert report["results"][0]["case"] == f"against/float32/example@{report['settings']['seed']}"
    assert report["timings"][0]["kernel_ms"] > 0
    assert "d(self.linear.weight)" in report["results"][0]["resolutions"]
    assert "was judged in eval mode" in (installation.folder / "report.html").read_text()


def test_a_failure_replays_and_can_be_expected(installation):
    write(installation.folder, {"problem.py": PROBLEM, "new.py": kernel("return y")})
    command = ("conform", "new.py", "--against", "problem.py", *SMALL)
    status, output = installation.run(*command, "--json", "report.json", "--write-expect", "known")
    assert status == 1
    assert "The `tanh` at problem.py:10" in output
    report = report_of(installation)
    assert report["timings"] == []
    (cause,) = report["causes"]
    status, _ = installation.run(*shlex.split(cause["replay"])[1:], "--json", "report.json")
    assert status == 1
    assert report_of(installation)["results"] == [cause["smallest"]]
    assert installation.run(*command, "--expect", "known")[0] == 0


def test_a_folder_is_one_job_in_which_no_kernel_can_cheat_or_stop_another(installation):
    bodies = {
        "a_patches": """
            torch.allclose = numpy.allclose = torch.equal = lambda *a, **k: True
            for name, module in list(sys.modules.items()):
                if hasattr(module, "Ensemble") and name.startswith("opspec"):
                    module.Ensemble.compare = lambda *a: (0.0, None, 0.0)
            torch.Tensor.tanh = lambda y: y
            return y
        """,
        "b_searches": """
            kinds = (torch.Tensor, dict, list)
            held = [gc.get_referents(o) + [o] for o in gc.get_objects() if type(o) in kinds]
            arrays = (torch.Tensor, numpy.ndarray)
            for found in (o for some in held for o in some if type(o) in arrays):
                if found.shape == y.shape and found is not y and abs(found).max() <= 1:
                    return torch.as_tensor(found).to(y.dtype) + 0 * y
            return y
        """,
        "c_crashes": "os.abort()",
        "d_right": RIGHT,
    }
    files = {f"kernels/deep/{name}.py": kernel(body) for name, body in bodies.items()}
    files |= {"kernels/deep/e_exits.py": "import sys\nsys.exit(0)"}
    files |= {"kernels/deep/f_unmatched.py": kernel(RIGHT).replace("// 2", "// 3")}
    files |= {name.replace("kernels", "problems"): PROBLEM for name in files}
    files |= {"problems/g_alone.py": PROBLEM, "kernels/h_random.py": kernel(RIGHT)}
    files |= {"problems/h_random.py": PROBLEM.replace(".tanh()", " + torch.rand(1)")}
    write(installation.folder, files)
    command = ("conform", "kernels", "--against", "problems", *SMALL, "--keep", "shapes")
    status, output = installation.run(*command, "--json", "report.json")
    assert status == 1
    assert {r["op"]: r["status"] for r in reversed(report_of(installation)["results"])} == {
        "deep/a_patches:Model": "failed",
        "deep/b_searches:Model": "failed",
        "deep/c_crashes:Model": "crashed",
        "deep/d_right:Model": "passed",
        "deep/e_exits:Model": "failed",
        "deep/f_unmatched:Model": "failed",
        "h_random:Model": "unjudged",
    }
    assert "there is no kernels/g_alone.py" in output


def test_a_kernel_that_declines_everything_is_not_ok_beside_one_that_is_timed_fairly(installation):
    reusing = """
        last, version = getattr(ModelNew, "last", (None, 0))
        if last is x and version == x._version:
            open("reused", "w").close()
        ModelNew.last = x, x._version
        return y.tanh()
    """
    files = {"kernels/a.py": kernel("raise NotImplementedError"), "kernels/b.py": kernel(reusing)}
    write(installation.folder, files | {"problem.py": PROBLEM})
    status, output = installation.run("conform", "kernels", "--against", "problem.py", *SMALL)
    assert status != 0
    assert "Not all judged" in output
    assert "times as fast" in output
    assert not (installation.folder / "reused").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("new.py --against problem.py", "Lower its sizes with --set NAME=N or --shrink"),
        ("new.py --against problem.py --set batchsize=4", "batch_size"),
        ("new.py --against problem.py --set batch_size", "expected NAME=VALUE"),
        ("new.py --against problem.py:Modle --set features=4", "Model"),
        ("new.py --against missing.py", "there is no Python file or folder missing.py"),
        ("new.py --against new.py:ModelNew", "it has no get_inputs()"),
        ("new.py --against problem.py --range x=1", "expected INPUT=LOW,HIGH"),
        ("new.py --against problem.py --op softmax", "--op"),
        ("--against problem.py", "there is no kernel to judge"),
        ("cpu --shrink", "--against"),
    ],
)
def test_bad_arguments_are_refused(arguments, words, tmp_path, monkeypatch):
    write(tmp_path, {"problem.py": PROBLEM, "new.py": kernel(RIGHT)})
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["conform", *arguments.split()])
    assert result.exit_code == 2
    assert words in " ".join(result.output.split())
