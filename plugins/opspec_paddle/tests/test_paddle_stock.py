"""The audit backend, and the page that lists what it finds."""

import doctest
import json
import re
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import opspec
from opspec_conformance import check
from opspec_paddle import backend, stock

PAGE = (Path(__file__).parents[3] / "docs/evidence/defects-paddle.md").read_text(encoding="utf-8")
LISTED = re.findall(r"\| `(\w+/float32/\S+)` \|$", PAGE, re.MULTILINE)
STOCK = {kernel.op: kernel for kernel in stock.kernels()}


def status(kernel, case_id):
    return check(kernel, cases=[case_id]).results[0].status


def test_the_examples_print_what_the_page_says():
    examples = doctest.DocTestParser().get_doctest(PAGE, {}, "defects-paddle.md", None, 0)
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.failed == 0 < outcome.attempted
    assert len(LISTED) == PAGE.count("/float32/") - 1  # The crash has a test of its own.


@pytest.mark.parametrize("case_id", LISTED)
def test_a_listed_case_fails_on_paddle_and_passes_on_opspec(case_id):
    op = case_id.partition("/")[0]
    assert status(STOCK[op], case_id) == "failed"
    in_graphs = [k for k in backend.kernels() if k.op == op and k.name != "simd"]
    assert {status(kernel, case_id) for kernel in in_graphs} - {"declined"} == {"passed"}


@pytest.mark.parametrize("op", sorted(set(STOCK) - {"rms_norm"}))
def test_each_binding_is_right_on_an_ordinary_call(op):
    assert status(STOCK[op], f"{op}/float32/plain") == "passed"


def test_fused_rms_norm_crashes_unless_the_cpu_has_avx512(tmp_path):
    report = tmp_path / "report.json"
    program = "from opspec_conformance._cli import app; app()"
    options = ["--case", "rms_norm/float32/plain", "--jobs", "1", "--json", report]
    command = [sys.executable, "-c", program, "conform", "paddle-stock", *options]
    subprocess.run(command, capture_output=True, check=False)
    (result,) = json.loads(report.read_text())["results"]
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    assert result["status"] == ("passed" if has_avx512 else "crashed")


def test_it_runs_only_when_named():
    logits, labels = paddle.to_tensor([[0.0, -100]]), paddle.to_tensor([1])
    assert opspec.get("cross_entropy", backend="paddle-stock")(logits, labels).item() == 64
    assert opspec.get("cross_entropy")(logits, labels).item() == 100
