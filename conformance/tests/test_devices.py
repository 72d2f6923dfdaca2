"""The suite on an accelerator, played by an adapter whose work is queued and can fail late."""

import json
import runpy
from functools import partial

import pytest

from opspec_conformance import check

DEVICE = """
import fcntl, os
from pathlib import Path
import numpy as np
import opspec
from opspec.plugin import FrameworkLoader, hookimpl

class Remote:
    def __init__(self, values, device):
        self.values, self.device, self.shape = values, device, values.shape

class Exhausted(Exception):
    pass

class Toy(opspec.Framework):
    name = "toy"
    queued = None  # An error that shows only at `synchronize`.
    sticks = True
    held = None

    def owns(self, value):
        return isinstance(value, Remote)

    def from_numpy(self, array):
        return Remote(array, "cpu")

    def to_numpy(self, array):
        return array.values

    def describe(self, array):
        return opspec.ArrayInfo(array.shape, array.values.dtype.name, array.device)

    def devices(self):
        return ["cpu", "npu"]

    def to_device(self, array, device):
        self.hold()
        if self.queued and self.sticks:
            raise RuntimeError("the device is in an error state")
        return Remote(array.values.copy(), device)

    def hold(self):
        if "TOY_LOCK" in os.environ and not self.held:
            self.held = open(os.environ["TOY_LOCK"], "w")
            fcntl.flock(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def synchronize(self, device):
        error, self.queued = self.queued, self.queued if self.sticks else None
        if error:
            raise error

    def device_name(self, device):
        self.hold()
        return "Toy 9000"

    def device_processes(self, device):
        return int(os.environ.get("TOY_PROCESSES", 1))

    def is_out_of_memory(self, error):
        return isinstance(error, Exhausted)

TOY = Toy()

def on_device(op, *arrays):
    return Remote(opspec.get(op, backend="reference")(*(a.values for a in arrays)), "npu")

def on_npu(function, op="softmax"):
    return opspec.Kernel(op, function, framework="toy", devices=["npu"], dtypes=["float32"])

@hookimpl
def opspec_frameworks():
    return [FrameworkLoader("toy", module="toy", load=lambda: TOY)]
"""
BAD_LABEL = "cross_entropy/float32/labels=too_large,gradients=off"
CASES = [f"softmax/float32/width={width}" for width in (5, 6, 7)]


@pytest.fixture
def toy(tmp_path):
    """The names in `DEVICE`, with `check` bound to its adapter."""
    (tmp_path / "toy.py").write_text(DEVICE)
    names = runpy.run_path(str(tmp_path / "toy.py"))
    check_there = partial(check, framework=names["TOY"], device="npu")
    return type("Names", (), names | {"check": check_there})


def conform(installation, kernels, *arguments, cases=CASES):
    installation.add("mine", DEVICE + kernels)
    named = [word for case in cases for word in ("--case", case)]
    status, output = installation.run("conform", "mine", *named, "--json", "out.json", *arguments)
    return status, output, json.loads((installation.folder / "out.json").read_text())


def outcomes(report):
    return [(r["status"], *(f["rule"] for f in r["findings"])) for r in report["results"]]


def test_a_late_error_costs_the_case_that_caused_it_and_its_worker(installation):
    kernels = """
TOY.sticks = False

def softmax(x):
    with open("pids", "a") as pids:
        print(x.shape[-1], os.getpid(), file=pids)
    if x.shape[-1] == 6:
        TOY.queued = RuntimeError("an illegal memory access")
    return on_device("softmax", x)

kernels = [on_npu(softmax)]
"""
    status, output, report = conform(installation, kernels, "--jobs", "1")
    assert status == 1
    assert outcomes(report) == [("passed",), ("crashed", "device error"), ("passed",)]
    assert "the npu device failed while running it: RuntimeError: an illegal memory" in output
    assert f"Replay: opspec conform mine --device npu --case {CASES[1]}" in output
    pids = dict(map(str.split, (installation.folder / "pids").read_text().splitlines()))
    assert pids["5"] == pids["6"] != pids["7"]
    assert report["environment"]["devices"] == {"npu": "Toy 9000"}


