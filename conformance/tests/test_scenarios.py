"""Scenarios catch faulty runs, and their workers leave nothing behind."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from opspec_conformance import scenarios
from opspec_conformance._cli import app

UNEVEN, EMPTY, PENALTY, OVERFLOW, FP8 = (
    f"data-parallel/float32/{factors}"
    for factors in (
        "case=uneven-shards",
        "case=empty-shard,subclassed=true",
        "case=penalty",
        "model=perceptron,overflow=true",
        "model=attention,fp8=true",
    )
)


def cases(*ids):
    return [word for case in ids for word in ("--case", case)]


def results_of(installation):
    return json.loads((installation.folder / "report.json").read_text())["results"]


def test_each_faulty_run_is_caught_at_its_first_step(installation):
    flat, sharp, stale, leak, unfused, applied = alone = [
        "attention-layer/float16/values=flat,attention=self",
        "attention-layer/float32/values=sharp,attention=self",
        "attention-layer/float32/values=sharp,attention=cross,fp8=hybrid",
        "compositional-layer/float32/plain",
        "fused-adamw/float32/fusion=optimizer",
        "fused-adamw/float16/fusion=optimizer,overflow=true",
    ]
    replicated = [UNEVEN, EMPTY, PENALTY, OVERFLOW, FP8]
    faults = "none shard-means whole-penalty applied-overflow drift own-amax stale-amax"
    installation.add("faulty", Path(__file__).with_name("faulty_engine.py").read_text())
    installation.environment["FAULTS"] = faults
    status, output = installation.run(
        "conform", "faulty", *cases(*alone, *replicated), "--json", "report.json"
    )
    assert status == 1
    found = {(r["kernel"], r["case"]): r["findings"] for r in results_of(installation)}
    assert len(found) == len(alone) + len(replicated) * len(faults.split())

    def first(way, case):
        finding = found[way, case][0]
        return finding["message"].partition(":")[0], finding["step"], finding["output"]

    def messages(way, case):
        return " ".join(finding["message"] for finding in found[way, case])

    against_one = "replica 0 against one device"
    assert not any(found["none", case] for case in replicated)
    assert first("shard-means", UNEVEN)[:2] == (against_one, 3)
    assert first("shard-means", EMPTY)[:2] == (against_one, 3)
    assert not found["shard-means", PENALTY]  # Its shards are equal.
    assert first("whole-penalty", PENALTY) == (against_one, 1, "2.weight")
    assert first("applied-overflow", OVERFLOW)[:2] == (against_one, 3)
    assert first("drift", UNEVEN)[:2] == ("replica 1 against replica 0", 1)
    assert first("own-amax", FP8) == (against_one, 1, "0.qkv_fp8_scale")
    assert "replica 1 against replica 0" in messages("own-amax", FP8)
    assert first("stale-amax", FP8) == (against_one, 2, "0.qkv_fp8_scale")
    assert "has a stale amax" in messages("stale-amax", FP8)

    assert first("faulty", sharp) == ("the layer against einsum", 1, "output")
    assert "output" not in [finding["output"] for finding in found["faulty", flat]]
    assert first("faulty", stale)[1:] == (2, "0.query_fp8_scale")
    assert "shuffled inputs against shuffled outputs" in messages("faulty", leak)
    assert "expected one call of adamw" in messages("faulty", unfused)
    assert "against the state before its overflow" in messages("faulty", applied)

    assert "0.qkv_fp8_scale: replica 0 against one device: at step 2," in output
    assert f"Replay: opspec conform faulty --case {UNEVEN}" in output


def test_a_launchers_cluster_is_joined_and_only_rank_0_reports(installation):
    """The store and the variables are what `torchrun` gives, but on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    installation.environment |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = []
    for rank in "01":
        installation.environment["RANK"] = rank
        ranks.append(installation.start("conform", "torch", "--case", UNEVEN, "--json", rank))
    outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert ("Conforms: 1 passed" in outputs[0], outputs[1]) == (True, "")
    assert [path.name for path in installation.folder.iterdir()] == ["0"]
    assert store.num_keys() > 1


