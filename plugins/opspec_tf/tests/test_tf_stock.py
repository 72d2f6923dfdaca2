"""The audit backend, and the page that lists what it finds."""

import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

import opspec
from opspec_conformance import check
from opspec_tf import backend, stock

PAGE = (Path(__file__).parents[3] / "docs/evidence/defects-tensorflow.md").read_text(
    encoding="utf-8"
)
STOCK = {f"{kernel.op}/{kernel.name}": kernel for kernel in stock.kernels()}
# Where oneDNN is off, as on a processor without AVX-512, its defects must not show.
ABSENT = "" if IsMklEnabled() else "".join(re.findall(r"\| oneDNN's .*", PAGE))
EXAMPLES = re.findall(r"\| `([^`]+)` \| ([\w.-]+) \| ([\w.-]+) \| `", PAGE)


def listed(heading):
    """The kernel and the case that end each row of a section's table."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"\| `(\w+)` \| `((\w+)/\S+)` \|$", section, re.MULTILINE)
    assert len(rows) == section.count("\n| ") - 1
    return [pytest.param(STOCK[f"{op}/{name}"], id_, id=f"{name}:{id_}") for name, id_, op in rows]


@pytest.mark.parametrize(("expression", "gives", "right"), EXAMPLES)
def test_an_example_gives_what_the_page_says(expression, gives, right):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert gives != right
    gives = right if f"`{expression}`" in ABSENT else gives
    if gives == "raises":
        with pytest.raises(tf.errors.OpError):
            eval(expression, names)
    else:
        got = tf.cast(eval(expression, names), tf.float32)
        np.testing.assert_allclose(got, float(gives), rtol=0.02)


@pytest.mark.parametrize(
    ("kernel", "case_id"), listed("Conventions") + listed("Rounding") + listed("Defects")
)
def test_a_listed_case_fails_on_keras_and_passes_on_opspec(kernel, case_id):
    def status(kernel):
        return check(kernel, cases=[case_id]).results[0].status

    assert status(kernel) == ("passed" if f"`{case_id}`" in ABSENT else "failed")
    ours = [other for other in backend.kernels() if other.op == kernel.op and other.name != "simd"]
    assert set(map(status, ours)) - {"declined"} == {"passed"}


@pytest.mark.parametrize(("kernel", "case_id"), listed("Rounding"))
def test_what_is_listed_as_rounding_is_relaxed(kernel, case_id):
    report = check(kernel, cases=[case_id], precision="relaxed")
    assert report.ok, report


@pytest.mark.parametrize("name", STOCK)
def test_each_binding_is_right_on_an_ordinary_call(name):
    report = check(STOCK[name], cases=[f"{STOCK[name].op}/float32/plain"])
    assert report.ok, report


def test_the_layer_is_right_on_a_hidden_row_if_asked_for_its_scores():
    report = check(STOCK["mha/with_scores"], cases=["mha/float32/mask=bool,hides=row"])
    assert report.ok, report


def test_it_runs_only_when_named():
    x = tf.constant(480.0)
    assert np.isnan(tf.cast(opspec.get("quantize_fp8", backend="tf-stock")(x, 1.0)[0], tf.float32))
    assert "stock" not in str(opspec.explain("quantize_fp8", x, 1.0))
