"""Getting at a failure: a case's arrays, an isolated or interrupted `check`, and known failures."""

import asyncio
import ctypes
import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import opspec
from opspec_conformance import check, load_case
from opspec_conformance._cli import app

WIDTHS = [f"softmax/float32/width={width}" for width in (5, 6, 7)]


def test_a_loaded_case_is_what_the_kernel_is_given_and_must_give():
    case, given = "attention/bfloat16/length=5,causal=true,layout=transposed@2", []

    def kernel(q, k, v, causal=False):
        given.append((q.detach(), causal))
        return opspec.get("attention")(q, k, v, causal=causal)

    assert check("attention", kernel, framework="torch", cases=[case]).ok
    data = load_case(case, framework="torch")
    q, k, v = (data.arguments[name] for name in "qkv")
    assert torch.equal(q, given[0][0])
    assert (q.stride(), data.arguments["causal"]) == (given[0][0].stride(), True)

    wide = q.double().requires_grad_()
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(wide, k.double(), v.double(), is_causal=True)
    output.backward(data.cotangents["output"].double())
    np.testing.assert_allclose(data.expected["output"], output.detach(), atol=1e-12)
    np.testing.assert_allclose(data.expected["d(q)"], wide.grad, atol=1e-12)
    assert 0 < data.tolerances["output"].max() < 0.2

    q.zero_()  # The arrays are the caller's.
    assert load_case(case, framework="torch").arguments["q"].any()


@pytest.mark.parametrize(
    "case",
    [
        "mha/bfloat16/dropout=0.3,seed=7",
        "adamw/float16/plain",
        "quantize_fp8/float32/plain",
        "attention/float32/window=3..0,segments=packed",
    ],
)
def test_a_saved_case_opens_with_numpy_alone(tmp_path, case):
    done = CliRunner().invoke(app, ["case", case, "--save", str(tmp_path / "case.npz")])
    assert done.exit_code == 0, done.output
    with np.load(tmp_path / "case.npz") as saved:
        described = json.loads(saved["case"].item())
        assert described["id"] == case
        assert all(saved[key].dtype.kind in "biuf" for key in described["dtypes"])
        for name, expected in load_case(case).expected.items():
            assert np.array_equal(saved[f"expected/{name}"], expected.astype(np.float64))
            assert f"expected/{name}" in done.output


def test_isolation_survives_a_crash_and_takes_known_failures(tmp_path):
    broken = {5: "crashes", 6: "is wrong"}

    def fragile(x):  # A closure, which only the caller's process can import.
        if broken.get(x.shape[-1]) == "crashes":
            ctypes.string_at(0)
        return opspec.get("softmax", backend="reference")(x) * (x.shape[-1] not in broken)

    async def in_a_notebook():
        return check("softmax", fragile, cases=WIDTHS, isolate=True)

    report = asyncio.run(in_a_notebook())
    assert [result.status for result in report.results] == ["crashed", "failed", "passed"]
    assert "Segmentation fault" in str(report)

    known = tmp_path / "known.txt"
    known.write_text(f"failed {WIDTHS[0]}\nfailed src/k.py:fragile {WIDTHS[1]}\n")
    assert check("softmax", fragile, cases=WIDTHS, isolate=True, expect=known).ok
    broken.clear()
    report = check("softmax", fragile, cases=WIDTHS, expect=known)
    assert [result.rules for result in report.results] == [{"gone"}, {"gone"}, set()]


def test_an_interrupted_check_says_what_it_has():
    def kernel(x):
        if x.shape[-1] == 6:
            raise KeyboardInterrupt
        return x * 0

    with pytest.raises(KeyboardInterrupt) as caught:
        check("softmax", kernel, cases=WIDTHS)
    (note,) = caught.value.__notes__
    assert WIDTHS[0] in note
    assert "interrupted after 1 of 3 cases" in note
