"""The `opspec` command, run as a user runs it."""

import itertools
import json
import os
import shlex
import signal
import time

import pytest
from typer.testing import CliRunner

from opspec._dispatch import registry
from opspec_conformance._cases.generation import generate
from opspec_conformance._cli import app
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._runner.case_worker import survey
from opspec_conformance._runner.selection import Selection

QUICK = ("--op", "softmax", "--dtype", "float32", "--level", "quick", "--jobs", "1")
WIDTHS = [word for width in (5, 6, 7) for word in ("--case", f"softmax/float32/width={width}")]


def report_of(installation):
    return json.loads((installation.folder / "report.json").read_text())


def statuses(installation):
    return [result["status"] for result in report_of(installation)["results"]]


def test_the_table_tells_own_kernels_from_fallbacks_and_declines(installation):
    cases = ("--case", "attention/float32/softcap=1.5", "--case", "attention/bfloat16/causal=true")
    status, output = installation.run(
        "conform", "cpu", "torch", *cases, "--json", "report.json", "--jobs", "1"
    )
    assert status == 0
    assert "cpu simd 1 ok 1 ok torch simd 1 ok 1 ok" in output
    assert "torch native - 1 ok 1 torch (fallback) 1 ok 1 ok" in output
    assert max(map(len, installation.output.splitlines())) <= 80

    report = report_of(installation)
    assert (report["format"], report["ok"]) == (1, True)
    assert report["versions"] == {"rules": 2, "contracts": {"attention": 1}}
    assert {"opspec", "torch", "numba"} <= report["environment"]["packages"].keys()
    declined = [r for r in report["results"] if r["status"] == "declined"]
    assert [(r["backend"], r["kernel"], r["op"], r["case"]) for r in declined] == [
        ("torch", "native", "attention", "attention/float32/softcap=1.5")
    ]


def test_only_borrowed_kernels_skip_16_bit_cases_and_only_in_a_whole_default_run():
    found = survey("torch").subjects | survey("cpu").subjects | survey("reference").subjects
    subjects = {s: own for s, own in found.items() if (s.op, s.device) == ("gelu", "cpu")}
    quick = generate(registry.contract("gelu"), "float16", "quick")

    def skipped(may_thin=True, **flags):
        plan = Selection(["torch"], may_thin=may_thin, **flags).plan(subjects, untested := [])
        eager = [(case.dtype, on) for case, on in plan if case.choice["calls"] not in GRAPH_CALLS]
        left = {(s.backend, s.kernel, d) for s in subjects for d, on in eager if s not in on}
        assert bool(untested) == bool(left)
        assert all(len(on) == len(subjects) for case, on in plan if case in quick)
        return left

    kernels, dtypes = ["simd", "reference"], ["bfloat16", "float16"]
    assert skipped() == set(itertools.product(["torch"], kernels, dtypes))
    assert not skipped(dtypes=["float32", *dtypes])
    assert not skipped(may_thin=False)
    assert not skipped(ops=["gelu"])
    assert not skipped(level="quick")


def test_a_users_kernel_with_a_fallbacks_name_is_called_twice(installation):
    source = """import numpy as np
CALLS = []
def reference(x, scale=1.0, axis=-1):
    CALLS.append(0)
    weights = np.exp(x * scale - (x * scale).max(axis, keepdims=True))
    y = weights / weights.sum(axis, keepdims=True)
    return np.nextafter(y, 1) if len(CALLS) % 2 else y
"""
    (installation.folder / "mine.py").write_text(source)
    case = "softmax/float32/scale=0.37,axis=0"
    status, output = installation.run(
        "conform", "mine.py:reference", "--op", "softmax", "--case", case
    )
    assert status == 1
    assert "a second call gives other values" in output


def test_a_failure_is_grouped_diagnosed_and_replayed(installation):
    installation.add(
        "mine",
        """
        def unshifted(x):
            print("[bold]a \\x1b[31mtrace")
            return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

        kernels = [kernel(unshifted)]
        """,
    )
    status, output = installation.run("conform", "mine", *QUICK, "--json", "report.json")
    assert status == 1
    assert output.count("FAILED softmax, mine/unshifted") == 1
    assert "Likely mistake (softmax-shift-wrong)" in output
    assert r"| [bold]a \x1b[31mtrace" in output

    (cause,) = report_of(installation)["causes"]
    assert f"Replay: {cause['replay']}" in output
    status, _ = installation.run(*shlex.split(cause["replay"])[1:], "--json", "report.json")
    assert status == 1
    assert report_of(installation)["results"] == [cause["smallest"]]