STAND_IN = """
import socket
from opspec._adapters.numpy import NumpyFramework
from opspec.plugin import Engine

class StandIn(Engine):
    strategies = {"pair": "processes"}

    def join(self, rank, ports):
        self.rank, self.server = rank, socket.create_server(("127.0.0.1", ports[rank]))

    def build(self, training):
        device = self.server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
        assert device.startswith(b"lo")
        open(f"{os.getpid()}.{self.server.getsockname()[1]}.worker", "w").close()
        if self.rank == 1:
            ACTION
        time.sleep(600)  # As in a collective, which waits for the other.

def kernels():
    NumpyFramework.engine = lambda self: StandIn()
    return [kernel(right)]
"""


def workers(installation):
    return [path.name.split(".")[:2] for path in installation.folder.glob("*.worker")]


def assert_nothing_is_left(installation):
    for pid, port in workers(installation):
        assert not Path("/proc", pid).exists()
        socket.create_server(("127.0.0.1", int(port))).close()


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("os.kill(os.getpid(), 9)", "crashed", "worker 1 was lost: it ended the process: Killed"),
        ("raise KeyError('[b]')", "failed", "worker 1 raised KeyError: '[b]'"),
    ],
)
def test_a_worker_that_fails_takes_the_other_with_it(installation, action, status, message):
    installation.add("pair", STAND_IN.replace("ACTION", action))
    ids = [UNEVEN, EMPTY, PENALTY] if status == "crashed" else [UNEVEN]
    options = ("--timeout", "600", "--json", "report.json")
    code, output = installation.run("conform", "pair", *cases(*ids), *options)
    assert code == 1
    assert message in output
    assert [result["status"] for result in results_of(installation)] == [status] * len(ids)
    assert len(workers(installation)) == 2 * min(len(ids), 2)  # It gives up after two crashes.
    assert_nothing_is_left(installation)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_scenario_leaves_no_worker_or_port(installation, how):
    installation.add("pair", STAND_IN.replace("ACTION", "pass"))
    with installation.start("conform", "pair", "--case", UNEVEN) as run:
        while len(workers(installation)) < 2 and run.poll() is None:
            time.sleep(0.05)
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
        output, _ = run.communicate(timeout=60)
    said = "Error: The run was interrupted after 0 of 1 cases.\n\nNothing ran."
    assert (run.returncode, output.strip()) == (128 + how, said)
    assert_nothing_is_left(installation)


def test_a_decline_has_its_reason_and_can_be_expected(installation):
    declining = STAND_IN.replace("device = ", "raise Unavailable('no cable'); ")
    installation.add("pair", declining.replace("processes", "devices"))
    (installation.folder / "known").write_text(f"declined pair/pair {UNEVEN}\n")
    options = ("--expect", "known", "--json", "report.json")
    assert installation.run("conform", "pair", *cases(UNEVEN, EMPTY), *options)[0] == 1
    listed, new = results_of(installation)
    assert (listed["status"], listed["note"]) == ("declined", "no cable")
    assert new["findings"][0]["rule"] == "new decline"


def test_ids_are_unique_and_rebuild_their_variants():
    variants = scenarios.select(["all"], [], "full", 3)
    assert len({variant.id for variant in variants}) == len(variants)
    assert sum(variant.scenario.name == "compositional-layer" for variant in variants) == 64
    for variant in variants:
        parsed = scenarios.parse(variant.id)
        assert (parsed.choice, parsed.seed) == (variant.choice, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scenario", "data-paralel"], "Did you mean 'data-parallel'?"),
        (["--case", f"{PENALTY}s"], f"Did you mean '{PENALTY}'?"),
        (["--scenario", "all", "--op", "softmax"], "Leave out --op softmax"),
        (["--scenario", "all", "--device", "cuda"], "Leave out --device cuda"),
        (cases(PENALTY, "softmax/float32/plain"), "softmax/float32/plain belongs to no scenario"),
    ],
)
def test_wrong_usage_says_what_to_do(arguments, message):
    result = CliRunner().invoke(app, ["conform", *arguments])
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())
