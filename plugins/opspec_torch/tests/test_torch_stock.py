"""The audit backend, and the page that lists what it finds."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import opspec
from opspec_conformance import check
from opspec_torch import backend, stock

PAGE = (Path(__file__).parents[3] / "docs/evidence/defects-pytorch.md").read_text(encoding="utf-8")
STOCK = {f"{kernel.op}/{kernel.name}": kernel for kernel in stock.kernels()}


def listed(heading):
    """The kernel and the case that end each row of a section's table."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"\| `(\w+)` \| `((\w+)/\S+)` \|$", section, re.MULTILINE)
    assert len(rows) == section.count("\n| ") - 1
    return [pytest.param(STOCK[f"{op}/{name}"], id_, id=f"{name}:{id_}") for name, id_, op in rows]


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_examples_print_what_the_page_says():
    examples = doctest.DocTestParser().get_doctest(PAGE, {}, "defects-pytorch.md", None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples, clear_globs=False)
    assert outcome.failed == 0 < outcome.attempted
    in_tables = re.findall(r"\| `([^`]+)` gives `([^`]+)` \|", PAGE)
    assert len(in_tables) == len(listed("Conventions"))
    for expression, value in in_tables:
        assert str(float(eval(expression, examples.globs))) == value


@pytest.mark.parametrize(
    ("kernel", "case_id"), listed("Conventions") + listed("Rounding") + listed("Defects")
)
def test_a_listed_case_fails_on_pytorch_and_passes_on_opspec(kernel, case_id):
    def status(kernel):
        return check(kernel, cases=[case_id]).results[0].status

    assert status(kernel) == "failed"
    ours = {status(other) for other in backend.kernels() if other.op == kernel.op}
    assert ours - {"declined"} == {"passed"}


@pytest.mark.parametrize(("kernel", "case_id"), listed("Rounding"))
def test_what_is_listed_as_rounding_is_relaxed(kernel, case_id):
    report = check(kernel, cases=[case_id], precision="relaxed")
    assert report.ok, report


@pytest.mark.parametrize("name", STOCK)
def test_each_binding_is_right_on_an_ordinary_call(name):
    report = check(STOCK[name], cases=[f"{STOCK[name].op}/float32/plain"])
    assert report.ok, report


def test_the_inference_kernel_takes_the_fast_path():
    weights = opspec.MhaWeights(*torch.randn(4, 8, 8))
    with torch.profiler.profile() as profile:
        STOCK["mha/inference"].function(torch.randn(2, 3, 8), weights, heads=2)
    assert "aten::_native_multi_head_attention" in {event.name for event in profile.events()}


def test_it_runs_only_when_named():
    logits, labels = torch.ones(1, 2), torch.tensor([-100])
    assert opspec.get("cross_entropy", backend="torch-stock")(logits, labels).isnan()
    assert opspec.get("cross_entropy")(logits, labels) == 0
    assert "stock" not in str(opspec.explain("cross_entropy", logits, labels))
