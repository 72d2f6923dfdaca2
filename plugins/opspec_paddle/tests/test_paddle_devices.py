"""The adapter on a second device, played by a plugin of Paddle's. It is no evidence about a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

pytestmark = pytest.mark.extended

OPSPEC = Path(sys.executable).with_name("opspec")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("device"), Path(__file__).with_name("toy_device.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", paddle.sysconfig.get_include()]
    flags += ["-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL"]
    libraries = ["-L", paddle.sysconfig.get_lib(), "-lphi_core", "-lcommon"]
    subprocess.run(["c++", *flags, source, "-o", folder / "libtoy.so", *libraries], check=True)

    def run(*command):
        environment = os.environ | {"CUSTOM_DEVICE_ROOT": str(folder)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return " ".join(done.stdout.split())

    return run


def test_the_suite_judges_both_devices(run, tmp_path):
    cases = [
        "adamw/float32/plain",
        "attention/float32/causal=true,dropout=0.3",
        "layer_norm/bfloat16/rank=3,layout=transposed",
        "softmax/float16/layout=stepped",
        "update_fp8_scale/float32/plain",
    ]
    options = [word for case in cases for word in ("--case", case)]
    run(OPSPEC, "conform", "paddle", *options, "--jobs", "1", "--json", tmp_path / "report.json")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    passed = {(r["device"], r["case"]) for r in results if r["status"] == "passed"}
    assert passed == {(device, case) for device in ("cpu", "toy") for case in cases}


def test_a_call_stays_on_its_device_and_says_that_it_is_new_there(run):
    program = """
import opspec, paddle
from opspec._dispatch import registry

adapter = registry.framework("paddle")
x = paddle.ones([4, 6], "float64")
view = adapter.to_device(x.cpu()[:, ::2], "toy")
assert view.strides == [6, 2]
for current in ("cpu", "toy"):
    paddle.set_device(current)
    for array in (x, x.cpu(), x):
        assert str(opspec.get("rms_norm")(array).place) == str(array.place), current
assert opspec.explain("gelu", x).unproven and not opspec.explain("gelu", x.cpu()).unproven
"""
    run(sys.executable, "-c", program)