def test_a_crash_or_a_hang_costs_one_case(installation):
    installation.add(
        "mine",
        """
        def fragile(x):
            if x.shape[-1] == 5:
                ctypes.string_at(0)
            while x.shape[-1] == 6:
                pass
            return right(x)

        kernels = [kernel(fragile), kernel(right)]
        """,
    )
    options = ("--timeout", "8", "--jobs", "1", "--json", "report.json")
    status, output = installation.run("conform", "mine", *WIDTHS, *options)
    assert status == 1
    assert statuses(installation) == ["crashed", "timeout", *["passed"] * 4]
    assert "Segmentation fault" in output
    assert "in fragile" in output


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ImportError('no libvendor.so')", "ImportError: no libvendor.so"),
        ("def kernels(): raise SystemExit('no licence')", "SystemExit: no licence"),
        ("def kernels(): os.abort()", "Aborted"),
    ],
)
def test_a_broken_plugin_is_reported_and_the_rest_goes_on(installation, body, cause):
    installation.add("broken", body)
    options = ("--jobs", "1", "--json", "report.json")
    status, output = installation.run("conform", "broken", "reference", *WIDTHS, *options)
    assert status == 1
    assert "broken failed to load" in output
    assert cause in output
    assert statuses(installation) == ["passed"] * 3


def test_an_unavailable_backend_is_listed_with_its_reason_and_runs_nothing(installation):
    installation.add("absent", "def kernels(): raise Unavailable('this machine has no [x] card')")
    installation.add("new", "kernels = [kernel(right, has_run_on=lambda device: False)]")
    status, output = installation.run("list")
    assert status == 0
    assert "absent is unavailable: this machine has no [x] card" in output
    assert "new numpy right: softmax On cpu, never run on this hardware: right" in output
    assert "cpu numpy simd: adamw, add_rms_norm, attention," in output
    assert installation.run("conform", "absent", "--jobs", "1")[0] == 2


def test_a_run_that_tests_nothing_exits_2(installation):
    installation.add("shy", "kernels = [kernel(right, declines=lambda call: 'not today')]")
    status, output = installation.run("conform", "shy", *QUICK)
    assert status == 2
    assert "not today" in output
    assert installation.run("conform", "reference", "--device", "tpu", "--jobs", "1")[0] == 2


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_worker_and_reports_what_it_has(installation, how):
    installation.add(
        "slow",
        """
        def sleeps(x):
            if x.shape[-1] == 5:
                return x * 0
            open(f"{os.getpid()}.pid", "w").close()
            time.sleep(600)

        kernels = [kernel(sleeps)]
        """,
    )
    files = ("--json", "report.json", "--write-expect", "known")
    with installation.start("conform", "slow", *WIDTHS, "--jobs", "2", *files) as run:
        wait_until(lambda: len(list(installation.folder.glob("*.pid"))) == 2)
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)  # Ctrl-C reaches the group.
        output, _ = run.communicate(timeout=60)
    assert run.returncode == (-how if how == signal.SIGKILL else 128 + how)
    assert "Traceback" not in output
    wait_until(lambda: not any(is_running(file.stem) for file in installation.folder.glob("*.pid")))
    assert not (installation.folder / "known").exists()
    if how == signal.SIGKILL:
        assert not list(installation.folder.glob("*report.json*"))
    else:
        assert "FAILED softmax" in output
        assert statuses(installation) == ["failed"]
        assert report_of(installation)["errors"] == ["The run was interrupted after 1 of 3 cases."]


def test_expect_holds_known_failures_and_declines_and_notices_any_change(installation):
    def run_with(fails, declines, *options):
        installation.add(
            "mine",
            f"""
            def partly(x):
                return right(x) * (x.shape[-1] != {fails})

            kernels = [kernel(partly, declines=lambda c: c["x"].shape[-1] == {declines} and "no")]
            """,
        )
        installation.environment["PYTHONDONTWRITEBYTECODE"] = "1"
        common = ("conform", "mine", *WIDTHS, "--jobs", "1", "--json", "report.json")
        return installation.run(*common, *options)[0], statuses(installation)

    assert run_with(5, 6, "--write-expect", "known") == (1, ["failed", "declined", "passed"])
    assert run_with(5, 6, "--expect", "known") == (0, ["expected", "declined", "passed"])
    assert run_with(0, 7, "--expect", "known") == (1, ["failed"] * 3)
    assert "Remove line 2 of known" in " ".join(installation.output.split())
    assert "does not list this decline" in " ".join(installation.output.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conform", "troch"], "Did you mean 'torch'"),
        (["conform", "--op", "atention"], "Did you mean 'attention'"),
        (["conform", "--dtype", "float"], "unknown dtype 'float'"),
        (["conform", "--level", "quik"], "Did you mean 'quick'"),
        (["conform", "--case", "softmax"], "is not a case id"),
        (["conform", "--case", "attention/float32/dropout=7"], "dropout must be"),
        (["conform", "--jobs", "0"], "--jobs"),
        (["conform", "--json", "no/such/folder.json"], "cannot be written"),
        (["conform", "--expect", "no/such/file"], "cannot be read"),
        (["show", "gellu"], "Did you mean 'gelu'"),
    ],
)
def test_wrong_usage_exits_2(arguments, message):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())


def test_show_prints_the_signature_the_specification_and_the_factors():
    result = CliRunner().invoke(app, ["show", "softmax"])
    assert result.exit_code == 0
    assert "softmax(x, *, mask=None, bias=None, scale=1.0, axis=-1)" in result.output
    assert "Left open:" in result.output
    assert "width (size)" in result.output
    assert "hidden-rows" in result.output
