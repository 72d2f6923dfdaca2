"""Worker processes: what they survive, and that nothing survives them."""

import asyncio
import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import psutil
import pytest

from opspec_conformance._runner.processes import WorkerError, WorkerProcess

# A grandchild in a session of its own, whose parent has gone and which ignores SIGTERM.
DAEMON = ["sh", "-c", "trap '' TERM; sleep 600 >/dev/null & echo $!"]
UNGUARDED_SCRIPT = f"""
import asyncio, ctypes, os, subprocess
from opspec_conformance._runner.processes import WorkerProcess

def start_daemon():
    return os.getpid(), int(subprocess.check_output({DAEMON}, start_new_session=True))

worker = WorkerProcess()
print(*asyncio.run(worker.call(60, start_daemon)), flush=True)
asyncio.run(worker.call(600, lambda: (open("busy", "w"), ctypes.PyDLL(None).sleep(600))))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux finds every orphan.")


@pytest.fixture(scope="module")
def worker():
    with closing(WorkerProcess()) as worker:
        yield worker


def call(worker, function, *args, timeout=60):
    return asyncio.run(worker.call(timeout, function, *args))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def family(worker):
    daemon = call(worker, lambda: int(subprocess.check_output(DAEMON, start_new_session=True)))
    pids = [call(worker, os.getpid), daemon]
    assert all(map(is_running, pids))
    return pids


def test_a_call_may_fork_or_close_its_streams(worker):
    def unruly():
        assert sys.stdin.read() == ""
        sys.stdout.close()
        return os.fork() != 0

    assert call(worker, unruly) is True
    assert call(worker, lambda word: print(word) or word, "next") == "next"
    assert worker.printed() == "next"


def test_a_file_that_is_not_on_the_path_is_shipped(worker, tmp_path, monkeypatch):
    (tmp_path / "k.py").write_text("def twice(x): return 2 * x\ndef kernel(x): return twice(x)")
    spec = importlib.util.spec_from_file_location("off_the_path", tmp_path / "k.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert call(worker, module.kernel, 4) == 8


def test_what_cannot_be_pickled_costs_only_its_call(worker):
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def throw(make):
        raise make()

    pid = call(worker, os.getpid)
    with pytest.raises(TypeError, match="cannot pickle"):
        call(worker, lambda: threading.Lock())
    with pytest.raises(RuntimeError, match="it raised ValueError: <unlocked"):
        call(worker, throw, lambda: ValueError(threading.Lock()))
    with pytest.raises(RuntimeError, match="Odd: 1 and 2"):
        call(worker, throw, lambda: Odd(1, 2))
    with pytest.raises(RuntimeError, match=r"it raised SystemExit\(0\)"):
        call(worker, sys.exit, 0)
    with pytest.raises(TimeoutError, match="its own") as raised:
        call(worker, throw, lambda: TimeoutError("its own"))
    assert "in throw" in str(raised.value.__cause__)
    assert call(worker, os.getpid) == pid


def test_output_is_cut_by_lines_and_by_length(worker):
    call(worker, lambda: print("early\n" * 100 + "0.123, " * 600_000 + "end"))
    assert len(worker.printed()) < 1000
    assert worker.printed().endswith("0.123, end")


@pytest.mark.parametrize(
    ("end", "timeout", "message"),
    [
        (lambda: os._exit(0), 60, "it ended the process: exit status 0"),
        (lambda: os.killpg(0, signal.SIGKILL), 60, "Killed, as when memory runs out"),
        (lambda: ctypes.PyDLL(None).sleep(600), 0.05, "it was stopped after 0.05 s"),
    ],
)
def test_nothing_outlives_a_crash_or_a_timeout(worker, end, timeout, message):
    pids = family(worker)
    with pytest.raises(WorkerError, match=message):
        call(worker, end, timeout=timeout)
    assert not any(map(is_running, pids))


def test_a_worker_outlives_the_thread_that_started_it_but_not_a_cancelled_call(worker):
    async def cancel():
        task = asyncio.create_task(worker.call(600, time.sleep, 600))
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    worker.restart()
    pids = asyncio.run(asyncio.to_thread(family, worker))
    assert call(worker, os.getpid) == pids[0]
    asyncio.run(cancel())
    assert not any(map(is_running, pids))


def test_setup_has_the_parents_path_and_its_error_is_raised(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("import os\nraise ValueError(os.getcwd())")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    worker = WorkerProcess(lambda: __import__("only_here"))
    with closing(worker), pytest.raises(ValueError, match=tmp_path.name):
        call(worker, os.getpid)


def test_a_killed_script_leaves_no_process_and_no_file(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as run:
        try:
            worker, daemon = map(int, run.stdout.readline().split())
            wait_until((tmp_path / "busy").exists)
        finally:
            os.killpg(run.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(worker) and not is_running(daemon))
    assert {file.name for file in tmp_path.iterdir()} == {"script.py", "busy"}