def test_a_case_that_lacks_memory_is_tried_again_alone(installation):
    installation.environment["TOY_PROCESSES"] = "2"
    kernels = """
ALIVE = open("alive", "w")

def has_company():
    try:
        fcntl.flock(ALIVE, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        fcntl.flock(ALIVE, fcntl.LOCK_SH)

def softmax(x):
    if x.shape[-1] == 5 and has_company():
        Path("crowded").touch()
        raise Exhausted("1 GiB")
    while not Path("crowded").exists():  # The other worker must outlive that call.
        time.sleep(0.01)
    if x.shape[-1] == 7:
        raise Exhausted("1 TiB")
    return on_device("softmax", x)

def kernels():
    fcntl.flock(ALIVE, fcntl.LOCK_SH)
    return [on_npu(softmax)]
"""
    status, output, report = conform(installation, kernels, "--jobs", "2")
    assert (installation.folder / "crowded").exists()
    assert outcomes(report) == [("passed",), ("passed",), ("crashed", "out of memory")]
    assert status == 1
    assert "memory ran out, so its answer was not judged: Exhausted: 1 TiB" in output


def test_a_device_for_one_process_gets_one_worker(installation):
    installation.environment["TOY_LOCK"] = "lock"
    kernels = "kernels = [on_npu(lambda x: on_device('softmax', x))]"
    status, output, _ = conform(installation, kernels, "--jobs", "2")
    assert status == 0
    assert "Conforms: 3 passed" in output


def test_an_assertion_may_refuse_a_bad_label_and_affects_no_other_case(installation):
    kernels = """
def cross_entropy(logits, labels):
    if labels.values.max() >= logits.shape[-1]:
        TOY.queued = RuntimeError("device-side assert triggered")
        return Remote(np.zeros((), np.float32), "npu")
    return on_device("cross_entropy", logits, labels)

kernels = [on_npu(cross_entropy, "cross_entropy")]
"""
    cases = [BAD_LABEL, "cross_entropy/float32/plain"]
    _, _, report = conform(installation, kernels, "--jobs", "1", cases=cases)
    assert outcomes(report) == [("passed",), ("passed",)]


def test_a_device_that_no_adapter_has_is_wrong_usage(installation):
    kernels = "kernels = [on_npu(lambda x: x)]"
    status, output, _ = conform(installation, kernels, "--device", "cuda", "--jobs", "1")
    assert status == 2
    assert output == (
        "Error: --device cuda: the backends (mine) find no such kind of device on this machine. "
        "Choose from: cpu, npu. Nothing ran."
    )


def test_check_stops_where_the_device_is_lost(toy):
    def softmax(x):
        if x.shape[-1] == 6:
            toy.TOY.queued = RuntimeError("an illegal memory access")
        return toy.on_device("softmax", x)

    report = toy.check("softmax", softmax, cases=CASES)
    assert [result.status for result in report.results] == ["passed", "crashed"]
    assert f"1 cases: after {CASES[1]}, this process cannot use npu" in " ".join(
        repr(report).split()
    )
    assert json.loads(report.to_json())["environment"]["devices"] == {"npu": "Toy 9000"}


def test_an_exception_does_not_leave_a_late_error_to_the_next_case(toy):
    toy.TOY.sticks = False

    def softmax(x):
        if x.shape[-1] == 5:
            toy.TOY.queued = RuntimeError("an illegal memory access")
            raise ValueError
        return toy.on_device("softmax", x)

    report = toy.check("softmax", softmax, cases=CASES)
    assert [result.rules for result in report.results] == [{"device error"}, set(), set()]


@pytest.mark.parametrize(
    ("error", "rules"), [("an assertion failed", set()), ("an illegal address", {"device error"})]
)
def test_a_bad_label_excuses_an_assertion_but_not_a_stray_read(toy, error, rules):
    def cross_entropy(logits, labels):
        if labels.values.max() >= logits.shape[-1]:
            toy.TOY.queued = RuntimeError(error)
            toy.TOY.synchronize("npu")
        return toy.on_device("cross_entropy", logits, labels)

    cases = [BAD_LABEL, "cross_entropy/float32/plain"]
    report = toy.check("cross_entropy", cross_entropy, cases=cases)
    assert [(r.case, r.rules) for r in report.results] == [(cases[1], set()), (cases[0], rules)]


def test_memory_may_run_out_as_the_inputs_are_copied(toy):
    def to_device(array, device):
        raise toy.Exhausted("1 TiB")

    toy.TOY.to_device = to_device
    (result,) = toy.check("softmax", lambda x: x, cases=CASES[:1]).results
    assert (result.status, result.rules) == ("crashed", {"out of memory"})


def test_a_result_left_on_the_host_fails(toy):
    def softmax(x):
        return toy.Remote(toy.on_device("softmax", x).values, "cpu")

    (result,) = toy.check("softmax", softmax, cases=CASES[:1]).results
    assert result.rules == {"device"}
