"""A script that runs a worker, and ends all its descendants when it or the run ends.

It is a process of its own because a worker that holds the GIL can watch nothing, and a run that
is killed can clean nothing up. It imports little, so as to start quickly.

Usage: `guardian.py PARENT_PID COMMAND...`. It exits as a shell would after that command.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

PATH_VARIABLE = "OPSPEC_WORKER_PATH"
SIGNALLED = 128

_POLL = 0.2
_GRACE = 0.3  # For a compiler to remove its temporary files.
_MOST_ROUNDS = 5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(parent: int, command: list[str]) -> int:
    endings: SimpleQueue[int] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: endings.put(-number))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans then stay descendants, even in other sessions.
    worker = subprocess.Popen(command, preexec_fn=_set_apart if os.name == "posix" else None)
    threading.Thread(target=lambda: endings.put(_wait(worker)), daemon=True).start()
    sys.path += json.loads(os.environ[PATH_VARIABLE])
    code = 1
    try:
        while _is_alive(parent):
            with suppress(Empty):
                code = endings.get(timeout=_POLL)
                break
    finally:
        end_descendants(os.getpid())
        if sys.platform != "win32":  # Outside Linux, only their group leads to orphans.
            with suppress(OSError):
                os.killpg(worker.pid, signal.SIGKILL)
    return code if code >= 0 else SIGNALLED - code


def end_descendants(pid: int) -> None:
    import psutil  # Late, so that the worker starts meanwhile.

    for attempt in range(_MOST_ROUNDS):  # One may start another as it ends.
        descendants = psutil.Process(pid).children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with suppress(psutil.Error):
                (process.kill if attempt else process.terminate)()
        psutil.wait_procs(descendants, timeout=1 if attempt else _GRACE)


def _is_alive(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait(worker: subprocess.Popen[bytes]) -> int:
    while sys.platform == "linux":  # Adopted orphans must be reaped too.
        pid, status = os.wait()
        if pid == worker.pid:
            worker.returncode = os.waitstatus_to_exitcode(status)
            break
    return worker.wait()


def _set_apart() -> None:
    """In the worker: a signal to its own group spares the guardian, without which it dies."""
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    os._exit(main(int(sys.argv[1]), sys.argv[2:]))  # Flushing nothing into the worker's replies.
