import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import opspec
from opspec_conformance import check
from opspec_conformance._bench.rounds import ratio, time_rounds
from opspec_conformance._bench.summary import Summary
from opspec_conformance._bench.timing import Request, time_kernel
from opspec_conformance._bench.workloads import WORKLOADS
from opspec_conformance._cli import app, commands

SMALL = ("--work", "softmax", "--size", "groups=2", "--size", "rows=8", "--rounds", "2")
KERNEL = """
def softmax(x, *, mask=None, bias=None):
    y = opspec.get("softmax", backend="reference")(x, mask=mask, bias=bias)
    return y * np.float32({factor})

kernels = [kernel(softmax, name="<b>&")]
"""


def test_a_plugin_is_timed_beside_its_peer(installation):
    installation.add("mine", KERNEL.format(factor=1))
    status, output = installation.run(
        "bench", "mine", *SMALL, "--json", "b.json", "--plot", "b.svg"
    )
    assert status == 0, output
    (result,) = json.loads((installation.folder / "b.json").read_text())["results"]
    assert (result["status"], list(result["peers"])) == ("timed", ["reference/reference"])
    assert 0 < result["ratio"]["low"] <= result["ratio"]["median"] <= result["ratio"]["high"]
    assert result["bytes_moved"] == 4 * 512 * (2 * 2 * 4 * 8 + 2 + 4 * 8)
    assert result["share"] > 0
    assert "mine/<b>&" in "".join(
        ElementTree.parse(installation.folder / "b.svg").getroot().itertext()
    )


@pytest.mark.parametrize(
    ("factor", "message"),
    [("1.001", "times the tolerance"), ("1 + (x.shape[-1] > 500)", "at full size, y differs")],
)
def test_a_wrong_kernel_is_not_timed(installation, factor, message):
    installation.add("mine", KERNEL.format(factor=factor))
    status, output = installation.run("bench", "mine", *SMALL)
    assert status == 1
    assert message in output
    assert "Nothing was timed" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--work", "sofmax"], "Did you mean 'softmax'?"),
        (["--op", "gelu", "--size", "heads=2"], "unknown size 'heads'"),
        (["--size", "rows=0"], "give a number from 1"),
        (["--plot", "a.png"], "Name it a.svg"),
    ],
)
def test_wrong_usage_is_explained(installation, arguments, message):
    status, output = installation.run("bench", *arguments)
    assert (status, message in output) == (2, True), output


@pytest.mark.parametrize("work", WORKLOADS)
def test_every_workload_runs_on_pytorch(work):
    small = WORKLOADS[work].small()
    timing = time_kernel(Request(work, small.op, "torch", small.sizes, "float32", "cpu"), 2, False)
    assert (timing.status, timing.note) == ("timed", None)
    assert timing.peers or timing.kernel == "reference"  # Below a crossover, it is its own peer.


def test_implementations_take_turns_and_the_best_peer_counts():
    order = []
    time_rounds({name: lambda name=name: order.append(name) for name in "ab"}, 3)
    assert "".join(order) == "abbaab"
    assert ratio([1, 1, 2], [9, 9, 9], [2, 3, 8]).median == 3


def test_one_command_writes_every_report_for_a_device(installation):
    installation.add("mine", KERNEL.format(factor=1))
    status, output = installation.run(
        "report", "cpu", "--backend", "mine", "--out", "a/b", "--minutes", "0"
    )
    assert status == 0, output
    names = sorted(path.name for path in (installation.folder / "a/b").iterdir())
    assert names == ["bench.json", "bench.svg", "conformance.html", "conformance.json"]
    assert "the time allowed for the run was over" in output


def test_judging_takes_none_of_the_minutes_for_benchmarks(monkeypatch, tmp_path):
    clock, allowed = [0.0], []

    def conform():
        clock[0] += 3600
        return check("softmax", opspec.get("softmax"), cases=["softmax/float32/plain"])

    def bench(config, progress, deadline):
        allowed.append(deadline - clock[0])
        return Summary([], [], [])

    monkeypatch.setattr(commands, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(
        commands, "CaseRunner", lambda *_: SimpleNamespace(run=conform, interruption=None)
    )
    monkeypatch.setattr(commands.driver, "bench", bench)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    CliRunner().invoke(app, ["report", "cpu", "--out", str(tmp_path)])
    assert allowed == [7 * 60]
